"""Collapsing the branches that rows do not support."""

from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from .. import TreeEnsemble
from .reading import Readable, Reading, read, unit_weights
from .structure import Leaf, Node, Split, leaves_of, left_share, pack, unpack

M = TypeVar("M", bound=Readable)


def prune(
    model: M,
    x: Any,
    y: Any = None,
    *,
    min_rows: float = 5,
    alpha: float = 0.05,
    logits: bool = False,
) -> M:
    """A copy of the model without the branches that the held-out rows x do not support.

    A branch goes if the memberships of its rows add up to less than `min_rows`, and they follow its sibling.
    Given y, two sibling leaves also merge, from the bottom up, unless their targets differ at the level
    `alpha`. A pruned estimator reports support and importances on x. `logits` says of a bare layer that its
    outputs are logits, so that a single tree's leaves merge as probabilities.
    """
    if not min_rows > 0:
        raise ValueError(f"min_rows must be positive, got {min_rows}")
    if not 0 < alpha <= 1:
        raise ValueError(f"alpha must be above 0 and at most 1, got {alpha}")
    reading = read(model, x, y, logits=logits)
    inputs, targets = reading.data(x, y)
    pruner = _Pruner(reading, inputs, targets, min_rows, alpha)
    everyone = _Rows(torch.arange(len(inputs), device="cpu"), unit_weights(inputs))
    roots = [
        pruner.prune(unpack(reading.layer, tree), everyone)
        for tree in range(reading.layer.num_trees)
    ]
    if isinstance(model, TreeEnsemble):
        return cast(M, pack(roots, model))
    smaller = replace(reading, layer=pack(roots, reading.layer))
    return cast(M, model._with_trees(smaller.counted(inputs, targets), inputs))


def count_leaves(model: Readable) -> int:
    """The number of leaves in all trees, without those that pruning or padding has cut off."""
    layer = read(model).layer
    return sum(1 for tree in range(layer.num_trees) for _ in leaves_of(unpack(layer, tree)))


def p_value(membership: Tensor, share: Tensor, targets: Tensor) -> float:
    """Test that, among a node's rows, the share that goes left says nothing about the targets.

    It is the score test of their covariance. With hard routing and classes, it is Pearson's chi-squared.
    """
    weight = membership / membership.sum()
    contrast = membership * (share - weight @ share)
    if (targets.count_nonzero(1) == 1).all() and (targets.sum(1) == 1).all():
        # Classes' covariance has a known inverse, where the general way would take the cube of their number.
        frequency = weight @ targets
        score, variances = (contrast @ targets)[frequency > 0], frequency[frequency > 0]
        return _chi_squared(score, variances, contrast, len(variances) - 1)
    residual = targets - targets[0]  # so that a constant target is exactly zero
    residual = residual - weight @ residual
    spread = (weight @ residual.square()).sqrt()
    residual = residual[:, spread > 0] / spread[spread > 0]
    if not residual.numel():
        return 1.0
    variances, directions = torch.linalg.eigh(residual.T @ (weight[:, None] * residual))
    free = variances > 1e-8  # targets that add up to a constant lose a degree of freedom
    return _chi_squared(
        contrast @ residual @ directions[:, free], variances[free], contrast, int(free.sum())
    )


def _chi_squared(score: Tensor, variances: Tensor, contrast: Tensor, freedom: int) -> float:
    if not freedom or not contrast.any():
        return 1.0
    statistic = (score.square() / variances).sum() / contrast.square().sum()
    return torch.special.gammaincc(statistic.new_tensor(freedom / 2), statistic / 2).item()


@dataclass(frozen=True)
class _Rows:
    index: Tensor
    membership: Tensor

    def scaled(self, share: Tensor) -> "_Rows":
        return _Rows(self.index[share > 0], (self.membership * share)[share > 0])


@dataclass(frozen=True)
class _Pruner:
    reading: Reading
    inputs: Tensor
    targets: Tensor | None
    min_rows: float
    alpha: float

    def prune(self, node: Node, rows: _Rows) -> Node:
        if isinstance(node, Leaf):
            return node
        share = self._share(node, rows)
        to_left, to_right = rows.scaled(share), rows.scaled(1 - share)
        left_rows, right_rows = to_left.membership.sum(), to_right.membership.sum()
        if min(left_rows, right_rows) < self.min_rows:
            survivor = self.prune(node.left if left_rows > right_rows else node.right, rows)
            if isinstance(survivor, Split):
                return survivor
        else:
            left, right = self.prune(node.left, to_left), self.prune(node.right, to_right)
            # A split above one that stays must stay too, though its sides may be alike on average.
            if (
                isinstance(left, Split)
                or isinstance(right, Split)
                or self._sides_differ(rows, share)
            ):
                return Split(node.weight, node.bias, (left, right).__getitem__)
        return Leaf(next(leaves_of(node)).index, self._merged(node, rows))

    def _share(self, split: Split, rows: _Rows) -> Tensor:
        inputs, weight = self.inputs, split.weight
        # Copying a row takes several times as long as multiplying it.
        logit = (
            (inputs @ weight)[rows.index]
            if 4 * len(rows.index) > len(inputs)
            else inputs[rows.index] @ weight
        )
        return left_share(self.reading.layer, logit + split.bias)

    def _sides_differ(self, rows: _Rows, share: Tensor) -> bool:
        return (
            self.targets is None
            or p_value(rows.membership, share, self.targets[rows.index]) <= self.alpha
        )

    def _merged(self, node: Node, rows: _Rows) -> Tensor:
        """The mean of a subtree's leaves over its rows."""
        support = torch.stack(self._support(node, rows)) / rows.membership.sum()
        values = torch.stack([leaf.value for leaf in leaves_of(node)])
        if not self.reading.logits or self.reading.layer.num_trees > 1:
            return support @ values
        # In a mean of logits, one confident leaf with few rows would outvote the others.
        logits = (self.reading.log_probabilities(values) + support.log()[:, None]).logsumexp(0)
        return (
            logits.diff()
            if values.shape[1] == 1
            else logits - logits.mean() + support @ values.mean(1)
        )

    def _support(self, node: Node, rows: _Rows) -> list[Tensor]:
        if isinstance(node, Leaf):
            return [rows.membership.sum()]
        share = self._share(node, rows)
        return self._support(node.left, rows.scaled(share)) + self._support(
            node.right, rows.scaled(1 - share)
        )
