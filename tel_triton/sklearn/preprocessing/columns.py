"""Converting a table to a float64 matrix, given how `fit` decided to read each column.

Quantities become numbers, categories become codes from 0, and missing values become NaN.
"""

import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy import ndarray
from pandas.api.types import infer_dtype

from .frames import Table
from .quantities import DATE, DURATION, read_quantity, text_unit
from .spelling import normal_form

# The code of a category that training says nothing about.
UNKNOWN = -1
# The category of the values that were too rare for one of their own, and of new values.
RARE = "(rare)"
# Up to this many distinct values, text such as "3+" or "4WD" loses little as categories.
FEW_LABELS = 32


@dataclass(frozen=True)
class Column:
    """How one column is read. Pickled estimators hold this class as `sklearn.table.Column`.

    Attributes:
        name: the column's name, for messages.
        categories: the category behind each code, or None for a column of quantities.
        unit: the quantities' unit, such as "kg", `DATE` or `DURATION`. Plain numbers have "".
        notation: how they are written as text. See `quantities`.
        quotes_text_unit: whether `unit` follows `quantities.text_unit`. Older pickles lack this,
            and there `DATE` and `DURATION` may also stand for text such as "3 times".
    """

    name: str
    categories: tuple[Hashable, ...] | None
    unit: str = ""
    notation: str = ""
    quotes_text_unit: bool = False

    def encode(self, values: ndarray) -> ndarray:
        """Converts the user's values, [rows], to numbers or codes in float64.

        Raises:
            ValueError: if they are of another kind or unit than those in `fit`.
        """
        if self.categories is None and not self.unit and are_numbers(values):
            return values.astype(float)
        indices, distinct = factorize(self.name, values)
        numbers = self._numbers(distinct) if self.categories is None else self._codes(distinct)
        # A missing value has the index -1, which finds the appended NaN.
        return np.array([*numbers, np.nan], float)[indices]

    def _numbers(self, values: Sequence[Any]) -> list[float]:
        numbers = []
        for value in values:
            quantity = read_quantity(value, self.notation)
            if quantity is None:
                raise self._wrong_unit(value)
            number, unit = quantity
            if not (unit == self.unit or np.isnan(number) or self._also_accepts(unit)):
                raise self._wrong_unit(value)
            numbers.append(number)
        return numbers

    def _also_accepts(self, unit: str) -> bool:
        """Whether a quantity in this unit, which is not the column's, means the same."""
        if not self.quotes_text_unit and unit == text_unit(self.unit):
            return True
        # A bare 12 may follow "$12" or "12 kg", but after "12%" it could as well be 0.12.
        return unit == "" and self.unit not in (DATE, DURATION, "%")

    def _wrong_unit(self, value: Any) -> ValueError:
        if self.unit in (DATE, DURATION):
            held = self.unit
        elif self.unit:
            held = f"numbers in {self.unit}"
        else:
            held = "numbers"
        return ValueError(f"column {self.name!r} held {held} in fit, got {value!r}")

    def _codes(self, values: Sequence[Any]) -> list[float]:
        if any(isinstance(value, float) and np.isinf(value) for value in values):
            raise ValueError(
                f"column {self.name!r} holds an infinite value; use NaN for a value that is missing"
            )
        exact, by_spelling = self._lookups
        codes = [
            exact[value] if value in exact else by_spelling.get(normal_form(value))
            for value in values
        ]
        if self.categories and values and all(code is None for code in codes):
            self._report_all_new(self.categories[0], values)
        fallback = exact.get(RARE, UNKNOWN)
        return [fallback if code is None else code for code in codes]

    def _report_all_new(self, known: Hashable, values: Sequence[Any]) -> None:
        """Raises or warns if a column with no known value looks like a mistake."""
        exact, by_spelling = self._lookups
        change = f"column {self.name!r} held values such as {known!r} in fit, got {values[0]!r}"
        was_text = isinstance(known, str)
        # Codes such as "007" may come back as numbers, depending on how a file is read.
        had_numbers_as_text = was_text and any(isinstance(key, float) for key in by_spelling)
        if was_text != isinstance(values[0], str) and not had_numbers_as_text:
            raise ValueError(change)
        # In a column that had rare values, new ones are to be expected.
        expected_new = FEW_LABELS if RARE in exact else 1
        if len(values) > expected_new:
            warnings.warn(
                f"{change} and no value that fit saw, so it tells these rows nothing", stacklevel=3
            )

    @cached_property
    def _lookups(self) -> tuple[dict[Hashable, float], dict[Hashable, float]]:
        """The codes by category, and by its normal form. Pickles may hold this under its name."""
        exact: dict[Hashable, float] = {}
        # Blank text is a missing value.
        by_spelling: dict[Hashable, float] = {"": np.nan}
        for code, category in enumerate(self.categories or ()):
            exact[category] = code
            by_spelling[normal_form(category)] = code
        return exact, by_spelling


def to_matrix(table: Table, columns: Sequence[Column]) -> ndarray:
    """Converts a table to [rows, columns] in float64. It may share the table's memory.

    Raises:
        ValueError: if a value is infinite, or cannot be read as its column was in `fit`.
    """
    is_numeric_array = isinstance(table.columns, ndarray) and table.columns.dtype.kind in "iuf"
    if is_numeric_array and not any(c.unit or c.categories is not None for c in columns):
        matrix = np.asarray(table.columns, float).T
    else:
        pairs = zip(columns, table.columns, strict=True)
        matrix = np.array([column.encode(values) for column, values in pairs]).T
    if np.isinf(matrix).any():
        row, index = np.argwhere(np.isinf(matrix))[0]
        raise ValueError(
            f"column {columns[index].name!r} holds an infinite value, at position {row}; "
            "use NaN for a value that is missing"
        )
    return matrix


def are_numbers(values: ndarray) -> bool:
    """Returns whether all values are plain integers or floats."""
    if values.dtype == object:
        return infer_dtype(values, skipna=False) in ("floating", "integer", "mixed-integer-float")
    return values.dtype.kind in "iuf"


def factorize(name: str, values: ndarray) -> tuple[ndarray, list[Any]]:
    """Returns each row's index into the distinct values, or -1 if missing, and those values."""
    try:
        indices, distinct = pd.factorize(values)
    except TypeError:
        unhashable = next(value for value in values if not isinstance(value, Hashable))
        raise unsupported_value(name, unhashable) from None
    # `tolist` would turn dates and durations in nanoseconds into integers.
    is_temporal = distinct.dtype.kind in "mM"
    return indices, list(distinct) if is_temporal else distinct.tolist()


def unsupported_value(name: str, value: Any) -> TypeError:
    """Returns the error for a value that the named column cannot hold."""
    return TypeError(
        f"column {name!r} holds {type(value).__name__}, but each value of the argument must be "
        "a string, a boolean, a date or a number"
    )
