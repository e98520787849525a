"""Reading one column's cells as numbers or as labels, by the estimators' rules.

This looks at all the rows, but only to learn how the values are written. Whatever is counted or
averaged for a model is left to `encoding`.
"""

import re
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from ...sklearn.preprocessing.column_types import ADVICE as ESTIMATOR_ADVICE
from ...sklearn.preprocessing.column_types import infer_columns
from ...sklearn.preprocessing.columns import RARE, Column, to_matrix
from ...sklearn.preprocessing.frames import read_table
from ...sklearn.preprocessing.quantities import read_number
from ...sklearn.preprocessing.thousands import POINT_IN_DOUBT

# The estimators advise on a call to pandas, which a command's user does not make.
ADVICE = (
    "if these are numbers, give their decimal mark with --decimal. Otherwise correct the file: "
    "write dates as 2024-12-31, and start labels with a letter"
)
PLAIN_FLOAT = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?", re.ASCII)
# A point that cannot stand between thousands.
DECIMAL_POINT = re.compile(r"\.(?!\d{3}(?!\d))")


def read_values(cells: pd.Series, decimal: str | None) -> tuple[pd.Series, list[str]]:
    """Read a column.

    Args:
        cells: Its text, under its name.
        decimal: The decimal mark, which settles numbers that the text alone leaves in doubt.

    Returns:
        The values, as float64 or as a categorical of text, with NaN for those that are missing.
        Then the estimators' warnings about the column.

    Raises:
        ValueError: It seems to hold quantities, but cannot be read with certainty.
    """
    values = _plain_floats(cells)
    if values is not None:
        return values, []

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            values = _as_the_estimators_do(cells, decimal)
        except (ValueError, TypeError) as error:
            numbers = plain_numbers(cells, decimal) if decimal else None
            if numbers is None:
                raise ValueError(_reworded(error)) from error
            values = _as_the_estimators_do(numbers, decimal)
    return values, [_reworded(warning.message) for warning in caught]


def _plain_floats(cells: pd.Series) -> pd.Series | None:
    """The cells as floats, if a program wrote them and they have only one reading.

    The estimators would read the same values, but take several times as long.
    """
    if infer_dtype(cells, skipna=False) != "string":
        return None
    is_filled = cells != ""
    texts = cells[is_filled].tolist()
    if not (all(map(PLAIN_FLOAT.fullmatch, texts)) and any(map(DECIMAL_POINT.search, texts))):
        return None
    numbers = pd.Series(list(map(float, texts)), cells.index[is_filled], name=cells.name)
    # "3.1" and "3.10" may be two labels.
    if numbers.nunique() < len(set(texts)) or np.isinf(numbers).any():
        return None
    return numbers.reindex(cells.index)


def _as_the_estimators_do(cells: pd.Series, decimal: str | None) -> pd.Series:
    table = read_table(cells.to_frame())
    (column,) = infer_columns(table, np.ones(len(cells), bool))
    if column.points == POINT_IN_DOUBT and decimal == ",":
        column = replace(column, notation=decimal, points="")
    numbers = to_matrix(table, [column])[:, 0]
    if column.categories is None:
        return pd.Series(numbers, cells.index, name=cells.name)
    return _labels(cells, column, codes=numbers)


def _labels(cells: pd.Series, column: Column, codes: np.ndarray) -> pd.Series:
    """Each label in its usual spelling. A rare one stays, for the training rows to judge."""
    spellings = {
        float(code): str(category)
        for code, category in enumerate(column.categories or ())
        if category != RARE
    }
    labels = pd.Series(codes, cells.index).map(spellings).astype(object)
    labels = labels.where(labels.notna(), cells.astype(str))
    return labels.mask(np.isnan(codes)).astype("category").rename(cells.name)


def plain_numbers(cells: pd.Series, decimal: str) -> pd.Series | None:
    """The cells as numbers, or None if some cell is no number, or they have several units."""
    numbers = []
    units = set()
    for cell in cells:
        quantity = read_number(cell, decimal)
        if quantity is None:
            return None
        number, unit = quantity
        numbers.append(number)
        if not np.isnan(number):
            units.add(unit)
    return pd.Series(numbers, cells.index, name=cells.name) if len(units) == 1 else None


def _reworded(message: object) -> str:
    return str(message).replace(ESTIMATOR_ADVICE, ADVICE)
