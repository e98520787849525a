"""The layer as a function: it checks the arguments, and hands a `Problem` to `_ops`."""

import torch
from torch import Tensor

from ._ops import entry, fx_tracing
from .checks import check_leaves, check_splits, device_type, is_autocast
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

    Each split has the logit `x · weight + bias`, which the routing turns into the probability of
    going left. A tree's output is the sum of its leaves, each times the probability of reaching it.

    Args:
        x: [..., features].
        split_weight: [trees, leaves - 1, features], where `leaves = 2**depth`. The splits are in
            breadth-first order, so the children of node i are nodes 2i + 1 (left) and 2i + 2.
        leaf_weight: [trees, leaves, outputs].
        split_bias: [trees, leaves - 1], or None for no bias.
        gamma: The width of the band of logits in which a row goes both ways. It is a float or a
            0-d tensor, which may require a gradient.
        routing: "smooth_step", "logistic", "hard" or a `Routing`.
        sum_trees: Whether to add up the trees' outputs.
        backend: "auto", "triton", "triton_dense", "triton_sparse", "cpu", "cpu_dense" or
            "reference".
        sparse_grad: Whether the weights get row-sparse gradients: COO tensors that list only the
            (tree, node) rows that are not all zero.

    Returns:
        [..., outputs], or [..., trees, outputs] without `sum_trees`. It has the dtype of x, or
        autocast's dtype under autocast.

    Example:
        >>> x = torch.randn(32, 8)
        >>> split_weight = torch.randn(10, 15, 8)  # 10 trees of depth 4
        >>> leaf_weight = torch.randn(10, 16, 3)
        >>> tree_ensemble(x, split_weight, leaf_weight).shape
        torch.Size([32, 3])
    """
    try:
        check_splits(x, split_weight, split_bias, gamma)
        check_leaves(x, split_weight, leaf_weight)
    except TypeError:
        # A proxy of torch.fx is not a tensor. Looking for one only here costs other calls nothing.
        tensors = (x, split_weight, leaf_weight, split_bias)
        proxy = fx_tracing.find_proxy([*tensors, gamma])
        if proxy is None:
            raise
        return fx_tracing.record_call(
            proxy,
            tree_ensemble,
            *tensors,
            gamma=gamma,
            routing=routing,
            sum_trees=sum_trees,
            backend=backend,
            sparse_grad=sparse_grad,
        )

    output_dtype = torch.get_autocast_dtype(device_type(x)) if is_autocast(x) else x.dtype
    problem = Problem(
        x,
        split_weight,
        leaf_weight,
        split_bias,
        gamma,
        Routing.named(routing),
        bool(sum_trees),
        output_dtype,
    )
    return evaluate(problem, backend, sparse_grad)


def evaluate(problem: Problem, backend: str, sparse_grad: bool = False) -> Tensor:
    """Compute the layer's output from arguments that have been checked.

    Args:
        problem: Its x may have any leading dimensions, and its gamma may require a gradient.
            Neither gets past this function.
        backend: A key of `dispatch.BACKENDS`.
        sparse_grad: Whether the weights get row-sparse gradients.

    Returns:
        [..., outputs], or [..., trees, outputs] without `problem.sum_trees`.
    """
    gamma = problem.gamma
    if isinstance(gamma, Tensor):
        if gamma.requires_grad:
            problem = _with_gamma_gradient_in_splits(problem, gamma)
    elif not isinstance(gamma, float):
        problem = problem._replace(gamma=float(gamma))

    if problem.x.dim() == 2:
        return entry.tree_ensemble(problem, backend, sparse_grad)
    shape = problem.x.shape
    problem = problem._replace(x=problem.x.reshape(-1, shape[-1]))
    y = entry.tree_ensemble(problem, backend, sparse_grad)
    return y.reshape(*shape[:-1], *y.shape[1:])


def _with_gamma_gradient_in_splits(problem: Problem, gamma: Tensor) -> Problem:
    """The same problem with a constant gamma, since no backend computes gamma's gradient.

    The output depends on logit / gamma alone. So the splits are multiplied by a factor that equals
    1 and varies as 1 / gamma, and autograd finds gamma's gradient through that factor.
    """
    one = gamma.detach() / gamma
    split_bias = None if problem.split_bias is None else problem.split_bias * one
    split_weight = problem.split_weight * one
    return problem._replace(split_weight=split_weight, split_bias=split_bias, gamma=gamma.detach())
