"""How tensors reach a kernel, and how the kernel's work is divided among its parts.

Python *packs* tensors into plain tuples of addresses and sizes, and each kernel *unpacks* them into
arrays. Making the arrays in Python would cost more than a small call's arithmetic. Also,
`Tensor.numpy` fixes the size of a storage for good, and FSDP needs to resize it.

The caller must keep the tensors alive. An absent tensor has address 0 and becomes an empty array.
That has the same type as a full one, so it needs no compilation of its own.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ..problem import Gradients, Problem, Shape
from .codegen.memory import array_at
from .codegen.routing import loop_addresses
from .jit import kernel

# In a kernel, Python's own numbers would widen float32 arithmetic to float64.
ZERO = np.float32(0)
ONE = np.float32(1)

# A kernel learns an array's dtype from a number of that dtype. These are by item size.
DTYPE_EXAMPLES = {2: np.uint16(0), 4: ZERO, 8: 0.0}
NUMPY_DTYPES: dict[torch.dtype, Any] = {torch.float32: np.float32, torch.float64: np.float64}
CPU = torch.device("cpu")

# A plain tuple, which Numba takes from Python in far less time than a named one.
Packed = tuple[Any, ...]


class Operands(NamedTuple):
    """A problem as a kernel sees it, in the dtype of sums.

    For the sparse algorithm, the three weights may instead be bfloat16, whose bits come as uint16.

    Attributes:
        x: [rows, features].
        split_weight: [trees, splits, features].
        leaf_weight: [trees, leaves, outputs].
        split_bias: [trees, splits], or empty.
        gamma: A NumPy scalar, which is NaN if the problem's gamma is not positive.
        branches_loop: The address of the routing's machine code, as in `routing.Curve`.
        gradient_loop: Likewise.
    """

    x: ndarray
    split_weight: ndarray
    leaf_weight: ndarray
    split_bias: ndarray
    gamma: Any
    branches_loop: int
    gradient_loop: int


class GradientArrays(NamedTuple):
    """The gradients that a kernel adds to. One that is not needed is empty.

    Attributes:
        x: [rows, features]. Every part of backward adds to every row, so each has its own.
        split_weight: [trees, splits, features].
        leaf_weight: [trees, leaves, outputs].
        split_bias: [trees, splits].
    """

    x: ndarray
    split_weight: ndarray
    leaf_weight: ndarray
    split_bias: ndarray


def pack_operands(problem: Problem, shape: Shape) -> Packed:
    """Pack a problem for `unpack_operands`.

    Args:
        problem: Its tensors must be contiguous, and of the dtypes that `Operands` names.
        shape: `problem.shape`, which the caller has at hand.

    Raises:
        ValueError: If a tensor's storage has been freed.
    """
    x, split_weight, leaf_weight, split_bias, gamma, routing, _, _ = problem
    bias_address = 0 if split_bias is None else split_bias.data_ptr()
    addresses = (x.data_ptr(), split_weight.data_ptr(), leaf_weight.data_ptr(), bias_address)
    absent_tensors = 1 if split_bias is None else 0
    if addresses.count(0) > absent_tensors:
        raise ValueError("a tensor has no memory, as when FSDP has freed a parameter")
    return (
        addresses,
        tuple(shape),
        float(gamma),
        (DTYPE_EXAMPLES[x.itemsize], DTYPE_EXAMPLES[split_weight.itemsize]),
        loop_addresses(routing.name, x.itemsize),
    )


@kernel
def unpack_operands(packed: Packed) -> Operands:
    """Make arrays of what `pack_operands` returned."""
    addresses, shape, given_gamma, dtype_examples, loops = packed
    x_address, split_address, leaf_address, bias_address = addresses
    rows, features, outputs, trees, depth = shape
    like_x, like_weight = dtype_examples
    branches_loop, gradient_loop = loops

    leaves = 1 << depth
    splits = leaves - 1
    real = type(like_x)
    gamma = real(given_gamma if given_gamma > 0 else np.nan)
    return Operands(
        array_at(x_address, (rows, features), like_x),
        array_at(split_address, (trees, splits, features), like_weight),
        array_at(leaf_address, (trees, leaves, outputs), like_weight),
        array_at(bias_address, (trees, splits), like_weight),
        gamma,
        branches_loop,
        gradient_loop,
    )


def pack_output(y: Tensor) -> Packed:
    """Pack forward's contiguous output for `unpack_results`."""
    return y.data_ptr(), y.numel(), (0, 0, 0, 0, 0)


def pack_gradients(grad_y: Tensor, gradients: Gradients, copies: Tensor | None = None) -> Packed:
    """Pack backward's contiguous tensors for `unpack_results`.

    Args:
        grad_y: The gradient of the output.
        gradients: Shaped as in `GradientArrays`, with None for those that are not needed.
        copies: [parts - 1, rows, features], which serve as grad_x for the parts after the first.
    """
    grad_x, grad_split, grad_leaf, grad_bias = gradients
    addresses = (
        0 if grad_x is None else grad_x.data_ptr(),
        0 if copies is None else copies.data_ptr(),
        0 if grad_split is None else grad_split.data_ptr(),
        0 if grad_leaf is None else grad_leaf.data_ptr(),
        0 if grad_bias is None else grad_bias.data_ptr(),
    )
    return grad_y.data_ptr(), grad_y.numel(), addresses


@kernel
def unpack_results(packed: Packed, operands: Operands, part: int) -> tuple[ndarray, GradientArrays]:
    """Make arrays of what `pack_output` or `pack_gradients` returned, for one part.

    Returns:
        y or grad_y, and the gradients, which are all empty in forward. The first is
        [rows, outputs] if the trees are summed, and otherwise [rows * trees, outputs].
    """
    y_address, y_size, gradient_addresses = packed
    x_address, copies_address, split_address, leaf_address, bias_address = gradient_addresses
    trees, leaves, outputs = operands.leaf_weight.shape
    rows, features = operands.x.shape
    splits = leaves - 1
    like = operands.gamma

    if part > 0 and x_address != 0:
        x_address = copies_address + (part - 1) * operands.x.nbytes

    y = array_at(y_address, (y_size // outputs, outputs), like)
    gradients = GradientArrays(
        array_at(x_address, (rows, features), like),
        array_at(split_address, (trees, splits, features), like),
        array_at(leaf_address, (trees, leaves, outputs), like),
        array_at(bias_address, (trees, splits), like),
    )
    return y, gradients


@kernel
def needs_logit_gradients(gradients: GradientArrays) -> bool:
    """Whether any gradient is needed that flows through the splits: all but the leaves' do."""
    return len(gradients.x) + len(gradients.split_weight) + len(gradients.split_bias) > 0


@kernel
def work_of_part(
    part: int, parts: int, operands: Operands, gradients: GradientArrays
) -> tuple[bool, int, int, int, int]:
    """The rows and trees that one part owns.

    Forward divides the rows, so the order of a row's sum does not depend on the number of threads.
    Backward divides the trees, so each part is alone in adding to its weights' gradients.

    Returns:
        (is_forward, first_row, stop_row, first_tree, stop_tree). A call is forward if it has no
        gradient to add to. The stops are exclusive.
    """
    rows = len(operands.x)
    trees = len(operands.split_weight)
    is_backward = needs_logit_gradients(gradients) or len(gradients.leaf_weight) > 0
    if not is_backward:
        return True, rows * part // parts, rows * (part + 1) // parts, 0, trees
    return False, 0, rows, trees * part // parts, trees * (part + 1) // parts


@kernel
def output_rows(y: ndarray, x: ndarray, tree: int) -> tuple[int, int]:
    """Where one tree's outputs are, in the y or grad_y from `unpack_results`.

    Returns:
        (stride, offset), such that row r of x has the output `y[r * stride + offset]`. They are
        (1, 0) if the trees are summed, and otherwise (trees, tree).
    """
    stride = len(y) // len(x)
    return stride, tree % stride
