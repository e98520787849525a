"""Statistics of a set of rows under a layer. They are sums, so a stored model holds no row."""

from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from .. import TreeEnsemble, tree_ensemble
from .structure import Node, detached_weights, leaves_of

# Work on many rows is done in chunks whose temporary tensors hold about this many elements.
CHUNK_ELEMENTS = 2**22


@dataclass(frozen=True)
class Census:
    """Weighted statistics of a set of rows. Pickled estimators hold this class.

    Attributes:
        mean: [features], the means of the layer's inputs.
        spread: [features], their standard deviations.
        support: [trees, leaves], the sum of the rows' memberships of each leaf.
        target_sum: [trees, leaves, targets], the sum of membership times target. The last axis is
            empty if no targets were given.
    """

    mean: Tensor
    spread: Tensor
    support: Tensor
    target_sum: Tensor

    def rows(self, tree: int, node: Node) -> float:
        """Returns the soft count of the rows that reach a node of this tree."""
        leaves = [leaf.index for leaf in leaves_of(node)]
        return self.support[tree, leaves].sum().item()


def rows_per_chunk(elements_per_row: int) -> int:
    """Returns how many rows of this size to process at once."""
    return max(1, CHUNK_ELEMENTS // elements_per_row)


def take_census(layer: TreeEnsemble, x: Tensor, targets: Tensor | None, weight: Tensor) -> Census:
    """Counts rows into the layer's leaves.

    Args:
        layer: a layer on the CPU.
        x: [rows, features], its inputs.
        targets: [rows, targets], one-hot for classes, or None.
        weight: [rows], in float64.

    Returns:
        The statistics, in float64.
    """
    if targets is None:
        targets = x[:, :0]
    chunk_rows = rows_per_chunk(x.shape[1] + targets.shape[1])
    chunks = [slice(start, start + chunk_rows) for start in range(0, len(x), chunk_rows)]

    total = reduce(torch.add, (weight[rows] @ x[rows].double() for rows in chunks))
    mean = total / weight.sum()
    squares = reduce(torch.add, (weight[rows] @ (x[rows] - mean).square() for rows in chunks))
    spread = (squares / weight.sum()).sqrt()
    leaf_sums = reduce(
        torch.add, (_leaf_sums(layer, x[rows], targets[rows], weight[rows]) for rows in chunks)
    )
    return Census(mean, spread, support=leaf_sums[..., 0], target_sum=leaf_sums[..., 1:])


@torch.inference_mode(False)
@torch.enable_grad()
def _leaf_sums(layer: TreeEnsemble, x: Tensor, targets: Tensor, weight: Tensor) -> Tensor:
    """Sums membership * weight * (1, targets) over the rows: [trees, leaves, 1 + targets].

    This has the form of the layer's gradient with respect to its leaves. Computing it as one
    visits only the nodes that the rows reach.
    """
    summands = torch.cat([weight[:, None], weight[:, None] * targets], 1)
    split_weight, _, split_bias = detached_weights(layer)
    # Autograd cannot save a tensor that was made in inference mode, but it can save a copy.
    x = x.to(torch.float64, copy=True)
    split_weight = split_weight.to(torch.float64, copy=True)
    split_bias = split_bias.to(torch.float64, copy=True)
    leaves = x.new_zeros(layer.num_trees, 2**layer.depth, summands.shape[1]).requires_grad_()
    y = tree_ensemble(x, split_weight, leaves, split_bias, gamma=layer.gamma, routing=layer.routing)
    return torch.autograd.grad(y, leaves, summands)[0]
