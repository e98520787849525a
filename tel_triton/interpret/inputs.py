"""Reading the user's rows: by their column names, and as the inputs and targets of a bare layer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Row:
    """One row, both as the layer gets it and as the user gave it.

    Attributes:
        inputs: [features], in float64.
        values: each column's value, with None where it is missing.
        unknown_columns: the columns whose category has no encoded feature.
    """

    inputs: Tensor
    values: Sequence[Any]
    unknown_columns: Sequence[int] = ()

    @property
    def missing_columns(self) -> set[int]:
        """The columns that have no value."""
        return {column for column, value in enumerate(self.values) if value is None}


def labelled_values(row: Any) -> dict[Any, Any] | None:
    """Returns the values of a named tuple, mapping or Series by label, and else None."""
    if hasattr(row, "_asdict"):
        return row._asdict()
    is_frame = hasattr(row, "columns")
    if hasattr(row, "items") and not is_frame:
        return dict(row)
    return None


def order_by_name(
    values: Mapping[Any, Any], names: Sequence[str], name_of: Callable[[Any], str] = str
) -> dict[Any, Any] | None:
    """Puts labelled values in the order of a model's columns.

    Args:
        values: a row's values, or a frame's columns, by label.
        names: the model's column names.
        name_of: gives the name that a label stands for.

    Returns:
        The same items in the order of `names`, or None unless the labels are exactly those names.
    """
    labels = {name_of(label): label for label in values}
    if labels.keys() != set(names):
        return None
    return {labels[name]: values[labels[name]] for name in names}


def labelled_columns(x: Any) -> dict[Any, Any]:
    """Returns a frame's columns, or a labelled row's values, by label. An array has none."""
    frame = nw.from_native(x, eager_only=True, pass_through=True)
    if isinstance(frame, nw.DataFrame):
        return {column.name: column.to_numpy() for column in frame.iter_columns()}
    return labelled_values(x) or {}


@dataclass(frozen=True)
class LayerReader:
    """Checks and converts the rows and targets for a bare layer. An estimator reads its own.

    Attributes:
        feature_names: the name of each of the layer's inputs.
        num_classes: the number of classes, or 0 for real targets.
        dtype: the dtype of the layer's parameters.
    """

    feature_names: list[str]
    num_classes: int
    dtype: torch.dtype

    def read_rows(self, x: Any) -> Tensor:
        """Returns [rows, features] in float64, rounded as the layer would get them."""
        num_features = len(self.feature_names)
        rows = as_tensor("x", self._in_feature_order(x)).to(self.dtype).double()
        if rows.shape[-1:] != (num_features,) or not rows.numel():
            raise ValueError(
                f"x must have shape [rows >= 1, {num_features}], got {list(rows.shape)}"
            )
        rows = rows.reshape(-1, num_features)
        not_finite = (~rows.isfinite()).any(0).nonzero().flatten().tolist()
        if not_finite:
            raise ValueError(
                "a bare layer's inputs must be finite, "
                f"got NaN or infinity in features {not_finite}"
            )
        return rows

    def read_row(self, row: Any) -> Row:
        """Reads exactly one row."""
        rows = self.read_rows(row)
        if len(rows) != 1:
            raise ValueError(f"row must be one row, got {len(rows)}")
        return Row(rows[0], rows[0].tolist())

    def read_targets(self, y: Any) -> Tensor:
        """Returns [rows, targets] in float64, with class labels as one-hot rows."""
        targets = as_tensor("y", y)
        if not targets.isfinite().all():
            raise ValueError("y must be finite, got NaN or infinity")
        targets = targets.double().reshape(len(targets), -1)
        if not self.num_classes or targets.shape[1] == self.num_classes:
            return targets
        labels = set(targets.unique().tolist())
        if targets.shape[1] != 1 or not labels <= set(range(self.num_classes)):
            raise ValueError(f"y must hold class labels from 0 to {self.num_classes - 1}")
        return torch.nn.functional.one_hot(targets[:, 0].long(), self.num_classes).double()

    def _in_feature_order(self, x: Any) -> Any:
        """Reads x by name if it has the features' names, and by position if it has none of them."""
        columns = labelled_columns(x)
        ordered = order_by_name(columns, self.feature_names)
        if ordered is not None:
            return np.array(list(ordered.values())).T
        given_names = [str(label) for label in columns]
        if isinstance(x, Mapping) or set(given_names) & set(self.feature_names):
            raise ValueError(
                f"the names in x must be the feature names, {self.feature_names}, got {given_names}"
            )
        return x


def as_tensor(argument: str, values: Any) -> Tensor:
    """Converts numbers to a tensor on the CPU. Errors name the `argument`."""
    if isinstance(values, Tensor):
        return values.detach().cpu()
    if np.ma.is_masked(values):
        raise ValueError(f"for a bare layer, {argument} must have no masked value")
    array = np.array(values)
    # A frame of both numbers and booleans gives an array of objects.
    if array.dtype == object:
        array = np.array(array.tolist())
    if array.dtype.kind not in "biuf":
        raise TypeError(f"for a bare layer, {argument} must be numbers, got dtype {array.dtype}")
    return torch.from_numpy(array)
