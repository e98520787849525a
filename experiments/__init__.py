"""Every measurement except the kernels' own. See `python -m experiments --help`.

An experiment is a script NAME.py that defines `measure(run)`, which yields the rows of NAME.csv.
The project's experiments are in `builtin/`, grouped by subject. Put your own in this folder.

The modules here are the code that experiments share:

    run, journal, fingerprint   run trials, store the finished ones, and tell which are still valid
    budgets                     how much work a run does
    data, synthetic             public data sets, and generated tables
    own_table                   running on a user's file in their place
    text                        a language model's text, and its held-out parts
    training                    the training loop, and the scores
    original                    the layer as its authors set it up
    tuning, learners, tabular   the search, the models that it tunes, and the protocol for tables
    estimators                  helpers for the scikit-learn estimators

`paper_figures` imports this file, so it must not import the experiments' optional packages.
"""

from pathlib import Path

FOLDER = Path(__file__).parent
# The committed results. A command writes there only if it is told to.
RESULTS = FOLDER / "results"
DEFAULT_BUDGET = "standard"

# These experiments measure time, so they run alone and on every thread, whatever `--jobs` says.
TIMINGS = ("depth_scaling", "estimator_speed", "speed", "training_time")
# These measure the processor time of one thread, so on a CPU their trials can run side by side.
# On a GPU they run alone.
ONE_THREAD_TIMINGS = ("transformer",)


def default_out(budget: str = DEFAULT_BUDGET) -> Path:
    """Where a run at this budget writes, unless it is told otherwise."""
    return Path("out", budget)


def script_path(folder: Path, name: str) -> Path:
    """Find the script of an experiment, or of its figure.

    Args:
        folder: The package to look in: `experiments` or `paper_figures`.
        name: The experiment's name.

    Returns:
        The first of `folder/NAME.py` and `folder/builtin/SUBJECT/NAME.py` that exists. If neither
        does, it is `folder/NAME.py`.
    """
    own_script = folder / f"{name}.py"
    builtin_scripts = [subject / f"{name}.py" for subject in sorted(folder.glob("builtin/*"))]
    for script in (own_script, *builtin_scripts):
        if script.is_file():
            return script
    return own_script


def module_name(folder: Path, name: str) -> str:
    """The name by which to import `script_path(folder, name)`."""
    script = script_path(folder, name).relative_to(folder.parent)
    return ".".join(script.with_suffix("").parts)


def _find_names() -> tuple[str, ...]:
    # The scripts are read as text, since importing one needs its optional packages.
    scripts = [*FOLDER.glob("*.py"), *FOLDER.glob("builtin/*/*.py")]
    names = {script.stem for script in scripts if b"\ndef measure(" in script.read_bytes()}
    return tuple(sorted(names))


NAMES = _find_names()
