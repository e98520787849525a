"""`ModelView`: the one interface through which this folder sees an estimator or a bare layer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf
from typing import Any, Protocol, Self, TypedDict, Unpack, runtime_checkable

import torch
from torch import Tensor

from .. import TreeEnsemble
from .census import Census, take_census
from .inputs import LayerReader, Row, as_tensor, labelled_columns
from .structure import detached_weights, left_share, plain_layer
from .terms import Term

# The significant digits that a float64 always holds.
MAX_DIGITS = 15
# `ModelView.leaf_digits` looks at this many trees, and about this many leaves of each.
SAMPLED_TREES = 8
SAMPLED_LEAVES = 256


class Names(TypedDict, total=False):
    """What a bare layer cannot say about itself. An estimator's names can be replaced too.

    Attributes:
        feature_names: a name for each column.
        class_names: a name for each class.
        logits: whether a bare layer's outputs are logits, to be shown as probabilities.
    """

    feature_names: Sequence[Any] | None
    class_names: Sequence[Any] | None
    logits: bool


@dataclass(frozen=True)
class ModelView:
    """A layer, with what its inputs and outputs mean and how to read the user's data for it.

    Attributes:
        layer: the trees, on the CPU and without hooks.
        column_names: the name of each of the table's columns.
        features: the encoded feature behind each of the layer's inputs.
        classes: the class labels. It is empty for real targets.
        has_logits: whether the outputs are logits.
        census: the statistics of the counted rows, if there are any.
        encode_rows: converts the user's rows to the layer's inputs, [rows, features].
        read_row: reads one of the user's rows.
        read_targets: converts the user's y to [rows, targets], one-hot for classes.
    """

    layer: TreeEnsemble
    column_names: Sequence[str]
    features: Sequence[Term]
    classes: Sequence[Any]
    has_logits: bool
    census: Census | None
    encode_rows: Callable[[Any], Tensor]
    read_row: Callable[[Any], Row]
    read_targets: Callable[[Any], Tensor]

    @cached_property
    def class_names(self) -> list[str]:
        """The classes as they are printed."""
        return [class_name(label) for label in self.classes]

    @cached_property
    def is_hard(self) -> bool:
        """Whether a row on a threshold goes wholly one way. Every soft routing halves it."""
        return left_share(self.layer, torch.zeros(1, device="cpu")).item() == 1

    @cached_property
    def mean(self) -> Tensor:
        """[features], the inputs' means. Without a census they are taken to be 0."""
        if self.census:
            return self.census.mean
        return torch.zeros(len(self.features), dtype=torch.float64, device="cpu")

    @cached_property
    def std(self) -> Tensor:
        """[features], the inputs' standard deviations. Without a census they are taken to be 1."""
        return self.census.spread if self.census else torch.ones_like(self.mean)

    @cached_property
    def leaf_digits(self) -> int:
        """The significant digits that tell a tree's leaves apart, judged on a sample of them."""
        _, leaf_weight, _ = detached_weights(self.layer)
        stride = max(1, leaf_weight.shape[1] // SAMPLED_LEAVES)
        values = leaf_weight[:SAMPLED_TREES, ::stride].double().sort(1).values
        spacing = values.diff(dim=1)
        typical_spacing = torch.where(spacing > 0, spacing, torch.nan).nanmedian(1).values
        # This is [trees, outputs]. Take the median tree, and the output that needs most digits.
        ratios = values.abs().amax(1) / typical_spacing
        ratio = ratios.nan_to_num(1).nanmedian(0).values.max()
        return min(MAX_DIGITS, 2 + int(ratio.clamp(min=1).log10()))

    def column_scale(self, column: int) -> float:
        """Returns the finest scale of a numeric column, in its own units, or else infinity."""
        return self._column_scales.get(column, inf)

    def read_data(self, x: Any, y: Any) -> tuple[Tensor, Tensor | None]:
        """Converts the user's rows, and their targets unless `y` is None."""
        inputs = self.encode_rows(x)
        if y is None:
            return inputs, None
        targets = self.read_targets(y)
        if len(targets) != len(inputs):
            raise ValueError(
                f"y must have one entry for each of the {len(inputs)} rows, got {len(targets)}"
            )
        return inputs, targets

    def with_census(self, inputs: Tensor, targets: Tensor | None) -> "ModelView":
        """Returns a view in which these rows are counted into the leaves."""
        census = take_census(self.layer, inputs, targets, unit_weights(inputs))
        if self.census:
            # The wording of the rules depends on these, and should not change with the rows.
            census = replace(census, mean=self.mean, spread=self.std)
        return replace(self, census=census)

    def sum_by_column(self, contributions: Tensor) -> Tensor:
        """Sums [rows, features, outputs] into [rows, columns, outputs]."""
        rows, _, outputs = contributions.shape
        sums = contributions.new_zeros(rows, len(self.column_names), outputs)
        return sums.index_add_(1, self._feature_columns, contributions)

    def check_tree(self, tree: int) -> None:
        """Raises ValueError unless the layer has a tree of this index."""
        if tree not in range(self.layer.num_trees):
            raise ValueError(f"tree must be from 0 to {self.layer.num_trees - 1}, got {tree!r}")

    @cached_property
    def _feature_columns(self) -> Tensor:
        return torch.tensor([feature.column for feature in self.features], device="cpu")

    @cached_property
    def _column_scales(self) -> dict[int, float]:
        scales: dict[int, float] = {}
        for feature, std in zip(self.features, self.std.tolist(), strict=True):
            if feature.kind == "number" and std:
                finest = scales.get(feature.column, inf)
                scales[feature.column] = min(finest, feature.scale * std)
        return scales


@runtime_checkable
class Estimator(Protocol):
    """What this folder needs of an estimator. It lets the folder work without scikit-learn."""

    def _view(self) -> ModelView:
        """Returns the fitted model's view."""

    def _with_trees(self, view: ModelView, inputs: Tensor) -> Self:
        """Returns a copy with the view's layer and census, and importances on these inputs."""


Model = TreeEnsemble | Estimator


def view_of(model: Model, x: Any = None, y: Any = None, **names: Unpack[Names]) -> ModelView:
    """Makes the view of a model.

    Args:
        model: a fitted estimator or a `TreeEnsemble`.
        x, y: rows and targets to count, in place of those that an estimator has counted.
        **names: see `Names`.

    Returns:
        The view. It has a census if the model is an estimator or `x` is given.
    """
    unexpected = names.keys() - Names.__annotations__.keys()
    if unexpected:
        raise TypeError(f"unexpected keyword arguments {sorted(unexpected)}")

    if isinstance(model, TreeEnsemble):
        view = _view_of_layer(model, x, y, names)
    elif isinstance(model, Estimator):
        view = _view_of_estimator(model, names.get("feature_names"))
    else:
        raise TypeError(
            "model must be a TreeEnsemble, TELClassifier or TELRegressor, "
            f"got {type(model).__name__}"
        )

    class_names = names.get("class_names")
    if class_names is not None:
        num_classes = len(view.classes) or max(2, view.layer.out_features)
        view = replace(view, classes=_check_names("class_names", class_names, num_classes))

    if x is not None:
        inputs, targets = view.read_data(x, y)
        return view.with_census(inputs, targets)
    if y is not None:
        raise ValueError("y needs the rows x that it belongs to")
    return view


def class_name(label: Any) -> str:
    """Returns a label as it is printed. A bare number would be lost among the other numbers."""
    return str(label) if isinstance(label, (str, bool)) else f"class {label}"


def unit_weights(inputs: Tensor) -> Tensor:
    """Returns a weight of 1 for each row, in float64."""
    return inputs.new_ones(len(inputs), dtype=torch.float64)


def log_probabilities(logits: Tensor) -> Tensor:
    """Converts [..., outputs] to [..., classes]. A single output is the log-odds of class 1."""
    if logits.shape[-1] == 1:
        logits = torch.cat([logits * 0, logits], -1)
    return logits.log_softmax(-1)


def probabilities(logits: Tensor) -> Tensor:
    """Returns the exponential of `log_probabilities`."""
    return log_probabilities(logits).exp()


def _view_of_estimator(estimator: Estimator, feature_names: Sequence[Any] | None) -> ModelView:
    view = estimator._view()
    if feature_names is None:
        return view
    column_names = _check_names("feature_names", feature_names, len(view.column_names))
    return replace(view, column_names=column_names)


def _view_of_layer(layer: TreeEnsemble, x: Any, y: Any, names: Names) -> ModelView:
    num_classes = _count_classes(layer.out_features, y, names)
    feature_names = _feature_names(layer.in_features, x, names.get("feature_names"))
    reader = LayerReader(feature_names, num_classes, next(layer.parameters()).dtype)
    return ModelView(
        layer=plain_layer(layer),
        column_names=feature_names,
        features=[Term(column) for column in range(layer.in_features)],
        classes=range(num_classes),
        has_logits=names.get("logits", False),
        census=None,
        encode_rows=reader.read_rows,
        read_row=reader.read_row,
        read_targets=reader.read_targets,
    )


def _count_classes(num_outputs: int, y: Any, names: Names) -> int:
    """The number of classes that a bare layer predicts, or 0 if nothing suggests classes."""
    targets = None if y is None else as_tensor("y", y)
    if names.get("logits", False) or names.get("class_names") is not None:
        return max(2, num_outputs)
    if targets is not None and _are_labels(targets, num_outputs):
        return max(2, num_outputs, int(targets.max()) + 1)
    return 0


def _are_labels(y: Tensor, num_outputs: int) -> bool:
    """A vector of integers holds labels, unless one output is to predict more than 0 and 1."""
    if y.dim() != 1 or y.is_floating_point():
        return False
    return num_outputs > 1 or set(y.tolist()) <= {0, 1}


def _feature_names(num_features: int, x: Any, given: Sequence[Any] | None) -> list[str]:
    """The given names, or else those of x's columns, or else x0, x1 and so on."""
    if given is not None:
        return _check_names("feature_names", given, num_features)
    labels = list(labelled_columns(x))
    if len(labels) == num_features and all(isinstance(label, str) for label in labels):
        return _check_names("the columns of x", labels, num_features)
    return [f"x{index}" for index in range(num_features)]


def _check_names(argument: str, given: Sequence[Any], count: int) -> list[str]:
    names = [str(name) for name in given]
    if len(names) != count or len(set(names)) != count:
        raise ValueError(
            f"{argument} must be {count} different names, got {len(set(names))} in {len(names)}"
        )
    return names
