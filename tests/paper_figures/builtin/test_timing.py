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


def training_runs(*arms, seed=0):
    """An arm is (depth, routing, rate, target, seconds, validation AUC, test AUC).

    It runs on two data sets. On the second, logistic routing takes four times as long.
    """
    settings = ["depth", "routing", "learning_rate", "target_leaves"]
    first = pd.DataFrame(arms, columns=[*settings, "seconds", "validation_auc", "test_auc"])
    second = first.assign(
        seconds=first.seconds.mask(first.routing == "logistic", 4 * first.seconds)
    )
    runs = pd.concat([first.assign(dataset="a"), second.assign(dataset="b")], ignore_index=True)
    return runs.assign(seed=seed, device="CPU", reached_leaves=1)


def best_speed_ups(runs):
    """Against the best logistic run of the same depth, and of any depth."""
    headline = training_time.tables(runs)["training_time_headline"]
    return list(headline["Best speed-up at no cost in AUC"])


HARDENING = (10, "smooth_step", 0.1, None, 1, 0.80, 0.80)
LOGISTIC = (10, "logistic", 0.003, None, 20, 0.90, 0.90)


def test_the_validation_rows_choose_the_fastest_run_that_ties():
    runs = training_runs(
        HARDENING,
        LOGISTIC,
        (10, "smooth_step", 0.003, 2, 2, 0.898, 0.95),
        (10, "smooth_step", 0.003, 4, 4, 0.8995, 0.8995),
        (10, "smooth_step", 0.003, 8, 8, 0.95, 0.95),
    )
    assert best_speed_ups(runs) == ["10.0× (5.0 to 20.0)"] * 2
    summary = training_time.tables(runs)["training_time_summary"]
    assert list(summary["Target"]) == ["4", "none"]
    assert list(summary["Speed-up"]) == ["10.0× (5.0 to 20.0)", "40.0× (20.0 to 80.0)"]


def test_the_baseline_is_the_logistic_run_that_does_best_on_the_test_rows():
    steered = (10, "smooth_step", 0.003, 4, 4, 0.90, 0.90)
    lucky_logistic = (10, "logistic", 0.01, None, 20, 0.85, 0.902)
    assert best_speed_ups(training_runs(HARDENING, LOGISTIC, steered, lucky_logistic))[0] == "none"


def test_a_shallow_baseline_counts_only_against_any_depth():
    runs = training_runs(
        HARDENING,
        LOGISTIC,
        (10, "smooth_step", 0.003, 4, 4, 0.90, 0.90),
        (2, "logistic", 0.003, None, 1, 0.92, 0.92),
        (2, "smooth_step", 0.1, None, 1, 0.80, 0.80),
    )
    assert best_speed_ups(runs) == ["10.0× (5.0 to 20.0)", "none"]


def test_each_seed_chooses_by_its_own_validation_rows():
    seeds = []
    for seed, validation_auc in enumerate([0.99, 0.85]):
        fast = (10, "smooth_step", 0.003, 2, 2, validation_auc, 0.90)
        slow = (10, "smooth_step", 0.003, 8, 6, 0.90, 0.90)
        seeds.append(training_runs(HARDENING, LOGISTIC, fast, slow, seed=seed))
    summary = training_time.tables(pd.concat(seeds, ignore_index=True))["training_time_summary"]
    assert summary["Target"][0] == "2, 8"
