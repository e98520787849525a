"""`python -m experiments`: every experiment end to end, and the command's options."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import paper_figures.__main__ as figures
from experiments import FOLDER, NAMES, TIMINGS, data, module_name
from experiments.__main__ import main
from experiments.budgets import BUDGETS
from experiments.run import Run
from tel_triton.datasets import DataError

USERS_EXPERIMENT = """
from . import data, training
from .run import Results, Run

def trial(device, depth):
    return {"leaves": 2**depth}

def measure(run):
    return run.sweep(trial, depth=(2, 3))
"""
USERS_TABLES = """
from .common import LOOKS

def tables(frame):
    return {"curves": frame[["depth", "leaves"]]}
"""
RUN_AND_DRAW = """
import experiments.__main__, paper_figures.__main__
experiments.__main__.main(["curves", "--out", "out"])
paper_figures.__main__.main(["curves", "--results", "out"])
"""


@pytest.mark.parametrize("name", NAMES)
def test_smoke_results_record_their_origin_and_can_be_drawn(name, smoke, tmp_path, monkeypatch):
    results = smoke(name, tmp_path, seeds=1, rounds=1)
    assert results[["budget", "device", "torch", "sklearn", "commit"]].notna().all(axis=None)

    if name in figures.DRAWABLE:
        # Rendering is the slow part of drawing, and tests/paper_figures covers it.
        monkeypatch.setattr(Figure, "savefig", lambda figure, file, **options: file.touch())
        figures.main([name, "--results", str(tmp_path)])
        assert list(tmp_path.glob(f"*/{name}.*"))


def test_a_users_scripts_beside_the_shared_code_are_run_and_drawn(tmp_path):
    outputs = shutil.ignore_patterns("results", "figures", "tables")
    for folder in (FOLDER, figures.FOLDER):
        shutil.copytree(folder, tmp_path / folder.name, ignore=outputs)
    (tmp_path / "experiments/curves.py").write_text(USERS_EXPERIMENT)
    (tmp_path / "paper_figures/curves.py").write_text(USERS_TABLES)

    # The working directory comes first on the path, so the copies are imported.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", RUN_AND_DRAW], cwd=tmp_path, env=environment, check=True)
    assert (tmp_path / "out/tables/curves.md").read_text().endswith("| 2 | 4 |\n| 3 | 8 |\n")


def test_a_users_script_takes_the_place_of_a_builtin_one_of_its_name(tmp_path):
    folder = tmp_path / "experiments"
    (folder / "builtin/timing").mkdir(parents=True)
    (folder / "builtin/timing/speed.py").touch()
    assert module_name(folder, "speed") == "experiments.builtin.timing.speed"

    (folder / "speed.py").touch()
    assert module_name(folder, "speed") == "experiments.speed"


def test_a_fresh_run_measures_again_and_gives_the_same_numbers(smoke, tmp_path):
    first = smoke("fractional_tree", tmp_path)
    resumed = smoke("fractional_tree", tmp_path)
    fresh = smoke("fractional_tree", tmp_path, "--fresh")
    assert first.equals(resumed)
    assert not first.cpu_seconds.equals(fresh.cpu_seconds)
    np.testing.assert_allclose(first.probability, fresh.probability, rtol=1e-3)


@pytest.mark.parametrize(
    ("failure", "message"),
    [(KeyboardInterrupt(), "resume"), (DataError("Save that file"), "Save that file")],
)
def test_a_stopped_run_says_why_and_keeps_the_old_results(
    failure, message, smoke, tmp_path, monkeypatch
):
    def fail(*_):
        raise failure

    results_file = tmp_path / "reached_leaves.csv"
    results_file.write_text("old")
    monkeypatch.setattr(data, "table", fail)
    with pytest.raises(SystemExit, match=message):
        smoke("reached_leaves", tmp_path)
    assert results_file.read_text() == "old"


def test_the_error_for_an_unknown_name_lists_the_known_ones(smoke, tmp_path, capsys):
    with pytest.raises(SystemExit):
        smoke("cnn", tmp_path)
    assert "cnn_head" in capsys.readouterr().err


def test_timings_run_in_one_process_whatever_the_jobs(tmp_path, monkeypatch):
    jobs = {}

    def record_jobs(run, rows):
        jobs[run.name] = run.jobs

    # The rows are generated lazily, so nothing runs if `save` does not read them.
    monkeypatch.setattr(Run, "save", record_jobs)
    main(["training_time", "activations", "--jobs", "3", "--out", str(tmp_path)])
    assert jobs == {"training_time": 1, "activations": 3}
    assert set(TIMINGS) <= set(NAMES)


def test_only_the_standard_budget_replaces_the_committed_results(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("experiments.__main__.RESULTS", tmp_path / "committed")
    for budget in BUDGETS:
        main(["activations", "--budget", budget])
    written = {file.parent.name: pd.read_csv(file).budget[0] for file in tmp_path.rglob("*.csv")}
    assert written == {"committed": "standard", "smoke": "smoke", "paper": "paper"}
