"""Sharing out the change in a layer's output among its inputs."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import TreeEnsemble
from .structure import left_share, weights


class Attribution(NamedTuple):
    baseline: Tensor  # [outputs]: layer(reference)
    output: Tensor  # [rows, outputs]: layer(x)
    parts: Tensor  # [rows, features, outputs], whose sum over the features is their difference, exactly


def attribute(layer: TreeEnsemble, x: Tensor, reference: Tensor) -> Attribution:
    """Divide layer(x) - layer(reference) among the features, in float64, visiting only the nodes that matter.

    A node's value is V = S V_left + (1 - S) V_right. With bars for the means over the row and the reference,
        ΔV = ΔS (V̄_left - V̄_right) + S̄ ΔV_left + (1 - S̄) ΔV_right,
    which gives each split a part of the change. Its logit is linear, so the part divides among the inputs
    as weight · Δx does.
    """
    weight, leaves, bias = weights(layer)
    points, change = (
        torch.cat([reference[None], x]),
        x - reference,
    )  # row 0 is the reference from here on
    tree = torch.arange(layer.num_trees, device="cpu")
    node, reach, levels = torch.zeros_like(tree), x.new_ones(len(x), len(tree)), []
    for _ in range(layer.depth):
        split = weight[tree, node].double()
        share, logit_change = (
            left_share(layer, points @ split.T + bias[tree, node]),
            change @ split.T,
        )
        slope = torch.where(logit_change == 0, 0, (share[1:] - share[0]) / logit_change)
        sides = torch.stack([share, 1 - share], 2)
        children = (reach[..., None] * (sides[1:] + sides[0]) / 2).flatten(1)
        kept = children.any(0).nonzero()[:, 0]
        levels.append((split, share, reach * slope, kept))
        tree, node, reach = tree[kept // 2], 2 * node[kept // 2] + 1 + kept % 2, children[:, kept]

    value = leaves[tree, node - weight.shape[1]].double().expand(len(points), -1, -1)
    gain = x.new_zeros(len(x), layer.in_features, layer.out_features)
    for split, share, per_gap, kept in reversed(levels):
        both = value.new_zeros(len(points), 2 * len(split), layer.out_features).index_copy_(
            1, kept, value
        )
        gap = both[:, 0::2] - both[:, 1::2]
        gain += torch.einsum("bnk,np->bpk", per_gap[..., None] * (gap[1:] + gap[0]) / 2, split)
        value = torch.lerp(both[:, 1::2], both[:, 0::2], share[..., None])
    return Attribution(value[0].sum(0), value[1:].sum(1), gain * change[..., None])
