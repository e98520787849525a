"""The baseline: the fastest dense PyTorch that we could write.

One product gives every logit, each level is one product and one concatenation of contiguous slabs, and one
product adds up the leaves. Its weights are stored level by level for that, at no cost to its timings. Under
torch.compile this took 8% to 22% less time on a CPU than the same steps in the layer's own layout.
"""

import torch
from torch import Tensor


def arrange(
    x: Tensor, split_weight: Tensor, leaf_weight: Tensor, split_bias: Tensor
) -> list[Tensor]:
    """From the layer's layouts, or their gradients', to the baseline's."""
    splits = split_weight.shape[1]
    levels = [torch.zeros(1, dtype=torch.long, device=x.device)]
    for _ in range(splits.bit_length()):
        levels.append(torch.cat([2 * levels[-1] + 1, 2 * levels[-1] + 2]))
    nodes, leaves = torch.cat(levels[:-1]), levels[-1] - splits
    ordered = split_weight[:, nodes], leaf_weight[:, leaves], split_bias[:, nodes]
    return [x, *(tensor.transpose(0, 1).flatten(0, 1) for tensor in ordered)]


def dense(
    x: Tensor, split_weight: Tensor, leaf_weight: Tensor, split_bias: Tensor, gamma: Tensor
) -> Tensor:
    """Smooth-step trees, summed, on arranged weights."""
    trees = len(leaf_weight) - len(split_weight)
    u = (torch.addmm(split_bias[:, None], split_weight, x.T) / gamma + 0.5).clamp(0, 1)
    depth = (len(split_weight) // trees).bit_length()
    root, *levels = (u * u * (3 - 2 * u)).split([trees << level for level in range(depth)])
    probability = torch.cat([root, 1 - root])
    for level in levels:
        left = probability * level
        probability = torch.cat([left, probability - left])
    return probability.T @ leaf_weight
