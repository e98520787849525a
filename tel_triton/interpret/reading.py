"""The one view that every reader takes of an estimator or a bare layer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf
from numbers import Integral
from typing import Any, Protocol, Self, TypedDict, Unpack, runtime_checkable

import narwhals.stable.v2 as nw
import numpy as np
import torch
from torch import Tensor

from .. import TreeEnsemble
from .census import Census, column_importances, take_census
from .structure import left_share, plain_view, weights
from .terms import Term


class Names(TypedDict, total=False):
    """What a layer cannot say about itself. An estimator knows all three, but its names can be replaced."""

    feature_names: Sequence[Any] | None
    class_names: Sequence[Any] | None
    logits: bool  # whether the outputs are logits, to be shown as probabilities


@dataclass(frozen=True)
class Case:
    inputs: Tensor  # the layer's
    values: Sequence[Any]  # the columns', with None for a gap
    unknown: Sequence[int] = ()  # the columns whose category has no term

    @property
    def gaps(self) -> set[int]:
        return {column for column, value in enumerate(self.values) if value is None}


@dataclass(frozen=True)
class Reading:
    layer: TreeEnsemble  # on the CPU
    columns: Sequence[str]
    terms: Sequence[Term]  # one for each of the layer's inputs
    classes: Sequence[Any]  # the labels; none for real targets
    logits: bool
    census: Census | None
    read_rows: Callable[[Any], Tensor]  # the user's rows -> the layer's inputs
    read_row: Callable[[Any], Case]
    read_targets: Callable[[Any], Tensor]  # the user's y -> [rows, targets], one-hot for classes

    @cached_property
    def class_names(self) -> list[str]:
        return list(map(class_name, self.classes))

    @cached_property
    def is_hard(self) -> bool:
        """Whether a row on a threshold goes wholly one way. Every soft routing halves it."""
        return left_share(self.layer, torch.zeros(1, device="cpu")).item() == 1

    @cached_property
    def term_columns(self) -> Tensor:
        return torch.tensor([term.column for term in self.terms], device="cpu")

    @cached_property
    def mean(self) -> Tensor:
        """Without rows to count, the inputs are taken to be standardised."""
        return (
            self.census.mean
            if self.census
            else torch.zeros(len(self.terms), dtype=torch.float64, device="cpu")
        )

    @cached_property
    def spread(self) -> Tensor:
        return self.census.spread if self.census else torch.ones_like(self.mean)

    @cached_property
    def digits(self) -> int:
        """The significant digits that tell a tree's leaves apart, judged on a sample of them."""
        leaves = weights(self.layer)[1]
        values = leaves[:8, :: max(1, leaves.shape[1] // 256)].double().sort(1).values
        gaps = values.diff(dim=1)
        ratios = values.abs().amax(1) / torch.where(gaps > 0, gaps, torch.nan).nanmedian(1).values
        return min(15, 2 + int(ratios.nan_to_num(1).nanmedian(0).values.max().clamp(min=1).log10()))

    @cached_property
    def column_spread(self) -> dict[int, float]:
        """The finest scale of each column of numbers, in its own units."""
        spreads: dict[int, float] = {}
        for term, spread in zip(self.terms, self.spread.tolist(), strict=True):
            if term.kind == "number" and spread:
                spreads[term.column] = min(spreads.get(term.column, inf), term.scale * spread)
        return spreads

    def data(self, x: Any, y: Any) -> tuple[Tensor, Tensor | None]:
        inputs, targets = self.read_rows(x), None if y is None else self.read_targets(y)
        if targets is not None and len(targets) != len(inputs):
            raise ValueError(
                f"y must have one entry for each of the {len(inputs)} rows, got {len(targets)}"
            )
        return inputs, targets

    def counted(self, inputs: Tensor, targets: Tensor | None) -> "Reading":
        """With these rows behind the leaves. Known means and spreads stay, and so the rules' wording does."""
        census = take_census(self.layer, inputs, targets, unit_weights(inputs))
        return replace(
            self,
            census=replace(census, mean=self.mean, spread=self.spread) if self.census else census,
        )

    def importances(self, inputs: Tensor, weight: Tensor) -> np.ndarray:
        columns = self.term_columns, len(self.columns)
        return column_importances(self.layer, inputs, weight, self.mean, *columns).numpy()

    def log_probabilities(self, logits: Tensor) -> Tensor:
        return (
            logits if logits.shape[-1] > 1 else torch.cat([logits * 0, logits], -1)
        ).log_softmax(-1)

    def probabilities(self, logits: Tensor) -> Tensor:
        return self.log_probabilities(logits).exp()

    def check_tree(self, tree: int) -> None:
        if tree not in range(self.layer.num_trees):
            raise ValueError(f"tree must be from 0 to {self.layer.num_trees - 1}, got {tree!r}")


@runtime_checkable
class Estimator(Protocol):
    def _reading(self) -> Reading: ...

    def _with_trees(self, reading: Reading, inputs: Tensor) -> Self: ...


Readable = TreeEnsemble | Estimator


def read(model: Readable, x: Any = None, y: Any = None, **names: Unpack[Names]) -> Reading:
    """Read a model. Rows and targets, if given, replace those that an estimator has counted."""
    if unknown := names.keys() - Names.__annotations__.keys():
        raise TypeError(f"unexpected keyword arguments {sorted(unknown)}")
    if isinstance(model, TreeEnsemble):
        reading = _read_layer(model, x, y, names)
    elif isinstance(model, Estimator):
        reading = model._reading()
        if (given := names.get("feature_names")) is not None:
            reading = replace(
                reading, columns=_as_names("feature_names", given, len(reading.columns))
            )
    else:
        raise TypeError(
            f"model must be a TreeEnsemble, TELClassifier or TELRegressor, got {type(model).__name__}"
        )
    if (given := names.get("class_names")) is not None:
        count = len(reading.classes) or max(2, reading.layer.out_features)
        reading = replace(reading, classes=_as_names("class_names", given, count))
    if x is not None:
        return reading.counted(*reading.data(x, y))
    if y is not None:
        raise ValueError("y needs the rows x that it belongs to")
    return reading


def class_name(label: Any) -> str:
    """A label that is a number would be lost among the other numbers."""
    return str(label) if isinstance(label, (str, bool)) else f"class {label}"


def unit_weights(inputs: Tensor) -> Tensor:
    return inputs.new_ones(len(inputs), dtype=torch.float64)


def check_max_terms(value: int | None) -> None:
    if value is not None and not (isinstance(value, Integral) and value >= 1):
        raise ValueError(f"max_terms must be None or an integer of at least 1, got {value!r}")


def _as_names(argument: str, given: Sequence[Any], count: int) -> list[str]:
    names = [str(name) for name in given]
    if len(names) != count or len(set(names)) != count:
        raise ValueError(
            f"{argument} must be {count} different names, got {len(set(names))} in {len(names)}"
        )
    return names


def _read_layer(layer: TreeEnsemble, x: Any, y: Any, names: Names) -> Reading:
    features, outputs, logits = layer.in_features, layer.out_features, names.get("logits", False)
    classes = max(2, outputs) if logits or names.get("class_names") is not None else 0
    if y is not None and _are_labels(labels := _as_tensor("y", y), outputs) and not classes:
        classes = max(2, outputs, int(labels.max()) + 1)
    columns = [f"x{i}" for i in range(features)]
    if (given := names.get("feature_names")) is not None:
        columns = _as_names("feature_names", given, features)
    elif len(given := list(_by_name(x))) == features and all(
        isinstance(name, str) for name in given
    ):
        columns = _as_names("the columns of x", given, features)

    def read_rows(x: Any) -> Tensor:
        named = {str(name): values for name, values in _by_name(x).items()}
        if named.keys() == set(columns):
            x = np.array([named[name] for name in columns]).T
        elif isinstance(x, Mapping) or named.keys() & set(columns):
            raise ValueError(
                f"the names in x must be the feature names, {columns}, got {list(named)}"
            )
        rows = (
            _as_tensor("x", x).to(next(layer.parameters()).dtype).double()
        )  # rounded as the layer would get them
        if rows.shape[-1:] != (features,) or not rows.numel():
            raise ValueError(f"x must have shape [rows >= 1, {features}], got {list(rows.shape)}")
        rows = rows.reshape(-1, features)
        if bad := (~rows.isfinite()).any(0).nonzero().flatten().tolist():
            raise ValueError(
                f"a bare layer's inputs must be finite, got NaN or infinity in features {bad}"
            )
        return rows

    def read_row(row: Any) -> Case:
        rows = read_rows(row)
        if len(rows) != 1:
            raise ValueError(f"row must be one row, got {len(rows)}")
        return Case(rows[0], rows[0].tolist())

    def read_targets(y: Any) -> Tensor:
        targets = _as_tensor("y", y)
        if not targets.isfinite().all():
            raise ValueError("y must be finite, got NaN or infinity")
        targets = targets.double().reshape(len(targets), -1)
        if classes and targets.shape[1] != classes:
            if targets.shape[1] != 1 or not set(targets.unique().tolist()) <= set(range(classes)):
                raise ValueError(f"y must hold class labels from 0 to {classes - 1}")
            return torch.nn.functional.one_hot(targets[:, 0].long(), classes).double()
        return targets

    return Reading(
        plain_view(layer),
        columns,
        [Term(i) for i in range(features)],
        range(classes),
        logits,
        None,
        read_rows,
        read_row,
        read_targets,
    )


def _by_name(x: Any) -> dict[Any, Any]:
    """The columns of a frame, or the values of a row that has names. Nothing, for an array."""
    if isinstance(frame := nw.from_native(x, eager_only=True, pass_through=True), nw.DataFrame):
        return {column.name: column.to_numpy() for column in frame.iter_columns()}
    return x._asdict() if hasattr(x, "_asdict") else dict(x.items()) if hasattr(x, "items") else {}


def _are_labels(y: Tensor, outputs: int) -> bool:
    """Integers are class labels, unless a single output is to predict more than 0 and 1."""
    return y.dim() == 1 and not y.is_floating_point() and (outputs > 1 or set(y.tolist()) <= {0, 1})


def _as_tensor(name: str, values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().cpu()
    if np.ma.is_masked(values):
        raise ValueError(f"for a bare layer, {name} must have no masked value")
    if (array := np.array(values)).dtype == object:  # as a frame of numbers and booleans is
        array = np.array(array.tolist())
    if array.dtype.kind not in "biuf":
        raise TypeError(f"for a bare layer, {name} must be numbers, got dtype {array.dtype}")
    return torch.from_numpy(array)
