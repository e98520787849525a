"""The backends as registered PyTorch operators, which is what tracers and tensor subclasses see.

An operator takes and returns only tensors and plain values. So a `Problem` travels as eight
arguments, with the routing given by its name, and the saved tensors travel as gamma and one tape
(see `dispatch`). Each operator has a body, which runs a backend, and a fake, which gives only the
results' shapes. `autograd.py` registers their derivatives.

Exported programs hold the operators' names and schemas, so those of the forward operators are
stored format and must never change.
"""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import dispatch, kernels
from ..checks import check_gamma, check_leaf_shape, check_split_shapes, wrong_device
from ..problem import Gradients, NeedsGrad, Problem, SavedTensors, sum_dtype
from ..routing import ROUTINGS_BY_CODE, Routing
from ..source_hash import hash_folder
from . import flops, sparse_grad
from .torch_internals import assume_constant_result, is_in_forward_mode, is_lazy_zero

# The forward operator's `keep` argument is either this or `kernels_stamp()`.
NO_TAPE = 0

# An exported graph, or a backward pass, can reach a backend in forward mode without passing through
# `entry`. Carrying on would silently drop the tangents.
_NO_FORWARD_MODE = "this forward-mode derivative needs a layer with backend='reference'"

ProblemArguments = tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor, str, bool, torch.dtype]


def problem_arguments(problem: Problem) -> ProblemArguments:
    """A problem as the first eight arguments of either operator."""
    return (
        problem.x,
        problem.split_weight,
        problem.leaf_weight,
        problem.split_bias,
        problem.gamma_tensor(),
        problem.routing.name,
        problem.sum_trees,
        problem.output_dtype,
    )


@assume_constant_result
def kernels_stamp() -> int:
    """A positive number that changes whenever the Triton kernels' source or tuning does.

    Inductor's cache on disk holds the size of the tape, which depends on those files. A graph that
    keeps a tape has this number among its arguments, so other kernels never reuse its cache entry.
    """
    # The cache is on a second function, because Dynamo looks through `functools.cache`.
    return _hash_kernels()


@cache
def _hash_kernels() -> int:
    digits = hash_folder(Path(kernels.__file__).parent)
    return 1 + int(digits[:8], 16)


# The forward operator.


def forward_body(
    x: Tensor,
    split_weight: Tensor,
    leaf_weight: Tensor,
    split_bias: Tensor | None,
    gamma: Tensor,
    routing: str,
    sum_trees: bool,
    dtype: torch.dtype,
    backend: str,
    keep: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Run a backend's forward pass.

    Args:
        x, split_weight, leaf_weight, split_bias, gamma, routing, sum_trees, dtype: The problem,
            from `problem_arguments`. `dtype` is its `output_dtype`.
        backend: A name that `dispatch.resolve` returned.
        keep: `NO_TAPE`, or any positive number to keep the tape.

    Returns:
        The output, a copy of gamma, and the tape, which is empty if none is kept.
    """
    if is_in_forward_mode():
        raise NotImplementedError(_NO_FORWARD_MODE)
    problem = Problem(
        x, split_weight, leaf_weight, split_bias, gamma, Routing.named(routing), sum_trees, dtype
    )

    # A traced graph comes straight here with whatever it is given, and kernels trust their inputs.
    dispatch.check_resolved(backend, x)
    _check_devices(problem)
    check_split_shapes(x, split_weight, split_bias)
    check_leaf_shape(split_weight, leaf_weight)

    keeps_tape = keep > NO_TAPE and dispatch.has_fixed_tape(backend)
    y, saved = dispatch.forward(problem, backend, keeps_tape)
    return _forward_results(problem, y, saved)


def forward_fake(
    x: Tensor,
    split_weight: Tensor,
    leaf_weight: Tensor,
    split_bias: Tensor | None,
    gamma: Tensor,
    routing: str,
    sum_trees: bool,
    dtype: torch.dtype,
    backend: str,
    keep: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Allocate the results of `forward_body`, without computing them."""
    problem = Problem(
        x, split_weight, leaf_weight, split_bias, gamma, Routing.named(routing), sum_trees, dtype
    )
    dispatch.check_resolved(backend, x)
    # One weight on the meta device sends a real call here, whose output would hold garbage.
    _check_devices(problem)

    y = x.new_empty(problem.output_shape, dtype=dtype)
    saved = () if keep == NO_TAPE else dispatch.memo_like(problem, backend)
    return _forward_results(problem, y, saved)


def _forward_results(
    problem: Problem, y: Tensor, saved: SavedTensors
) -> tuple[Tensor, Tensor, Tensor]:
    """Always three tensors, as the schema requires, whatever the backend saved."""
    if len(saved) > 1:
        gamma, tape = saved
    else:
        gamma = saved[0] if saved else problem.copy_of_gamma()
        tape = y.new_empty(0, dtype=torch.uint8)
    return y, gamma, tape


# The backward operator.


def backward_body(
    x: Tensor,
    split_weight: Tensor,
    leaf_weight: Tensor,
    split_bias: Tensor | None,
    gamma: Tensor,
    routing: str,
    sum_trees: bool,
    dtype: torch.dtype,
    backend: str,
    tape: Tensor | None,
    grad_y: Tensor,
    want_x: bool,
    want_split_weight: bool,
    want_leaf_weight: bool,
    want_split_bias: bool,
) -> tuple[Tensor, ...]:
    """Run a backend's backward pass.

    Args:
        x, split_weight, leaf_weight, split_bias, gamma, routing, sum_trees, dtype: The problem,
            with the copy of gamma that the forward operator returned.
        backend: A name that `dispatch.resolve` returned.
        tape: The forward operator's tape. If it is None or empty, the backend does without.
        grad_y: The output's gradient.
        want_x, want_split_weight, want_leaf_weight, want_split_bias: Which gradients to compute.

    Returns:
        The four gradients, in their inputs' dtypes. One that is not wanted is an empty tensor.
    """
    problem = Problem(
        x, split_weight, leaf_weight, split_bias, gamma, Routing.named(routing), sum_trees, dtype
    )
    needs_grad = NeedsGrad(want_x, want_split_weight, want_leaf_weight, want_split_bias)
    saved = (gamma, tape) if tape is not None and tape.numel() else ()
    gradients = checked_backward(problem, backend, saved, grad_y, needs_grad)

    results = []
    for tensor, gradient in zip(problem.inputs, gradients, strict=True):
        if tensor is None or gradient is None:
            results.append(grad_y.new_empty(0))
        else:
            # A backend may cut its gradients from one allocation, but an operator's results must
            # not share storage.
            is_offset = bool(gradient.storage_offset())
            results.append(gradient.to(tensor, copy=is_offset))
    return tuple(results)


def backward_fake(
    x: Tensor,
    split_weight: Tensor,
    leaf_weight: Tensor,
    split_bias: Tensor | None,
    gamma: Tensor,
    routing: str,
    sum_trees: bool,
    dtype: torch.dtype,
    backend: str,
    tape: Tensor | None,
    grad_y: Tensor,
    want_x: bool,
    want_split_weight: bool,
    want_leaf_weight: bool,
    want_split_bias: bool,
) -> tuple[Tensor, ...]:
    """Allocate the results of `backward_body`, without computing them."""
    problem = Problem(
        x, split_weight, leaf_weight, split_bias, gamma, Routing.named(routing), sum_trees, dtype
    )
    needs_grad = NeedsGrad(want_x, want_split_weight, want_leaf_weight, want_split_bias)
    _check_devices(problem, grad_y, tape)

    results = []
    for tensor, is_wanted in zip(problem.inputs, needs_grad, strict=True):
        if is_wanted and tensor is not None:
            results.append(tensor.new_empty(tensor.shape))
        else:
            results.append(grad_y.new_empty(0))
    return tuple(results)


def sparse_backward_body(*arguments: Any) -> Gradients:
    """As `backward_body`, but the weights' gradients are row-sparse, and one not wanted is None."""
    x, split_weight, leaf_weight, split_bias, gamma, routing, sum_trees, dtype, *others = arguments
    backend, tape, grad_y, *needs_grad = others
    problem = Problem(
        x, split_weight, leaf_weight, split_bias, gamma, Routing.named(routing), sum_trees, dtype
    )
    saved = () if tape is None else (gamma, tape)
    return checked_backward(problem, backend, saved, grad_y, needs_grad, is_sparse=True)


def checked_backward(
    problem: Problem,
    backend: str,
    saved: SavedTensors,
    grad_y: Tensor,
    needs_grad: Sequence[bool],
    is_sparse: bool = False,
) -> Gradients:
    """Run a backend's backward pass, after the checks that all three ways in need.

    The arguments and the result are those of `dispatch.backward`. With `is_sparse`, the weights'
    gradients are row-sparse.
    """
    if is_in_forward_mode():
        raise NotImplementedError(_NO_FORWARD_MODE)
    # Even in eager code, the layer may have been moved to another device since forward.
    tape = saved[1] if len(saved) > 1 and dispatch.has_fixed_tape(backend) else None
    dispatch.check_resolved(backend, problem.x)
    _check_devices(problem, grad_y, tape)

    # A lazy zero has no memory for a kernel to read.
    readable = None if is_lazy_zero(grad_y) else grad_y
    if is_sparse:
        return sparse_grad.backward(problem, backend, saved, readable, NeedsGrad(*needs_grad))
    return dispatch.backward(problem, backend, saved, readable, needs_grad)


def _check_devices(
    problem: Problem, grad_y: Tensor | None = None, tape: Tensor | None = None
) -> None:
    """A kernel may be given only a tensor's address, which it would read as if on x's device."""
    x = problem.x
    device = x.device
    check_gamma(problem.gamma, device)
    if problem.split_weight.device != device:
        raise wrong_device("split_weight", problem.split_weight, x)
    if problem.leaf_weight.device != device:
        raise wrong_device("leaf_weight", problem.leaf_weight, x)
    if problem.split_bias is not None and problem.split_bias.device != device:
        raise wrong_device("split_bias", problem.split_bias, x)
    if grad_y is not None and grad_y.device != device:
        raise wrong_device("grad_y", grad_y, x)
    if tape is not None and tape.device != device:
        raise wrong_device("tape", tape, x)


# Registration.

_TENSORS = "Tensor x, Tensor split_weight, Tensor leaf_weight, Tensor? split_bias, Tensor gamma"
_PROBLEM = f"{_TENSORS}, str routing, bool sum_trees, ScalarType output_dtype"
_WANTED = "bool want_x, bool want_split_weight, bool want_leaf_weight, bool want_split_bias"
_BACKWARD_ARGUMENTS = f"{_PROBLEM}, str backend, Tensor? tape, Tensor grad_y, {_WANTED}"

forward_op = torch.library.custom_op(
    "tel_triton::forward_with_memo",
    forward_body,
    mutates_args=(),
    schema=f"({_PROBLEM}, str backend, int keep) -> (Tensor, Tensor, Tensor)",
)
forward_op.register_fake(forward_fake)

backward_op = torch.library.custom_op(
    "tel_triton::backward_with_memo",
    backward_body,
    mutates_args=(),
    schema=f"({_BACKWARD_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor)",
)
backward_op.register_fake(backward_fake)

# Only a dispatch mode in eager code sees this one, so it needs no fake and no derivative.
torch.library.define(
    "tel_triton::sparse_backward",
    f"({_BACKWARD_ARGUMENTS}) -> (Tensor?, Tensor?, Tensor?, Tensor?)",
)
torch.library.impl("tel_triton::sparse_backward", "default", sparse_backward_body)
sparse_backward_op = torch.ops.tel_triton.sparse_backward

flops.register_formulas()


# The operator in programs that version 0.1 exported.


def _version_0_1_forward(
    x: Tensor,
    split_weight: Tensor,
    leaf_weight: Tensor,
    split_bias: Tensor | None,
    gamma: Tensor,
    routing: int,
    sum_trees: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """Those programs give a routing by its code, and expect every result in the dtype of sums."""
    dtype = sum_dtype(x)
    y, gamma, _tape = forward_op(
        x.to(dtype),
        split_weight.to(dtype),
        leaf_weight.to(dtype),
        None if split_bias is None else split_bias.to(dtype),
        gamma,
        ROUTINGS_BY_CODE[routing].name,
        sum_trees,
        dtype,
        backend,
        NO_TAPE,
    )
    return y, gamma


torch.library.define(
    "tel_triton::forward",
    f"({_TENSORS}, int routing, bool sum_trees, str backend) -> (Tensor, Tensor)",
)
torch.library.impl("tel_triton::forward", "CompositeImplicitAutograd", _version_0_1_forward)
