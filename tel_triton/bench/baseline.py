"""The baselines: the same trees in dense PyTorch, and an MLP with as many parameters.

`dense` is the fastest dense PyTorch that we could write. One matrix product gives every logit, each
level takes one multiplication and one concatenation, and one matrix product adds up the leaves. The
weights are stored level by level, so that a level of all the trees is contiguous. They are put in
that order before the timing starts. Under torch.compile, this took 8% to 22% less time on a CPU
than the same steps in the layer's own layout.

`mlp` is another function of the rows. It is what a network would otherwise have in the layer's
place.
"""

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear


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


def draw_mlp_weights(x: Tensor, leaf_weight: Tensor) -> list[Tensor]:
    """Draw the weights that `mlp` takes, with a hidden unit for each leaf of each tree.

    A unit has as many weights as a split and a leaf together. A unit for each split would match the
    trees' parameters more closely, but such an odd width would slow the matrix products.

    Args:
        x: [rows, features]. The weights get its device and dtype.
        leaf_weight: [trees, leaves, outputs].
    """
    features = x.shape[1]
    trees, leaves, outputs = leaf_weight.shape
    units = trees * leaves
    generator = torch.Generator(x.device).manual_seed(0)
    hidden_weight = x.new_empty(units, features).normal_(std=features**-0.5, generator=generator)
    output_weight = x.new_empty(outputs, units).normal_(std=units**-0.5, generator=generator)
    return [hidden_weight, output_weight, x.new_zeros(units)]


def mlp(x: Tensor, hidden_weight: Tensor, output_weight: Tensor, hidden_bias: Tensor) -> Tensor:
    """Apply one hidden layer of GELUs. Like the trees, it adds no bias to the outputs."""
    return linear(gelu(linear(x, hidden_weight, hidden_bias)), output_weight)


def _reorder_nodes(tensor: Tensor, order: Tensor) -> Tensor:
    """From [trees, nodes, ...] to [nodes * trees, ...], with the nodes in the given order."""
    return tensor[:, order].transpose(0, 1).flatten(0, 1)
