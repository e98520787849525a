"""`Run`, which an experiment's `measure(run)` uses to run its trials.

A *trial* is one seeded measurement. It is the unit that the journal stores, and that a resumed run
skips. A *task* is a chain of trials that must run in order, such as the rounds of one search. It
is the unit that is given to a process.
"""

import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import partial
from importlib import import_module
from itertools import product
from pathlib import Path
from typing import Any
from uuid import uuid4

import pandas as pd
import torch
from joblib import Parallel, delayed
from tqdm import tqdm

from tel_triton.bench import results
from tel_triton.bench.cli import files
from tel_triton.bench.cli.errors import CommandError
from tel_triton.bench.environment import describe
from tel_triton.bench.results import Row
from tel_triton.bench.user_data.table import UserTable
from tel_triton.datasets import FILES

from . import FOLDER, ONE_THREAD_TIMINGS, data, script_path
from .budgets import Budget
from .fingerprint import fingerprint
from .journal import FILE_NAME as JOURNAL_NAME
from .journal import Journal
from .text import Text

Results = Iterator[Row]
Trial = Callable[..., Row | Iterable[Row]]
Task = Callable[..., Iterable[Row]]

# The results of a script that imports one of these, however indirectly, record its version.
VERSIONED_LIBRARIES = ("numpy", "sklearn", "optuna", "xgboost", "catboost")


class Run:
    """One run of one experiment.

    Args:
        name: The experiment's name, which is that of its script and of its results file.
        budget: How much work to do.
        device: Where PyTorch models run.
        out: The folder of the results file and the journal.
        jobs: The number of processes. If there are several, each has one thread.
        user_table: The table of `--dataset`, whose key the budget holds.
        text: The text of `--text`.

    Attributes:
        reused_trials: How many results have come from the journal so far.

    Example:
        >>> def trial(device, depth, seed):
        ...     return {"leaves": 2**depth}
        >>> run = Run("leaves", BUDGETS["smoke"], torch.device("cpu"), Path("out"))
        >>> file = run.save(run.sweep(trial, depth=(2, 4), seed=range(3)))
    """

    def __init__(
        self,
        name: str,
        budget: Budget,
        device: torch.device,
        out: Path,
        jobs: int = 1,
        user_table: UserTable | None = None,
        text: Text | None = None,
    ) -> None:
        self.name = name
        self.budget = budget
        self.device = device
        self.out = out
        self.jobs = jobs
        self.user_table = user_table
        self.text = text
        self.reused_trials = 0
        self._register_table()
        has_one_thread = jobs > 1 or name in ONE_THREAD_TIMINGS
        self._threads = 1 if has_one_thread else torch.get_num_threads()

        # Read the code at the start, when it is imported. A later edit is not the code that runs.
        script = script_path(FOLDER, name)
        code = fingerprint(script)

        # The environment is what each row records. A CPU's name includes its number of threads.
        with _thread_limit(self._threads):
            self._environment = describe(device) | _library_versions(code.imports)

        # The identity is what must match for a trial to be reused. "source_hash" and "commit"
        # change with edits that no trial depends on, so the script's fingerprint stands in.
        self._identity = dict(self._environment)
        del self._identity["source_hash"]
        if script.is_file():
            self._identity["commit"] = code.digest
        else:
            # Code in a notebook can change unseen, so no other run may reuse its trials.
            self._identity["commit"] = uuid4().hex

    def sweep(self, trial: Trial, **settings: Any) -> Results:
        """Run a trial for every combination of the settings.

        Args:
            trial: Called as `trial(device, **combination)`, under the rules of `once`.
            **settings: A tuple, list or range holds values to try. Any other value is fixed.

        Returns:
            A row for each combination. The last setting varies fastest.
        """

        def task(run: Run, *values: Any) -> Results:
            combination = dict(zip(settings, values, strict=True))
            yield run.once(partial(trial, run.device, **combination), **combination)

        axes = [_values_to_try(setting) for setting in settings.values()]
        return self.each(task, *axes)

    def each(self, task: Task, *axes: Iterable[Any]) -> Results:
        """Run a task for every combination of values, in `jobs` processes.

        Args:
            task: Called as `task(run, *values)`. It runs its trials through `run.once`, so each is
                stored as soon as it finishes.
            *axes: The values to try for each of the task's further arguments.

        Yields:
            The tasks' rows, in the order of the combinations.
        """
        combinations = list(product(*axes))
        calls = (delayed(_run_task)(task, self, values) for values in combinations)
        outcomes = Parallel(self.jobs, return_as="generator")(calls)
        for rows, reused_trials in tqdm(outcomes, desc=self.name, total=len(combinations)):
            self.reused_trials += reused_trials
            yield from rows

    def grid(self, *axes: Iterable[Any]) -> Iterable[tuple[Any, ...]]:
        """Every combination of the axes' values, with a progress bar, for a loop in one process."""
        return tqdm(list(product(*axes)), desc=self.name)

    def once(self, trial: Trial, *, seed: int = 0, **settings: Any) -> Row:
        """Run a trial, unless it has finished before with this device, code, data and settings.

        Args:
            trial: Called without arguments. It returns a row, or yields several.
            seed: Seeds PyTorch before the call.
            **settings: What tells this trial from the others. They must include whatever the trial
                takes from the budget, since the journal does not see the budget.

        Returns:
            The settings, the measurements, "cpu_seconds" and the environment, as JSON's types.
            If the trial yields several rows, each measurement is a list.

        Raises:
            CommandError: A setting or a measurement is named like a column that the run adds.
        """
        self._check_names(settings, "setting")
        settings["seed"] = seed
        key = self._journal_key(settings)
        result = self._journal.find(key)
        if result is None:
            result = _to_json(self._measure(trial, settings))
            self._journal.store(key, result)
        else:
            self.reused_trials += 1
        return json.loads(result)

    def check_files(self) -> None:
        """Raise a `CommandError` now, if the results file or the journal would raise one later."""
        files.check_folder(self.out, [self._results_file.name, JOURNAL_NAME])
        self._journal.check_file()

    def check_trials(self) -> None:
        """Raise a `CommandError` if one of this experiment's finished trials is damaged."""
        self._journal.check_trials()

    def forget(self) -> None:
        """Delete this experiment's finished trials, so that they run again."""
        self._journal.clear()

    def save(self, rows: Iterable[Row]) -> Path:
        """Write the results file, once all the rows are in.

        Args:
            rows: A row that holds lists becomes a line for each of their items.

        Returns:
            The file, `out/NAME.csv`.
        """
        lines: list[Row] = []
        for row in rows:
            if any(isinstance(value, list) for value in row.values()):
                lines.extend(pd.DataFrame(row).to_dict("records"))
            else:
                lines.append(row)
        if self.user_table:
            # The journal holds only the table's key, since the file may since have been renamed.
            lines = [line | self.user_table.result_columns for line in lines]
        results.write(self._results_file, lines, self.device)
        return self._results_file

    @property
    def _results_file(self) -> Path:
        return self.out / f"{self.name}.csv"

    @property
    def _journal(self) -> Journal:
        return Journal(self.out, self.name)

    def _register_table(self) -> None:
        if self.user_table:
            data.register(self.user_table)

    def _check_names(self, row: Row, kind: str) -> None:
        """Two columns of one name would leave only one of them in the results."""
        # A trial that runs elsewhere than on the run's device may say so.
        reserved = {"budget", "cpu_seconds", *self._environment} - {"device"}
        for name in row:
            if name in reserved:
                raise CommandError(
                    f"{self.name} has a {kind} named {name!r}, which is a column that the run "
                    "adds to its results; give it another name"
                )

    def _journal_key(self, settings: Row) -> str:
        dataset = settings.get("dataset")
        data_checksums = list(FILES.sha256.filter(like=f"{dataset}/"))
        return _to_json([settings, self._identity, data_checksums], sort_keys=True)

    def _measure(self, trial: Trial, settings: Row) -> Row:
        torch.manual_seed(settings["seed"])
        start = _cpu_seconds()
        with _thread_limit(self._threads):
            measured = trial()
            if not isinstance(measured, dict):
                measured = pd.DataFrame(measured).to_dict("list")

        self._check_names(measured, "measurement")

        row = settings | measured
        row["cpu_seconds"] = _cpu_seconds() - start
        for column, value in self._environment.items():
            row.setdefault(column, value)
        return row


def _run_task(task: Task, run: Run, values: tuple[Any, ...]) -> tuple[list[Row], int]:
    """A task's rows, and how many trials it reused."""
    # Another process cannot add to the run's count, so every task counts on a copy.
    run = copy(run)
    run.reused_trials = 0
    # This may be a new process, which has not read the file.
    run._register_table()
    rows = list(task(run, *values))
    return rows, run.reused_trials


def _values_to_try(setting: Any) -> Iterable[Any]:
    return setting if isinstance(setting, tuple | list | range) else [setting]


def _library_versions(imports: set[str]) -> dict[str, str]:
    imported = [library for library in VERSIONED_LIBRARIES if library in imports]
    return {library: import_module(library).__version__ for library in imported}


@contextmanager
def _thread_limit(threads: int) -> Iterator[None]:
    previous = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


def _cpu_seconds() -> float:
    """The processor time of this process and of its finished children."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def _to_json(value: Any, sort_keys: bool = False) -> str:
    """JSON, in which NumPy's and PyTorch's arrays and scalars become lists and numbers."""
    return json.dumps(value, sort_keys=sort_keys, default=lambda array: array.tolist())
