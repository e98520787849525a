"""`python -m experiments`: every experiment end to end, and the command's options."""

import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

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
experiments.__main__.main(["curves"])
paper_figures.__main__.main(["curves"])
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
    table = (tmp_path / "out/standard/tables/curves.md").read_text()
    assert table.endswith("| 2 | 4 |\n| 3 | 8 |\n")
    assert not (tmp_path / "experiments/results").exists()
    assert not (tmp_path / "paper_figures/tables").exists()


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
    failure, message, smoke, tmp_path, monkeypatch, capsys
):
    def fail(*_):
        raise failure

    results_file = tmp_path / "reached_leaves.csv"
    results_file.write_text("old")
    monkeypatch.setattr(data, "table", fail)
    with pytest.raises(SystemExit):
        smoke("reached_leaves", tmp_path)
    assert message in capsys.readouterr().err.splitlines()[-1]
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


def test_every_budget_writes_under_out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for budget in BUDGETS:
        main(["activations", "--budget", budget])
        assert pd.read_csv(f"out/{budget}/activations.csv").budget[0] == budget


@pytest.fixture
def refusal(monkeypatch, capsys):
    """`refusal(out, *flags)` is the one line with which the command stops before any trial."""

    def run_command(out, *flags):
        capsys.readouterr()
        with monkeypatch.context() as patch, pytest.raises(SystemExit, match=r"^1$"):
            patch.setattr(Run, "once", lambda *_, **__: pytest.fail("it started"))
            main(["activations", "--out", str(out), *flags])
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run_command


@pytest.mark.parametrize("flags", [[], ["--fresh"]])
@pytest.mark.parametrize(
    "damage",
    [lambda old: b"not SQLite" * 99, lambda old: old[:5000], lambda old: old[:-4096] + bytes(4096)],
    ids=["another file", "cut short", "a lost page"],
)
def test_a_damaged_journal_is_named_with_advice_that_works(damage, flags, smoke, refusal, tmp_path):
    smoke("activations", tmp_path)
    earlier = (tmp_path / "activations.csv").read_bytes()
    journal = tmp_path / "trials.sqlite"
    journal.write_bytes(damage(journal.read_bytes()))

    assert f"{journal} is damaged" in refusal(tmp_path, *flags)
    assert (tmp_path / "activations.csv").read_bytes() == earlier
    journal.unlink()
    smoke("activations", tmp_path)


def test_a_damaged_trial_is_named_and_a_fresh_run_replaces_it(smoke, refusal, tmp_path):
    smoke("activations", tmp_path)
    with closing(sqlite3.connect(tmp_path / "trials.sqlite")) as connection, connection:
        connection.execute("UPDATE trials SET result = substr(result, 1, 20)")
    assert "--fresh" in refusal(tmp_path)
    smoke("activations", tmp_path, "--fresh")


@pytest.mark.parametrize("name", ["activations.csv", "trials.sqlite"])
def test_a_folder_in_place_of_a_file_is_named(name, refusal, tmp_path):
    (tmp_path / name).mkdir()
    assert str(tmp_path / name) in refusal(tmp_path)


def test_a_bad_out_or_too_many_jobs_is_named(refusal, tmp_path):
    assert f"{__file__}: it is not a folder" in refusal(__file__, "--fresh")
    assert "--jobs 1000000 is too large" in refusal(tmp_path, "--jobs=1000000")
