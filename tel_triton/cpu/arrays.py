"""What the CPU kernels are given.

Tensors go in as addresses and sizes, in plain tuples, and each kernel makes arrays of them. Making them in Python
cost more than a small call's arithmetic, and `Tensor.numpy` fixes the size of a storage for good, which FSDP resizes.
The caller keeps the tensors alive. An absent one has address 0 and becomes an empty array, which spares a compilation.
"""

from itertools import accumulate
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import ndarray
from torch import Tensor

from .jit import kernel

ZERO, ONE = (
    np.float32(0),
    np.float32(1),
)  # Python's numbers would widen float32 arithmetic to float64
ZEROS = {2: np.uint16(0), 4: ZERO, 8: 0.0}  # by size: a number tells a kernel the type of an array

Packed = tuple[Any, ...]


class Operands(NamedTuple):
    """A problem in the dtype of sums. For the walk, the weights may instead be bfloat16, whose bits come as uint16."""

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


def pack_operands(
    x: Tensor, split_weight: Tensor, leaf_weight: Tensor, split_bias: Tensor | None,
    shape: tuple[int, ...], gamma: float, loops: tuple[int, int],
) -> Packed:  # fmt: skip
    """The tensors must be contiguous, and of the dtypes that `Operands` names."""
    addresses = x.data_ptr(), split_weight.data_ptr(), leaf_weight.data_ptr(), _address(split_bias)
    if addresses.count(0) > (split_bias is None):
        raise ValueError("a tensor has no memory, as when FSDP has freed a parameter")
    return addresses, tuple(shape), gamma, (ZEROS[x.itemsize], ZEROS[split_weight.itemsize]), loops


@kernel
def unpack_operands(packed: Packed) -> Operands:
    (
        (x, split_weight, leaf_weight, split_bias),
        (rows, features, outputs, trees, depth),
        width,
        likes,
        loops,
    ) = packed
    (like, weight_like), (branches_loop, gradient_loop) = likes, loops
    leaves, gamma = 1 << depth, type(like)(width if width > 0 else np.nan)
    return Operands(
        array_at(x, (rows, features), gamma),
        array_at(split_weight, (trees, leaves - 1, features), weight_like),
        array_at(leaf_weight, (trees, leaves, outputs), weight_like),
        array_at(split_bias, (trees, leaves - 1), weight_like),
        gamma,
        branches_loop,
        gradient_loop,
    )


def pack_results(y: Tensor, *gradients: Tensor | None) -> Packed:
    """Forward's y, or else grad_y and the four gradients."""
    return y.data_ptr(), y.numel(), tuple(map(_address, gradients)) if gradients else (0, 0, 0, 0)


@kernel
def unpack_results(
    packed: Packed, operands: Operands, parts: int
) -> tuple[ndarray, GradientArrays]:
    y, size, (grad_x, grad_weight, grad_leaf, grad_bias) = packed
    (trees, leaves, outputs), (rows, features), like = (
        operands.leaf_weight.shape,
        operands.x.shape,
        operands.gamma,
    )
    return array_at(y, (size // outputs, outputs), like), GradientArrays(
        array_at(grad_x, (parts, rows, features), like),
        array_at(grad_weight, (trees, leaves - 1, features), like),
        array_at(grad_leaf, (trees, leaves, outputs), like),
        array_at(grad_bias, (trees, leaves - 1), like),
    )


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


@intrinsic
def array_at(_: Any, address: Any, shape: Any, like: Any) -> Any:
    """A contiguous array of numbers of the type of `like`. At address 0 it is empty."""
    kind = numba.types.Array(like, len(shape), "C")

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, (length, *rest) = values[0], cgutils.unpack_tuple(builder, values[1])
        length = builder.select(cgutils.is_null(builder, address), length.type(0), length)
        strides = list(
            accumulate(reversed(rest), builder.mul, initial=length.type(like.bitwidth // 8))
        )
        array = context.make_array(kind)(context, builder)
        data = builder.inttoptr(address, array.data.type)
        context.populate_array(
            array,
            data=data,
            shape=[length, *rest],
            strides=strides[::-1],
            itemsize=strides[0],
            meminfo=None,
        )
        return array._getvalue()

    return kind(address, numba.types.UniTuple(numba.intp, len(shape)), like), emit


@kernel
def through_splits(gradients: GradientArrays) -> bool:
    return len(gradients.x) + len(gradients.split_weight) + len(gradients.split_bias) > 0


@kernel
def share(
    part: int, parts: int, operands: Operands, gradients: GradientArrays
) -> tuple[bool, int, int, int, int]:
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
