"""The scripts in kernels/ that measure and report."""

import json
import os
import shutil
import sys

import pandas as pd
import pytest
import torch
from cases import DEVICE, ROOT, needs_triton, python

from tel_triton.bench import measure, results, speed

sys.path.append(str(ROOT / "kernels"))

import archive
import rehearsal
import report
import sparse_step
import suite
import sweep
import workloads

TINY = "--workload=6,3,2,2,3,0.5"
without_gpu = pytest.mark.skipif(DEVICE == "cuda", reason="is about machines with no GPU")


def exit_status(main, *arguments):
    try:
        main(list(map(str, arguments)))
    except SystemExit as stop:
        return stop.code


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    def quartiles(calls, *_):
        return {key: (call(), [1.0, 2.0, 3.0])[1] for key, call in calls.items()}

    monkeypatch.setattr(measure.timing, "quartiles", quartiles)
    monkeypatch.setattr(suite.floor, "ceilings", lambda *_: (1e9, 1e9))


def test_the_suite_takes_any_shape_and_adds_to_its_file(tmp_path, monkeypatch):
    seen, right = set(), measure.tree_ensemble
    monkeypatch.setattr(
        measure,
        "tree_ensemble",
        lambda x, *a, **k: seen.add((x.dtype, x.shape)) or right(x, *a, **k),
    )
    for dtype in ("float32", "bfloat16", "float32"):
        assert not exit_status(suite.main, tmp_path, TINY, f"--dtype={dtype}", "--method=reference")
    assert {(torch.float32, (6, 3)), (torch.bfloat16, (6, 3))} <= seen
    frame = results.read(tmp_path / "suite.csv").query("mode == 'eager'")
    assert frame["dtype"].tolist() == ["bfloat16"] * 3 + ["float32"] * 3
    assert frame.loc[:, "rows":"gamma"].drop_duplicates().to_numpy().tolist() == [
        [6, 3, 2, 2, 3, 0.5]
    ]


@pytest.mark.parametrize(
    "text", ["depe", "1,2,3", "6,3,2,2,25,1", "6,0,2,2,3,1", "6,3,2,2,3,0", "a,3,2,2,3,1"]
)
def test_the_suite_refuses_an_unknown_workload(tmp_path, capsys, text):
    assert exit_status(suite.main, tmp_path, TINY, f"--workload={text}") == 2
    assert "argument --workload" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("options", [[], ["--check-only"]])
def test_the_suite_fails_on_a_wrong_backend(tmp_path, monkeypatch, options):
    right = measure.tree_ensemble
    monkeypatch.setattr(
        measure, "tree_ensemble", lambda *a, **k: right(*a, **k) * (1 + (k["backend"] == "auto"))
    )
    assert "auto: inaccurate" in exit_status(suite.main, tmp_path, TINY, "--method=auto", *options)
    assert (tmp_path / "suite.csv").exists() == (not options)


def test_the_bias_has_the_workloads_spread():
    for name, spread in (("uneven", 1), ("small", 0)):
        bias = workloads.find(name, workloads.GPU).shortened().case(torch.device("cpu")).tensors[3]
        assert bias.std().item() == pytest.approx(spread, abs=0.1)


@without_gpu
@pytest.mark.kernels
def test_a_rehearsal_runs_the_kernels_and_says_that_it_is_no_timing(tmp_path, launches):
    assert not exit_status(
        suite.main, tmp_path, "--rehearse", "--part=targets", "--workload=deep", "--dtype=bfloat16"
    )
    assert launches
    frame = results.read(tmp_path / "suite.csv")
    assert frame[["device", "status", "target"]].drop_duplicates().to_numpy().tolist() == [
        [rehearsal.LABEL, "ok", 30]
    ]
    assert "verdict" not in report.targets_table(frame)


@without_gpu
def test_under_tf32_the_baseline_and_the_ceiling_use_it_too(tmp_path, monkeypatch):
    seen = set()

    def spy_on(module, name, function):
        def spy(*arguments, **options):
            seen.add((name, torch.get_float32_matmul_precision()))
            return function(*arguments, **options)

        monkeypatch.setattr(module, name, spy)

    layer = measure.tree_ensemble
    spy_on(measure, "tree_ensemble", lambda *a, **k: layer(*a, **k | {"backend": "reference"}))
    spy_on(measure.baseline, "dense", measure.baseline.dense)
    spy_on(suite.floor, "ceilings", suite.floor.ceilings)
    for dtype, switch, target in [("tf32", "high", 50), ("float32", "highest", 2)]:
        seen.clear()
        options = "--rehearse", "--part=targets", "--workload=deep", f"--dtype={dtype}"
        assert not exit_status(suite.main, tmp_path, *options)
        assert seen == {(name, switch) for name in ("tree_ensemble", "dense", "ceilings")}
        frame = results.read(tmp_path / "suite.csv")
        assert set(frame[frame["dtype"] == dtype].target) == {target}
    assert set(frame["dtype"]) == {"tf32", "float32"}


@without_gpu
@pytest.mark.kernels
def test_the_main_jobs_rehearsal_writes_its_files_and_says_that_it_is_no_timing(
    tmp_path, launches, monkeypatch
):
    monkeypatch.setattr(
        speed, "SMOKE", speed.SMOKE._replace(batches=1, rivals=("dense_eager",), steps=("forward",))
    )
    rehearsal.main([str(tmp_path), "--dtype=tf32"])
    assert launches
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "speed.csv",
        "speed.png",
        "speed_details.png",
    ]
    frame = results.read(tmp_path / "speed.csv")
    facts = frame[["device", "dtype", "status"]].drop_duplicates()
    assert facts.to_numpy().tolist() == [[rehearsal.LABEL, "tf32", "ok"]]


@pytest.mark.kernels
def test_the_rates_kernels_are_right(launches):
    import rates

    assert all(value > 0 for _, value, _ in rates.rates(torch.device(DEVICE)))
    assert {name for name, *_ in launches} == {"read_blocks", "add_to_blocks", "store_one"}


@needs_triton
@pytest.mark.parametrize("status", ["ok", "inaccurate", "failed"])
def test_a_candidate_passes_only_if_every_workload_does(tmp_path, monkeypatch, status):
    statuses = iter([status])
    monkeypatch.setattr(sweep, "measure", lambda *_: [{"status": next(statuses, "ok")}])
    assert bool(exit_status(sweep.main, tmp_path, "--candidate=1", "--rehearse")) == (
        status != "ok"
    )
    assert results.read(tmp_path / "sweep.csv").status[0] == status


def gpu_rows(workload, eager_ms, graph_ms, **facts):
    case = {
        "part": "targets",
        "workload": workload,
        "dtype": "float32",
        "depth": 4,
        "gamma": 1,
        "device": "a GPU",
    }
    return [
        case
        | facts
        | {
            "method": method,
            "status": "ok",
            "step": "forward_backward",
            "mode": mode,
            "median_ms": ms,
        }
        for mode, ours in (("eager", eager_ms), ("graph", graph_ms))
        for method, ms in (("triton", ours), ("dense_compiled", 10))
    ]


def test_targets_are_judged_by_graph_but_small_with_pythons_time():
    rows = (
        gpu_rows("deep", 9, 1, target=5)
        + gpu_rows("middle", 1, 3, target=5)
        + gpu_rows("small", 9, 1, target=2)
    )
    rows += gpu_rows("fits", 1, 1, most_mb=100, inputs_mb=50, peak_mb=40)
    rows += gpu_rows("does not fit", 1, 1, most_mb=100, inputs_mb=50, peak_mb=60)
    rows.append(
        rows[0]
        | {"workload": "broken", "status": "failed", "step": None, "mode": None, "median_ms": None}
    )
    verdicts = ["met", "missed", "missed", "met", "missed", "not measured"]
    assert report.targets_table(pd.DataFrame(rows)).verdict.tolist() == verdicts
    assert (
        report.targets_table(pd.DataFrame(rows[-1:]).dropna(axis=1)).verdict.tolist()
        == verdicts[-1:]
    )


def test_released_results_still_draw_from_an_archive_too(tmp_path):
    (folder := tmp_path / "folder").mkdir()
    shutil.copy(ROOT / "tests/bench/released/suite.csv", folder)
    archive.pack(folder, tmp_path)
    report.main([str(tmp_path)])
    text = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert (
        "| depth 4, gamma 1 | float32 | 3.76 | 0.426 | 0.568 | 1.33 | 2× | missed | 1.02 |" in text
    )
    assert "30 of 30" in text
    assert "| 7.42 | 12.5 | 5.45 | 5.22 | 12.9 | 2.88 |" in text
    assert {"map.png", "targets.png"} <= {path.name for path in tmp_path.iterdir()}


@needs_triton
def test_results_become_the_table_of_settings(tmp_path):
    common = {
        "mode": "graph",
        "status": "ok",
        "device": "a GPU",
        "table_key": "sm_90, Triton 3.6",
        "workload": "deep",
    }
    times = {
        "{}": 1.0,
        '{"block_programs": 1024}': 0.9,
        '{"block_programs": 4096}': 0.8,
        '{"list_step": 16}': 0.99,
        '{"stages": 4}': 0.1,
    }
    sweep = [common | {"changes": changes, "median_ms": time} for changes, time in times.items()]
    sweep.append(
        common
        | {"changes": '{"stages": 4}', "workload": "all soft", "mode": None, "status": "inaccurate"}
    )
    pd.DataFrame(sweep).to_csv(tmp_path / "sweep.csv")
    cells = [
        common
        | {
            "part": "map",
            "depth": 7,
            "gamma": share,
            "splits": 127 * share,
            "method": method,
            "median_ms": time,
        }
        for share in (0.1, 0.2, 0.4, 0.8)
        for method, time in (("triton_sparse", share), ("triton_dense", 0.3))
    ]
    pd.DataFrame(cells).to_csv(tmp_path / "suite.csv")
    python(
        "kernels/adopt.py",
        tmp_path,
        "--table",
        tmp_path / "table.json",
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])},
    )
    tuned = json.loads((tmp_path / "table.json").read_text())["sm_90, Triton 3.6"]
    assert 0.2 < tuned.pop("dense_share") < 0.4
    assert tuned == {"block_programs": 4096}


def test_the_sparse_step_is_timed_on_rows_that_reach_the_leaves_intended(capsys, monkeypatch):
    kinds, step = [], sparse_step.train

    def spy(layer, x, y, optimizer, batches):
        kinds.append((layer.sparse_grad, type(optimizer).__name__))
        step(layer, x, y, optimizer, batches)

    monkeypatch.setattr(sparse_step, "train", spy)
    sparse_step.main(["9"])
    assert kinds == [(True, "LazyAdam"), (False, "Adam")]
    assert float(capsys.readouterr().out.strip().splitlines()[-1].split("|")[2]) == pytest.approx(
        1.5, abs=0.1
    )
