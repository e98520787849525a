"""The backends as a differentiable operator.

There are three ways in, sharing their derivative formulas:
  * tracers (torch.compile, torch.export, dispatch modes) see the registered operators;
  * torch.func needs autograd Functions with vmap rules;
  * eager code takes a plain Function, which costs far less Python time and hands backward the memo.

The first derivative is itself an operator, so it stays sparse with grad mode on. Only differentiating
it again goes through the dense reference.
"""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from . import dispatch, reference
from .problem import Gradients, Memo, Problem, sum_dtype


def tree_ensemble(problem: Problem, backend: str) -> Tensor:
    """The output in the dtype of sums. The tensors may be strided, and gamma may be on the CPU."""
    resolved = dispatch.resolve(backend, problem.x)
    compiling = torch.compiler.is_compiling()
    transformed = torch._C._are_functorch_transforms_active()
    # The kernels have no forward-mode derivative, and a registered operator no rules for a compiled transform.
    if forward_ad._current_level >= 0 or (compiling and transformed):
        if backend not in ("auto", "reference"):
            raise NotImplementedError(
                f"backend {backend!r} supports neither forward-mode derivatives nor torch.func inside "
                "torch.compile; use backend='auto' or 'reference'"
            )
        resolved = "reference"
    if resolved == "reference":
        return reference.tree_ensemble(*problem)
    if transformed:
        return _TransformableForward.apply(*problem, resolved)[0]
    if compiling or is_in_torch_dispatch_mode():
        return forward_op(*problem, resolved)[0]
    return _EagerForward.apply(*problem, resolved, torch.is_grad_enabled())


# Forward's inputs are a Problem's seven fields and the backend's name.
# Backward's are those eight, grad_y, and whether each of the four gradients is wanted.
# An operator returns only tensors, so there an unwanted gradient is an empty one.


def _refuse_tangents() -> None:
    """An exported graph, or a backward pass of its own, gets here in forward mode. Going on would drop them."""
    if forward_ad._current_level >= 0:
        raise NotImplementedError("this forward-mode derivative needs a layer with backend='reference'")


def _forward(inputs: Sequence[Any], keep: bool) -> tuple[Tensor, Tensor, Memo]:
    _refuse_tangents()
    x, split_weight, leaf_weight, split_bias, gamma, routing, sum_trees, backend = inputs
    # Backward gets this copy, so it uses forward's gamma even if a schedule has stepped in between.
    gamma = gamma.to(x.device, sum_dtype(x), non_blocking=True, copy=True)
    problem = Problem(x, split_weight, leaf_weight, split_bias, gamma, routing, sum_trees)
    y, memo = dispatch.forward(problem, backend, keep)
    return y, gamma, memo


def _backward(inputs: Sequence[Any], memo: Memo) -> Gradients:
    _refuse_tangents()
    return dispatch.backward(Problem(*inputs[:7]), inputs[7], memo, inputs[8], inputs[9:])


def _save_forward(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4], *output[1:])
    ctx.settings = inputs[5:8]


def _save_traced_forward(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    _save_forward(ctx, inputs, output)
    ctx.mark_non_differentiable(output[1])


def _save_backward(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.save_for_backward(*inputs[:5], inputs[8])
    ctx.settings, ctx.wanted = inputs[5:7], inputs[9:]


def _first_derivative(ctx: Any, grad_y: Tensor, operator: Callable[..., Sequence[Tensor]] | None) -> tuple[Any, ...]:
    needs, saved = ctx.needs_input_grad, ctx.saved_tensors
    if needs[4]:
        raise NotImplementedError("this derivative with respect to gamma needs backend='reference'")
    wanted = [want and tensor is not None for want, tensor in zip(needs[:4], saved[:4], strict=True)]
    inputs = (*saved[:5], *ctx.settings, grad_y, *wanted)
    if operator is None:
        return *_backward(inputs, saved[5:]), *[None] * (len(needs) - 4)
    gradients = [gradient if want else None for gradient, want in zip(operator(*inputs), wanted, strict=True)]
    return *gradients, *[None] * (len(needs) - 4)


def _second_derivative(ctx: Any, *cotangents: Tensor) -> tuple[Any, ...]:
    x, split_weight, leaf_weight, split_bias, gamma, grad_y = ctx.saved_tensors
    bias = gamma.new_zeros(split_weight.shape[:2]) if split_bias is None else split_bias
    primals = [tensor.to(gamma.dtype) for tensor in (x, split_weight, leaf_weight, bias)]

    def first_derivative(primals: list[Tensor], grad_y: Tensor) -> list[Tensor]:
        def output(four: list[Tensor]) -> Tensor:
            return reference.tree_ensemble(four[0], four[1], four[2], four[3], gamma, *ctx.settings)

        pull_back = torch.func.vjp(output, primals)[1]
        return list(compress(pull_back(grad_y)[0], ctx.wanted))

    gradients, grad_grad_y = torch.func.vjp(first_derivative, primals, grad_y)[1](
        list(compress(cotangents, ctx.wanted))
    )
    if split_bias is None:
        gradients[3] = None
    return *gradients, *[None] * 4, grad_grad_y, *[None] * 4


class _EagerForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        y, gamma, memo = _forward(inputs[:8], keep=inputs[8] and any(ctx.needs_input_grad))
        _save_forward(ctx, inputs, (y, gamma, *memo))
        return y

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        if torch._C._functorch.is_legacy_batchedtensor(grads[0]):  # is_grads_batched loops over operators
            return _first_derivative(ctx, grads[0], backward_op)
        if torch.is_grad_enabled() or torch._C._are_functorch_transforms_active():
            return _first_derivative(ctx, grads[0], _TransformableBackward.apply)
        return _first_derivative(ctx, grads[0], None)


class _TransformableForward(torch.autograd.Function):
    setup_context = staticmethod(_save_traced_forward)

    @staticmethod
    def forward(*inputs: Any) -> tuple[Tensor, Tensor]:
        return _forward(inputs, keep=False)[:2]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        return _first_derivative(ctx, grads[0], _TransformableBackward.apply)

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[int | None], *inputs: Any) -> tuple[Any, ...]:
        if in_dims[0] is None or any(dim is not None for dim in in_dims[1:]):
            return _each_sample(_TransformableForward.apply, info.batch_size, in_dims, inputs)
        x = inputs[0].movedim(in_dims[0], 0)
        y, gamma = _TransformableForward.apply(x.flatten(0, 1), *inputs[1:])
        return (y.unflatten(0, x.shape[:2]), gamma), (0, None)


class _TransformableBackward(torch.autograd.Function):
    setup_context = staticmethod(_save_backward)

    @staticmethod
    def forward(*inputs: Any) -> tuple[Tensor, ...]:
        return tuple(inputs[4].new_empty(0) if found is None else found for found in _backward(inputs, ()))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Any, ...]:
        return _second_derivative(ctx, *cotangents)

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[int | None], *inputs: Any) -> tuple[Any, ...]:
        return _each_sample(_TransformableBackward.apply, info.batch_size, in_dims, inputs)


def _each_sample(
    function: Callable[..., Any], size: int, in_dims: Sequence[int | None], inputs: Any
) -> tuple[Any, ...]:
    """The vmap rule that makes one call per sample."""
    pairs = list(zip(inputs, in_dims, strict=True))
    calls = (function(*(value if dim is None else value.select(dim, i) for value, dim in pairs)) for i in range(size))
    outputs = tuple(map(torch.stack, zip(*calls, strict=True)))
    return outputs, (0,) * len(outputs)


_INPUTS = (
    "Tensor x, Tensor split_weight, Tensor leaf_weight, Tensor? split_bias, Tensor gamma, "
    "int routing, bool sum_trees, str backend"
)
# These drop the memo: its size depends on the data, which a traced graph leaves open.
forward_op = torch.library.custom_op(
    "tel_triton::forward", _TransformableForward.forward, mutates_args=(), schema=f"({_INPUTS}) -> (Tensor, Tensor)"
)
backward_op = torch.library.custom_op(
    "tel_triton::backward",
    _TransformableBackward.forward,
    mutates_args=(),
    schema=f"({_INPUTS}, Tensor grad_y, bool want_x, bool want_split_weight, bool want_leaf_weight, "
    "bool want_split_bias) -> (Tensor, Tensor, Tensor, Tensor)",
)
forward_op.register_autograd(
    lambda ctx, grad_y, _: _first_derivative(ctx, grad_y, backward_op), setup_context=_save_traced_forward
)
backward_op.register_autograd(_second_derivative, setup_context=_save_backward)


@forward_op.register_fake
def _forward_shapes(x: Tensor, *inputs: Any) -> tuple[Tensor, Tensor]:
    shape = Problem(x, *inputs[:6]).output_shape
    return x.new_empty(shape, dtype=sum_dtype(x)), x.new_empty((), dtype=sum_dtype(x))


@backward_op.register_fake
def _backward_shapes(*inputs: Any) -> tuple[Tensor, ...]:
    gamma, wanted = inputs[4], inputs[9:]
    return tuple(gamma.new_empty(tensor.shape if want else 0) for tensor, want in zip(inputs[:4], wanted, strict=True))
