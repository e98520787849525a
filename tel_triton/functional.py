"""The layer as a function."""

import torch
from torch import Tensor

from . import op
from .checks import check_choice, check_leaves, check_splits, is_autocast
from .problem import ROUTINGS, Problem, sum_dtype


def tree_ensemble(
    x: Tensor,
    split_weight: Tensor,
    leaf_weight: Tensor,
    split_bias: Tensor | None = None,
    *,
    gamma: float | Tensor = 1.0,
    routing: str = "smooth_step",
    sum_trees: bool = True,
    backend: str = "auto",
) -> Tensor:
    """Route x through soft decision trees and add up their leaves.

    Args:
        x: [..., features].
        split_weight: [trees, leaves - 1, features], with the splits in breadth-first order.
        leaf_weight: [trees, leaves, outputs].
        split_bias: [trees, leaves - 1].
        gamma: the width of the band of logits in which a row goes both ways; a float or a 0-d tensor.
        routing: "smooth_step", "logistic" or "hard".
        sum_trees: whether to add up the trees' outputs.
        backend: "auto", "triton", "triton_dense", "triton_sparse", "cpu", "cpu_dense" or "reference".

    Returns:
        [..., outputs], or [..., trees, outputs] without `sum_trees`.
    """
    check_splits(x, split_weight, split_bias, gamma)
    check_leaves(x, split_weight, leaf_weight)
    check_choice("routing", routing, ROUTINGS)
    y = evaluate(x, split_weight, leaf_weight, split_bias, gamma, ROUTINGS[routing], bool(sum_trees), backend)
    dtype = torch.get_autocast_dtype(x.device.type) if is_autocast(x) else x.dtype
    return y if y.dtype == dtype else y.to(dtype)


def gamma_tensor(gamma: float | Tensor, x: Tensor) -> Tensor:
    if isinstance(gamma, Tensor):
        return gamma
    if torch.compiler.is_compiling():  # a product takes gamma as a variable, where `full` compiles for each value
        return x.new_ones((), dtype=sum_dtype(x)) * gamma
    return torch.full((), float(gamma), dtype=sum_dtype(x), device=x.device)


def evaluate(
    x: Tensor,
    split_weight: Tensor,
    leaf_weight: Tensor,
    split_bias: Tensor | None,
    gamma: float | Tensor,
    routing: int,
    sum_trees: bool,
    backend: str,
) -> Tensor:
    """Run the operator on checked arguments, with any leading dimensions. The result has the dtype of sums."""
    gamma = gamma_tensor(gamma, x)
    if gamma.requires_grad:
        # The output depends on logit / gamma alone, so a factor that equals 1 can carry gamma's gradient.
        one, gamma = gamma.detach() / gamma, gamma.detach()
        split_weight, split_bias = split_weight * one, None if split_bias is None else split_bias * one
    rows = x if x.dim() == 2 else x.reshape(-1, x.shape[-1])
    y = op.tree_ensemble(Problem(rows, split_weight, leaf_weight, split_bias, gamma, routing, sum_trees), backend)
    return y if x.dim() == 2 else y.reshape(*x.shape[:-1], *y.shape[1:])
