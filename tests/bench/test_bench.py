"""`tel-triton speed`, the measuring code, and the scripts in kernels/."""

import json
import os
import sys

import pandas as pd
import pytest
import torch
from cases import DEVICE, ROOT, make, needs_triton, python

from tel_triton import __main__ as command_line
from tel_triton.bench import baseline, measure, speed, timing

SCRIPTS = {"env": os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}}


def test_speed_writes_its_table_and_figure(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(speed, "QUICK", speed.SMOKE)
    monkeypatch.setattr(sys, "argv", ["tel-triton", "speed", "--quick", "--out", str(tmp_path / "new")])
    command_line.main()
    frame = pd.read_csv(tmp_path / "new" / "speed.csv")
    assert set(frame.status) == {"ok"}
    assert set(frame.method) == {"auto", "logistic", "dense_eager"}
    assert (frame[["median_ms", "peak_mb"]] > 0).all(axis=None)
    assert frame[(frame.sweep == "gamma") & (frame.method == "auto")].groupby("gamma").leaves.first().diff().iloc[1] > 0
    assert frame.device[0] in capsys.readouterr().out
    assert (tmp_path / "new" / "speed.png").stat().st_size > 10_000


def test_an_unknown_data_set_is_a_short_error(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["tel-triton", "speed", "--dataset", "nothing", "--out", str(tmp_path)])
    with pytest.raises(SystemExit, match="1"):
        command_line.main()
    assert "'nothing'" in capsys.readouterr().err


def statuses(shape, most_seconds=60):
    case = measure.Case([tensor.to(DEVICE) for tensor in make(*shape)], 1.0)
    return [row["status"] for row in measure.measure(case, ["dense_eager"], [], 0, most_seconds)]


def test_what_cannot_be_timed_is_marked(monkeypatch):
    assert statuses((8, 3, 2, 3, 4)) == []
    assert statuses((10**6, 1, 1, 10, 14)) == ["too large"]
    assert statuses((8, 3, 2, 3, 4), most_seconds=0) == ["too slow"]
    right = baseline.dense  # now the same output, but gradients 0.1% too large
    monkeypatch.setattr(baseline, "dense", lambda *a, **k: 1.001 * right(*a, **k) - 0.001 * right(*a, **k).detach())
    assert statuses((8, 3, 2, 3, 4)) == ["inaccurate"]


def test_peak_memory_counts_tensors_and_arrays():
    peak = timing.peak_bytes(lambda: (torch.ones(10**6).sum(), torch.ones(10**6).numpy().copy()), torch.device("cpu"))
    assert peak == pytest.approx(8e6, rel=0.05)


@needs_triton
def test_gpu_stages_rehearse(tmp_path):
    output = python("kernels/run_gpu.py", tmp_path, "--rehearse", "--stage=targets-1", "--stage=map", "--stage=report")
    assert output.count("passed") == 3
    suite = pd.read_csv(tmp_path / "suite.csv")
    assert suite.device.str.contains("not a timing").all()
    assert set(suite.status) == {"ok"}
    assert (tmp_path / "map.png").exists()


@needs_triton
def test_results_become_the_tile_table(tmp_path):
    common = {"mode": "graph", "status": "ok", "device": "a GPU", "table_key": "sm_90, Triton 3.6", "workload": "deep"}
    times = {
        "{}": 1.0,
        '{"programs": 1024}': 0.9,
        '{"programs": 4096}': 0.8,
        '{"dense_chunk": 16}': 0.99,
        '{"forward_warps": 4}': 0.1,
    }
    sweep = [common | {"changes": changes, "median_ms": time} for changes, time in times.items()]
    sweep.append(
        common | {"changes": '{"forward_warps": 4}', "workload": "all soft", "mode": None, "status": "inaccurate"}
    )
    pd.DataFrame(sweep).to_csv(tmp_path / "sweep.csv")
    cells = [
        common | {"part": "map", "depth": 7, "gamma": share, "splits": 127 * share, "method": method, "median_ms": time}
        for share in (0.1, 0.2, 0.4, 0.8)
        for method, time in (("triton_sparse", share), ("triton_dense", 0.3))
    ]
    pd.DataFrame(cells).to_csv(tmp_path / "suite.csv")
    python("kernels/adopt.py", tmp_path, "--table", tmp_path / "table.json", **SCRIPTS)
    tuned = json.loads((tmp_path / "table.json").read_text())["sm_90, Triton 3.6"]
    assert 0.2 < tuned.pop("dense_share") < 0.4
    assert tuned == {"programs": 4096}
