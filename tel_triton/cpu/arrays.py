"""What the CPU kernels are given. An absent tensor is an empty array, which spares a compilation."""

from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from .simd import kernel

Model = tuple[ndarray, ndarray, ndarray, ndarray, Any, int]  # x, split_weight, leaf_weight, split_bias, gamma, routing
Gradients = tuple[ndarray, ndarray, ndarray, ndarray]  # of x (one for each part), split_weight, leaf_weight, split_bias

TYPES = {torch.float32: "f4", torch.float64: "f8", torch.uint32: "u4"}


class _Memory:
    """A contiguous tensor as NumPy's array interface describes it."""

    __slots__ = ("__array_interface__", "owner")

    def __init__(self, tensor: Tensor) -> None:
        if not (address := tensor.data_ptr()):
            raise ValueError(f"a tensor of shape {list(tensor.shape)} has no memory: is it sharded, or on 'meta'?")
        self.owner, kind = tensor, TYPES[tensor.dtype]
        self.__array_interface__ = {"version": 3, "shape": tensor.shape, "typestr": kind, "data": (address, False)}


def as_array(tensor: Tensor) -> ndarray:
    """A view of a contiguous tensor. `Tensor.numpy` would fix the size of its storage for good, and FSDP resizes it."""
    return np.asarray(_Memory(tensor.resolve_neg()))


@kernel
def share(part: int, parts: int, model: Model, gradients: Gradients) -> tuple[bool, int, int, int, int]:
    """Whether this is forward, which has no gradient to fill, and the part's rows and trees, [first, stop).

    Forward shares out rows, so the order of a row's sum does not depend on the number of threads. Backward
    shares out trees, so each part owns its weights' gradients.
    """
    rows, trees = len(model[0]), len(model[1])
    if len(gradients[0]) + len(gradients[1]) + len(gradients[2]) + len(gradients[3]) == 0:
        return True, rows * part // parts, rows * (part + 1) // parts, 0, trees
    return False, 0, rows, trees * part // parts, trees * (part + 1) // parts


@kernel
def output_rows(y: ndarray, x: ndarray, tree: int) -> tuple[int, int]:
    """y is [rows, outputs] or [rows * trees, outputs]. Row r of x has row r * first + second of it."""
    step = len(y) // len(x)
    return step, tree % step
