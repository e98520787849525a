"""The layer's derivatives: the autograd Functions, and the formulas of the registered operators.

The first derivative is a backend's backward pass. When it must itself be differentiable, it runs as
an operator, so even with grad mode on it visits only the nodes that are reached. Only the second
derivative goes through the reference, which visits every node.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import dispatch, reference
from ..checks import PLAIN_TENSOR_TYPES
from ..problem import NO_GRADIENTS, NeedsGrad, Problem, SavedTensors
from ..routing import Routing
from . import operators
from .torch_internals import is_batched_gradient, is_in_dispatch_mode, is_in_func_transform

# Every Function and operator here takes x, split_weight, leaf_weight and split_bias first.
_INPUT_NAMES = NeedsGrad._fields
_INPUT_COUNT = len(_INPUT_NAMES)

# A `Problem` has those four, then gamma, and then its options, which are not tensors.
_TENSOR_COUNT = _INPUT_COUNT + 1

# An operator's arguments start with the fields of a `Problem`.
_PROBLEM_COUNT = len(Problem._fields)

# What a backward method returns: for each argument of forward, its gradient or None.
ArgumentGradients = tuple[Tensor | None, ...]


# Eager code.


class EagerTreeEnsemble(torch.autograd.Function):
    """The layer in eager code: it calls the backend directly, with no operator between.

    Profiles and `grad_fn` show this class's name.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        split_weight: Tensor,
        leaf_weight: Tensor,
        split_bias: Tensor | None,
        problem: Problem,
        backend: str,
        is_sparse: bool,
    ) -> Tensor:
        """Run the backend's forward pass.

        The first four arguments repeat `problem.inputs`, because autograd does not look inside a
        tuple. With `is_sparse`, the weights will get row-sparse gradients.
        """
        y, saved = dispatch.forward(problem, backend, True)
        _save(ctx, problem, saved)
        ctx.backend = backend
        ctx.is_sparse = is_sparse
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> ArgumentGradients:  # type: ignore[override]
        """Run the backend's backward pass: directly if possible, and else as an operator."""
        # A subclass may only wrap its data, and `is_grads_batched` can loop only over operators.
        if type(grad_y) not in PLAIN_TENSOR_TYPES or is_batched_gradient(grad_y):
            return _first_derivative(ctx, grad_y, operators.backward_op)
        # Grad mode is on under `create_graph=True`, where the result must be differentiable.
        if torch.is_grad_enabled() or is_in_func_transform():
            return _first_derivative(ctx, grad_y, TransformableBackward.apply)
        if is_in_dispatch_mode():
            operator = operators.sparse_backward_op if ctx.is_sparse else operators.backward_op
            return _first_derivative(ctx, grad_y, operator)

        problem, saved = _restore(ctx)
        needs_grad = ctx.needs_input_grad[:_INPUT_COUNT]
        gradients = operators.checked_backward(
            problem, ctx.backend, saved, grad_y, needs_grad, ctx.is_sparse
        )
        return *gradients, None, None, None


# Dispatch modes, such as make_fx's, FlopCounterMode's and selective checkpointing's. A mode must be
# shown an operator. Otherwise it would see the kernels' allocations, but not what is written there.


class SparseGradInMode(EagerTreeEnsemble):
    """`EagerTreeEnsemble` through the forward operator, whose own derivative is always dense."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:  # type: ignore[override]
        """Take the arguments of `EagerTreeEnsemble.forward`, and save no tape."""
        problem, backend, is_sparse = arguments[_INPUT_COUNT:]
        y, gamma, _tape = operators.forward_op(
            *operators.problem_arguments(problem), backend, operators.NO_TAPE
        )
        _save(ctx, problem, (gamma,))
        ctx.backend = backend
        ctx.is_sparse = is_sparse
        return y


# What a context holds between forward and backward.


def _save(ctx: Any, problem: Problem, saved: SavedTensors) -> None:
    """Save a problem and some more tensors. The first of those takes the place of its gamma."""
    ctx.save_for_backward(*problem.inputs, *saved)
    ctx.options = problem[_TENSOR_COUNT:]


def _restore(ctx: Any) -> tuple[Problem, SavedTensors]:
    """The problem and the tensors that were given to `_save`."""
    # This is read only once, since activation checkpointing refuses a second reading.
    tensors = ctx.saved_tensors
    problem = Problem(*tensors[:_TENSOR_COUNT], *ctx.options)
    return problem, tensors[_INPUT_COUNT:]


def _problem_in(arguments: Sequence[Any]) -> Problem:
    """The problem at the start of either operator's arguments."""
    problem = Problem(*arguments[:_PROBLEM_COUNT])
    return problem._replace(routing=Routing.named(problem.routing))


def _setup_forward_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    """Save what `_first_derivative` needs from a call of the forward operator."""
    backend, _keep = inputs[_PROBLEM_COUNT:]
    _y, gamma, tape = output
    _save(ctx, _problem_in(inputs), (gamma, tape))
    ctx.backend = backend
    ctx.mark_non_differentiable(gamma, tape)
    # Autograd would otherwise fill a gradient of the tape's size with zeros.
    ctx.set_materialize_grads(False)


def _setup_backward_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    """Save what `_second_derivative` needs from a call of the backward operator."""
    problem = _problem_in(inputs)
    _backend, _tape, grad_y, *needs_grad = inputs[_PROBLEM_COUNT:]
    _save(ctx, problem, (problem.gamma_tensor(), grad_y))
    ctx.needs_grad = NeedsGrad(*needs_grad)


# The derivative formulas.


def _first_derivative(
    ctx: Any, grad_y: Tensor | None, backward: Callable[..., Sequence[Tensor]]
) -> ArgumentGradients:
    """Differentiate a forward pass by calling `backward`, which acts as the backward operator."""
    problem, saved = _restore(ctx)
    # Of the other arguments, only an operator's gamma is a tensor.
    want_others = ctx.needs_input_grad[_INPUT_COUNT:]
    if any(want_others):
        raise NotImplementedError("this derivative with respect to gamma needs backend='reference'")
    other_gradients = [None] * len(want_others)
    if grad_y is None:
        return *NO_GRADIENTS, *other_gradients

    needs_grad = NeedsGrad(*ctx.needs_input_grad[:_INPUT_COUNT])
    if problem.split_bias is None:
        needs_grad = needs_grad._replace(split_bias=False)
    tape = saved[1] if len(saved) > 1 and dispatch.has_fixed_tape(ctx.backend) else None
    results = backward(
        *operators.problem_arguments(problem), ctx.backend, tape, grad_y, *needs_grad
    )
    # The operator returns an empty tensor for a gradient that is not wanted.
    gradients = [
        result if is_wanted else None for result, is_wanted in zip(results, needs_grad, strict=True)
    ]
    return *gradients, *other_gradients


def _second_derivative(ctx: Any, *cotangents: Tensor) -> ArgumentGradients:
    """Differentiate the backward operator, by differentiating the reference twice.

    `cotangents` holds the gradient of each of that operator's four results.
    """
    problem, (_gamma, grad_y) = _restore(ctx)
    inputs = {}
    wanted_cotangents = {}
    for name, cotangent in zip(_INPUT_NAMES, cotangents, strict=True):
        if getattr(problem, name) is not None:
            inputs[name] = getattr(problem, name)
        if getattr(ctx.needs_grad, name):
            wanted_cotangents[name] = cotangent

    def forward(inputs: dict[str, Any]) -> Tensor:
        return reference.tree_ensemble(problem._replace(**inputs))

    def backward(inputs: dict[str, Tensor], grad_y: Tensor) -> dict[str, Tensor]:
        forward_vjp = torch.func.vjp(forward, inputs)[1]
        (gradients,) = forward_vjp(grad_y)
        return {name: gradients[name] for name in wanted_cotangents}

    backward_vjp = torch.func.vjp(backward, inputs, grad_y)[1]
    gradients, grad_grad_y = backward_vjp(wanted_cotangents)

    # These follow the backward operator's arguments: the problem, backend, tape, grad_y and flags.
    problem_gradients = [gradients.get(name) for name in Problem._fields]
    flag_gradients = [None] * _INPUT_COUNT
    return *problem_gradients, None, None, grad_grad_y, *flag_gradients


# The registered operators.


def _differentiate_forward_op(
    ctx: Any, grad_y: Tensor | None, _grad_gamma: None, _grad_tape: None
) -> ArgumentGradients:
    return _first_derivative(ctx, grad_y, operators.backward_op)


operators.forward_op.register_autograd(
    _differentiate_forward_op, setup_context=_setup_forward_context
)
operators.backward_op.register_autograd(_second_derivative, setup_context=_setup_backward_context)


# torch.func.


class TransformableForward(torch.autograd.Function):
    """The forward operator for torch.func: its arguments and results, with a vmap rule."""

    setup_context = staticmethod(_setup_forward_context)

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
        """Run the operator if a dispatch mode is watching, and else just its body."""
        run = operators.forward_op if is_in_dispatch_mode() else operators.forward_body
        return run(*arguments)

    @staticmethod
    def backward(  # type: ignore[override]
        ctx: Any, grad_y: Tensor | None, _grad_gamma: None, _grad_tape: None
    ) -> ArgumentGradients:
        """Run the backward pass as a Function that can be transformed in turn."""
        return _first_derivative(ctx, grad_y, TransformableBackward.apply)

    @staticmethod
    def vmap(
        info: Any, in_dims: Sequence[int | None], x: Tensor, *others: Any
    ) -> tuple[tuple[Tensor, ...], tuple[int | None, ...]]:
        """If only x is batched, treat its samples as more rows. Otherwise make a call for each."""
        x_dim = in_dims[0]
        if x_dim is None or any(dim is not None for dim in in_dims[1:]):
            return _call_per_sample(TransformableForward.apply, info, in_dims, (x, *others))
        x = x.movedim(x_dim, 0)
        y, gamma, tape = TransformableForward.apply(x.flatten(0, 1), *others)
        y = y.unflatten(0, x.shape[:-1])
        return (y, gamma, tape), (0, None, None)


class TransformableBackward(torch.autograd.Function):
    """The backward operator for torch.func and for `create_graph=True`, with a vmap rule."""

    setup_context = staticmethod(_setup_backward_context)
    backward = staticmethod(_second_derivative)

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        """Run the operator if a dispatch mode is watching, and else just its body."""
        run = operators.backward_op if is_in_dispatch_mode() else operators.backward_body
        return run(*arguments)

    @staticmethod
    def vmap(
        info: Any, in_dims: Sequence[int | None], *arguments: Any
    ) -> tuple[tuple[Tensor, ...], tuple[int | None, ...]]:
        """Make a call for each sample, since one call sums the weights' gradients over its rows."""
        return _call_per_sample(TransformableBackward.apply, info, in_dims, arguments)


def _call_per_sample(
    function: Callable[..., Sequence[Tensor]],
    info: Any,
    in_dims: Sequence[int | None],
    arguments: Sequence[Any],
) -> tuple[tuple[Tensor, ...], tuple[int | None, ...]]:
    """A vmap rule that loops over the samples. It returns the results and their batch dims."""
    sample_results = []
    for sample in range(info.batch_size):
        sample_arguments = [
            argument if dim is None else argument.select(dim, sample)
            for argument, dim in zip(arguments, in_dims, strict=True)
        ]
        sample_results.append(function(*sample_arguments))
    results = tuple(torch.stack(samples) for samples in zip(*sample_results, strict=True))
    return results, (0,) * len(results)
