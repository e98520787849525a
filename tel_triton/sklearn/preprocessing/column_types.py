"""Deciding, in `fit`, whether each column holds quantities or categories, and which.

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

from .columns import FEW_LABELS, RARE, Column, are_numbers, factorize, unsupported_value
from .frames import Table, default_names
from .quantities import (
    DATE,
    DURATION,
    find_ambiguous_number,
    find_format,
    look_like_quantities,
    read_quantity,
)
from .spelling import commonest_first, merge_spellings, normal_form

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

ADVICE = "convert it to numbers or dates, or to a categorical dtype if these are labels"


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
        columns.append(_infer_column(name, values[is_counted], index in table.categorical))
    return columns


def _infer_column(name: str, values: ndarray, has_categorical_dtype: bool) -> Column:
    if not has_categorical_dtype and are_numbers(values):
        return Column(name, None)
    counts = _count_values(name, values)
    singletons = sum(1 for count in counts.values() if count == 1)
    singleton_share = singletons / max(1, counts.total())

    # People convert columns to a categorical dtype out of habit. So the dtype is not believed if
    # the values do not repeat, or if many of them are fractions.
    fractions = sum(1 for value in counts if isinstance(value, float) and value % 1 > 0)
    if not has_categorical_dtype or singleton_share > MOSTLY_SINGLETONS or fractions > FEW_LABELS:
        column = _as_quantities(name, list(counts), singleton_share)
        if column is not None:
            return column
    return _as_categories(name, counts, singleton_share)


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


def _as_categories(name: str, counts: Counter[Any], singleton_share: float) -> Column:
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
        warnings.warn(
            f"most values of column {name!r} occur only once, as identifiers do, so {outcome}",
            stacklevel=5,
        )
    rare_rows = counts.total() - sum(counts[value] for value in categories)
    if categories and rare_rows > 1:
        categories.append(RARE)
    return Column(name, tuple(categories))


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
    # Amounts in dollars and pounds are written with a decimal point.
    ambiguous = None if unit in ("$", "£") else find_ambiguous_number(texts, notation)
    if ambiguous:
        raise ValueError(
            f"column {name!r} holds {ambiguous!r}, whose mark may be for decimals or thousands; "
            f"{ADVICE}"
        )
    # A few values such as "2WD" and "4WD" are more likely labels than measurements.
    ends_in_word = unit.strip('"').isalpha() and unit not in (DATE, DURATION)
    if ends_in_word and not has_many_values:
        return None
    return Column(name, None, unit, notation, quotes_text_unit=True)


def _check_value_types(name: str, values: list[Any]) -> None:
    for value in values:
        if not isinstance(value, (str, bytes)) and not read_quantity(value, ""):
            raise unsupported_value(name, value)


def _report_unreadable_quantities(name: str, values: list[Any], singleton_share: float) -> None:
    """Raises or warns if values that have no common format still look like quantities."""
    stride = ceil(len(values) / SAMPLED_VALUES)
    sample = [str(value) for value in values[::stride]]
    strays = [text for text in sample if not isinstance(normal_form(text), float)]
    has_few_strays = len(strays) < MAX_STRAY_SHARE * len(sample)
    if not has_few_strays and not look_like_quantities(sample):
        return

    example = next((value for value in values if not read_quantity(value, "")), values[0])
    problem = f"column {name!r} holds quantities that cannot all be read, such as {example!r}"
    if has_few_strays or singleton_share > MANY_SINGLETONS:
        raise ValueError(f"{problem}; {ADVICE}")
    # Values that repeat still work as categories, and they may be codes.
    warnings.warn(f"{problem}, so they are categories with no order; {ADVICE}", stacklevel=6)
