"""Sharing out the change in a layer's output among its inputs."""

import torch
from torch import Tensor

from .. import TreeEnsemble
from .structure import left_share, weights


def attribute(layer: TreeEnsemble, x: Tensor, reference: Tensor) -> Tensor:
    """[rows, features, outputs], whose sum over the features is layer(x) - layer(reference) exactly.

    A node's value is V = S V_left + (1 - S) V_right. With bars for the means over the row and the reference,
        ΔV = ΔS (V̄_left - V̄_right) + S̄ ΔV_left + (1 - S̄) ΔV_right,
    which gives each split a part of the change. Its logit is linear, so the part divides among the inputs
    as weight · Δx does.
    """
    weight, leaves, bias = weights(layer)
    change = x - reference
    reference_logit, logit_change = weight @ reference + bias, torch.einsum("bp,tnp->btn", change, weight)
    reference_share = left_share(layer, reference_logit)[None]
    share = left_share(layer, torch.einsum("bp,tnp->btn", x, weight) + bias)
    slope = torch.where(logit_change == 0, 0, (share - reference_share) / logit_change)
    gap = (_gaps(share, leaves) + _gaps(reference_share, leaves)) / 2
    per_logit = (_reach((share + reference_share) / 2) * slope)[..., None] * gap
    return torch.einsum("btnk,tnp->bpk", per_logit, weight) * change[..., None]


def _gaps(share: Tensor, leaves: Tensor) -> Tensor:
    """V_left - V_right at each split: [rows, trees, splits, outputs]."""
    value, gaps = leaves.expand(len(share), -1, -1, -1), []
    while width := value.shape[2] // 2:
        gaps.append(value[:, :, 0::2] - value[:, :, 1::2])
        value = value[:, :, 1::2] + share[:, :, width - 1 : 2 * width - 1, None] * gaps[-1]
    return torch.cat(gaps[::-1], dim=2)


def _reach(share: Tensor) -> Tensor:
    """The probability of getting to each split."""
    levels = [torch.ones_like(share[:, :, :1])]
    while 2 * (width := levels[-1].shape[2]) < share.shape[2]:
        left = levels[-1] * share[:, :, width - 1 : 2 * width - 1]
        levels.append(torch.stack([left, levels[-1] - left], dim=3).flatten(2))
    return torch.cat(levels, dim=2)
