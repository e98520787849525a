"""From a backend's name to its code, and the work that all backends share.

A backend is a module with
    forward(problem, name, keep) -> (y, memo)
    backward(problem, name, memo, grad_y, gradients)
`keep` says whether backward will be given the memo. Backward must also do with an empty one.

This file cannot be called backends.py: torch.compile skips any path that ends in "triton/backends".
"""

import importlib
import importlib.util
from collections.abc import Sequence
from functools import cache
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from . import cpu, kernels
from .checks import check_choice
from .problem import HARD, Gradients, Memo, Problem

BACKENDS = ("auto", "triton", "triton_dense", "triton_sparse", "cpu", "cpu_dense", "reference")
HAS_TRITON = importlib.util.find_spec("triton") is not None
FRESH_PAGES_BYTES = 2**25  # from here on, glibc maps new pages for every allocation


def resolve(name: str, x: Tensor) -> str:
    """Check that the backend can run on x. "auto" stays "auto" only on the CPU."""
    check_choice("backend", name, BACKENDS)
    if name == "auto" and not x.is_cpu:
        return "triton" if x.is_cuda and HAS_TRITON else "reference"
    if name.startswith("cpu") and not (x.is_cpu or x.is_meta):
        raise ValueError(f"backend {name!r} needs tensors on the CPU, got x on {x.device}")
    if name.startswith("triton") and not HAS_TRITON:
        raise ValueError(f"backend {name!r} needs Triton, which is not installed; use backend='auto'")
    if name == "triton_dense" and x.dtype == torch.float64:
        raise TypeError("backend 'triton_dense' takes float16, bfloat16 or float32, got x in torch.float64")
    return name


@cache
def _module(name: str) -> ModuleType:
    # Imported on first use, so that a GPU run does not wait for Numba and a laptop needs no Triton.
    return importlib.import_module(".backend", (kernels if name.startswith("triton") else cpu).__name__)


def _contiguous(problem: Problem) -> Problem:
    x, split_weight, leaf_weight, split_bias = problem[:4]
    split_bias = None if split_bias is None else split_bias.contiguous()
    return Problem(x.contiguous(), split_weight.contiguous(), leaf_weight.contiguous(), split_bias, *problem[4:])


def _zeros_like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    size = tensor.numel() * dtype.itemsize
    if size < FRESH_PAGES_BYTES or not tensor.is_cpu:
        return torch.zeros_like(tensor, dtype=dtype, memory_format=torch.contiguous_format)
    # PyTorch would fault in every small page to write zeros over zeros. NumPy asks for large pages, and writes none.
    memory = np.zeros(size + 64, np.uint8)
    return torch.from_numpy(memory[-memory.ctypes.data % 64 :][:size].view(f"f{dtype.itemsize}").reshape(tensor.shape))


def forward(problem: Problem, name: str, keep: bool) -> tuple[Tensor, Memo]:
    if problem.x.shape[0] == 0:
        return problem.gamma.new_zeros(problem.output_shape), ()
    return _module(name).forward(_contiguous(problem), name, keep)


def backward(problem: Problem, name: str, memo: Memo, grad_y: Tensor, wanted: Sequence[bool]) -> Gradients:
    dtype = problem.gamma.dtype
    pairs = zip(problem[:4], wanted, strict=True)
    zeros = [_zeros_like(tensor, dtype) if want and tensor is not None else None for tensor, want in pairs]
    gradients = Gradients(None, None, zeros[2], None) if problem.routing == HARD else Gradients(*zeros)
    is_zero = problem.x.shape[0] == 0 or grad_y._is_zerotensor()  # autograd's lazy zeros have no memory to read
    if not is_zero and (gradients.through_splits or gradients.leaf_weight is not None):
        _module(name).backward(_contiguous(problem), name, memo, grad_y.contiguous(), gradients)
    return Gradients(*zeros)
