"""Checks on the data that the estimators' methods are given."""

import warnings
from numbers import Real
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from numpy import ndarray
from sklearn.utils import check_array

from .preprocessing.frames import as_complete_array, default_names
from .preprocessing.weights import rescale

# Validation rows were probably transformed differently if more of their values than this lie
# outside the range of the training rows.
MAX_SHARE_OUT_OF_RANGE = 0.5


def check_sample_weight(sample_weight: Any, num_rows: int) -> ndarray:
    """Returns the weights as [rows] in float64. None and a single number weight all rows alike."""
    if sample_weight is None:
        return np.ones(num_rows)
    if isinstance(sample_weight, Real):
        sample_weight = np.full(num_rows, sample_weight)
    weight = as_complete_array("sample_weight", sample_weight)
    weight = check_array(weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weight.shape != (num_rows,):
        raise ValueError(f"sample_weight must have shape ({num_rows},), got {weight.shape}")
    if weight.min() < 0 or not weight.any():
        raise ValueError("sample_weight must have no negative entry, and at least one above zero")
    return rescale(weight)


def check_groups(groups: Any, weight: ndarray) -> ndarray | None:
    """Returns each row's group as a code from 0, or None if there are no groups."""
    if groups is None:
        return None
    groups = as_complete_array("groups", groups)
    if groups.shape not in (weight.shape, (*weight.shape, 1)):
        raise ValueError(f"groups must have shape {weight.shape}, got {groups.shape}")
    # 7, "7" and "7 " are one group.
    if groups.dtype.kind in "OU":
        groups = np.char.strip(groups.astype(str))
    codes, _ = pd.factorize(groups.ravel(), sort=True)
    if not np.ptp(codes[weight > 0]):
        raise ValueError("groups must hold at least two groups, so that one can be held out")
    return codes


def target_names(y: Any) -> list[Any] | None:
    """Returns y's column names if it is a frame of several targets, and else None."""
    frame = nw.from_native(y, pass_through=True)
    if isinstance(frame, nw.DataFrame) and len(frame.columns) > 1:
        return frame.columns
    return None


def for_name_check(X: Any) -> Any:
    """Returns X in a form in which any supported scikit-learn finds its columns' names.

    Version 1.6 reads them from pandas, or else through a protocol that Polars 2 no longer has.
    """
    frame = nw.from_native(X, pass_through=True)
    if isinstance(frame, nw.DataFrame) and not frame.implementation.is_pandas_like():
        return pd.DataFrame(columns=frame.columns)
    return X


def check_column_names(names: list[str] | None, fitted: list[str], has_text_names: bool) -> None:
    """Raises for the wrong names that scikit-learn's own check would miss, or would not name.

    That check compares only names that are strings, and does not say which are out of order.

    Args:
        names: those of the given table, or None for an array.
        fitted: those of the table in `fit`.
        has_text_names: whether the latter were strings, and so are in `feature_names_in_`.
    """
    if not names or names == fitted or len(names) != len(fitted):
        return
    is_shuffled = sorted(fitted) == sorted(names)
    is_read_by_position = default_names(len(fitted)) in (fitted, names)
    if not is_shuffled and (has_text_names or is_read_by_position):
        return

    index = next(index for index, name in enumerate(names) if name != fitted[index])
    lines = ["The feature names should match those that were passed during fit."]
    if is_shuffled:
        lines.append("Feature names must be in the same order as they were in fit.")
    lines.append(f"Got {names[index]!r} in the place of {fitted[index]!r}")
    raise ValueError("\n".join(lines))


def warn_if_out_of_range(validation: ndarray, training: ndarray) -> None:
    """Warns the caller of `fit` if X_val looks as if a pipeline had not transformed it.

    Args:
        validation, training: the two matrices, [rows, columns].
    """
    is_outside = (validation < np.fmin.reduce(training)) | (validation > np.fmax.reduce(training))
    if is_outside.mean() > MAX_SHARE_OUT_OF_RANGE:
        warnings.warn(
            "most values of X_val lie outside the range of X. In a Pipeline, pass "
            "transform_input=['X_val'], or the steps before this one will not transform it",
            stacklevel=4,
        )
