"""Row-sparse gradients of the weights, from any backend.

A gradient holds the (tree, node) rows that are not all zero, so an optimiser sees the same rows whichever backend and
algorithm found them.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .. import dispatch
from ..checks import PLAIN
from ..problem import NO_GRADIENTS, Gradients, NeedsGrad, Problem, SavedTensors, coo


def check_weights(problem: Problem, data_parallel: Iterable[Tensor]) -> None:
    """`data_parallel` is the parameters whose gradients a running DistributedDataParallel will reduce."""
    for name, tensor in zip(NeedsGrad._fields, problem.inputs, strict=True):
        if tensor is not None and type(tensor) not in PLAIN:
            raise TypeError(
                f"sparse_grad=True needs plain tensors, but {name} is a {type(tensor).__name__}"
            )
        if tensor is None or name == "x" or not tensor.requires_grad:
            continue
        if not tensor.is_leaf:
            raise ValueError(
                f"sparse_grad=True needs weights that are parameters themselves, but {name} is computed in each step, "
                "as under pruning, a parametrization, DataParallel or a learned gamma. Use sparse_grad=False"
            )
        if any(tensor is parameter for parameter in data_parallel):
            raise ValueError(
                "DistributedDataParallel takes sparse gradients only from embeddings: use sparse_grad=False"
            )


def backward(
    problem: Problem, name: str, saved: SavedTensors, grad_y: Tensor | None, needs_grad: NeedsGrad
) -> Gradients:
    """As `dispatch.backward`, with the weights' gradients in COO."""
    found = NO_GRADIENTS
    if grad_y is not None and any(asked := dispatch.nonzero(problem, needs_grad)):
        found = _find(problem, name, saved, grad_y, asked)
    grad_x = torch.zeros_like(problem.x) if needs_grad.x and found.x is None else found.x
    weights = zip(problem.inputs[1:], needs_grad[1:], found[1:], strict=True)
    return Gradients(
        grad_x,
        *(_empty(weight) if want and each is None else each for weight, want, each in weights),
    )


def _find(
    problem: Problem, name: str, saved: SavedTensors, grad_y: Tensor, needs_grad: NeedsGrad
) -> Gradients:
    rows, leaves = len(problem.x), problem.leaf_weight.shape[1]
    # With more rows than leaves, a pass over the weights is less work than the rows' own.
    is_dense = rows > leaves or problem.routing.reaches_everything or name.endswith("_dense")
    found = None if is_dense else dispatch.sparse_backward(problem, name, saved, grad_y, needs_grad)
    if found is None and not is_dense and rows > 1:
        halves = zip(problem.x.chunk(2), grad_y.chunk(2), strict=True)
        (a, *first), (b, *second) = (
            _find(problem._replace(x=x), name, (), part, needs_grad) for x, part in halves
        )
        pairs = zip(first, second, strict=True)
        sums = (
            None if one is None or other is None else (one + other).coalesce()
            for one, other in pairs
        )
        return Gradients(None if a is None or b is None else torch.cat([a, b]), *sums)
    grad_x, *weights = (
        dispatch.backward(problem, name, saved, grad_y, needs_grad) if found is None else found
    )
    return Gradients(
        grad_x,
        *(each if each is None or each.is_sparse else nonzero_rows(each) for each in weights),
    )


def nonzero_rows(gradient: Tensor) -> Tensor:
    """`to_sparse(2)`, without its list of every nonzero number."""
    table = gradient.reshape(*gradient.shape[:2], -1)
    indices = table.any(2).nonzero().T.contiguous()
    return coo(gradient, indices, gradient[indices[0], indices[1]])


def _empty(weight: Any) -> Tensor:
    return coo(
        weight, weight.new_empty(2, 0, dtype=torch.long), weight.new_empty(0, *weight.shape[2:])
    )


def through_dense(problem: Problem) -> Problem:
    """For formulas that autograd differentiates: the same problem, whose weights make their gradients sparse."""
    weights = zip(NeedsGrad._fields[1:], problem.inputs[1:], strict=True)
    return problem._replace(
        **{name: _Sparsified.apply(weight) for name, weight in weights if weight is not None}
    )


class _Sparsified(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        return gradient if torch.is_grad_enabled() else nonzero_rows(gradient)
