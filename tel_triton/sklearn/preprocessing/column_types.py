"""Deciding, in `fit`, whether each column holds quantities or categories, and which.

A numeric or categorical dtype settles it. Only text and other objects are looked into.

Several decisions use a column's *singleton share*: the fraction of its rows whose value occurs
only once. It is high for measurements and identifiers, and low for labels.
"""

import re
import warnings
from collections import Counter
from math import ceil
from typing import Any

import numpy as np
from numpy import ndarray

from .categories import plain_value
from .columns import FEW_LABELS, RARE, Column, are_numbers, factorize, unsupported_value
from .dates import read_date, read_duration
from .frames import Table, default_names
from .quantities import (
    DATE,
    DURATION,
    find_equal_numbers,
    find_format,
    is_missing_mark,
    look_like_quantities,
    read_number,
)
from .spelling import commonest_first, merge_spellings, normal_form
from .thousands import find_ambiguous_number, find_use_of_points

# Each category is stored with the model.
MAX_CATEGORIES = 2**16
# Above these singleton shares, most values do not repeat, and many values do not.
MOSTLY_SINGLETONS = 0.5
MANY_SINGLETONS = 0.2
# The rows that a value needs to be a category. Among identifiers, a few repeats are an accident.
MIN_CATEGORY_ROWS = 2
MIN_IDENTIFIER_ROWS = 5
# Whether unreadable values look like quantities is judged on up to this many of them.
SAMPLED_VALUES = 1000
# If a smaller share of them is not numbers, the column is numbers with a few stray values.
MAX_STRAY_SHARE = 0.1

ADVICE = (
    "convert it to numbers or dates, as pandas does with read_csv(thousands=, decimal=) or "
    "to_datetime(format=), or give it a categorical dtype if these are labels"
)


def infer_columns(table: Table, is_counted: ndarray) -> list[Column]:
    """Decides how to read each column. Warnings point at the caller of `fit`, which calls this.

    Args:
        table: the training rows.
        is_counted: [rows], true for those that have a weight. The others are ignored.

    Returns:
        A `Column` for each of the table's.

    Raises:
        ValueError: if a column seems to hold quantities, but cannot be read with certainty.
    """
    names = table.names or default_names(len(table.columns))
    columns = []
    for index, (name, values) in enumerate(zip(names, table.columns, strict=True)):
        columns.append(_infer_column(name, values[is_counted], table.is_categorical(index)))
    return columns


def _infer_column(name: str, values: ndarray, has_categorical_dtype: bool) -> Column:
    if not has_categorical_dtype and are_numbers(values):
        return Column(name, None)
    counts = _count_values(name, values)
    singletons = sum(1 for count in counts.values() if count == 1)
    singleton_share = singletons / max(1, counts.total())

    if not has_categorical_dtype:
        column = _as_quantities(name, list(counts), singleton_share)
        if column is not None:
            return column
    return _as_categories(name, counts, singleton_share, has_categorical_dtype)


def _count_values(name: str, values: ndarray) -> Counter[Any]:
    """Counts the values that are present, without the spaces around text."""
    indices, distinct = factorize(name, values)
    rows_by_value = np.bincount(indices[indices >= 0]).tolist()
    counts: Counter[Any] = Counter()
    for value, rows in zip(distinct, rows_by_value, strict=True):
        key = value.strip() if isinstance(value, str) else value
        counts[key] += rows
    del counts[""]
    return counts


def _as_categories(
    name: str, value_counts: Counter[Any], singleton_share: float, has_categorical_dtype: bool
) -> Column:
    counts: Counter[Any] = Counter()
    for value, rows in value_counts.items():
        counts[plain_value(value)] += rows
    # The categories of a dtype are distinct because it says so.
    if not has_categorical_dtype:
        counts = merge_spellings(counts)
    are_identifiers = singleton_share > MOSTLY_SINGLETONS
    min_rows = MIN_IDENTIFIER_ROWS if are_identifiers else MIN_CATEGORY_ROWS
    frequent = [value for value in commonest_first(counts) if counts[value] >= min_rows]
    categories = sorted(frequent[:MAX_CATEGORIES], key=str)

    if are_identifiers:
        if categories:
            outcome = f"all but {len(categories)} of them are read as one category"
        else:
            outcome = "it is left out"
        if has_categorical_dtype:
            outcome += "; if they are quantities, give it a dtype that is not categorical"
        warnings.warn(
            f"most values of column {name!r} occur only once, as identifiers do, so {outcome}",
            stacklevel=5,
        )
    rare_rows = counts.total() - sum(counts[value] for value in categories)
    if categories and rare_rows > 1:
        categories.append(RARE)
    return Column(name, tuple(categories), keeps_labels_apart=True)


def _as_quantities(name: str, values: list[Any], singleton_share: float) -> Column | None:
    """Returns the column if these distinct values are quantities, and None if they are labels."""
    texts = [value for value in values if isinstance(value, str)]
    are_booleans = all(isinstance(value, (bool, np.bool_)) for value in values)
    # Only a code keeps its leading zeros.
    are_codes = any(re.fullmatch(r"0\d+", text) for text in texts)
    if are_booleans or are_codes:
        return None

    has_many_values = len(values) > FEW_LABELS or singleton_share > MANY_SINGLETONS
    found = find_format(values)
    if found is None:
        _check_value_types(name, values)
        if has_many_values:
            _report_unreadable_quantities(name, values, singleton_share)
        return None

    unit, notation = found
    if unit in (DATE, DURATION):
        return Column(name, None, unit, notation, quotes_text_unit=True)
    if ambiguous := find_ambiguous_number(texts, notation):
        raise ValueError(
            f"column {name!r} holds {ambiguous!r}, whose mark may be for decimals or thousands; "
            f"{ADVICE}"
        )
    if not has_many_values:
        # A few values such as "2WD" and "4WD" are more likely labels than measurements.
        ends_in_word = unit.strip('"').isalpha()
        if ends_in_word or _has_none_and_missing(texts):
            return None
    # With a unit, as in "$5" and "$5.00", equal numbers are one quantity.
    if not unit and _are_labels_that_would_merge(name, texts, notation, has_many_values):
        return None
    points = find_use_of_points(texts, notation)
    return Column(name, None, unit, notation, quotes_text_unit=True, points=points)


def _has_none_and_missing(texts: list[str]) -> bool:
    """Whether an answer of "none" stands beside another mark, with which it would be merged."""
    marks = {text.lower() for text in texts if is_missing_mark(text)}
    return len(marks) > 1 and not marks.isdisjoint({"none", "nil"})


def _are_labels_that_would_merge(
    name: str, texts: list[str], notation: str, has_many_values: bool
) -> bool:
    """Whether texts such as "3.1" and "3.10" need to be categories in order to stay apart.

    Raises:
        ValueError: if there are too many to lose their order, in case they are numbers.
    """
    pairs = find_equal_numbers(texts, notation)
    if not pairs:
        return False
    first, second = pairs[0]
    are_too_long_for_floats = first.isdecimal() and second.isdecimal()
    if not has_many_values or are_too_long_for_floats:
        return True
    # pandas writes 41 as "41.0" in a file in which the column has a missing value.
    if all(re.fullmatch(r"-?\d+(\.0)?", text) or is_missing_mark(text) for text in texts):
        return False
    raise ValueError(
        f"column {name!r} holds {first!r} and {second!r}, which are one number but may be two "
        f"labels; {ADVICE}"
    )


def _is_quantity(value: Any) -> bool:
    readers = (read_number, read_date, read_duration)
    return any(read(value, "") is not None for read in readers)


def _check_value_types(name: str, values: list[Any]) -> None:
    for value in values:
        if not isinstance(value, (str, bytes)) and not _is_quantity(value):
            raise unsupported_value(name, value)


def _report_unreadable_quantities(name: str, values: list[Any], singleton_share: float) -> None:
    """Raises or warns if values that have no common format still look like quantities."""
    stride = ceil(len(values) / SAMPLED_VALUES)
    sample = [str(value) for value in values[::stride]]
    strays = [text for text in sample if not isinstance(normal_form(text), float)]
    has_few_strays = len(strays) < MAX_STRAY_SHARE * len(sample)
    if not has_few_strays and not look_like_quantities(sample):
        return

    example = next((value for value in values if not _is_quantity(value)), values[0])
    problem = f"column {name!r} holds quantities that cannot all be read, such as {example!r}"
    if has_few_strays or singleton_share > MANY_SINGLETONS:
        raise ValueError(f"{problem}; {ADVICE}")
    # Values that repeat still work as categories, and they may be codes.
    warnings.warn(f"{problem}, so they are categories with no order; {ADVICE}", stacklevel=6)
