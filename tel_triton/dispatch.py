"""From a backend's name to its code, and the work that all backends share.

A backend is a module or a class with the functions below, and an entry in `BACKENDS`. It is given
contiguous tensors with at least one row. Gamma is a Python float, or a 0-d tensor of any float
dtype on x's device. `name` is the name that the backend was called by, since one module may serve
several. "The dtype of sums" is `problem.sum_dtype(x)`.

forward(problem, name, keep) -> (y, saved)
    y is in `problem.output_dtype` or in the dtype of sums. `saved` is the tuple of saved tensors
    for backward, and is ignored unless `keep` is true. It starts with a copy of gamma, 0-d and in
    the dtype of sums, since a schedule may change gamma before backward. The backend makes the
    copy, because a kernel can do so without another launch. Any other tensors are up to it.

backward(problem, name, saved, grad_y, needs_grad) -> Gradients
    `problem.gamma` is that copy. `saved` is either all that forward saved, or empty. grad_y is in
    `problem.output_dtype`. At least one gradient is wanted, and never one that the routing makes
    zero. The backend allocates each gradient, contiguous, in its input's dtype or in the dtype of
    sums.

sparse_backward(problem, name, saved, grad_y, needs_grad) -> Gradients | None
    Optional. With it, the cost of `sparse_grad` follows the nodes that the rows reach. It is like
    `backward`, but a weight's gradient may be a coalesced COO tensor of the (tree, node) rows that
    are not all zero. Returning None asks to be called again with fewer rows.

memo_like(problem, name) -> saved
    Optional. With it, the saved tensors survive torch.compile, where backward otherwise gets none.
    It allocates what forward would save, which must then be gamma and at most one more tensor, in
    separate storage. That tensor is called the *tape*. The function is called on fake tensors, and
    must not branch on their number of rows. When x has no rows, its result stands in for what
    forward would have saved. ("Memo", here and in the operators' names, means the saved tensors.)

This file cannot be called backends.py: torch.compile skips any path that ends in "triton/backends".
"""

import importlib
import importlib.util
import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from . import cpu, kernels
from .checks import cause_of, check_choice
from .problem import NO_GRADIENTS, Gradients, NeedsGrad, Problem, SavedTensors

_CPU_MODULE = f"{cpu.__name__}.backend"
_TRITON_MODULE = f"{kernels.__name__}.backend"

# A value is a backend, or the name of a module that is imported on first use. So a GPU run does not
# wait for Numba to load, and a machine without a GPU needs no Triton.
BACKENDS: dict[str, Any] = {
    # `resolve` replaces "auto" on every device but the CPU.
    "auto": _CPU_MODULE,
    "triton": _TRITON_MODULE,
    "triton_dense": _TRITON_MODULE,
    "triton_sparse": _TRITON_MODULE,
    "cpu": _CPU_MODULE,
    "cpu_dense": _CPU_MODULE,
    # Autograd differentiates the reference, so `_ops.entry` calls it directly.
    "reference": None,
}
HAS_TRITON = importlib.util.find_spec("triton") is not None

_NOTHING_NEEDED = NeedsGrad(False, False, False, False)


# Choosing a backend.


def resolve(name: str, x: Tensor) -> str:
    """Check that a backend can run on x, and choose one for "auto".

    Args:
        name: The backend that the user asked for.
        x: The layer's input.

    Returns:
        A key of `BACKENDS`. "auto" becomes "triton" on a GPU where Triton runs, stays "auto" on the
        CPU, and becomes "reference" anywhere else. Other names are returned as they are.
    """
    if name == "auto":
        if x.is_cpu:
            return name
        return "triton" if x.is_cuda and triton_runs_on(x.device) else "reference"
    check_choice("backend", name, BACKENDS)
    if name.startswith("cpu") and not (x.is_cpu or x.is_meta):
        raise ValueError(f"backend {name!r} needs tensors on the CPU, got x on {x.device}")
    if name.startswith("triton") and not HAS_TRITON:
        raise ValueError(
            f"backend {name!r} needs Triton, which is not installed; use backend='auto'"
        )
    if name == "triton_dense" and x.dtype == torch.float64:
        raise TypeError(
            "backend 'triton_dense' takes float16, bfloat16 or float32, got x in torch.float64"
        )
    return name


def check_resolved(name: str, x: Tensor) -> None:
    """Check that a backend which was resolved earlier is not a CPU one given x on another device.

    A traced program keeps the backend that `resolve` chose, wherever its tensors are moved later.
    """
    if not (x.is_cpu or x.is_meta) and name in ("auto", "cpu", "cpu_dense"):
        raise ValueError(
            f"this program was traced with tensors on the CPU, and got x on {x.device}. "
            "Move the model, and then trace or export it again"
        )


def triton_runs_on(gpu: torch.device) -> bool:
    """Whether Triton can run on this GPU. If it is installed but cannot, the first call warns."""
    if not HAS_TRITON:
        return False
    return _try_triton(gpu)


@cache
def _try_triton(gpu: torch.device) -> bool:
    if not torch.cuda.is_available():
        # The tensors are fake, as when a program is exported for another machine.
        return True
    try:
        from .kernels.runtime import device

        with torch.cuda.device(gpu):
            device.load_a_kernel()
    except Exception as error:
        if "out of memory" in str(error):
            # There may be room later. Raising keeps this failure out of the cache.
            raise
        warnings.warn(
            f"Triton cannot run on {gpu} ({cause_of(error)}). tel_triton uses plain PyTorch there "
            "instead, which visits every node of a tree, and so takes far more time and memory.",
            stacklevel=2,
        )
        return False
    return True


def _load(name: str) -> Any:
    """The backend of this name, imported if this is its first use."""
    if isinstance(BACKENDS[name], str):
        BACKENDS[name] = importlib.import_module(BACKENDS[name])
    return BACKENDS[name]


# Calling a backend. Here `name` is one that `resolve` returned, and is not "reference".


def forward(problem: Problem, name: str, keep: bool) -> tuple[Tensor, SavedTensors]:
    """Run a backend's forward pass.

    Args:
        problem: Its tensors may be strided, x may have no rows, and gamma may be on the CPU.
        name: The backend.
        keep: Whether to save tensors for a backward pass.

    Returns:
        The output in `problem.output_dtype`, and the saved tensors, which are empty without `keep`.
    """
    if problem.x.shape[0] == 0:
        y = problem.x.new_empty(problem.output_shape)
        saved = memo_like(problem, name) or (problem.copy_of_gamma(),)
    else:
        y, saved = _load(name).forward(_prepare(problem), name, keep)
    if y.dtype is not problem.output_dtype:
        y = y.to(problem.output_dtype)
    return y, (saved if keep else ())


def backward(
    problem: Problem,
    name: str,
    saved: SavedTensors,
    grad_y: Tensor | None,
    needs_grad: Sequence[bool],
) -> Gradients:
    """Run a backend's backward pass.

    Args:
        problem: As in `forward`, with the copy of gamma that it saved.
        name: The backend.
        saved: What `forward` saved, or nothing.
        grad_y: The output's gradient. None stands for zeros.
        needs_grad: For each of `problem.inputs`, whether its gradient is wanted.

    Returns:
        The wanted gradients, each of its input's shape, and None for the others.
    """
    needs_grad = NeedsGrad(*needs_grad)
    to_compute = gradients_to_compute(problem, needs_grad)
    if grad_y is None or not any(to_compute):
        return _fill_with_zeros(NO_GRADIENTS, problem, needs_grad)
    gradients = _load(name).backward(
        _prepare(problem), name, saved, grad_y.contiguous(), to_compute
    )
    if to_compute is needs_grad:
        return gradients
    return _fill_with_zeros(gradients, problem, needs_grad)


def sparse_backward(
    problem: Problem, name: str, saved: SavedTensors, grad_y: Tensor, needs_grad: NeedsGrad
) -> Gradients | None:
    """Run a backend's `sparse_backward`, or its `backward` if it has none.

    Unlike `backward` above, this leaves the caller to ask only for `gradients_to_compute`.

    Returns:
        The gradients, where a weight's may be dense or row-sparse. None asks for fewer rows.
    """
    backend = _load(name)
    run = getattr(backend, "sparse_backward", backend.backward)
    return run(_prepare(problem), name, saved, grad_y.contiguous(), needs_grad)


def has_fixed_tape(name: str) -> bool:
    """Whether the backend can tell the sizes of its saved tensors without running."""
    return hasattr(_load(name), "memo_like")


def memo_like(problem: Problem, name: str) -> SavedTensors:
    """Allocate what the backend's forward would save, or nothing if it has no fixed tape."""
    if not has_fixed_tape(name):
        return ()
    return _load(name).memo_like(problem, name)


def gradients_to_compute(problem: Problem, needs_grad: NeedsGrad) -> NeedsGrad:
    """The wanted gradients, less those that are zero whatever grad_y is."""
    if problem.x.shape[0] == 0:
        return _NOTHING_NEEDED
    if problem.routing.has_gradient:
        return needs_grad
    return NeedsGrad(False, False, needs_grad.leaf_weight, False)


def _fill_with_zeros(gradients: Gradients, problem: Problem, needs_grad: NeedsGrad) -> Gradients:
    """Put zeros in place of each gradient that is wanted but was not computed."""
    filled = []
    for tensor, is_wanted, gradient in zip(problem.inputs, needs_grad, gradients, strict=True):
        if is_wanted and gradient is None and tensor is not None:
            gradient = tensor.new_zeros(tensor.shape)
        filled.append(gradient)
    return Gradients(*filled)


def _prepare(problem: Problem) -> Problem:
    """The problem as a backend takes it: with contiguous tensors, and gamma on x's device."""
    x, split_weight, leaf_weight, split_bias, gamma, _, _, _ = problem
    if isinstance(gamma, Tensor) and gamma.is_cpu and not x.is_cpu:
        gamma = gamma.to(x.device, non_blocking=True)
    elif (
        x.is_contiguous()
        and split_weight.is_contiguous()
        and leaf_weight.is_contiguous()
        and (split_bias is None or split_bias.is_contiguous())
    ):
        return problem
    return Problem(
        x.contiguous(),
        split_weight.contiguous(),
        leaf_weight.contiguous(),
        None if split_bias is None else split_bias.contiguous(),
        gamma,
        problem.routing,
        problem.sum_trees,
        problem.output_dtype,
    )
