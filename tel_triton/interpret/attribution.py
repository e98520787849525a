"""Dividing the change in a layer's output, from a reference row to another, among its inputs.

A node's value is V = S V_left + (1 - S) V_right, where S is its left share. With Δ for the change
from the reference to the row, and a bar for the mean of the two,

    ΔV = ΔS (V̄_left - V̄_right) + S̄ ΔV_left + (1 - S̄) ΔV_right.

The first summand is the split's own part of the change, and the others recurse into its children.
The split's logit is linear in the inputs, so its part divides among them as weight · Δx does.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import TreeEnsemble
from .structure import detached_weights, left_share


class Attribution(NamedTuple):
    """The result of `attribute`.

    Attributes:
        baseline: [outputs], the layer's output for the reference.
        output: [rows, outputs], its output for the rows.
        contributions: [rows, features, outputs]. Their sum over the features is exactly
            `output - baseline`.
    """

    baseline: Tensor
    output: Tensor
    contributions: Tensor


class _Level(NamedTuple):
    """The nodes at one depth, in all trees, that the reference or some row reaches."""

    split_weight: Tensor  # [nodes, features]
    left_share: Tensor  # [1 + rows, nodes], the reference first
    sensitivity: Tensor  # [rows, nodes]: ΔS / Δlogit, times the mean shares on the path to the node
    reached_children: Tensor  # indices into [2 * nodes], where each left child precedes its sibling


def attribute(layer: TreeEnsemble, x: Tensor, reference: Tensor) -> Attribution:
    """Divides `layer(x) - layer(reference)` among the features, visiting only reached nodes.

    Args:
        layer: a layer on the CPU. Its trees are added up.
        x: [rows, features], in float64.
        reference: [features], in float64.

    Returns:
        Both outputs and each feature's contribution to their difference, in float64.
    """
    change = x - reference
    points = torch.cat([reference[None], x])
    levels, leaf_values = _descend(layer, points, change)

    # Go back up, one level at a time. `values` is [1 + rows, nodes of the level, outputs].
    values = leaf_values.expand(len(points), -1, -1)
    effect_per_unit = x.new_zeros(len(x), layer.in_features, layer.out_features)
    for level in reversed(levels):
        children = values.new_zeros(len(points), 2 * len(level.split_weight), layer.out_features)
        children.index_copy_(1, level.reached_children, values)
        left = children[:, 0::2]
        right = children[:, 1::2]
        difference = left - right
        effect_per_logit = level.sensitivity[..., None] * (difference[1:] + difference[0]) / 2
        effect_per_unit += torch.einsum("bnk,np->bpk", effect_per_logit, level.split_weight)
        values = torch.lerp(right, left, level.left_share[..., None])

    return Attribution(
        baseline=values[0].sum(0),
        output=values[1:].sum(1),
        contributions=effect_per_unit * change[..., None],
    )


def _descend(layer: TreeEnsemble, points: Tensor, change: Tensor) -> tuple[list[_Level], Tensor]:
    """Returns the reached splits by level, and the reached leaves' values, [leaves, outputs]."""
    split_weight, leaf_weight, split_bias = detached_weights(layer)
    # `tree` and `node` list the reached nodes of the current level, starting with the roots.
    tree = torch.arange(layer.num_trees, device="cpu")
    node = torch.zeros_like(tree)
    path_share = change.new_ones(len(change), len(tree))
    levels = []
    for _ in range(layer.depth):
        weight = split_weight[tree, node].double()
        share = left_share(layer, points @ weight.T + split_bias[tree, node])
        logit_change = change @ weight.T
        slope = torch.where(logit_change == 0, 0, (share[1:] - share[0]) / logit_change)

        both_shares = torch.stack([share, 1 - share], 2)
        child_share = (path_share[..., None] * (both_shares[1:] + both_shares[0]) / 2).flatten(1)
        reached = child_share.any(0).nonzero()[:, 0]
        levels.append(_Level(weight, share, path_share * slope, reached))

        parent = reached // 2
        side = reached % 2
        tree = tree[parent]
        node = 2 * node[parent] + 1 + side
        path_share = child_share[:, reached]

    num_splits = split_weight.shape[1]
    return levels, leaf_weight[tree, node - num_splits].double()
