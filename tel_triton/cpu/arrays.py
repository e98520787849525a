"""What the CPU kernels are given. An absent tensor is an empty array, which spares a compilation."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from .jit import kernel

ZERO, ONE = np.float32(0), np.float32(1)  # Python's numbers would widen float32 arithmetic to float64
TYPES = {torch.float32: "f4", torch.float64: "f8", torch.uint32: "u4"}


class Operands(NamedTuple):
    """A problem in the dtype of sums."""

    x: ndarray
    split_weight: ndarray
    leaf_weight: ndarray
    split_bias: ndarray
    gamma: Any  # a NumPy scalar, and NaN unless it is positive
    branches_loop: int  # the addresses of the routing's machine code
    gradient_loop: int


class GradientArrays(NamedTuple):
    """For a kernel to add to."""

    x: ndarray  # [parts, rows, features]: backward's parts share the rows, so each needs its own
    split_weight: ndarray
    leaf_weight: ndarray
    split_bias: ndarray


@cache
def no_gradients(dtype: np.dtype) -> GradientArrays:
    weight = np.empty((0, 0, 0), dtype)
    return GradientArrays(weight, weight, weight, np.empty((0, 0), dtype))


class _Memory:
    """A contiguous tensor as NumPy's array interface describes it."""

    __slots__ = ("__array_interface__", "owner")

    def __init__(self, tensor: Tensor) -> None:
        if not (address := tensor.data_ptr()):
            raise ValueError(f"a tensor of shape {list(tensor.shape)} has no memory: is it sharded, or on 'meta'?")
        self.owner, kind = tensor, TYPES[tensor.dtype]
        self.__array_interface__ = {"version": 3, "shape": tensor.shape, "typestr": kind, "data": (address, False)}


def as_array(tensor: Tensor, dtype: torch.dtype) -> ndarray:
    """A view of a contiguous tensor. `Tensor.numpy` would fix the size of its storage for good, and FSDP resizes it."""
    if tensor.dtype is not dtype or tensor.is_neg():
        tensor = tensor.to(dtype).resolve_neg()
    return np.asarray(_Memory(tensor))


@kernel
def through_splits(gradients: GradientArrays) -> bool:
    return len(gradients.x) + len(gradients.split_weight) + len(gradients.split_bias) > 0


@kernel
def share(part: int, parts: int, operands: Operands, gradients: GradientArrays) -> tuple[bool, int, int, int, int]:
    """Whether this is forward, which has no gradient to fill, and the part's rows and trees, [first, stop).

    Forward shares out rows, so the order of a row's sum does not depend on the number of threads. Backward
    shares out trees, so each part owns its weights' gradients.
    """
    rows, trees = len(operands.x), len(operands.split_weight)
    if not (through_splits(gradients) or len(gradients.leaf_weight)):
        return True, rows * part // parts, rows * (part + 1) // parts, 0, trees
    return False, 0, rows, trees * part // parts, trees * (part + 1) // parts


@kernel
def output_rows(y: ndarray, x: ndarray, tree: int) -> tuple[int, int]:
    """y is [rows, outputs] or [rows * trees, outputs]. For this tree, row r of x has its row r * stride + offset."""
    stride = len(y) // len(x)
    return stride, tree % stride
