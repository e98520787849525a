"""From a backend's name to its code, and the work that all backends share.

A backend is a module or class with these functions. It gets contiguous tensors with at least one row, and gamma as a
Python float or as a 0-d tensor of any float dtype on x's device.

forward(problem, name, keep) -> (y, memo)
    y is in `problem.output_dtype` or in the dtype of sums. Without `keep` the memo is ignored. With it, the memo
    starts with a copy of gamma, 0-d and in the dtype of sums, since a schedule may change gamma before backward.
    The backend makes the copy, as a kernel can do so without another launch. The rest of the memo is its own affair.

backward(problem, name, memo, grad_y, wanted) -> Gradients
    `problem.gamma` is that copy. The memo is the whole of forward's, or else empty. grad_y is in
    `problem.output_dtype`. At least one gradient is wanted, and never one that the routing makes zero. The backend
    allocates each, contiguous, in its input's dtype or in the dtype of sums.

sparse_backward(problem, name, memo, grad_y, wanted) -> Gradients | None
    Optional: it lets `sparse_grad` cost what the rows reach. As `backward`, but a weight's gradient may be a coalesced
    COO tensor of the (tree, node) rows that are not all zero. None asks to be called again with fewer rows.

memo_like(problem, name) -> memo
    Optional: it lets the memo survive torch.compile, where backward otherwise gets an empty one. It allocates what
    forward would keep, which must then be gamma and at most one tensor more, the tape, in separate storage.
    It is called on fake tensors, and must not branch on their number of rows. With no rows, it is the real memo.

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

# Modules are imported on first use, so that a GPU run does not wait for Numba and a laptop needs no Triton.
BACKENDS: dict[str, Any] = {
    "auto": f"{cpu.__name__}.backend",
    **dict.fromkeys(("triton", "triton_dense", "triton_sparse"), f"{kernels.__name__}.backend"),
    **dict.fromkeys(("cpu", "cpu_dense"), f"{cpu.__name__}.backend"),
    "reference": None,  # autograd differentiates it, so it needs no operator
}
HAS_TRITON = importlib.util.find_spec("triton") is not None


def resolve(name: str, x: Tensor) -> str:
    """Check that the backend can run on x. "auto" stays "auto" only on the CPU."""
    if name == "auto" and x.is_cpu:
        return name
    check_choice("backend", name, BACKENDS)
    if name == "auto":
        return "triton" if x.is_cuda and triton_runs_on(x.device) else "reference"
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
    """A traced program keeps the backend that `resolve` gave it, wherever its tensors go afterwards."""
    if not (x.is_cpu or x.is_meta) and name in ("auto", "cpu", "cpu_dense"):
        raise ValueError(
            f"this program was traced with tensors on the CPU, and got x on {x.device}. Move the model, and then trace "
            "or export it again"
        )


def triton_runs_on(gpu: torch.device) -> bool:
    """If Triton is installed but cannot run there, the first call warns with the cause."""
    if not HAS_TRITON:
        return False
    if (
        not torch.cuda.is_available()
    ):  # the tensors are fake, as when a program is exported for another machine
        return True
    return _try_triton(gpu)


@cache
def _try_triton(gpu: torch.device) -> bool:
    try:
        from .kernels.runtime import device

        with torch.cuda.device(gpu):
            device.load_a_kernel()
    except Exception as error:
        if "out of memory" in str(
            error
        ):  # there may be room later, so this must not settle the answer
            raise
        warnings.warn(
            f"Triton cannot run on {gpu} ({cause_of(error)}). tel_triton uses plain PyTorch there instead, which "
            "visits every node of a tree, and so takes far more time and memory.",
            stacklevel=2,
        )
        return False
    return True


def _module(name: str) -> Any:
    if isinstance(BACKENDS[name], str):
        BACKENDS[name] = importlib.import_module(BACKENDS[name])
    return BACKENDS[name]


def _prepared(problem: Problem) -> Problem:
    x, split_weight, leaf_weight, split_bias, gamma, *settings = problem
    if isinstance(gamma, Tensor) and gamma.is_cpu and not x.is_cpu:
        gamma = gamma.to(x.device, non_blocking=True)
    elif (
        x.is_contiguous() and split_weight.is_contiguous() and leaf_weight.is_contiguous()
        and (split_bias is None or split_bias.is_contiguous())
    ):  # fmt: skip
        return problem
    inputs = (None if tensor is None else tensor.contiguous() for tensor in problem.inputs)
    return Problem._make((*inputs, gamma, *settings))


def has_fixed_tape(name: str) -> bool:
    return hasattr(_module(name), "memo_like")


def memo_like(problem: Problem, name: str) -> SavedTensors:
    return _module(name).memo_like(problem, name) if has_fixed_tape(name) else ()


def forward(problem: Problem, name: str, keep: bool) -> tuple[Tensor, SavedTensors]:
    """y, in `problem.output_dtype`, and the memo, which is empty without `keep`."""
    if problem.x.shape[0] == 0:
        y, saved = (
            problem.x.new_empty(problem.output_shape),
            memo_like(problem, name) or (problem.copy_of_gamma(),),
        )
    else:
        y, saved = _module(name).forward(_prepared(problem), name, keep)
    return y if y.dtype is problem.output_dtype else y.to(
        problem.output_dtype
    ), saved if keep else ()


def nonzero(problem: Problem, needs_grad: NeedsGrad) -> NeedsGrad:
    """The wanted gradients that are not zero whatever grad_y is."""
    if problem.x.shape[0] == 0:
        return NeedsGrad(False, False, False, False)
    return (
        needs_grad
        if problem.routing.has_gradient
        else NeedsGrad(False, False, needs_grad.leaf_weight, False)
    )


def backward(
    problem: Problem,
    name: str,
    saved: SavedTensors,
    grad_y: Tensor | None,
    needs_grad: Sequence[bool],
) -> Gradients:
    """The wanted gradients. A grad_y of None stands for zeros."""
    gradients, needs_grad = NO_GRADIENTS, NeedsGrad._make(needs_grad)
    if grad_y is not None and any(asked := nonzero(problem, needs_grad)):
        gradients = _module(name).backward(
            _prepared(problem), name, saved, grad_y.contiguous(), asked
        )
        if asked is needs_grad:
            return gradients
    return Gradients._make(
        tensor.new_zeros(tensor.shape) if want and found is None and tensor is not None else found
        for tensor, want, found in zip(problem.inputs, needs_grad, gradients, strict=True)
    )


def sparse_backward(
    problem: Problem, name: str, saved: SavedTensors, grad_y: Tensor, needs_grad: NeedsGrad
) -> Gradients | None:
    """The backend's own, on its own terms, or else its dense gradients."""
    run = getattr(_module(name), "sparse_backward", _module(name).backward)
    return run(_prepared(problem), name, saved, grad_y.contiguous(), needs_grad)
