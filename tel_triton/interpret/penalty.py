"""A penalty that makes splits use few features: the L1 norm of all but a split's largest weight.

The largest weight is exempt because it sets how sharp the split is. Under a plain L1 penalty,
splits grow soft and leaves grow large, until the tree acts as a linear model.
"""

import torch
from torch import Tensor


def split_penalty(split_weight: Tensor) -> Tensor:
    """Computes each split's penalty, to be added to a loss.

    Args:
        split_weight: [trees, splits, features].

    Returns:
        [trees, splits].
    """
    magnitude = split_weight.abs()
    return magnitude.sum(2) - magnitude.amax(2)


@torch.no_grad()
def shrink_splits(split_weight: Tensor, amount: float | Tensor) -> None:
    """Takes the penalty's proximal step, in place. Unlike its gradient, this leaves exact zeros.

    Args:
        split_weight: [trees, splits, features]. All but each split's largest move towards zero.
        amount: how far they move, stopping at zero. A tensor must broadcast to the weights.

    Raises:
        ValueError: if `split_weight` is computed from other parameters, as under `weight_norm`.

    Example:
        optimizer.step()
        shrink_splits(layer.split_weight, 0.01)
    """
    if split_weight.grad_fn is not None:
        raise ValueError(
            "split_weight is computed from other parameters, so a change to it would be lost; "
            "add split_penalty to the loss instead"
        )
    magnitude = split_weight.abs()
    is_largest = magnitude == magnitude.amax(2, keepdim=True)
    step = magnitude.clamp_(max=amount).copysign_(split_weight)
    split_weight -= step.masked_fill_(is_largest, 0)
