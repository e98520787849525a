"""A penalty that makes splits use few features: the L1 norm of all but each split's largest weight.

The largest goes free because it sets how sharp the split is. Under a plain L1 penalty, splits grow soft
and leaves grow large, until the tree is a linear model in disguise.
"""

import torch
from torch import Tensor


def split_penalty(split_weight: Tensor) -> Tensor:
    """The penalty of each split: [trees, leaves - 1]."""
    size = split_weight.abs()
    return size.sum(2) - size.amax(2)


@torch.no_grad()
def shrink_splits(split_weight: Tensor, amount: float | Tensor) -> None:
    """The penalty's proximal step, in place: move the weights towards zero by `amount`, and stop there.

    Call it after each step of the optimiser. Unlike the penalty's gradient, it leaves exact zeros.
    """
    if split_weight.grad_fn is not None:
        raise ValueError(
            "split_weight is computed from other parameters, so a change to it would be lost; "
            "add split_penalty to the loss instead"
        )
    size = split_weight.abs()
    is_largest = size == size.amax(2, keepdim=True)
    split_weight -= size.clamp_(max=amount).copysign_(split_weight).masked_fill_(is_largest, 0)
