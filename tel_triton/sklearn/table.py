"""From the user's table to a float64 matrix: numbers as they are, categories as codes, gaps as NaN."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from numpy import ndarray
from pandas.api.types import infer_dtype
from sklearn.utils import check_array

UNKNOWN = -1  # the code of a category that training saw once or never
MOST_CATEGORIES = 256  # each takes a weight in every split
NUMBERS = ("floating", "integer", "integer-na", "mixed-integer-float", "decimal")
LABELS = ("string", "bytes", "boolean", "categorical")


@dataclass(frozen=True)
class Column:
    name: str
    categories: tuple[Hashable, ...] | None  # None for numbers

    def encode(self, values: pd.Series) -> ndarray:
        kind = _kind(self.name, values, self.categories or ())
        if kind == "empty":
            return np.full(len(values), np.nan)
        if self.categories is None:
            return self._numbers(values, kind)
        if kind in NUMBERS:
            self._numbers(values, kind)  # infinity is a mistake here too, and not a new category
        positions, present = pd.factorize(values)
        codes = {category: code for code, category in enumerate(self.categories)}
        if codes and _are_text(present) != _are_text(self.categories) and not any(v in codes for v in present):
            raise ValueError(
                f"column {self.name!r} held values such as {self.categories[0]!r} in fit, got {present[0]!r}"
            )
        return np.array([*(codes.get(value, UNKNOWN) for value in present), np.nan])[positions]

    def _numbers(self, values: pd.Series, kind: str) -> ndarray:
        if kind in LABELS and _are_text(present := values.dropna().unique()):
            raise ValueError(f"column {self.name!r} held numbers in fit, got text such as {present[0]!r}")
        if values.dtype == object:
            values = values.where(values.notna(), np.nan)
        numbers = values.to_numpy(np.float64, na_value=np.nan)
        if np.isinf(numbers).any():
            raise ValueError(
                f"column {self.name!r} holds an infinite value, at position {np.isinf(numbers).argmax()}; "
                "use NaN for a value that is missing"
            )
        return numbers


def as_frame(table: Any, estimator: Any) -> pd.DataFrame:
    if not isinstance(table, pd.DataFrame):
        if isinstance(table, (list, tuple)):  # NumPy would turn the numbers beside a string into strings
            table = np.array(table, dtype=object)
        elif np.ma.isMaskedArray(table):  # check_array would drop the mask
            table = pd.DataFrame(table).to_numpy()
        return pd.DataFrame(check_array(table, dtype=None, ensure_all_finite=False, estimator=estimator))
    if not table.size:
        raise ValueError(f"X must have at least one row and one column, got shape {table.shape}")
    if table.columns.has_duplicates:
        raise ValueError(f"X has several columns named {table.columns[table.columns.duplicated()][0]!r}")
    return table


def column_names(frame: pd.DataFrame) -> list[str]:
    return [f"x{label}" if isinstance(label, Integral) else str(label) for label in frame.columns]


def are_positions(names: Sequence[str]) -> bool:
    """Whether these are the names that an array's columns get."""
    return all(name == f"x{position}" for position, name in enumerate(names))


def find_columns(frame: pd.DataFrame, counts: ndarray) -> list[Column]:
    """Each column's type and categories. Case i stands for `counts[i]` rows."""
    columns = []
    for name, (_, values) in zip(column_names(frame), frame.items(), strict=True):
        kind = _kind(name, values)
        if kind == "string":
            _refuse_measurements(name, values)
        columns.append(Column(name, None if kind in NUMBERS else _frequent(values, counts)))
    return columns


def to_matrix(frame: pd.DataFrame, columns: Sequence[Column]) -> ndarray:
    pairs = zip(columns, frame.items(), strict=True)
    return np.stack([column.encode(values) for column, (_, values) in pairs]).T


def _kind(name: str, values: pd.Series, categories: Sequence[Hashable] = ()) -> str:
    if values.dtype == object:  # pandas has several marks for a gap, and infer_dtype does not skip them all
        values = values.dropna()
    kind = "empty" if values.isna().all() else infer_dtype(values)
    if kind not in (*NUMBERS, *LABELS, "empty"):
        types = {type(value).__name__ for value in values.dropna()}
        if types <= {type(category).__name__ for category in categories}:
            return "categorical"  # a row on its own has lost the dtype that marked, say, intervals as categories
        raise TypeError(
            f"column {name!r} holds {' and '.join(sorted(types))}, but each column of the argument must be "
            "all strings, all booleans or all numbers"
        )
    return kind


def _frequent(values: pd.Series, counts: ndarray) -> tuple[Hashable, ...]:
    positions, present = pd.factorize(values)
    totals = np.bincount(positions + 1, counts, len(present) + 1)[1:]
    repeated = [(total, value) for total, value in zip(totals, present.tolist(), strict=True) if total > 1]
    repeated.sort(key=lambda pair: (-pair[0], str(pair[1])))
    return tuple(sorted((value for _, value in repeated[:MOST_CATEGORIES]), key=str))


def _refuse_measurements(name: str, values: pd.Series) -> None:
    """One "<0.1" makes read_csv take a whole column for text. As categories, its order would be lost."""
    present = pd.Series(values.dropna().unique()[:1000])
    numbers = pd.to_numeric(present, errors="coerce").astype(float)
    if len(present) > 32 and numbers.notna().mean() > 0.9 and (numbers % 1 > 0).any():
        raise ValueError(
            f"column {name!r} holds numbers as text, such as {present[numbers.notna()].iloc[0]!r}; "
            "convert it with pandas.to_numeric, or with astype('category') if they are codes"
        )


def _are_text(values: Any) -> bool:
    return all(isinstance(value, (str, bytes)) for value in values)
