"""Reading the column to predict, as classes or as numbers."""

import math
import re

import numpy as np
import pandas as pd

from ...sklearn.preprocessing.column_types import MOSTLY_SINGLETONS
from ...sklearn.preprocessing.columns import FEW_LABELS
from .values import plain_numbers, read_values

# Among labels, these are how programs write a missing value. "None" and "-" are often classes.
MISSING_LABEL = re.compile(r"\?|#?n/?a|<na>|nan|null|\\n|#\S+[!?]", re.IGNORECASE)
# A spreadsheet adds up its numbers before it rounds them for the file.
TOTAL_TOLERANCE = 0.005


def read_target(
    cells: pd.Series, task: str | None, decimal: str | None
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Read the target.

    Args:
        cells: Its text, under its name, and indexed by the rows' numbers.
        task: "classification" or "regression". With None, labels are classes, and so are two
            numbers, or a few whole numbers that repeat.
        decimal: As for `read_values`.

    Returns:
        y [rows], as int64 class indices or as float64 numbers. Then the classes' names, if any.

    Raises:
        ValueError: A row has no target, or the column cannot be predicted as that task.
    """
    name = f"the target {cells.name!r}"
    values, _ = read_values(cells, decimal)
    has_labels = isinstance(values.dtype, pd.CategoricalDtype)
    if has_labels and task == "regression":
        # Text such as "07", or "3.10" beside "3.1", is labels until the user says otherwise.
        values = plain_numbers(cells, decimal or "")
        if values is None:
            raise ValueError(f"--task regression needs numbers, and {name} holds labels")
        has_labels = False
    _check_complete(name, values.isna(), "delete such rows, or fill them in")
    if has_labels and task != "classification":
        is_marked = values.astype(str).str.fullmatch(MISSING_LABEL)
        advice = "delete such rows, or add --task classification if that text names a class"
        _check_complete(name, is_marked, advice)
    if not has_labels:
        _refuse_total(name, values)

    distinct, first_rows, y, counts = np.unique(
        values.to_numpy(), return_index=True, return_inverse=True, return_counts=True
    )
    if len(distinct) < 2:
        raise ValueError(f"{name} is {cells.iloc[0]!r} in every row, so there is nothing to learn")
    values_repeat = np.sum(counts == 1) <= MOSTLY_SINGLETONS * len(y)

    if task is None and not has_labels:
        are_codes = len(distinct) <= FEW_LABELS and (distinct % 1 == 0).all() and values_repeat
        task = "classification" if are_codes or len(distinct) == 2 else "regression"
    if task == "regression":
        return values.to_numpy(float), ()
    if not values_repeat:
        raise ValueError(f"most values of {name} occur only once, so they cannot be classes")
    if has_labels and task is None:
        _refuse_near_spellings(name, distinct)
    names = distinct if has_labels else cells.iloc[first_rows]
    return y.astype(np.int64), tuple(map(str, names))


def _refuse_total(name: str, values: pd.Series) -> None:
    """A row of totals may have any label, or none. As a target it would outweigh all the others."""
    *others, last = values
    stands_out = abs(last) > 2 * max(map(abs, others))
    if stands_out and math.isclose(last, sum(others), rel_tol=TOTAL_TOLERANCE):
        raise ValueError(f"row {values.index[-1]} holds the total of {name}; delete it")


def _refuse_near_spellings(name: str, labels: np.ndarray) -> None:
    """A slip such as "ill." for "ill", or "1.0" for "1", would silently add a class."""
    first_spelling: dict[str, str] = {}
    for label in labels:
        key = re.sub(r"(\.0|[.,;]*)$", "", label.casefold())
        first = first_spelling.setdefault(key, label)
        if first != label:
            raise ValueError(
                f"{name} holds both {first!r} and {label!r}; write them alike, "
                "or add --task classification if they are two classes"
            )


def _check_complete(name: str, is_missing: pd.Series, advice: str) -> None:
    if is_missing.any():
        raise ValueError(
            f"{name} is missing in {is_missing.sum()} of {len(is_missing)} rows, "
            f"first in row {is_missing.idxmax()}; {advice}"
        )
