"""The Numba kernels of `sums.py`, which gives the shapes. Each part takes whole trees.

Within a tree, level i of the splits is the rows from 2**i - 1 up to 2**(i + 1) - 1.
"""

from typing import Any

from numpy import ndarray
from torch import Tensor

from ..cpu import threads
from ..cpu.arrays import DTYPE_EXAMPLES, Packed
from ..cpu.codegen.memory import array_at
from ..cpu.jit import kernel

# Roughly a kernel's time for each number in the leaves. It only decides how many threads to use.
NANOSECONDS_PER_NUMBER = 1


def path_sums(split_values: Tensor, leaf_values: Tensor, scales: Tensor) -> Tensor:
    """The sum of the scaled values on the path to each leaf."""
    # The kernels check no bounds.
    trees, leaves, outputs = leaf_values.shape
    depth = len(scales) - 1
    if leaves != 2**depth or split_values.shape != (trees, leaves - 1, outputs):
        raise ValueError(
            f"trees of depth {depth} need values for {2**depth - 1} splits and {2**depth} leaves, "
            f"got the shapes {list(split_values.shape)} and {list(leaf_values.shape)}"
        )
    sums = leaf_values.new_empty(leaf_values.shape)
    _launch(_sum_downwards, split_values, leaf_values, sums, scales)
    return sums


def gradients(grad_sums: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of the splits' values and of the leaves' values."""
    trees, leaves, outputs = grad_sums.shape
    grad_splits = grad_sums.new_empty(trees, leaves - 1, outputs)
    grad_leaves = grad_sums.new_empty(trees, leaves, outputs)
    _launch(_sum_upwards, grad_splits, grad_leaves, grad_sums, scales)
    return grad_splits, grad_leaves


def _launch(function: Any, splits: Tensor, leaves: Tensor, sums: Tensor, scales: Tensor) -> None:
    """Run a kernel. The tensors that it writes must be contiguous already."""
    tensors = [tensor.resolve_neg().contiguous() for tensor in (splits, leaves, sums, scales)]
    addresses = tuple(tensor.data_ptr() for tensor in tensors)
    trees, _, outputs = sums.shape
    depth = len(scales) - 1
    packed = (addresses, (trees, depth, outputs), DTYPE_EXAMPLES[sums.itemsize])
    parts = threads.count(NANOSECONDS_PER_NUMBER * sums.numel(), trees)
    threads.run(function, parts, packed)


@kernel
def _unpack(packed: Packed) -> tuple[ndarray, ndarray, ndarray, ndarray]:
    addresses, shape, like = packed
    splits_address, leaves_address, sums_address, scales_address = addresses
    trees, depth, outputs = shape
    leaves = 1 << depth
    return (
        array_at(splits_address, (trees, leaves - 1, outputs), like),
        array_at(leaves_address, (trees, leaves, outputs), like),
        array_at(sums_address, (trees, leaves, outputs), like),
        array_at(scales_address, (depth + 1,), like),
    )


@kernel
def _sum_downwards(part: int, parts: int, packed: Packed) -> None:
    """Write `sums`. Each level's sums lie at its end, until the next level's replace them."""
    split_values, leaf_values, sums, scales = _unpack(packed)
    trees, leaves, outputs = sums.shape
    depth = len(scales) - 1
    for tree in range(part, trees, parts):
        for output in range(outputs):
            sums[tree, leaves - 1, output] = scales[0] * split_values[tree, 0, output]

        for level in range(1, depth + 1):
            size = 1 << level
            values = leaf_values[tree] if level == depth else split_values[tree, size - 1 :]
            parents = sums[tree, leaves - size // 2 :]
            children = sums[tree, leaves - size :]
            scale = scales[level]
            for node in range(size // 2):
                left = 2 * node
                right = left + 1
                for output in range(outputs):
                    inherited = parents[node, output]
                    children[left, output] = inherited + scale * values[left, output]
                    children[right, output] = inherited + scale * values[right, output]


@kernel
def _sum_upwards(part: int, parts: int, packed: Packed) -> None:
    """Write both gradients. A level of splits is scaled once its parents have added it up."""
    grad_splits, grad_leaves, grad_sums, scales = _unpack(packed)
    trees, _, outputs = grad_sums.shape
    depth = len(scales) - 1
    for tree in range(part, trees, parts):
        for level in range(depth, 0, -1):
            size = 1 << level
            children = grad_leaves[tree] if level == depth else grad_splits[tree, size - 1 :]
            totals = grad_sums[tree] if level == depth else children
            parents = grad_splits[tree, size // 2 - 1 :]
            scale = scales[level]
            for node in range(size // 2):
                left = 2 * node
                right = left + 1
                for output in range(outputs):
                    left_total = totals[left, output]
                    right_total = totals[right, output]
                    parents[node, output] = left_total + right_total
                    children[left, output] = scale * left_total
                    children[right, output] = scale * right_total

        for output in range(outputs):
            grad_splits[tree, 0, output] *= scales[0]
