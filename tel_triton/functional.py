"""The layer as a function."""

import torch
from torch import Tensor

from ._ops import operators
from .checks import check_leaves, check_splits, is_autocast
from .problem import Problem
from .routing import Routing


def tree_ensemble(
    x: Tensor,
    split_weight: Tensor,
    leaf_weight: Tensor,
    split_bias: Tensor | None = None,
    *,
    gamma: float | Tensor = 1.0,
    routing: str | Routing = "smooth_step",
    sum_trees: bool = True,
    backend: str = "auto",
    sparse_grad: bool = False,
) -> Tensor:
    """Route x through soft decision trees and add up their leaves.

    Args:
        x: [..., features].
        split_weight: [trees, leaves - 1, features], with the splits in breadth-first order.
        leaf_weight: [trees, leaves, outputs].
        split_bias: [trees, leaves - 1].
        gamma: the width of the band of logits in which a row goes both ways; a float or a 0-d tensor.
        routing: "smooth_step", "logistic", "hard" or a `Routing`.
        sum_trees: whether to add up the trees' outputs.
        backend: "auto", "triton", "triton_dense", "triton_sparse", "cpu", "cpu_dense" or "reference".
        sparse_grad: whether the weights' gradients are COO tensors, of the (tree, node) rows that are not all zero.

    Returns:
        [..., outputs], or [..., trees, outputs] without `sum_trees`.
    """
    check_splits(x, split_weight, split_bias, gamma)
    check_leaves(x, split_weight, leaf_weight)
    dtype = torch.get_autocast_dtype(x.device.type) if is_autocast(x) else x.dtype
    return evaluate(
        Problem(
            x,
            split_weight,
            leaf_weight,
            split_bias,
            gamma,
            Routing.named(routing),
            bool(sum_trees),
            dtype,
        ),
        backend,
        sparse_grad,
    )


def evaluate(problem: Problem, backend: str, sparse_grad: bool = False) -> Tensor:
    """Run the operator on checked arguments, where x may have any leading dimensions and gamma a gradient."""
    x, split_weight, _, split_bias, gamma, *_ = problem
    if isinstance(gamma, Tensor):
        if gamma.requires_grad:
            # The output depends on logit / gamma alone, so a factor that equals 1 can carry gamma's gradient.
            one = gamma.detach() / gamma
            split_bias = None if split_bias is None else split_bias * one
            problem = problem._replace(
                split_weight=split_weight * one, split_bias=split_bias, gamma=gamma.detach()
            )
    elif not isinstance(gamma, float):
        problem = problem._replace(gamma=float(gamma))
    if x.dim() == 2:
        return operators.tree_ensemble(problem, backend, sparse_grad)
    y = operators.tree_ensemble(
        problem._replace(x=x.reshape(-1, x.shape[-1])), backend, sparse_grad
    )
    return y.reshape(*x.shape[:-1], *y.shape[1:])
