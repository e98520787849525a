"""The user's table or row, in whatever container, as named columns of NumPy values."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from narwhals.dtypes import DType
from narwhals.exceptions import DuplicateError
from numpy import ndarray
from scipy.sparse import issparse
from sklearn.utils import check_array

from ...interpret.inputs import labelled_values, order_by_name

# The largest dense array that is made from something smaller. It is 2 GiB as float64.
MAX_CELLS = 2**28
# From here on, a float64 cannot hold every whole number.
EXACT_INTEGER_LIMIT = 2**53


class Table(NamedTuple):
    """A table's values, column by column.

    Attributes:
        names: the columns' names, or None for an array.
        columns: an array for each column, or one array [columns, rows] if they share a dtype.
        dtypes: the columns' declared dtypes, if they come from a frame.
    """

    names: list[str] | None
    columns: Sequence[ndarray] | ndarray
    dtypes: Sequence[DType] = ()

    def is_categorical(self, index: int) -> bool:
        """Returns whether a column has a categorical dtype."""
        return bool(self.dtypes) and self.dtypes[index] in (nw.Categorical, nw.Enum)

    def is_integer(self, index: int) -> bool:
        """Returns whether a column has an integer dtype. Its values may have become floats."""
        return bool(self.dtypes) and self.dtypes[index].is_integer()


def records_to_frame(X: Any) -> Any:
    """Converts records, or an Arrow record batch, to a frame, since an array would lose the names.

    Any other X is returned as it is.
    """
    if isinstance(X, (list, tuple)):
        has_names = len(X) > 0 and _is_record(X[0])
        return pd.DataFrame(list(X)) if has_names else X
    if isinstance(X, ndarray):
        return pd.DataFrame(X) if X.dtype.names else X
    is_record_batch = hasattr(type(X), "__arrow_c_array__") and hasattr(X, "schema")
    return nw.from_arrow(X, backend="pyarrow").to_native() if is_record_batch else X


def read_table(X: Any) -> Table:
    """Reads an array, a list of rows, a sparse matrix, or a pandas, Polars or Arrow table."""
    # A plain array of floats skips the checks below, which take longer than one row's prediction.
    if type(X) is np.ndarray and X.dtype.kind == "f" and X.ndim == 2 and X.size:
        return Table(None, X.T)
    try:
        frame = nw.from_native(X, pass_through=True)
    except DuplicateError as error:
        raise ValueError(f"X has several columns of one name. {error}") from None
    if isinstance(frame, nw.LazyFrame):
        raise TypeError(f"X must hold its rows, got a lazy {type(X).__name__}; collect it first")
    if isinstance(frame, nw.DataFrame):
        return _read_frame(frame)
    return Table(None, _as_array(X).T)


def row_as_table(row: Any, names: Sequence[str], labels: Sequence[str] | None) -> Any:
    """Converts one row to a table of one row.

    Args:
        row: a Series, mapping, named tuple or vector. A table is returned as it is.
        names: the estimator's names for its columns.
        labels: its `feature_names_in_`, if it has them.

    Returns:
        The table. If the row's names are wrong it keeps them, for the usual check to report.
    """
    by_label = labelled_values(row)
    if by_label is not None:
        ordered = order_by_name(by_label, names, name_of)
        if ordered is not None:
            return pd.DataFrame({label: [value] for label, value in ordered.items()}, dtype=object)
        if not isinstance(row, pd.Series) and list(names) == default_names(len(names)):
            raise TypeError(
                "row cannot be a dict, because the estimator was fitted without column names"
            )
        # Labels that count up from 0 say nothing, so a Series that has them is read by position.
        if [name_of(label) for label in by_label] != default_names(len(by_label)):
            return pd.DataFrame([by_label], dtype=object)

    num_axes = len(row.shape) if hasattr(row, "shape") else np.ndim(row)
    if num_axes != 1:
        return row
    values = row.tolist() if hasattr(row, "tolist") else list(row)
    columns = labels if len(values) == len(names) else None
    return pd.DataFrame([values], columns=columns, dtype=object)


def name_of(label: Any) -> str:
    """Returns the name of a column with this label. The number 3 becomes "x3"."""
    return f"x{label}" if isinstance(label, Integral) else str(label)


def default_names(count: int) -> list[str]:
    """Returns the names that an array's columns get: x0, x1 and so on."""
    return [f"x{position}" for position in range(count)]


def as_complete_array(argument: str, values: Any) -> ndarray:
    """Converts targets, weights or groups to an array.

    Raises:
        ValueError: if any value is missing or masked. The message names the `argument`.
    """
    values = _stack_masked_rows(values)
    array = np.asarray(values)
    if isinstance(values, (list, tuple)):
        # Look at them as objects, since NumPy turns a NaN among strings into the string "nan".
        is_missing = pd.isna(np.asarray(values, dtype=object))
    else:
        is_missing = pd.isna(array)
    if np.ma.isMaskedArray(values):
        is_missing |= np.ma.getmaskarray(values)
    if np.any(is_missing):
        raise ValueError(
            f"Input {argument} contains NaN: {np.sum(is_missing)} of its values are missing"
        )
    return array


def _is_record(row: Any) -> bool:
    return isinstance(row, (Mapping, pd.Series)) or hasattr(row, "_fields")


def _read_frame(frame: nw.DataFrame) -> Table:
    if 0 in frame.shape:
        raise ValueError(f"X must have at least one row and one column, got shape {frame.shape}")
    schema = frame.schema
    dtypes = schema.dtypes()
    names = list(map(name_of, schema))
    is_numeric = [dtype.is_float() or dtype.is_integer() for dtype in dtypes]

    # One conversion of the whole frame is much faster than one for each column. But it makes
    # everything a float, which would round long whole numbers.
    if all(is_numeric):
        matrix = np.asarray(frame.to_numpy(), float)
        if not (np.abs(matrix) >= EXACT_INTEGER_LIMIT).any():
            return Table(names, matrix.T, dtypes)

    columns = []
    for label, holds_numbers in zip(schema, is_numeric, strict=True):
        column = frame.get_column(label)
        if holds_numbers:
            columns.append(column.to_numpy())
        else:
            columns.append(np.fromiter(column.to_list(), object, len(column)))
    return Table(names, columns, dtypes)


def _as_array(X: Any) -> ndarray:
    if issparse(X):
        if np.prod(X.shape, dtype=float) > MAX_CELLS:
            raise ValueError(
                f"a sparse X is made dense, and the limit is {MAX_CELLS:,} cells; "
                f"got shape {X.shape}"
            )
        X = X.toarray()
    elif isinstance(X, (list, tuple)):
        # Keep them as objects, or NumPy would turn the numbers beside a string into strings.
        X = np.asanyarray(_stack_masked_rows(X), dtype=object)
    # check_array would drop the mask.
    if np.ma.isMaskedArray(X):
        X = np.where(np.ma.getmaskarray(X), np.array(None), X.data)
    return check_array(X, dtype=None, ensure_all_finite=False, input_name="X")


def _stack_masked_rows(rows: Any) -> Any:
    """Makes one masked array of a list of masked rows, whose masks `np.asarray` would lose."""
    is_masked = isinstance(rows, (list, tuple)) and any(map(np.ma.isMaskedArray, rows))
    return np.ma.stack(rows) if is_masked else rows
