"""The backends as a differentiable operator.

There are two ways in, sharing their derivative formulas. Tracers (torch.compile, torch.export, dispatch
modes) see the registered operators. Eager code and torch.func call autograd Functions, which skip the
dispatcher's Python cost and can pass the backend's memo on to backward.

The first derivative is itself an operator, so it stays sparse with grad mode on. Only differentiating
it again goes through the dense reference.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from . import backends, reference
from .problem import Problem, sum_dtype


def tree_ensemble(problem: Problem, backend: str) -> Tensor:
    """The output in the dtype of sums. The tensors may be strided, and gamma may be on the CPU."""
    resolved = backends.resolve(backend, problem.x)
    compiling = torch.compiler.is_compiling()
    transformed = torch._C._are_functorch_transforms_active()
    # A registered operator would give zeros for a tangent, and has no rules for a compiled transform.
    if forward_ad._current_level >= 0 or (compiling and transformed):
        if backend not in ("auto", "reference"):
            raise NotImplementedError(
                f"backend {backend!r} supports neither forward-mode derivatives nor torch.func inside "
                "torch.compile; use backend='auto' or 'reference'"
            )
        resolved = "reference"
    if resolved == "reference":
        return reference.tree_ensemble(*problem)
    if compiling or (is_in_torch_dispatch_mode() and not transformed):
        return forward_op(*problem, resolved)[0]
    return _Forward.apply(*problem, resolved)[0]


def _forward(*inputs: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    x, split_weight, leaf_weight, split_bias, gamma, routing, sum_trees, backend = inputs
    # Backward gets this copy, so it uses forward's gamma even if a schedule has stepped in between.
    gamma = gamma.to(x.device, sum_dtype(x), non_blocking=True, copy=True)
    problem = Problem(x, split_weight, leaf_weight, split_bias, gamma, routing, sum_trees)
    y, memo = backends.forward(problem, backend)
    return y, gamma, memo


def _save_forward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    _, gamma, memo = (*output, None)[:3]
    ctx.save_for_backward(*inputs[:4], gamma, memo)
    ctx.mark_non_differentiable(*([gamma] if memo is None else [gamma, memo]))
    ctx.set_materialize_grads(False)
    ctx.settings = inputs[5:]


def _first_derivative(
    ctx: Any, grad_y: Tensor | None, backward: Callable[..., Sequence[Tensor]]
) -> tuple[Any, ...]:
    if ctx.needs_input_grad[4]:
        raise NotImplementedError("this derivative with respect to gamma needs backend='reference'")
    if grad_y is None:
        return (None,) * 8
    *tensors, memo = ctx.saved_tensors
    wanted = ctx.needs_input_grad[:4]
    found = iter(backward(*tensors, *ctx.settings, grad_y, memo, *wanted))
    return *(next(found) if want else None for want in wanted), None, None, None, None


def _backward(*inputs: Any) -> tuple[Tensor, ...]:
    backend, grad_y, memo, *wanted = inputs[7:]
    return tuple(backends.backward(Problem(*inputs[:7]), backend, memo, grad_y, wanted))


def _save_backward(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:5], inputs[8])
    ctx.settings, ctx.wanted = inputs[5:7], inputs[10:]


def _second_derivative(ctx: Any, cotangents: Sequence[Tensor]) -> tuple[Any, ...]:
    x, split_weight, leaf_weight, split_bias, gamma, grad_y = ctx.saved_tensors
    bias = gamma.new_zeros(split_weight.shape[:2]) if split_bias is None else split_bias
    primals = [tensor.to(gamma.dtype) for tensor in (x, split_weight, leaf_weight, bias)]

    def first_derivative(primals: list[Tensor], grad_y: Tensor) -> list[Tensor]:
        pull_back = torch.func.vjp(
            lambda four: reference.tree_ensemble(*four, gamma, *ctx.settings), primals
        )[1]
        return [gradient for gradient, want in zip(pull_back(grad_y)[0], ctx.wanted, strict=True) if want]

    gradients, grad_grad_y = torch.func.vjp(first_derivative, primals, grad_y)[1](list(cotangents))
    if split_bias is None:
        gradients[3] = None
    return *gradients, None, None, None, None, grad_grad_y, None, None, None, None, None


def _each_sample(
    function: Callable[..., Any], size: int, in_dims: Sequence[int | None], inputs: Any
) -> list[Any]:
    """The outputs of one call per sample of a vmap, grouped by output."""
    pairs = list(zip(inputs, in_dims, strict=True))
    calls = (
        function(*(value if dim is None else value.select(dim, i) for value, dim in pairs))
        for i in range(size)
    )
    return list(zip(*calls, strict=True))


class _Forward(torch.autograd.Function):
    forward = staticmethod(_forward)
    setup_context = staticmethod(_save_forward)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        is_plain = not (torch.is_grad_enabled() or torch._C._are_functorch_transforms_active())
        return _first_derivative(ctx, grads[0], _backward if is_plain else _Backward.apply)

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[int | None], *inputs: Any) -> tuple[Any, ...]:
        if in_dims[0] is not None and all(dim is None for dim in in_dims[1:]):
            x = inputs[0].movedim(in_dims[0], 0)
            y, gamma, _ = _Forward.apply(x.flatten(0, 1), *inputs[1:])
            return (y.unflatten(0, x.shape[:2]), gamma, None), (0, None, None)
        ys, gammas, _ = _each_sample(_Forward.apply, info.batch_size, in_dims, inputs)
        return (torch.stack(ys), torch.stack(gammas), None), (0, 0, None)


class _Backward(torch.autograd.Function):
    forward = staticmethod(_backward)
    setup_context = staticmethod(_save_backward)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Any, ...]:
        return _second_derivative(ctx, cotangents)

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[int | None], *inputs: Any) -> tuple[Any, ...]:
        gradients = tuple(map(torch.stack, _each_sample(_Backward.apply, info.batch_size, in_dims, inputs)))
        return gradients, (0,) * len(gradients)


_INPUTS = (
    "Tensor x, Tensor split_weight, Tensor leaf_weight, Tensor? split_bias, Tensor gamma, "
    "int routing, bool sum_trees, str backend"
)
# The memo is dropped: whether there is one depends on the batch size, which a traced graph leaves open.
forward_op = torch.library.custom_op(
    "tel_triton::forward",
    lambda *inputs: _forward(*inputs)[:2],
    mutates_args=(),
    schema=f"({_INPUTS}) -> (Tensor, Tensor)",
)
backward_op = torch.library.custom_op(
    "tel_triton::backward",
    lambda *inputs: list(_backward(*inputs)),
    mutates_args=(),
    schema=f"({_INPUTS}, Tensor grad_y, Tensor? memo, bool want_x, bool want_split_weight, "
    "bool want_leaf_weight, bool want_split_bias) -> Tensor[]",
)
forward_op.register_autograd(
    lambda ctx, grad_y, _: _first_derivative(ctx, grad_y, backward_op), setup_context=_save_forward
)
backward_op.register_autograd(_second_derivative, setup_context=_save_backward)


@forward_op.register_fake
def _forward_shapes(x: Tensor, *inputs: Any) -> tuple[Tensor, Tensor]:
    shape = Problem(x, *inputs[:6]).output_shape
    return x.new_empty(shape, dtype=sum_dtype(x)), x.new_empty((), dtype=sum_dtype(x))


@backward_op.register_fake
def _backward_shapes(*inputs: Any) -> list[Tensor]:
    gamma, wanted = inputs[4], inputs[10:]
    return [gamma.new_empty(tensor.shape) for tensor, want in zip(inputs[:4], wanted, strict=True) if want]
