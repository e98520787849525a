"""kernels/report.py, and the tables in its report."""

import shutil

import pandas as pd
import report
from cases import ROOT
from measuring import archive
from publishing.suite_tables import eager_table, targets_table

BASELINE_MS = 10


def gpu_rows(workload, eager_ms, graph_ms, **columns):
    """The rows of the layer, with these times, and of the baseline, in both modes."""
    case = {
        "part": "targets",
        "workload": workload,
        "dtype": "float32",
        "depth": 4,
        "gamma": 1,
        "device": "a GPU",
        "status": "ok",
        "step": "forward_backward",
        **columns,
    }
    rows = []
    for mode, layer_ms in (("eager", eager_ms), ("graph", graph_ms)):
        rows.append(case | {"mode": mode, "method": "triton", "median_ms": layer_ms})
        rows.append(case | {"mode": mode, "method": "dense_compiled", "median_ms": BASELINE_MS})
    return rows


def failed_row():
    timed = gpu_rows("broken", eager_ms=9, graph_ms=1, target=5)[0]
    return timed | {"status": "failed", "step": None, "mode": None, "median_ms": None}


def test_targets_are_judged_by_graphs_but_small_by_eager_calls():
    rows = [
        *gpu_rows("deep", eager_ms=9, graph_ms=1, target=5),
        *gpu_rows("middle", eager_ms=1, graph_ms=3, target=5),
        *gpu_rows("small", eager_ms=9, graph_ms=1, target=2),
        *gpu_rows("fits", eager_ms=1, graph_ms=1, most_mb=100, inputs_mb=50, peak_mb=40),
        *gpu_rows("does not fit", eager_ms=1, graph_ms=1, most_mb=100, inputs_mb=50, peak_mb=60),
        failed_row(),
    ]
    verdicts = targets_table(pd.DataFrame(rows)).verdict.tolist()
    assert verdicts == ["met", "missed", "missed", "met", "missed", "not measured"]


def test_a_target_against_the_mlp_is_judged_by_the_mlps_time():
    rows = []
    for workload, mlp_ms in (("ffn", 0.6), ("ffn-deep", 0.4)):
        timed = gpu_rows(workload, eager_ms=9, graph_ms=1, mlp_target=0.5)
        rows += [*timed, timed[-1] | {"method": "mlp", "median_ms": mlp_ms}]
    table = targets_table(pd.DataFrame(rows))
    assert table.verdict.tolist() == ["met", "missed"]
    assert set(table.target) == {"0.5× the MLP"}


def test_eight_calls_are_shown_beside_one_and_judge_no_target():
    layer, dense, *graphs = gpu_rows("small", eager_ms=8, graph_ms=1, target=2)
    eight = {"step": "eight_calls"}
    rows = [layer, dense, *graphs, layer | eight | {"median_ms": 2}, dense | eight]
    frame = pd.DataFrame(rows + gpu_rows("deep", eager_ms=9, graph_ms=1))
    (line,) = eager_table(frame).to_dict("records")
    assert line["one call: speed-up"] == BASELINE_MS / 8
    assert line["each of eight: speed-up"] == BASELINE_MS / 2
    assert targets_table(frame).verdict[0] == "missed"


def test_results_with_no_columns_of_times_still_give_a_table():
    rows = pd.DataFrame([failed_row()]).dropna(axis=1)
    assert targets_table(rows).verdict.tolist() == ["not measured"]


def test_released_results_in_an_archive_give_a_report_and_plots(tmp_path):
    folder = tmp_path / "folder"
    folder.mkdir()
    shutil.copy(ROOT / "tests/bench/released/suite.csv", folder)
    archive.pack(folder, tmp_path)
    report.main([str(tmp_path)])

    text = (tmp_path / "report.md").read_text(encoding="utf-8")
    target = "| depth 4, gamma 1 | float32 | 3.76 | 0.426 | 0.568 | 1.33 | 2× | missed | 1.02 |"
    scaling = "| 7.42 | 12.5 | 5.45 | 5.22 | 12.9 | 2.88 |"
    assert target in text
    assert "30 of 30" in text
    assert scaling in text
    assert (tmp_path / "map.png").exists()
    assert (tmp_path / "targets.png").exists()
