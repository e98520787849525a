"""One experiment's run: its budget and device, its finished trials and its results file."""

import json
import sqlite3
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from tqdm import tqdm

from tel_triton.bench.environment import describe

from .budgets import Budget

Row = dict[str, Any]
JOURNAL = "trials.sqlite"


@dataclass(frozen=True)
class Run:
    name: str
    budget: Budget
    device: torch.device
    out: Path

    def grid(self, *axes: Iterable[Any]) -> Iterable[tuple[Any, ...]]:
        """Every combination, under a progress bar."""
        return tqdm(list(product(*axes)), desc=self.name)

    def once(self, work: Callable[[], Row], *, seed: int = 0, **settings: Any) -> Row:
        """The settings, what `work` measures, and where. A trial that finished before is not run again.

        The settings identify the trial, so they must hold everything that its result depends on.
        """
        settings["seed"] = seed
        key = json.dumps(settings, sort_keys=True)
        if found := self._sql("SELECT result FROM trials WHERE experiment = ? AND settings = ?", key):
            return json.loads(found[0][0])
        environment = describe(self.device)
        torch.manual_seed(seed)
        start = time.process_time()
        row = settings | work() | {"cpu_seconds": time.process_time() - start} | environment
        self._sql("INSERT OR REPLACE INTO trials VALUES (?, ?, ?)", key, json.dumps(row))
        return row

    def count_finished(self) -> int:
        return self._sql("SELECT count(*) FROM trials WHERE experiment = ?")[0][0]

    def forget(self) -> None:
        self._sql("DELETE FROM trials WHERE experiment = ?")

    def save(self, rows: Iterable[Row]) -> Path:
        """Write NAME.csv, whole or not at all. A row whose values are lists becomes one line per item."""
        table = pd.DataFrame(rows)
        if lists := [column for column in table if isinstance(table[column][0], list)]:
            table = table.explode(lists)
        file, partial = self.out / f"{self.name}.csv", self.out / f"{self.name}.csv.partial"
        table.infer_objects().to_csv(partial, index=False, float_format="%.7g")
        return partial.replace(file)

    def _sql(self, statement: str, *values: str) -> list[Any]:
        self.out.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(self.out / JOURNAL, timeout=60)) as journal, journal:
            journal.execute(
                "CREATE TABLE IF NOT EXISTS trials(experiment, settings, result, PRIMARY KEY (experiment, settings))"
            )
            return journal.execute(statement, (self.name, *values)).fetchall()
