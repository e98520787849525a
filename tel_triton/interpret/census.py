"""What a set of rows says about a layer, in sums that hold no row."""

from dataclasses import dataclass
from functools import partial, reduce

import torch
from torch import Tensor

from .. import TreeEnsemble, tree_ensemble
from .attribution import attribute
from .structure import Node, leaves_of, weights

CHUNK_ELEMENTS = 2**22
IMPORTANCE_ROWS = 512  # attribution costs a product for each output, so it takes a sample
SCREENED_ROWS = 2**14  # those whose outputs guide that sample


@dataclass(frozen=True)
class Census:
    mean: Tensor  # [features]
    spread: Tensor  # [features], standard deviations
    support: Tensor  # [trees, leaves]: the sum of the rows' memberships
    target_sum: Tensor  # [trees, leaves, targets], with no targets where none were given

    def rows(self, tree: int, node: Node) -> float:
        return self.support[tree, [leaf.index for leaf in leaves_of(node)]].sum().item()


def take_census(layer: TreeEnsemble, x: Tensor, targets: Tensor | None, weight: Tensor) -> Census:
    targets = x[:, :0] if targets is None else targets
    chunk_rows = max(1, CHUNK_ELEMENTS // (x.shape[1] + targets.shape[1]))
    chunks = list(zip(*(tensor.split(chunk_rows) for tensor in (x, targets, weight)), strict=True))
    mean = reduce(torch.add, (share @ rows.double() for rows, _, share in chunks)) / weight.sum()
    squares = reduce(torch.add, (share @ (rows - mean).square() for rows, _, share in chunks))
    sums = reduce(torch.add, (_leaf_sums(layer, *chunk) for chunk in chunks))
    return Census(mean, (squares / weight.sum()).sqrt(), sums[..., 0], sums[..., 1:])


def column_importances(
    layer: TreeEnsemble, x: Tensor, weight: Tensor, mean: Tensor, column: Tensor, columns: int
) -> Tensor:
    """Each column's mean absolute contribution, as a share of all. Input i comes from `column[i]`."""
    sample, weight = _thin(weight, SCREENED_ROWS)
    # A rare column that decides its few rows would slip through an even sample, so favour unusual outputs.
    output = partial(tree_ensemble, gamma=layer.gamma, routing=layer.routing)
    parameters = [tensor.double() for tensor in weights(layer)]
    baseline = output(mean, *parameters)
    chunks = sample.split(max(1, CHUNK_ELEMENTS // (x.shape[1] + layer.out_features)))
    change = torch.cat(
        [(output(x[rows].double(), *parameters) - baseline).abs().sum(1) for rows in chunks]
    )
    favour = 1 + (change / change.mean()).nan_to_num()
    kept, weight = _thin(weight * favour, IMPORTANCE_ROWS)
    sample, weight = sample[kept], weight / favour[kept]
    chunk_rows = max(
        1, CHUNK_ELEMENTS // (layer.leaf_weight.numel() + layer.in_features * layer.out_features)
    )
    total = weight.new_zeros(columns)
    for rows, share in zip(sample.split(chunk_rows), weight.split(chunk_rows), strict=True):
        parts = by_column(attribute(layer, x[rows].double(), mean).parts, column, columns)
        total += share @ parts.abs().sum(2)
    return total / total.sum() if total.any() else total


def by_column(parts: Tensor, column: Tensor, columns: int) -> Tensor:
    """[rows, features, outputs] -> [rows, columns, outputs]."""
    return parts.new_zeros(len(parts), columns, parts.shape[2]).index_add_(1, column, parts)


def _thin(weight: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """Up to `most` rows, drawn evenly in proportion to their weights, and the weights that they stand for."""
    if len(weight) <= most:
        return weight.nonzero()[:, 0], weight[weight != 0]
    draws = (weight.new_ones(most).cumsum(0) - 0.5) * weight.sum() / most
    rows, counts = torch.searchsorted(weight.cumsum(0), draws).unique(return_counts=True)
    return rows, counts.to(weight.dtype)


@torch.inference_mode(False)
@torch.enable_grad()
def _leaf_sums(layer: TreeEnsemble, x: Tensor, targets: Tensor, share: Tensor) -> Tensor:
    """The sum over rows of P(leaf) · share · (1, targets) is a gradient, so it visits reached nodes only."""
    values = torch.cat([share[:, None], share[:, None] * targets], 1)
    x, weight, bias = (tensor.to(torch.float64, copy=True) for tensor in (x, *weights(layer)[::2]))
    leaves = x.new_zeros(layer.num_trees, 2**layer.depth, values.shape[1]).requires_grad_()
    y = tree_ensemble(x, weight, leaves, bias, gamma=layer.gamma, routing=layer.routing)
    return torch.autograd.grad(y, leaves, values)[0]
