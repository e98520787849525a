"""The user's table or row, in whatever container, as named columns of NumPy values."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from narwhals.exceptions import DuplicateError
from numpy import ndarray
from scipy.sparse import issparse
from sklearn.utils import check_array

MOST_CELLS = 2**28  # 2 GiB as float64


class Table(NamedTuple):
    names: list[str] | None  # None for an array
    columns: Sequence[ndarray] | ndarray  # one array [columns, rows] if they share a dtype
    categorical: Sequence[int] = ()  # the columns whose dtype says so


def keep_names(X: Any) -> Any:
    """X as a frame, if it has names that would be lost in an array: records of any kind, or a batch of Arrow's."""
    if isinstance(X, (list, tuple)):
        has_names = len(X) > 0 and (
            isinstance(X[0], (Mapping, pd.Series)) or hasattr(X[0], "_fields")
        )
        return pd.DataFrame(list(X)) if has_names else X
    if isinstance(X, ndarray):
        return pd.DataFrame(X) if X.dtype.names else X
    is_batch = hasattr(type(X), "__arrow_c_array__") and hasattr(X, "schema")
    return nw.from_arrow(X, backend="pyarrow").to_native() if is_batch else X


def read_table(X: Any) -> Table:
    if type(X) is np.ndarray and X.dtype.kind == "f" and X.ndim == 2 and X.size:
        return Table(None, X.T)  # the checks below take longer than one row's prediction
    try:
        frame = nw.from_native(X, pass_through=True)
    except DuplicateError as error:
        raise ValueError(f"X has several columns of one name. {error}") from None
    if isinstance(frame, nw.LazyFrame):
        raise TypeError(f"X must hold its rows, got a lazy {type(X).__name__}; collect it first")
    if not isinstance(frame, nw.DataFrame):
        return Table(None, _as_array(X).T)
    if 0 in frame.shape:
        raise ValueError(f"X must have at least one row and one column, got shape {frame.shape}")
    schema = frame.schema
    names, are_numbers = (
        list(map(name_of, schema)),
        [kind.is_float() or kind.is_integer() for kind in schema.dtypes()],
    )
    # Taking the columns one by one is slow. But beside floats, long whole numbers would be rounded.
    if (
        all(are_numbers)
        and not (np.abs(matrix := np.asarray(frame.to_numpy(), float)) >= 2**53).any()
    ):
        return Table(names, matrix.T)
    columns = [
        _values(frame.get_column(label), plain)
        for label, plain in zip(schema, are_numbers, strict=True)
    ]
    return Table(
        names,
        columns,
        [i for i, kind in enumerate(schema.dtypes()) if kind in (nw.Categorical, nw.Enum)],
    )


def row_as_table(row: Any, names: Sequence[str], labels: Sequence[str] | None) -> Any:
    """One row as a table, for an estimator with these names for its columns, and these `feature_names_in_`."""
    if hasattr(row, "_asdict"):
        row = row._asdict()
    if isinstance(row, (Mapping, pd.Series)):
        keys = {name_of(key): key for key, _ in row.items()}
        if keys.keys() == set(names):  # names leave no doubt about the order
            return pd.DataFrame({keys[name]: [row[keys[name]]] for name in names}, dtype=object)
        if isinstance(row, Mapping) and list(names) == positions(len(names)):
            raise TypeError(
                "row cannot be a dict, because the estimator was fitted without column names"
            )
        if list(keys) != positions(len(keys)):
            return pd.DataFrame([dict(row)], dtype=object)
    if len(row.shape) == 1 if hasattr(row, "shape") else np.ndim(row) == 1:
        values = row.tolist() if hasattr(row, "tolist") else list(row)
        return pd.DataFrame(
            [values], columns=labels if len(values) == len(names) else None, dtype=object
        )
    return row


def name_of(label: Any) -> str:
    return f"x{label}" if isinstance(label, Integral) else str(label)


def positions(count: int) -> list[str]:
    """The names that an array's columns get."""
    return [f"x{position}" for position in range(count)]


def without_gaps(name: str, values: Any) -> ndarray:
    """Targets, weights or groups as an array. None of them may be missing."""
    values = _with_masks(values)
    array = np.asarray(values)
    # As objects, since NumPy turns a NaN among strings into the label "nan".
    gaps = pd.isna(np.asarray(values, dtype=object) if isinstance(values, (list, tuple)) else array)
    if np.ma.isMaskedArray(values):
        gaps |= np.ma.getmaskarray(values)
    if np.any(gaps):
        raise ValueError(f"Input {name} contains NaN: {np.sum(gaps)} of its values are missing")
    return array


def _with_masks(rows: Any) -> Any:
    """A list of masked rows as one masked array."""
    is_masked = isinstance(rows, (list, tuple)) and any(map(np.ma.isMaskedArray, rows))
    return np.ma.stack(rows) if is_masked else rows


def _values(column: nw.Series, are_numbers: bool) -> ndarray:
    return column.to_numpy() if are_numbers else np.fromiter(column.to_list(), object, len(column))


def _as_array(X: Any) -> ndarray:
    if issparse(X):
        if np.prod(X.shape, dtype=float) > MOST_CELLS:
            raise ValueError(
                f"a sparse X is made dense, and the limit is {MOST_CELLS:,} cells; got shape {X.shape}"
            )
        X = X.toarray()
    elif isinstance(
        X, (list, tuple)
    ):  # as objects, or NumPy would turn the numbers beside a string into strings
        X = np.asanyarray(_with_masks(X), dtype=object)
    if np.ma.isMaskedArray(X):  # check_array would drop the mask
        X = np.where(np.ma.getmaskarray(X), np.array(None), X.data)
    return check_array(X, dtype=None, ensure_all_finite=False, input_name="X")
