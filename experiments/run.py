"""One experiment's run: its budget and device, the journal of its finished trials, and its results file."""

import json
import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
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
from tel_triton.bench.environment import describe
from tel_triton.bench.results import Row
from tel_triton.datasets import FILES

from . import FOLDER
from .budgets import Budget
from .fingerprint import fingerprint

JOURNAL = "trials.sqlite"
LIBRARIES = (
    "numpy",
    "sklearn",
    "optuna",
    "xgboost",
    "catboost",
)  # versioned where the script imports them
Results = Iterator[Row]
Trial = Callable[..., Row | Iterable[Row]]


class Run:
    def __init__(
        self, name: str, budget: Budget, device: torch.device, out: Path, jobs: int = 1
    ) -> None:
        self.name, self.budget, self.device, self.out, self.jobs = name, budget, device, out, jobs
        self._threads = torch.get_num_threads() if jobs == 1 else 1
        self.reused_trials = 0
        # The code is read now, as it is imported: an edit made during the run is not the code that runs.
        code = fingerprint(script := FOLDER / f"{name}.py")
        versions = {
            library: import_module(library).__version__
            for library in LIBRARIES
            if library in code.imports
        }
        with _limited_to(self._threads):
            self._environment = describe(device) | versions
        # Code that is in no script, as in a notebook, may have changed unseen, so no other run takes its trials.
        self._identity = self._environment | {
            "commit": code.digest if script.is_file() else uuid4().hex
        }
        del self._identity[
            "source"
        ]  # it changes with any edit to the package, even one that no trial depends on

    def sweep(self, trial: Trial, **settings: Any) -> Results:
        """Run `trial(device, **settings)` once for every combination. A tuple, list or range holds values to try."""
        axes = (
            value if isinstance(value, tuple | list | range) else [value]
            for value in settings.values()
        )

        def task(run: Run, *values: Any) -> Results:
            chosen = dict(zip(settings, values, strict=True))
            yield run.once(partial(trial, run.device, **chosen), **chosen)

        return self.each(task, *axes)

    def each(self, task: Callable[..., Iterable[Row]], *axes: Iterable[Any]) -> Results:
        """The rows of `task(run, *values)` for every combination, in order, from `jobs` processes.

        A task journals its own trials with `run.once`, so none that has finished waits for another to be stored.
        """
        combinations = list(product(*axes))
        tasks = (delayed(_work)(task, self, values) for values in combinations)
        for rows, reused in tqdm(
            Parallel(self.jobs, return_as="generator")(tasks), self.name, len(combinations)
        ):
            self.reused_trials += reused
            yield from rows

    def grid(self, *axes: Iterable[Any]) -> Iterable[tuple[Any, ...]]:
        """Every combination, under a progress bar, for a loop in this process."""
        return tqdm(list(product(*axes)), desc=self.name)

    def once(self, trial: Trial, *, seed: int = 0, **settings: Any) -> Row:
        """The settings, what `trial()` measures, and where. Several rows from it become one, of lists.

        A trial that finished with these settings, on this device, code and data, is not run again. So whatever
        it takes from the budget must be among the settings.
        """
        settings["seed"] = seed
        checksums = list(FILES.sha256.filter(like=f"{settings.get('dataset')}/"))
        key = _json([settings, self._identity, checksums], sort_keys=True)
        if found := self._sql(
            "SELECT result FROM trials WHERE experiment = ? AND settings = ?", key
        ):
            self.reused_trials += 1
            return json.loads(found[0][0])
        torch.manual_seed(seed)
        start = _cpu_seconds()
        with _limited_to(self._threads):
            measured = trial()
            row = settings | (
                measured if isinstance(measured, dict) else pd.DataFrame(measured).to_dict("list")
            )
        row["cpu_seconds"] = _cpu_seconds() - start
        result = _json(
            row | {name: fact for name, fact in self._environment.items() if name not in row}
        )
        self._sql("INSERT OR REPLACE INTO trials VALUES (?, ?, ?)", key, result)
        return json.loads(result)

    def forget(self) -> None:
        self._sql("DELETE FROM trials WHERE experiment = ?")

    def save(self, rows: Iterable[Row]) -> Path:
        """Write NAME.csv, once all the rows are in. A row whose values are lists becomes a line for each item."""
        lines: list[Row] = []
        for row in rows:
            has_lists = any(isinstance(value, list) for value in row.values())
            lines += pd.DataFrame(row).to_dict("records") if has_lists else [row]
        results.write(file := self.out / f"{self.name}.csv", lines, self.device)
        return file

    def _sql(self, statement: str, *values: str) -> list[Any]:
        self.out.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(self.out / JOURNAL, timeout=60)) as journal, journal:
            journal.execute(
                "CREATE TABLE IF NOT EXISTS trials(experiment, settings, result, PRIMARY KEY (experiment, settings))"
            )
            return journal.execute(statement, (self.name, *values)).fetchall()


def _work(
    task: Callable[..., Iterable[Row]], run: Run, values: tuple[Any, ...]
) -> tuple[list[Row], int]:
    """A task's rows, and how many finished trials it reused: another process cannot add to the run's count."""
    run = copy(run)
    run.reused_trials = 0
    return list(task(run, *values)), run.reused_trials


@contextmanager
def _limited_to(threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _cpu_seconds() -> float:
    return time.process_time() + os.times().children_user + os.times().children_system


_json = partial(
    json.dumps, default=lambda array: array.tolist()
)  # NumPy's and PyTorch's numbers too
