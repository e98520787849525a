"""Which finished trials are reused, in a small repository made here."""

import os
import shutil
from itertools import count

import numpy as np
import pandas as pd
import pytest
import torch

import experiments
from experiments import fingerprint, run
from experiments.budgets import SMOKE
from experiments.run import Run

CPU = torch.device("cpu")
FILES = {
    "experiments/a.py": '"""Doc."""\nimport sklearn.tree\nfrom . import budgets, data\nDEPTH = 4\n',
    "experiments/b.py": "",
    "experiments/budgets.py": "SEEDS = 3\n",
    "experiments/data.py": "def load():\n    from tel_triton.bench.speed import run\n",
    "tel_triton/__init__.py": "from .layer import TreeEnsemble\n",
    "tel_triton/layer.py": "import tel_triton\n",
    "tel_triton/bench/speed.py": "from .. import op\nfrom . import speed_figure\n",
    "tel_triton/bench/speed_figure.py": "",
    "tel_triton/op.py": "",
    "tel_triton/sklearn/base.py": "",
    "tel_triton/cpu/walk.py": "",
    "tel_triton/kernels/dense.py": "",
    "tel_triton/kernels/tuned.json": "{}",
    "paper_figures/a.py": "",
    "docs/paper.md": "",
}
NOT_RUN = {"experiments/b.py", "experiments/budgets.py", "tel_triton/bench/speed_figure.py"}
NOT_RUN |= {"tel_triton/sklearn/base.py", "paper_figures/a.py", "docs/paper.md"}


@pytest.fixture
def root(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(fingerprint, "ROOT", tmp_path)
    monkeypatch.setattr(run, "FOLDER", tmp_path / "experiments")
    return tmp_path


@pytest.fixture
def call(root):
    """The number of the call whose result a trial gets, in a new run unless it is given one."""
    calls = count()

    def call(run="a", **settings):
        run = Run(run, SMOKE, CPU, root) if isinstance(run, str) else run
        return run.once(lambda: {"call": next(calls)}, **settings)["call"]

    return call


def test_a_trial_runs_again_under_new_settings_or_when_forgotten(call, root):
    assert [
        call(depth=1),
        call(depth=1),
        call(depth=2),
        call(depth=1, seed=1),
        call("b", depth=1),
    ] == [0, 0, 1, 2, 3]
    Run("a", SMOKE, CPU, root).forget()
    assert [call(depth=1), call("b", depth=1)] == [4, 3]


@pytest.mark.parametrize("file", FILES)
def test_an_edit_voids_a_trial_only_if_it_is_to_code_that_the_trial_runs(file, call, root):
    call()
    (root / file).write_text(FILES[file] + "edited = True\n")
    assert call() == (file not in NOT_RUN)
    (root / file).write_text(FILES[file])
    assert call() == 0


def test_comments_docstrings_and_commits_void_nothing(call, root, monkeypatch):
    call()
    (root / "experiments/a.py").write_text(
        FILES["experiments/a.py"].replace("Doc", "Other").replace("4", "(4)  # why")
    )
    (root / "experiments/data.py").write_text(
        FILES["experiments/data.py"].replace(":\n", ':\n    """Doc."""\n')
    )
    describe = run.describe
    monkeypatch.setattr(run, "describe", lambda device: describe(device) | {"commit": "another"})
    assert call() == 0


def test_a_moved_repository_keeps_its_trials(call, root, tmp_path_factory, monkeypatch):
    call()
    moved = shutil.copytree(root, tmp_path_factory.mktemp("moved"), dirs_exist_ok=True)
    monkeypatch.setattr(fingerprint, "ROOT", moved)
    monkeypatch.setattr(run, "FOLDER", moved / "experiments")
    assert call() == 0


def test_an_edit_during_a_run_does_not_claim_its_trials(call, root):
    started = Run("a", SMOKE, CPU, root)
    (root / "tel_triton/op.py").write_text("edited = True\n")
    assert [call(started), call()] == [0, 1]


def test_code_in_no_script_is_never_taken_for_earlier_code(call):
    assert [call("notebook"), call("notebook")] == [0, 1]


def test_each_device_has_its_own_trials(call, root, monkeypatch):
    def on(gpu):
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: gpu)
        return Run("a", SMOKE, torch.device("cuda"), root)

    assert [call(), call(on("H100")), call(on("A100")), call(on("H100")), call()] == [0, 1, 2, 1, 0]


def test_a_new_version_voids_the_experiments_that_import_the_library(call, monkeypatch):
    assert [call("a"), call("b")] == [0, 1]
    monkeypatch.setattr("sklearn.__version__", "99")
    assert [call("a"), call("b")] == [2, 1]


def test_new_data_voids_the_trials_on_it(call, monkeypatch):
    assert [call(dataset="crx"), call(dataset="dna")] == [0, 1]
    monkeypatch.setattr(run, "FILES", run.FILES.copy())
    run.FILES.loc["pmlb/crx/crx.tsv.gz", "sha256"] = "another"
    assert [call(dataset="crx"), call(dataset="dna")] == [2, 1]


def test_a_sweep_seeds_every_combination_and_saves_a_line_for_each_of_its_rows(root):
    def trial(device, depth, seed, name):
        assert (device, torch.initial_seed(), name) == (CPU, seed, "fixed")
        yield {"model": "x", "value": np.int64(10 * depth + seed)}
        yield {"model": "y", "other": np.float32(0.5)}

    for reused in (0, 4):
        sweeping = Run("a", SMOKE, CPU, root)
        table = pd.read_csv(
            sweeping.save(sweeping.sweep(trial, depth=(1, 2), seed=range(3, 5), name="fixed"))
        )
        assert sweeping.reused_trials == reused
        assert list(table.model) == ["x", "y"] * 4
        assert list(table.value.fillna(table.other)) == [13, 0.5, 14, 0.5, 23, 0.5, 24, 0.5]


@pytest.mark.parametrize("name", experiments.NAMES)
def test_the_real_experiments_depend_on_the_layer_and_on_no_drawing(name):
    imports = fingerprint.fingerprint(experiments.FOLDER / f"{name}.py").imports
    assert {"tel_triton.layer", "tel_triton._ops.operators"} <= imports
    assert "tel_triton.plot_style" not in imports, (
        "a file that only draws belongs in fingerprint.IGNORED"
    )


def test_jobs_run_in_other_processes_and_share_the_journal(root):
    def trial(device, seed):
        return {
            "drawn": torch.rand(()).item(),
            "process": os.getpid(),
            "threads": torch.get_num_threads(),
        }

    def sweep(seeds):
        parallel = Run("a", SMOKE, CPU, root, jobs=2)
        return pd.DataFrame(parallel.sweep(trial, seed=seeds)), parallel.reused_trials

    first, _ = sweep(range(3))
    rows, reused = sweep(range(4))
    assert reused == 3
    assert rows[:3].equals(first)
    assert list(rows.drawn) == [
        torch.rand((), generator=torch.manual_seed(seed)).item() for seed in range(4)
    ]
    assert os.getpid() not in set(rows.process)
    assert set(rows.threads) == {1}
    assert rows.device.str.contains("1 thread").all()
