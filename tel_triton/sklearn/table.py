"""From a table's columns to a float64 matrix: quantities as numbers, categories as codes, gaps as NaN."""

import re
import warnings
from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd
from numpy import ndarray
from pandas.api.types import infer_dtype

from .frames import Table, positions
from .quantities import (
    DATE,
    DURATION,
    find_format,
    look_like_quantities,
    mark_in_doubt,
    read_quantity,
)

UNKNOWN = -1  # the code of a category that training says nothing about
RARE = (
    "(rare)"  # the category of the values that are too rare for one of their own, and of new ones
)
MOST_CATEGORIES = 2**16  # each is stored with the model
FEW_LABELS = 32  # up to here, text such as "3+" or "4WD" loses little by being read as categories


@dataclass(frozen=True)
class Column:
    name: str
    categories: tuple[Hashable, ...] | None  # None for quantities
    unit: str = ""
    notation: str = ""

    def encode(self, values: ndarray) -> ndarray:
        if self.categories is None and not self.unit and _are_numbers(values):
            return values.astype(float)
        codes, distinct = _factorize(self.name, values)
        numbers = (
            map(self._quantity, distinct) if self.categories is None else self._codes(distinct)
        )
        return np.array([*numbers, np.nan], float)[codes]

    def _quantity(self, value: Any) -> float:
        number, unit = read_quantity(value, self.notation) or (0.0, None)
        # A bare 12 may follow "$12" or "12 kg", but after "12%" it could as well be 0.12.
        if (
            unit == self.unit
            or np.isnan(number)
            or (unit == "" and self.unit not in (DATE, DURATION, "%"))
        ):
            return number
        held = (
            self.unit
            if self.unit in (DATE, DURATION)
            else "numbers" + f" in {self.unit}" * bool(self.unit)
        )
        raise ValueError(f"column {self.name!r} held {held} in fit, got {value!r}")

    def _codes(self, values: Sequence[Any]) -> list[float]:
        if any(isinstance(value, float) and np.isinf(value) for value in values):
            raise ValueError(
                f"column {self.name!r} holds an infinite value; use NaN for a value that is missing"
            )
        exact, spelt = self._lookups
        codes = [
            exact[value] if value in exact else spelt.get(_spelling(value)) for value in values
        ]
        if self.categories and values and all(code is None for code in codes):
            change = f"column {self.name!r} held values such as {self.categories[0]!r} in fit, got {values[0]!r}"
            is_text = isinstance(self.categories[0], str)
            if is_text != isinstance(values[0], str) and not (
                is_text and any(isinstance(k, float) for k in spelt)
            ):
                raise ValueError(change)
            if len(values) > (FEW_LABELS if RARE in exact else 1):
                warnings.warn(
                    f"{change} and no value that fit saw, so it tells these rows nothing",
                    stacklevel=2,
                )
        return [exact.get(RARE, UNKNOWN) if code is None else code for code in codes]

    @cached_property
    def _lookups(self) -> tuple[dict[Hashable, float], dict[Hashable, float]]:
        """The codes by category, and by spelling, so that "Yes " finds "yes" and 7 finds "007"."""
        exact: dict[Hashable, float] = {
            category: code for code, category in enumerate(self.categories or ())
        }
        return exact, {"": np.nan} | {_spelling(category): code for category, code in exact.items()}


def find_columns(table: Table, is_counted: ndarray) -> list[Column]:
    """Each column's type and categories, from the rows that count."""
    names = table.names or positions(len(table.columns))
    return [
        _find_column(name, values[is_counted], index in table.categorical)
        for index, (name, values) in enumerate(zip(names, table.columns, strict=True))
    ]


def to_matrix(table: Table, columns: Sequence[Column]) -> ndarray:
    """[rows, columns]."""
    is_plain = isinstance(table.columns, ndarray) and table.columns.dtype.kind in "iuf"
    if is_plain and not any(column.unit or column.categories is not None for column in columns):
        matrix = np.asarray(table.columns, float).T
    else:
        matrix = np.array(
            [column.encode(values) for column, values in zip(columns, table.columns, strict=True)]
        ).T
    if np.isinf(matrix).any():
        row, index = np.argwhere(np.isinf(matrix))[0]
        raise ValueError(
            f"column {columns[index].name!r} holds an infinite value, at position {row}; "
            "use NaN for a value that is missing"
        )
    return matrix


def _find_column(name: str, values: ndarray, is_categorical: bool) -> Column:
    if not is_categorical and _are_numbers(values):
        return Column(name, None)
    codes, distinct = _factorize(name, values)
    counts: Counter[Any] = Counter()
    for value, count in zip(distinct, np.bincount(codes + 1)[1:].tolist(), strict=True):
        counts[value.strip() if isinstance(value, str) else value] += count
    del counts[""]
    single_share = sum(count == 1 for count in counts.values()) / max(1, counts.total())
    # Converting columns to categories is a habit, and says nothing of values that do not repeat, or of many fractions.
    has_fractions = sum(isinstance(value, float) and value % 1 > 0 for value in counts) > FEW_LABELS
    may_be_quantities = not is_categorical or single_share > 0.5 or has_fractions
    if may_be_quantities and (column := _as_quantities(name, list(counts), single_share)):
        return column
    counts = merge_spellings(counts)
    fewest = (
        5 if single_share > 0.5 else 2
    )  # among identifiers, a value that occurs twice is an accident
    kept = sorted(
        (value for value in counts if counts[value] >= fewest), key=lambda v: (-counts[v], str(v))
    )
    kept = sorted(kept[:MOST_CATEGORIES], key=str)
    if single_share > 0.5:
        outcome = (
            f"all but {len(kept)} of them are read as one category" if kept else "it is left out"
        )
        warnings.warn(
            f"most values of column {name!r} occur only once, as identifiers do, so {outcome}",
            stacklevel=5,
        )
    has_rare = bool(kept) and counts.total() - sum(counts[value] for value in kept) > 1
    return Column(name, (*kept, *[RARE] * has_rare))


def merge_spellings(counts: Counter[Any]) -> Counter[Any]:
    """A word counts under its commonest spelling. In a short code, or one with digits, case may have a meaning."""
    merged: Counter[Any] = Counter()
    commonest: dict[Hashable, str] = {}
    for value in sorted(counts, key=lambda v: (-counts[v], str(v))):
        text = str(value)  # a file that is read in chunks may give 7 in one and "7" in the next
        is_word = text.lower() == "no" or (len(text) > 2 and not re.search(r"\d", text))
        merged[commonest.setdefault(_spelling(text) if is_word else text, value)] += counts[value]
    return merged


def _as_quantities(name: str, values: list[Any], single_share: float) -> Column | None:
    """The column if its values are quantities, None if they are labels, and an error if that is in doubt."""
    texts = [value for value in values if isinstance(value, str)]
    if all(isinstance(value, (bool, np.bool_)) for value in values) or any(
        re.fullmatch(r"0\d+", t) for t in texts
    ):
        return None  # only a code keeps its leading zeros
    advice = "convert it to numbers or dates, or to a categorical dtype if these are labels"
    is_many = len(values) > FEW_LABELS or single_share > 0.2
    if found := find_format(values):
        unit, notation = found
        if unit not in ("$", "£") and (example := mark_in_doubt(texts, notation)):
            raise ValueError(
                f"column {name!r} holds {example!r}, whose mark may be for decimals or thousands; {advice}"
            )
        return (
            Column(name, None, unit, notation)
            if is_many or not unit.isalpha() or unit in (DATE, DURATION)
            else None
        )
    if odd := [
        value
        for value in values
        if not isinstance(value, (str, bytes)) and not read_quantity(value, "")
    ]:
        raise _wrong_type(name, odd[0])
    sample = [str(value) for value in values[:: -(-len(values) // 1000)]]
    strays = [text for text in sample if not isinstance(_spelling(text), float)]
    if is_many and (
        (has_few_strays := len(strays) < 0.1 * len(sample)) or look_like_quantities(sample)
    ):
        example = next((value for value in values if not read_quantity(value, "")), values[0])
        doubt = f"column {name!r} holds quantities that cannot all be read, such as {example!r}"
        if has_few_strays or single_share > 0.2:
            raise ValueError(f"{doubt}; {advice}")
        # Values that repeat still work as categories, and may be codes.
        warnings.warn(f"{doubt}, so they are categories with no order; {advice}", stacklevel=6)
    return None


def _are_numbers(values: ndarray) -> bool:
    if values.dtype == object:
        return infer_dtype(values, skipna=False) in ("floating", "integer", "mixed-integer-float")
    return values.dtype.kind in "iuf"


def _factorize(name: str, values: ndarray) -> tuple[ndarray, list[Any]]:
    """Each row's index into the distinct values, with -1 for a gap, and those values."""
    try:
        codes, distinct = pd.factorize(values)
    except TypeError:
        raise _wrong_type(
            name, next(value for value in values if not isinstance(value, Hashable))
        ) from None
    return codes, list(distinct) if distinct.dtype.kind in "mM" else distinct.tolist()


def _wrong_type(name: str, value: Any) -> TypeError:
    return TypeError(
        f"column {name!r} holds {type(value).__name__}, but each value of the argument must be "
        "a string, a boolean, a date or a number"
    )


def _spelling(value: Any) -> Hashable:
    text = " ".join(normalize("NFKC", str(value)).casefold().split())
    with suppress(ValueError):
        if abs(number := float(text)) < 2**53:  # longer codes would collide
            return number
    return text
