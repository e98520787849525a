"""Pruning: removing the branches that held-out rows do not support."""

from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from .. import TreeEnsemble
from .significance import p_value
from .structure import Leaf, Node, Split, leaves_of, left_share, pack, unpack
from .view import Model, ModelView, log_probabilities, unit_weights, view_of

ModelT = TypeVar("ModelT", bound=Model)

# Copying a row takes about this many times as long as multiplying it by a split's weights.
COPY_COST = 4


def prune(
    model: ModelT,
    x: Any,
    y: Any = None,
    *,
    min_rows: float = 5,
    alpha: float = 0.05,
    logits: bool = False,
) -> ModelT:
    """Makes a copy of the model without the branches that held-out rows do not support.

    Args:
        model: a fitted estimator or a `TreeEnsemble`. It is not changed.
        x: the held-out rows.
        y: their targets. If given, sibling leaves merge, from the bottom up, unless their targets
            differ significantly.
        min_rows: a branch is removed if its rows' memberships add up to less. Those rows then
            follow its sibling.
        alpha: the significance level, for each split.
        logits: whether a bare layer's outputs are logits. If so, a single tree's leaves merge as
            probabilities.

    Returns:
        A model of the same type. An estimator then reports its support and importances on `x`.

    Example:
        smaller = prune(model, x_held_out, y_held_out)
        assert count_leaves(smaller) <= count_leaves(model)
    """
    if not min_rows > 0:
        raise ValueError(f"min_rows must be positive, got {min_rows}")
    if not 0 < alpha <= 1:
        raise ValueError(f"alpha must be above 0 and at most 1, got {alpha}")
    view = view_of(model, x, y, logits=logits)
    inputs, targets = view.read_data(x, y)

    pruner = _Pruner(view, inputs, targets, min_rows, alpha)
    all_rows = _Rows(torch.arange(len(inputs), device="cpu"), unit_weights(inputs))
    trees = range(view.layer.num_trees)
    roots = [pruner.prune(unpack(view.layer, tree), all_rows) for tree in trees]

    if isinstance(model, TreeEnsemble):
        return cast(ModelT, pack(roots, like=model))
    pruned = replace(view, layer=pack(roots, like=view.layer)).with_census(inputs, targets)
    return cast(ModelT, model._with_trees(pruned, inputs))


def count_leaves(model: Model) -> int:
    """Counts the leaves of all trees, without those that pruning or padding has cut off.

    Args:
        model: a fitted estimator or a `TreeEnsemble`.

    Returns:
        The number of leaves that some input can reach.
    """
    layer = view_of(model).layer
    count = 0
    for tree in range(layer.num_trees):
        count += sum(1 for _ in leaves_of(unpack(layer, tree)))
    return count


@dataclass(frozen=True)
class _Rows:
    """The rows that reach a node, and how much of each does."""

    index: Tensor
    membership: Tensor

    def branch(self, share: Tensor) -> "_Rows":
        """The rows of a child that gets this share of each."""
        is_reached = share > 0
        return _Rows(self.index[is_reached], (self.membership * share)[is_reached])


@dataclass(frozen=True)
class _Pruner:
    view: ModelView
    inputs: Tensor
    targets: Tensor | None
    min_rows: float
    alpha: float

    def prune(self, node: Node, rows: _Rows) -> Node:
        """Returns what replaces the subtree at `node`."""
        if isinstance(node, Leaf):
            return node
        share = self._left_share(node, rows)
        left_rows = rows.branch(share)
        right_rows = rows.branch(1 - share)
        left_support = left_rows.membership.sum()
        right_support = right_rows.membership.sum()

        if min(left_support, right_support) < self.min_rows:
            larger_child = node.left if left_support > right_support else node.right
            survivor = self.prune(larger_child, rows)
            return survivor if isinstance(survivor, Split) else self._collapse(node, rows)

        left = self.prune(node.left, left_rows)
        right = self.prune(node.right, right_rows)
        # A split above one that stays must stay too, even if its sides are alike on average.
        has_split_below = isinstance(left, Split) or isinstance(right, Split)
        if has_split_below or self._sides_differ(rows, share):
            return Split(node.weight, node.bias, lambda: left, lambda: right)
        return self._collapse(node, rows)

    def _left_share(self, split: Split, rows: _Rows) -> Tensor:
        if COPY_COST * len(rows.index) > len(self.inputs):
            products = (self.inputs @ split.weight)[rows.index]
        else:
            products = self.inputs[rows.index] @ split.weight
        return left_share(self.view.layer, products + split.bias)

    def _sides_differ(self, rows: _Rows, share: Tensor) -> bool:
        if self.targets is None:
            return True
        return p_value(rows.membership, share, self.targets[rows.index]) <= self.alpha

    def _collapse(self, node: Node, rows: _Rows) -> Leaf:
        """Replaces a subtree by the mean of its leaves over its rows."""
        leaves = list(leaves_of(node))
        values = torch.stack([leaf.value for leaf in leaves])
        weight = torch.stack(self._leaf_supports(node, rows)) / rows.membership.sum()
        if self.view.has_logits and self.view.layer.num_trees == 1:
            return Leaf(leaves[0].index, _logits_of_mean_probability(values, weight))
        return Leaf(leaves[0].index, weight @ values)

    def _leaf_supports(self, node: Node, rows: _Rows) -> list[Tensor]:
        if isinstance(node, Leaf):
            return [rows.membership.sum()]
        share = self._left_share(node, rows)
        left = self._leaf_supports(node.left, rows.branch(share))
        right = self._leaf_supports(node.right, rows.branch(1 - share))
        return left + right


def _logits_of_mean_probability(logits: Tensor, weight: Tensor) -> Tensor:
    """Averages [leaves, outputs] as probabilities.

    In a mean of the logits themselves, one confident leaf with few rows would outweigh the others.
    """
    log_mean = (log_probabilities(logits) + weight.log()[:, None]).logsumexp(0)
    if logits.shape[1] == 1:
        return log_mean.diff()
    # A common offset does not change the probabilities. Keep the one that the leaves had.
    return log_mean - log_mean.mean() + weight @ logits.mean(1)
