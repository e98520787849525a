"""Converting a table to a float64 matrix, given how `fit` decided to read each column.

Quantities become numbers, categories become codes from 0, and missing values become NaN.
"""

import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from math import isnan
from typing import Any

import numpy as np
import pandas as pd
from numpy import ndarray
from pandas.api.types import infer_dtype

from .categories import CategoryIndex, plain_value
from .dates import read_date, read_duration
from .frames import Table
from .quantities import DATE, DURATION, read_number, text_unit
from .spelling import normal_form
from .thousands import NUMBERS_NEED_CHECK, POINT_FOR_THOUSANDS, find_doubtful_value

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
        points: what its text showed about points in numbers. See `thousands`.
        keeps_labels_apart: whether a `CategoryIndex` finds its categories. Older pickles lack
            this, and were trained with every value under the last category of its `normal_form`.
    """

    name: str
    categories: tuple[Hashable, ...] | None
    unit: str = ""
    notation: str = ""
    quotes_text_unit: bool = False
    points: str = ""
    keeps_labels_apart: bool = False

    def __getstate__(self) -> dict[str, Any]:
        # The cached lookups are no part of the stored format.
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def encode(self, values: ndarray, has_integer_dtype: bool = False) -> ndarray:
        """Converts the user's values, [rows], to numbers or codes in float64.

        Args:
            values: one column of a `Table`.
            has_integer_dtype: whether they were integers in the user's frame.

        Raises:
            ValueError: if they are of another kind or unit than those in `fit`, or could be read
                in two ways.
        """
        if self.categories is None and not self.unit and are_numbers(values):
            if self.points in NUMBERS_NEED_CHECK:
                self._check_points(values, has_integer_dtype)
            return values.astype(float)
        indices, distinct = factorize(self.name, values)
        if self.categories is None:
            encoded = [self._number(value) for value in distinct]
        else:
            encoded = self._codes(distinct)
        if self.points:
            self._check_points(distinct, has_integer_dtype)
        # A missing value has the index -1, which finds the appended NaN.
        return np.array([*encoded, np.nan], float)[indices]

    def _number(self, value: Any) -> float:
        if self.unit in (DATE, DURATION):
            read = read_date if self.unit == DATE else read_duration
            number = read(value, self.notation)
            if number is not None:
                return number
        quantity = read_number(value, self.notation)
        if quantity is None:
            raise self._wrong_unit(value)
        number, unit = quantity
        if not (unit == self.unit or isnan(number) or self._also_accepts(unit)):
            raise self._wrong_unit(value)
        return number

    def _check_points(self, values: Sequence[Any] | ndarray, has_integer_dtype: bool) -> None:
        # A reader of files makes a float of "850.000", and never an integer.
        if has_integer_dtype and self.points == POINT_FOR_THOUSANDS:
            return
        value = find_doubtful_value(values, self.points)
        if value is None:
            return
        if self.points == POINT_FOR_THOUSANDS:
            raise ValueError(
                f"column {self.name!r} has points between thousands in the text that fit saw, so "
                f"the float {value!r} may be a misread '{value:.3f}'; keep the column as text, "
                f"with {self._as_text}, or convert it to numbers before fit too"
            )
        raise ValueError(
            f"column {self.name!r} got {value!r}, but the text that fit saw does not show whether "
            "a point is for decimals or thousands; convert the column to numbers before fit too, "
            "as read_csv does with thousands= and decimal="
        )

    @property
    def _as_text(self) -> str:
        return f"read_csv(..., dtype={{{self.name!r}: str}})"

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
        return ValueError(
            f"column {self.name!r} held {held} in fit, got {value!r}; "
            "write it as in fit, or use NaN for a value that is missing"
        )

    def _codes(self, values: Sequence[Any]) -> list[float]:
        if any(isinstance(value, float) and np.isinf(value) for value in values):
            raise ValueError(
                f"column {self.name!r} holds an infinite value; use NaN for a value that is missing"
            )
        exact = self._code_by_category
        codes = [exact[value] if value in exact else self._respelled(value) for value in values]
        if self.categories and values and all(code is None for code in codes):
            self._report_all_new(self.categories[0], values)
        fallback = exact.get(RARE, UNKNOWN)
        return [fallback if code is None else code for code in codes]

    def _respelled(self, value: Any) -> float | None:
        """The code of a value that equals no category, NaN if it is blank, or None if it is new."""
        if not self.keeps_labels_apart:
            return self._code_by_normal_form.get(normal_form(value))
        value = plain_value(value)
        if isinstance(value, str) and not value.strip():
            return np.nan
        if not self.categories:
            return None
        codes = self._index.find(value)
        if len(codes) == 1:
            return codes[0]
        if codes or self._index.has_lost_digits(value):
            labels = " or ".join(repr(self._index.categories[code]) for code in codes)
            raise ValueError(
                f"column {self.name!r} got the number {value!r}, which may stand for "
                f"{labels or 'several long codes'}; keep the column as text, with {self._as_text}"
            )
        return None

    def _report_all_new(self, known: Hashable, values: Sequence[Any]) -> None:
        """Raises or warns if a column with no known value looks like a mistake."""
        change = f"column {self.name!r} held values such as {known!r} in fit, got {values[0]!r}"
        was_text = isinstance(known, str)
        # Codes such as "007" may come back as numbers, depending on how a file is read.
        had_numbers_as_text = was_text and self._has_numbers
        first = plain_value(values[0]) if self.keeps_labels_apart else values[0]
        if was_text != isinstance(first, str) and not had_numbers_as_text:
            raise ValueError(change)
        # In a column that had rare values, new ones are to be expected.
        expected_new = FEW_LABELS if RARE in self._code_by_category else 1
        if len(values) > expected_new:
            warnings.warn(
                f"{change} and no value that fit saw, so it tells these rows nothing", stacklevel=3
            )

    @cached_property
    def _index(self) -> CategoryIndex:
        return CategoryIndex(self.categories or ())

    @cached_property
    def _code_by_category(self) -> dict[Hashable, float]:
        return {category: code for code, category in enumerate(self.categories or ())}

    @cached_property
    def _code_by_normal_form(self) -> dict[Hashable, float]:
        # Blank text is a missing value.
        codes: dict[Hashable, float] = {"": np.nan}
        for code, category in enumerate(self.categories or ()):
            codes[normal_form(category)] = code
        return codes

    @cached_property
    def _has_numbers(self) -> bool:
        return any(isinstance(normal_form(value), float) for value in self.categories or ())


def to_matrix(table: Table, columns: Sequence[Column]) -> ndarray:
    """Converts a table to [rows, columns] in float64. It may share the table's memory.

    Raises:
        ValueError: if a value is infinite, or cannot be read as its column was in `fit`.
    """
    is_numeric_array = isinstance(table.columns, ndarray) and table.columns.dtype.kind in "iuf"
    needs_reading = (
        column.unit or column.categories is not None or column.points in NUMBERS_NEED_CHECK
        for column in columns
    )
    if is_numeric_array and not any(needs_reading):
        matrix = np.asarray(table.columns, float).T
    else:
        encoded = []
        for index, (column, values) in enumerate(zip(columns, table.columns, strict=True)):
            # Only the check of points needs the dtype, which takes a while to look up.
            has_integer_dtype = bool(column.points) and table.is_integer(index)
            encoded.append(column.encode(values, has_integer_dtype))
        matrix = np.array(encoded).T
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
