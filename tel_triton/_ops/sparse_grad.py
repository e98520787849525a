"""Row-sparse gradients of the weights, from any backend.

A row-sparse gradient is a COO tensor that lists exactly the (tree, node) rows that are not all
zero. So an optimiser sees the same rows, whichever backend and algorithm computed them.
"""

from typing import Any

import torch
from torch import Tensor

from .. import dispatch
from ..checks import PLAIN_TENSOR_TYPES
from ..problem import NO_GRADIENTS, Gradients, NeedsGrad, Problem, SavedTensors, coo
from .torch_internals import (
    after_backward,
    data_parallel_parameters,
    mark_as_coalesced,
    running_backward,
)


def check_weights(problem: Problem) -> None:
    """Check that the weights which need gradients can take row-sparse ones.

    Raises:
        TypeError: If an input is a tensor subclass.
        ValueError: If a weight is computed from other tensors, or if a DistributedDataParallel
            would reduce its gradient.
    """
    reduced_parameters = data_parallel_parameters()
    for name, tensor in zip(NeedsGrad._fields, problem.inputs, strict=True):
        if tensor is None:
            continue
        if type(tensor) not in PLAIN_TENSOR_TYPES:
            raise TypeError(
                f"sparse_grad=True needs plain tensors, but {name} is a {type(tensor).__name__}"
            )
        if name == "x" or not tensor.requires_grad:
            continue
        if not tensor.is_leaf:
            raise ValueError(
                f"sparse_grad=True needs weights that are parameters themselves, but {name} is "
                "computed in each step, as under pruning, a parametrization, DataParallel or a "
                "learned gamma. Use sparse_grad=False"
            )
        if any(tensor is parameter for parameter in reduced_parameters):
            raise ValueError(
                "DistributedDataParallel takes sparse gradients only from embeddings: "
                "use sparse_grad=False"
            )


# For backends with a backward pass of their own.


def backward(
    problem: Problem, name: str, saved: SavedTensors, grad_y: Tensor | None, needs_grad: NeedsGrad
) -> Gradients:
    """As `dispatch.backward`, but the weights' gradients are row-sparse. That of x is dense."""
    # The forward operator saves gamma alone, and a backend takes all that it saved or nothing.
    if len(saved) == 1:
        saved = ()
    to_compute = dispatch.gradients_to_compute(problem, needs_grad)
    gradients = NO_GRADIENTS
    if grad_y is not None and any(to_compute):
        gradients = _compute(problem, name, saved, grad_y, to_compute)

    # A gradient that is wanted but was not computed is zero.
    grad_x, grad_split_weight, grad_leaf_weight, grad_split_bias = gradients
    if needs_grad.x and grad_x is None:
        grad_x = torch.zeros_like(problem.x)
    if needs_grad.split_weight and grad_split_weight is None:
        grad_split_weight = _no_rows(problem.split_weight)
    if needs_grad.leaf_weight and grad_leaf_weight is None:
        grad_leaf_weight = _no_rows(problem.leaf_weight)
    if needs_grad.split_bias and grad_split_bias is None and problem.split_bias is not None:
        grad_split_bias = _no_rows(problem.split_bias)
    gradients = Gradients(grad_x, grad_split_weight, grad_leaf_weight, grad_split_bias)
    if running_backward() is not None:
        _keep_coalesced(problem, gradients)
    return gradients


def _keep_coalesced(problem: Problem, gradients: Gradients) -> None:
    """Have each weight's `grad` marked as coalesced when backward ends, if it is still ours.

    Autograd drops the mark when it stores a gradient. An optimiser would then have to sort the
    rows, or wait for the GPU to check their order.
    """
    ours = [
        (weight, gradient._indices())
        for weight, gradient in zip(problem.inputs[1:], gradients[1:], strict=True)
        if weight is not None and gradient is not None
    ]

    def mark() -> None:
        for weight, indices in ours:
            stored = weight.grad
            # A sum of several gradients has new indices.
            if stored is not None and stored.is_sparse and stored._indices().is_set_to(indices):
                mark_as_coalesced(stored)

    after_backward(mark)


def _compute(
    problem: Problem, name: str, saved: SavedTensors, grad_y: Tensor, needs_grad: NeedsGrad
) -> Gradients:
    """Use the backend's `sparse_backward` where it pays, and else convert its dense gradients."""
    rows = len(problem.x)
    leaves = problem.leaf_weight.shape[1]
    # With more rows than leaves, scanning a dense gradient is less work than the rows themselves.
    prefers_dense = rows > leaves or problem.routing.reaches_everything or name.endswith("_dense")

    gradients = None
    if not prefers_dense:
        gradients = dispatch.sparse_backward(problem, name, saved, grad_y, needs_grad)
        if gradients is None and rows > 1:
            return _compute_in_halves(problem, name, grad_y, needs_grad)
    if gradients is None:
        gradients = dispatch.backward(problem, name, saved, grad_y, needs_grad)

    weight_gradients = []
    for gradient in gradients[1:]:
        if gradient is not None and not gradient.is_sparse:
            gradient = _nonzero_rows(gradient)
        weight_gradients.append(gradient)
    return Gradients(gradients[0], *weight_gradients)


def _compute_in_halves(
    problem: Problem, name: str, grad_y: Tensor, needs_grad: NeedsGrad
) -> Gradients:
    """For a backend that asked for fewer rows. What forward saved fits neither half."""
    first_x, second_x = problem.x.chunk(2)
    first_grad_y, second_grad_y = grad_y.chunk(2)
    first = _compute(problem._replace(x=first_x), name, (), first_grad_y, needs_grad)
    second = _compute(problem._replace(x=second_x), name, (), second_grad_y, needs_grad)
    return Gradients(
        None if first.x is None or second.x is None else torch.cat([first.x, second.x]),
        _add(first.split_weight, second.split_weight),
        _add(first.leaf_weight, second.leaf_weight),
        _add(first.split_bias, second.split_bias),
    )


def _add(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if first is None or second is None:
        return None
    return (first + second).coalesce()


def _nonzero_rows(gradient: Tensor) -> Tensor:
    """The same as `gradient.to_sparse(2)`, which would first list every nonzero element."""
    table = gradient.reshape(*gradient.shape[:2], -1)
    indices = table.any(2).nonzero().T.contiguous()
    return coo(gradient, indices, gradient[indices[0], indices[1]])


def _no_rows(weight: Tensor) -> Tensor:
    """A row-sparse gradient of zero."""
    indices = weight.new_empty(2, 0, dtype=torch.long)
    values = weight.new_empty(0, *weight.shape[2:])
    return coo(weight, indices, values)


# For the reference, which autograd differentiates.


def with_sparsifying_weights(problem: Problem) -> Problem:
    """The same problem, with views of the weights that make their dense gradients row-sparse."""
    split_bias = problem.split_bias
    return problem._replace(
        split_weight=_SparsifyGradient.apply(problem.split_weight),
        leaf_weight=_SparsifyGradient.apply(problem.leaf_weight),
        split_bias=None if split_bias is None else _SparsifyGradient.apply(split_bias),
    )


class _SparsifyGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        # Under `create_graph=True` the gradient stays dense, so that it can be differentiated.
        if torch.is_grad_enabled():
            return gradient
        return _nonzero_rows(gradient)
