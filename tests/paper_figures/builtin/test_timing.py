"""The arithmetic of the speed-ups."""

from pathlib import Path

import pandas as pd
import pytest

from paper_figures.builtin.timing import speed, training_time

RELEASED = Path(__file__).parents[1] / "released"


@pytest.fixture
def three_processes():
    """One depth and gamma. As CUDA graphs, the processes' speed-ups are 100, 15 and 55."""
    template = pd.read_csv(RELEASED / "speed.csv").iloc[0].to_dict()
    template |= {"step": "forward_backward", "leaves": 2}
    milliseconds = {
        ("auto", "eager"): (50, 50, 50),
        ("auto", "graph"): (1, 8, 2),
        ("dense_compiled", "eager"): (100, 120, 110),
        ("dense_compiled", "graph"): (100, 120, 110),
    }
    rows = []
    for process in range(3):
        for (method, mode), times in milliseconds.items():
            timing = {"method": method, "mode": mode, "median_ms": times[process]}
            rows.append(template | timing | {"process": process})
    return pd.DataFrame(rows)


def test_the_speed_figure_has_the_processes_median(three_processes):
    first_panel = speed.draw(three_processes).axes[0]
    assert [text.get_text() for text in first_panel.texts] == ["(2.2×)", "55×"]


def test_the_speed_table_has_the_processes_range(three_processes):
    (line,) = speed.tables(three_processes)["speed"].to_dict("records")
    assert line["Forward and backward, ms"] == "1 to 8"
    assert line["Speed-up"] == "15 to 100×"
    assert line["Processes"] == 3


def test_a_process_without_a_baseline_is_not_counted(three_processes):
    results = three_processes.query("process > 0 or method == 'auto'")
    (line,) = speed.tables(results)["speed"].to_dict("records")
    assert line["Speed-up"] == "15 to 55×"
    assert line["Processes"] == 2


def test_speed_ups_compare_runs_at_one_rate_and_span_the_data_sets():
    times = pd.DataFrame(
        [(0.1, "a", 1, 10, 20), (0.1, "b", 2, 10, 20), (0.003, "a", 5, 10, 20)],
        columns=["learning_rate", "dataset", "smooth_step", "logistic", "dense_compiled"],
    )
    results = times.melt(["learning_rate", "dataset"], var_name="method", value_name="seconds")

    summary = training_time.summary(results.assign(depth=10, reached_leaves=1, test_auc=0.9))
    assert list(summary["Over logistic"]) == ["2.0×", "5.0 to 10.0×"]
    assert list(summary["Over compiled dense"]) == ["4.0×", "10.0 to 20.0×"]
