"""The baseline: the fastest dense PyTorch that we could write.

One matrix product gives every logit, each level takes one multiplication and one concatenation,
and one matrix product adds up the leaves. The weights are stored level by level, so that a level
of all the trees is contiguous. They are put in that order before the timing starts.

Under torch.compile, this took 8% to 22% less time on a CPU than the same steps in the layer's own
layout.
"""

import torch
from torch import Tensor


def arrange(
    x: Tensor, split_weight: Tensor, leaf_weight: Tensor, split_bias: Tensor
) -> list[Tensor]:
    """Convert the layer's tensors, or their gradients, to the layout that `dense` takes.

    Within a level, all the left children come before all the right children, since that is the
    order in which `dense` concatenates them. The trees vary fastest.

    Args:
        x: [rows, features].
        split_weight: [trees, splits, features].
        leaf_weight: [trees, leaves, outputs].
        split_bias: [trees, splits].

    Returns:
        x unchanged, split_weight as [splits * trees, features], leaf_weight as
        [leaves * trees, outputs], and split_bias as [splits * trees].
    """
    splits = split_weight.shape[1]
    depth = splits.bit_length()

    # In the layer's numbering, the children of node i are 2i + 1 and 2i + 2.
    nodes = torch.zeros(1, dtype=torch.long, device=x.device)
    split_levels = []
    for _ in range(depth):
        split_levels.append(nodes)
        nodes = torch.cat([2 * nodes + 1, 2 * nodes + 2])
    split_order = torch.cat(split_levels)
    leaf_order = nodes - splits

    return [
        x,
        _reorder_nodes(split_weight, split_order),
        _reorder_nodes(leaf_weight, leaf_order),
        _reorder_nodes(split_bias, split_order),
    ]


def dense(
    x: Tensor, split_weight: Tensor, leaf_weight: Tensor, split_bias: Tensor, gamma: Tensor
) -> Tensor:
    """Sum smooth-step trees by evaluating every node for every row.

    Args:
        x: [rows, features].
        split_weight: [splits * trees, features], from `arrange`.
        leaf_weight: [leaves * trees, outputs], from `arrange`.
        split_bias: [splits * trees], from `arrange`.
        gamma: The width of the smooth step's band, as a 0-d tensor.

    Returns:
        [rows, outputs].
    """
    # Each tree has one more leaf than it has splits.
    trees = len(leaf_weight) - len(split_weight)
    depth = (len(split_weight) // trees).bit_length()

    # Where each logit lies in the band, from 0 to 1: [splits * trees, rows].
    u = (torch.addmm(split_bias[:, None], split_weight, x.T) / gamma + 0.5).clamp(0, 1)
    level_sizes = [trees * 2**level for level in range(depth)]
    left_shares = (u * u * (3 - 2 * u)).split(level_sizes)

    # The probability of reaching each node of a level, starting with the root's children.
    probability = torch.cat([left_shares[0], 1 - left_shares[0]])
    for left_share in left_shares[1:]:
        left = probability * left_share
        probability = torch.cat([left, probability - left])
    return probability.T @ leaf_weight


def _reorder_nodes(tensor: Tensor, order: Tensor) -> Tensor:
    """From [trees, nodes, ...] to [nodes * trees, ...], with the nodes in the given order."""
    return tensor[:, order].transpose(0, 1).flatten(0, 1)
