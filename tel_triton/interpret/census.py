"""What a set of rows says about a layer, in sums that hold no row."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from .. import TreeEnsemble, tree_ensemble
from .attribution import attribute
from .structure import Node, leaves_of, weights

CHUNK_ELEMENTS = 2**22
IMPORTANCE_ROWS = 512  # attribution visits every node, so it takes a sample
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
    values = weight[:, None] if targets is None else torch.cat([weight[:, None], weight[:, None] * targets], 1)
    chunk_rows = max(1, CHUNK_ELEMENTS // x.shape[1])
    chunks = list(zip(x.split(chunk_rows), values.split(chunk_rows), strict=True))
    mean = torch.stack([part[:, 0] @ rows.double() for rows, part in chunks]).sum(0) / weight.sum()
    squares = torch.stack([part[:, 0] @ (rows - mean).square() for rows, part in chunks]).sum(0)
    sums = torch.stack([_leaf_sums(layer, rows.double(), part) for rows, part in chunks]).sum(0)
    return Census(mean, (squares / weight.sum()).sqrt(), sums[..., 0], sums[..., 1:])


def column_importances(
    layer: TreeEnsemble, x: Tensor, weight: Tensor, mean: Tensor, column: Tensor, columns: int
) -> Tensor:
    """Each column's mean absolute contribution, as a share of all. Input i comes from `column[i]`."""
    sample, weight = _thin(weight, SCREENED_ROWS)
    # A rare column that decides its few rows would slip through an even sample, so favour unusual outputs.
    output = partial(tree_ensemble, gamma=layer.gamma, routing=layer.routing)
    chunks = sample.split(max(1, CHUNK_ELEMENTS // x.shape[1]))
    outputs = torch.cat([output(x[rows].double(), *weights(layer)) for rows in chunks])
    change = (outputs - output(mean, *weights(layer))).abs().sum(1)
    favour = 1 + (change / change.mean()).nan_to_num()
    kept, weight = _thin(weight * favour, IMPORTANCE_ROWS)
    sample, weight = sample[kept], weight / favour[kept]
    chunk_rows = max(1, CHUNK_ELEMENTS // (layer.leaf_weight.numel() + layer.in_features * layer.out_features))
    total = weight.new_zeros(columns)
    for rows, share in zip(sample.split(chunk_rows), weight.split(chunk_rows), strict=True):
        parts = by_column(attribute(layer, x[rows].double(), mean), column, columns)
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
def _leaf_sums(layer: TreeEnsemble, x: Tensor, values: Tensor) -> Tensor:
    """The sum over rows of P(leaf) · values is a gradient of the leaves, so it visits reached nodes only."""
    x, values, weight, leaves, bias = (tensor.clone() for tensor in (x, values, *weights(layer)))
    leaves = leaves.new_zeros(*leaves.shape[:2], values.shape[1]).requires_grad_()
    y = tree_ensemble(x, weight, leaves, bias, gamma=layer.gamma, routing=layer.routing)
    return torch.autograd.grad(y, leaves, values)[0]
