"""The backends as a differentiable operator. This is the only file that touches PyTorch's private API.

There are three ways in, sharing their derivative formulas:
  * eager code takes a plain autograd Function, which costs the least Python time;
  * tracers (torch.compile, torch.export, dispatch modes) and tensor subclasses see the registered operators;
  * torch.func needs autograd Functions with vmap rules, which wrap the operators' bodies.

The first derivative is itself an operator, so it stays sparse with grad mode on. Only differentiating
it again goes through the dense reference.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import Parameter
from torch.utils._python_dispatch import _disable_current_modes, is_in_torch_dispatch_mode

from .. import dispatch, kernels, reference
from ..checks import PLAIN, check_devices, check_leaf_shape, check_split_shapes
from ..problem import NO_GRADIENTS, Gradients, NeedsGrad, Problem, SavedTensors, sum_dtype
from ..routing import STORED, Routing
from . import onnx_export, sparse_grad
from .torch_internals import is_exporting, is_transformed, is_wrapper

# torch.compile must call this and not trace it. `assume_constant_result` would import Dynamo, which takes a second.
dispatch.triton_runs_on._dynamo_marked_constant = True  # type: ignore[attr-defined]


def tree_ensemble(problem: Problem, backend: str, sparse_grad: bool = False) -> Tensor:
    """The output, in `problem.output_dtype`. The tensors may be strided, and gamma may be on the CPU."""
    resolved = dispatch.resolve(backend, problem.x)
    if sparse_grad and _can_be_sparse(problem):
        if not torch.compiler.is_compiling():
            return _with_sparse_gradients(problem, resolved)
        torch._dynamo.graph_break(
            msg="compiled graphs hold no sparse gradient: drop fullgraph=True or sparse_grad=True"
        )
        return torch.compiler.disable(_with_sparse_gradients)(problem, resolved)
    compiling = torch.compiler.is_compiling() or torch.jit.is_tracing()
    if compiling and torch.onnx.is_in_onnx_export():
        return onnx_export.for_onnx(problem)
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
        return reference.tree_ensemble(problem)
    inputs, keep, is_wrapped = problem.inputs, False, False
    for tensor in inputs:
        if tensor is not None:
            keep = keep or tensor.requires_grad
            is_wrapped = (
                is_wrapped or compiling or (type(tensor) is not Parameter and is_wrapper(tensor))
            )
    keep = keep and torch.is_grad_enabled()
    if transformed:
        y, *_ = _TransformableForward.apply(*_flatten(problem), resolved, 0)
    elif compiling or is_wrapped or is_in_torch_dispatch_mode():
        is_stored = (
            is_exporting() or torch.jit.is_tracing()
        )  # so it must not depend on a tape's layout
        y, *_ = forward_op(
            *_flatten(problem), resolved, kernels.STAMP if keep and not is_stored else 0
        )
    elif keep:
        y = _apply_eagerly(*inputs, problem, resolved, False)
    else:
        y, _ = dispatch.forward(problem, resolved, False)
    return y


def _can_be_sparse(problem: Problem) -> bool:
    """Whether a weight will get a gradient from plain autograd. Stored programs and transforms give dense ones."""
    if not torch.is_grad_enabled() or is_exporting() or torch.jit.is_tracing() or is_transformed():
        return False
    return (
        any(weight is not None and weight.requires_grad for weight in problem.inputs[1:])
        and not problem.x.is_meta
    )


def _with_sparse_gradients(problem: Problem, backend: str) -> Tensor:
    parallel = torch.nn.parallel.DistributedDataParallel._active_ddp_module
    sparse_grad.check_weights(problem, () if parallel is None else parallel._module_parameters)
    if backend == "reference":
        return reference.tree_ensemble(sparse_grad.through_dense(problem))
    # A mode, such as selective checkpointing's, would see the kernels' allocations and not what is written to them.
    with _disable_current_modes() if is_in_torch_dispatch_mode() else nullcontext():
        return _EagerForward.apply(*problem.inputs, problem, backend, True)


# The operators' bodies. An operator takes and returns only tensors and plain values.


def _flatten(problem: Problem) -> tuple[Any, ...]:
    return (
        *problem.inputs,
        problem.gamma_tensor(),
        problem.routing.name,
        problem.sum_trees,
        problem.output_dtype,
    )


def _unflatten(arguments: Sequence[Any]) -> tuple[Problem, list[Any]]:
    """The problem at the start of an operator's arguments, and the rest of them."""
    x, split_weight, leaf_weight, split_bias, gamma, routing, sum_trees, output_dtype, *rest = (
        arguments
    )
    return Problem(
        x,
        split_weight,
        leaf_weight,
        split_bias,
        gamma,
        Routing.named(routing),
        sum_trees,
        output_dtype,
    ), rest


def _check_devices(problem: Problem, **others: Tensor | None) -> None:
    """A kernel may be given only a tensor's address, and would read it as if it were on x's device."""
    x, split_weight, leaf_weight, split_bias = problem.inputs
    check_devices(
        x,
        problem.gamma,
        split_weight=split_weight,
        leaf_weight=leaf_weight,
        split_bias=split_bias,
        **others,
    )


def _forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    _refuse_tangents()
    problem, (backend, keep) = _unflatten(arguments)
    dispatch.check_resolved(backend, problem.x)
    # A traced graph comes straight here with whatever it is given, and the kernels trust their inputs.
    _check_devices(problem)
    check_split_shapes(problem.x, problem.split_weight, problem.split_bias)
    check_leaf_shape(problem.split_weight, problem.leaf_weight)
    return _forward_outputs(
        problem, *dispatch.forward(problem, backend, keep > 0 and dispatch.has_fixed_tape(backend))
    )


def _forward_shapes(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    problem, (backend, keep) = _unflatten(arguments)
    dispatch.check_resolved(backend, problem.x)
    _check_devices(
        problem
    )  # one weight on the meta device brings a real call here, and y would hold garbage
    y = problem.x.new_empty(problem.output_shape, dtype=problem.output_dtype)
    return _forward_outputs(problem, y, dispatch.memo_like(problem, backend) if keep else ())


def _forward_outputs(
    problem: Problem, y: Tensor, saved: SavedTensors
) -> tuple[Tensor, Tensor, Tensor]:
    """y, forward's gamma, and the tape, which is empty where none is kept."""
    gamma, *tapes = saved or (problem.copy_of_gamma(),)
    (tape,) = tapes or (y.new_empty(0, dtype=torch.uint8),)
    return y, gamma, tape


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    """The gradients have their inputs' dtypes and share no storage. An unwanted one is empty."""
    problem, (backend, tape, grad_y, *needs_grad) = _unflatten(arguments)
    saved = (problem.gamma_tensor(), tape) if tape is not None and tape.numel() else ()
    gradients = _run_backward(problem, backend, saved, grad_y, NeedsGrad(*needs_grad))
    return tuple(
        grad_y.new_empty(0)
        if tensor is None or found is None
        else found.to(tensor, copy=bool(found.storage_offset()))
        for tensor, found in zip(problem.inputs, gradients, strict=True)
    )


def _backward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    problem, (_backend, tape, grad_y, *needs_grad) = _unflatten(arguments)
    _check_devices(problem, grad_y=grad_y, tape=tape)
    return tuple(
        tensor.new_empty(tensor.shape) if want and tensor is not None else grad_y.new_empty(0)
        for tensor, want in zip(problem.inputs, needs_grad, strict=True)
    )


def _run_backward(
    problem: Problem,
    backend: str,
    saved: SavedTensors,
    grad_y: Tensor,
    needs_grad: NeedsGrad,
    is_sparse: bool = False,
) -> Gradients:
    _refuse_tangents()
    tape = saved[1] if len(saved) > 1 and dispatch.has_fixed_tape(backend) else None
    dispatch.check_resolved(backend, problem.x)
    _check_devices(
        problem, grad_y=grad_y, tape=tape
    )  # even in eager code, the layer may have moved since forward
    run = sparse_grad.backward if is_sparse else dispatch.backward
    return run(
        problem, backend, saved, None if grad_y._is_zerotensor() else grad_y, needs_grad
    )  # lazy zeros have no memory


def _refuse_tangents() -> None:
    """An exported graph, or a backward pass of its own, gets here in forward mode. Going on would drop them."""
    if forward_ad._current_level >= 0:
        raise NotImplementedError(
            "this forward-mode derivative needs a layer with backend='reference'"
        )


# The derivative formulas.


def _save(ctx: Any, problem: Problem, *tensors: Tensor) -> None:
    ctx.save_for_backward(*problem.inputs, *tensors)
    ctx.settings = problem.routing, problem.sum_trees, problem.output_dtype


def _saved(ctx: Any) -> tuple[Problem, SavedTensors]:
    """The problem, and the tensors that were saved with it. The first of them is its gamma."""
    x, split_weight, leaf_weight, split_bias, gamma, *rest = ctx.saved_tensors
    return Problem(x, split_weight, leaf_weight, split_bias, gamma, *ctx.settings), (gamma, *rest)


def _save_forward(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    problem, (ctx.backend, _keep) = _unflatten(inputs)
    _y, *saved = output
    _save(ctx, problem, *saved)
    ctx.mark_non_differentiable(*saved)
    ctx.set_materialize_grads(
        False
    )  # or else autograd would fill a gradient of the tape's size with zeros


def _save_backward(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    problem, (_backend, _tape, grad_y, *ctx.needs_grad) = _unflatten(inputs)
    _save(ctx, problem, problem.gamma_tensor(), grad_y)


def _first_derivative(
    ctx: Any, grad_y: Tensor | None, operator: Callable[..., Any] | None
) -> tuple[Any, ...]:
    """The gradients of forward's arguments, through an operator, or straight from the backend without one."""
    problem, saved = _saved(ctx)
    x, split_weight, leaf_weight, split_bias, gamma, *rest = ctx.needs_input_grad
    if gamma:
        raise NotImplementedError("this derivative with respect to gamma needs backend='reference'")
    needs_grad = NeedsGrad(
        x, split_weight, leaf_weight, split_bias and problem.split_bias is not None
    )
    if grad_y is None:
        gradients = NO_GRADIENTS
    elif operator is None:
        gradients = _run_backward(problem, ctx.backend, saved, grad_y, needs_grad, ctx.is_sparse)
    else:
        _gamma, *tapes = saved
        (tape,) = tapes if tapes and dispatch.has_fixed_tape(ctx.backend) else (None,)
        found = operator(*_flatten(problem), ctx.backend, tape, grad_y, *needs_grad)
        gradients = Gradients(
            *(gradient if want else None for gradient, want in zip(found, needs_grad, strict=True))
        )
    return *gradients, None, *[None] * len(rest)


def _second_derivative(ctx: Any, *cotangents: Tensor) -> tuple[Any, ...]:
    problem, (_gamma, grad_y) = _saved(ctx)
    names = [
        name
        for name, tensor in zip(NeedsGrad._fields, problem.inputs, strict=True)
        if tensor is not None
    ]
    needs_grad = list(compress(NeedsGrad._fields, ctx.needs_grad))

    def output(inputs: dict[str, Any]) -> Tensor:
        return reference.tree_ensemble(problem._replace(**inputs))

    def first_derivative(inputs: dict[str, Tensor], grad_y: Tensor) -> list[Tensor]:
        _, pull_back, *_ = torch.func.vjp(output, inputs)
        (gradients,) = pull_back(grad_y)
        return [gradients[name] for name in needs_grad]

    _, pull_back, *_ = torch.func.vjp(
        first_derivative, {name: getattr(problem, name) for name in names}, grad_y
    )
    gradients, grad_grad_y = pull_back(list(compress(cotangents, ctx.needs_grad)))
    gradients["grad_y"] = grad_grad_y
    return tuple(
        map(
            gradients.get,
            (*Problem._fields, "backend", "tape", "grad_y", *[None] * len(ctx.needs_grad)),
        )
    )


# The three ways in.


class _EagerForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        # Autograd follows only the tensors that are passed one by one.
        *_inputs, problem, ctx.backend, ctx.is_sparse = arguments
        y, saved = dispatch.forward(problem, ctx.backend, True)
        _save(ctx, problem, *saved)
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Any, ...]:  # type: ignore[override]
        # A subclass may only wrap its data, and is_grads_batched loops over operators.
        if type(grad_y) not in PLAIN or torch._C._functorch.is_legacy_batchedtensor(grad_y):
            return _first_derivative(ctx, grad_y, backward_op)
        if torch.is_grad_enabled() or torch._C._are_functorch_transforms_active():
            return _first_derivative(ctx, grad_y, _TransformableBackward.apply)
        return _first_derivative(ctx, grad_y, None)


# `Function.apply` without its Python, which serves only torch.func.
_apply_eagerly = super(torch.autograd.Function, _EagerForward).apply  # type: ignore[misc]


class _TransformableForward(torch.autograd.Function):
    forward = staticmethod(_forward)
    setup_context = staticmethod(_save_forward)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor, *_: Any) -> tuple[Any, ...]:  # type: ignore[override]
        return _first_derivative(ctx, grad_y, _TransformableBackward.apply)

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[int | None], *arguments: Any) -> tuple[Any, ...]:
        (x, *rest), (x_dim, *other_dims) = arguments, in_dims
        if x_dim is None or any(dim is not None for dim in other_dims):
            return _each_sample(_TransformableForward.apply, info.batch_size, in_dims, arguments)
        x = x.movedim(x_dim, 0)
        y, gamma, tape = _TransformableForward.apply(x.flatten(0, 1), *rest)
        return (y.unflatten(0, x.shape[:-1]), gamma, tape), (0, None, None)


class _TransformableBackward(torch.autograd.Function):
    forward = staticmethod(_backward)
    setup_context = staticmethod(_save_backward)
    backward = staticmethod(_second_derivative)

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[int | None], *arguments: Any) -> tuple[Any, ...]:
        return _each_sample(_TransformableBackward.apply, info.batch_size, in_dims, arguments)


def _each_sample(
    function: Callable[..., Any], size: int, in_dims: Sequence[int | None], arguments: Sequence[Any]
) -> tuple[Any, ...]:
    """The vmap rule that makes one call per sample."""
    pairs = list(zip(arguments, in_dims, strict=True))
    calls = (
        function(*(value if dim is None else value.select(dim, i) for value, dim in pairs))
        for i in range(size)
    )
    outputs = tuple(map(torch.stack, zip(*calls, strict=True)))
    return outputs, (0,) * len(outputs)


# Exported programs hold the operators' names and schemas, so the forward ones are stored format.
# `keep` is 0 for no tape, or else the kernels' stamp, since Inductor's cache on disk holds the tape's size.
_TENSORS = "Tensor x, Tensor split_weight, Tensor leaf_weight, Tensor? split_bias, Tensor gamma"
_PROBLEM = f"{_TENSORS}, str routing, bool sum_trees, ScalarType output_dtype, str backend"
_CODED_PROBLEM = f"{_TENSORS}, int routing, bool sum_trees, str backend"
_WANTED = "bool want_x, bool want_split_weight, bool want_leaf_weight, bool want_split_bias"

forward_op = torch.library.custom_op(
    "tel_triton::forward_with_memo",
    _forward,
    mutates_args=(),
    schema=f"({_PROBLEM}, int keep) -> (Tensor, Tensor, Tensor)",
)
backward_op = torch.library.custom_op(
    "tel_triton::backward_with_memo",
    _backward,
    mutates_args=(),
    schema=f"({_PROBLEM}, Tensor? tape, Tensor grad_y, {_WANTED}) -> (Tensor, Tensor, Tensor, Tensor)",
)
forward_op.register_fake(_forward_shapes)
backward_op.register_fake(_backward_shapes)
forward_op.register_autograd(
    lambda ctx, grad_y, *_: _first_derivative(ctx, grad_y, backward_op), setup_context=_save_forward
)
backward_op.register_autograd(_second_derivative, setup_context=_save_backward)


def _coded_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    """Programs that version 0.1 exported give a routing by its code, and take every result in the dtype of sums."""
    x, *weights, gamma, code, sum_trees, backend = arguments
    inputs = [None if tensor is None else tensor.to(sum_dtype(x)) for tensor in (x, *weights)]
    y, gamma, _tape = forward_op(
        *inputs, gamma, STORED[code].name, sum_trees, sum_dtype(x), backend, 0
    )
    return y, gamma


torch.library.define("tel_triton::forward", f"({_CODED_PROBLEM}) -> (Tensor, Tensor)")
torch.library.impl("tel_triton::forward", "CompositeImplicitAutograd", _coded_forward)
