"""Which finished trials are reused, as the code, device and data of a small repository change."""

import shutil
from itertools import count

import pytest
import torch

import experiments
from experiments import fingerprint, run
from experiments.budgets import SMOKE
from experiments.run import Run

CPU = torch.device("cpu")

# The repository's files that the experiment "a" runs.
RUN_BY_A = {
    "experiments/a.py": '"""Doc."""\nimport sklearn.tree\nfrom . import budgets, data\nDEPTH = 4\n',
    "experiments/data.py": "def load():\n    from tel_triton.bench.speed import run\n",
    "tel_triton/__init__.py": "from .layer import TreeEnsemble\n",
    "tel_triton/layer.py": "import tel_triton\n",
    "tel_triton/bench/speed.py": (
        "from .._ops import operators\nfrom . import speed_figure\nfrom .plots import map_figure\n"
    ),
    "tel_triton/_ops/operators.py": "",
    "tel_triton/cpu/sparse.py": "",
    "tel_triton/kernels/backend.py": "",
    "tel_triton/kernels/tuned.json": "{}",
    "tel_triton/kernels/dense/forward.py": "",
    "tel_triton/kernels/dense/tuned.json": "{}",
}
# These are not imported, or they only draw or hold budgets.
NOT_RUN_BY_A = {
    "experiments/b.py": "",
    "experiments/budgets.py": "SEEDS = 3\n",
    "experiments/builtin/subject/__init__.py": "",
    "experiments/builtin/subject/c.py": "from . import helper\n",
    "experiments/builtin/subject/helper.py": "",
    "tel_triton/bench/speed_figure.py": "",
    "tel_triton/bench/plots/map_figure.py": "",
    "tel_triton/sklearn/base.py": "",
    "paper_figures/a.py": "",
    "docs/paper.md": "",
}
FILES = RUN_BY_A | NOT_RUN_BY_A


def use_repository(root, monkeypatch):
    monkeypatch.setattr(fingerprint, "ROOT", root)
    monkeypatch.setattr(run, "FOLDER", root / "experiments")


def edit(root, file):
    (root / file).write_text(FILES[file] + "edited = True\n")


@pytest.fixture
def root(tmp_path, monkeypatch):
    for name, text in FILES.items():
        file = tmp_path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    use_repository(tmp_path, monkeypatch)
    return tmp_path


@pytest.fixture
def result_number(root):
    """Ask for a trial's result. The trials that really run give 0, 1, 2 and so on.

    So a new number means that the trial ran, and an old one that it was reused. The first argument
    is a `Run`, or the name of an experiment to start a new run of.
    """
    numbers = count()

    def trial():
        return {"number": next(numbers)}

    def ask(experiment="a", **settings):
        if isinstance(experiment, str):
            experiment = Run(experiment, SMOKE, CPU, root)
        return experiment.once(trial, **settings)["number"]

    return ask


def test_a_trial_runs_again_under_new_settings_or_when_forgotten(result_number, root):
    assert result_number(depth=1) == 0
    assert result_number(depth=1) == 0
    assert result_number(depth=2) == 1
    assert result_number(depth=1, seed=1) == 2
    assert result_number("b", depth=1) == 3

    Run("a", SMOKE, CPU, root).forget()
    assert result_number(depth=1) == 4
    assert result_number("b", depth=1) == 3


@pytest.mark.parametrize("file", FILES)
def test_an_edit_reruns_a_trial_only_if_the_trial_runs_that_code(file, result_number, root):
    assert result_number() == 0
    edit(root, file)
    assert result_number() == (1 if file in RUN_BY_A else 0)

    (root / file).write_text(FILES[file])
    assert result_number() == 0


@pytest.mark.parametrize("file", ["c.py", "helper.py", "__init__.py"])
def test_a_builtin_experiment_is_reused_until_its_code_is_edited(file, result_number, root):
    assert result_number("c") == 0
    assert result_number("c") == 0
    edit(root, f"experiments/builtin/subject/{file}")
    assert result_number("c") == 1


def test_comments_docstrings_layout_and_commits_rerun_nothing(result_number, root, monkeypatch):
    assert result_number() == 0

    script = FILES["experiments/a.py"].replace("Doc", "Other").replace("4", "(4)  # why")
    (root / "experiments/a.py").write_text(script)
    module = FILES["experiments/data.py"].replace(":\n", ':\n    """Doc."""\n')
    (root / "experiments/data.py").write_text(module)
    describe = run.describe
    monkeypatch.setattr(run, "describe", lambda device: describe(device) | {"commit": "another"})
    assert result_number() == 0


def test_a_moved_repository_keeps_its_trials(result_number, root, tmp_path_factory, monkeypatch):
    assert result_number() == 0
    moved = shutil.copytree(root, tmp_path_factory.mktemp("moved"), dirs_exist_ok=True)
    use_repository(moved, monkeypatch)
    assert result_number() == 0


def test_trials_belong_to_the_code_as_it_was_when_their_run_started(result_number, root):
    started = Run("a", SMOKE, CPU, root)
    edit(root, "tel_triton/_ops/operators.py")
    assert result_number(started) == 0
    assert result_number() == 1


def test_a_run_without_a_script_reuses_no_earlier_runs_trials(result_number):
    assert result_number("notebook") == 0
    assert result_number("notebook") == 1


def test_each_device_has_its_own_trials(result_number, root, monkeypatch):
    def run_on(gpu):
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: gpu)
        return Run("a", SMOKE, torch.device("cuda"), root)

    assert result_number() == 0
    assert result_number(run_on("H100")) == 1
    assert result_number(run_on("A100")) == 2
    assert result_number(run_on("H100")) == 1
    assert result_number() == 0


def test_a_new_version_reruns_the_experiments_that_import_the_library(result_number, monkeypatch):
    assert result_number("a") == 0
    assert result_number("b") == 1
    monkeypatch.setattr("sklearn.__version__", "99")
    assert result_number("a") == 2
    assert result_number("b") == 1


def test_a_new_checksum_reruns_the_trials_on_that_data(result_number, monkeypatch):
    assert result_number(dataset="crx") == 0
    assert result_number(dataset="dna") == 1

    data_files = run.FILES.copy()
    data_files.loc["pmlb/crx/crx.tsv.gz", "sha256"] = "another"
    monkeypatch.setattr(run, "FILES", data_files)
    assert result_number(dataset="crx") == 2
    assert result_number(dataset="dna") == 1


@pytest.mark.parametrize("name", experiments.NAMES)
def test_the_real_experiments_depend_on_the_layer_and_on_no_drawing(name):
    script = experiments.script_path(experiments.FOLDER, name)
    imports = fingerprint.fingerprint(script).imports
    assert {"tel_triton.layer", "tel_triton._ops.operators"} <= imports
    assert "tel_triton.plot_style" not in imports, "list drawing files in fingerprint.IGNORED"
