"""Running the experiments on a user's file, in place of the public tables.

A script takes a file if it sets `TARGETS` to the kinds of target that it can learn, such as
`CLASSES` from `tel_triton.bench.user_data.table`, and loads the budget's tables through `data`.
"""

from dataclasses import replace
from math import ceil
from types import ModuleType

import numpy as np

from tel_triton.bench.cli.errors import CommandError
from tel_triton.bench.user_data.table import CLASSES, UserTable

from . import data
from .budgets import Budget

# An AUC needs every class among the test rows, and in each of five folds of the others.
MIN_CLASS_ROWS = 10


def refusal(name: str, script: ModuleType, table: UserTable) -> str | None:
    """Why the experiment cannot run on this table, or None if it can."""
    targets = getattr(script, "TARGETS", ())
    if not targets:
        return f"{name} has its own data, and takes no --dataset"
    if table.kind not in targets:
        wanted = "classes" if targets == CLASSES else " or ".join(targets)
        return f"{name} needs a target of {wanted}, and {table.target!r} holds {table.kind}"
    return None


def check_classes(table: UserTable) -> None:
    """Raise a `CommandError` if some class is too rare to be scored."""
    if not table.class_names:
        return
    counts = np.bincount(table.examples.y)
    if counts.min() < MIN_CLASS_ROWS:
        raise CommandError(
            f"{table.name}: each class needs {MIN_CLASS_ROWS} rows, and "
            f"{table.class_names[counts.argmin()]!r} of the target {table.target!r} has "
            f"{counts.min()}; merge or delete the rare classes, or add --task regression if the "
            "target is a quantity"
        )


def budget_for(table: UserTable, budget: Budget) -> Budget:
    """The budget, with this table in place of all others."""
    key = data.key_of(table)
    classification = (key,) if table.class_names else ()
    return replace(
        budget,
        own_table=key,
        datasets=classification,
        compactness_datasets=classification,
        matched_seeds=((key, budget.matched_seeds[0][1]),),
        sparse_datasets=classification,
        timing_datasets=classification,
        advice_datasets=classification,
        regression_datasets=() if table.class_names else (key,),
        synthetic_tables=(),
        max_rows=_keeping_classes(table, budget.max_rows),
        catboost_rows=_keeping_classes(table, budget.catboost_rows),
    )


def _keeping_classes(table: UserTable, max_rows: int | None) -> int | None:
    """The limit on rows, raised until a stratified sample has enough of the rarest class."""
    if max_rows is None or not table.class_names:
        return max_rows
    y = table.examples.y
    return max(max_rows, ceil(MIN_CLASS_ROWS * len(y) / np.bincount(y).min()))
