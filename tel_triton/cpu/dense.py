"""The dense algorithm: every node of one tree at a time, for a tile of rows that stays in cache.

Rows are the last axis of every intermediate, so all the work is in vector loops over them.

The matrix products are our own. A library's, with a routing kernel between them, spend most of
their time on page faults and on products a few columns wide: they take twice as long at depth 8
with 32 features. They do win on long rows, which go to `wide.py`.

A tree's probabilities are held as `children`, [2, splits, rows]: those of each split's left child,
and then those of each split's right child. So any node n but the root is at
`children[(n - 1) % 2, (n - 1) // 2]`, and the leaves are the children of the last level of splits,
`children[:, splits // 2 :]`.
"""

import math
from functools import lru_cache

import numpy as np
import torch
from numpy import ndarray

from ..problem import WORKSPACE_BYTES, Shape
from . import threads
from .arrays import (
    CPU,
    ZERO,
    Operands,
    Packed,
    needs_logit_gradients,
    output_rows,
    unpack_operands,
    unpack_results,
    work_of_part,
)
from .codegen.memory import array_at
from .codegen.routing import branches, logit_gradients
from .codegen.simd import add_product
from .jit import kernel, summing_kernel

# A tile's rows are a multiple of this.
VECTOR_ROWS = 16
# For each leaf, scratch holds a logit, two children's probabilities, and a value.
SCRATCH_PER_LEAF = 4


def launch(shape: Shape, dtype: torch.dtype, parts: int, packed: Packed, results: Packed) -> None:
    """Add the output to y, or add to the gradients. Backward repeats forward, and needs no tape.

    Args:
        shape: The problem's shape.
        dtype: The dtype of sums.
        parts: The number of parts. Fewer run if the workspace has no room for them all.
        packed: The problem, from `pack_operands`.
        results: From `pack_output` in forward, and from `pack_gradients` in backward.
    """
    parts = min(parts, max_parts(shape, dtype.itemsize))
    scratch_shape = (parts, *_scratch_shape(shape))
    # PyTorch aligns to a cache line, and NumPy does not.
    scratch = torch.empty(*scratch_shape, dtype=dtype, device=CPU)
    threads.run(visit_nodes, parts, packed, results, (scratch.data_ptr(), scratch_shape))


@lru_cache
def max_parts(shape: Shape, item_size: int) -> int:
    """How many parts' scratch fits in half of the workspace. For a very deep tree, it is 0."""
    scratch_bytes = math.prod(_scratch_shape(shape)) * item_size
    return WORKSPACE_BYTES // 2 // scratch_bytes


def padded_rows(rows: int) -> int:
    """The rows, rounded up to a whole number of vectors."""
    return (rows + VECTOR_ROWS - 1) // VECTOR_ROWS * VECTOR_ROWS


def _scratch_shape(shape: Shape) -> tuple[int, int]:
    """One part's scratch, as `visit_nodes` divides it: [numbers for each row, a tile's rows]."""
    rows, features, outputs, _, depth = shape
    # A long tile spreads each loop's set-up over more rows. A short one keeps a large tree's
    # intermediates in the cache.
    if depth <= 7:
        tile_rows = 128
    elif depth <= 12:
        tile_rows = 64
    else:
        tile_rows = VECTOR_ROWS
    numbers_per_row = (SCRATCH_PER_LEAF << depth) + 2 * features + outputs
    return numbers_per_row, min(tile_rows, padded_rows(rows))


@kernel
def visit_nodes(
    part: int, parts: int, packed: Packed, results: Packed, packed_scratch: Packed
) -> None:
    """Visit every node for every row, and add either the outputs or the gradients.

    In forward, a part owns some rows in every tree. In backward, it owns some trees for every row.
    For each tile of rows and each tree, it computes:

        both       logits = split_weight @ x + split_bias, and from those the probabilities
        forward    y += leaf_weight.T @ probabilities
        backward   grad_leaf += probabilities @ grad_y
                   values = leaf_weight @ grad_y, and from those the logits' gradients
                   grad_x, grad_split and grad_bias, from the logits' gradients

    Args:
        part: This part's number.
        parts: The number of parts.
        packed: The problem, from `pack_operands`.
        results: From `pack_output` in forward, and from `pack_gradients` in backward.
        packed_scratch: The address and the shape of the scratch, [parts, *`_scratch_shape`].
    """
    operands = unpack_operands(packed)
    x = operands.x
    split_weight = operands.split_weight
    leaf_weight = operands.leaf_weight
    bias = operands.split_bias
    _, splits, features = split_weight.shape
    leaves = leaf_weight.shape[1]
    last_level = splits // 2

    # In backward, y and y_tile are grad_y.
    y, gradients = unpack_results(results, operands, part)
    grad_x, grad_split, grad_leaf, grad_bias = gradients
    is_forward, first_row, stop_row, first_tree, stop_tree = work_of_part(
        part, parts, operands, gradients
    )

    # Divide this part's scratch. Every array has the tile's rows as its last axis.
    scratch_address, scratch_shape = packed_scratch
    scratch = array_at(scratch_address, scratch_shape, operands.gamma)
    tile_rows = scratch.shape[2]
    tree_scratch = scratch[part, : SCRATCH_PER_LEAF * leaves]
    logits = tree_scratch[:splits]
    children = tree_scratch[leaves : leaves + 2 * splits].reshape(2, splits, -1)
    values = tree_scratch[3 * leaves :]
    row_scratch = scratch[part, SCRATCH_PER_LEAF * leaves :]
    x_tile = row_scratch[:features]
    grad_x_tile = row_scratch[features : 2 * features]
    y_tile = row_scratch[2 * features :]

    for first in range(first_row, stop_row, tile_rows):
        rows = min(tile_rows, stop_row - first)
        _load_tile(x_tile, x, first, 1, rows)
        if len(grad_x):
            _fill(grad_x_tile, ZERO)

        for tree in range(first_tree, stop_tree):
            # If the trees are summed, they share one y_tile, which is started and stored once.
            stride, offset = output_rows(y, x, tree)
            first_output = first * stride + offset
            starts_y_tile = stride > 1 or tree == first_tree
            ends_y_tile = stride > 1 or tree == stop_tree - 1

            # The logits, and every node's probability.
            for split in range(splits):
                _fill(logits[split : split + 1], bias[tree, split] if len(bias) else ZERO)
            add_product(logits, split_weight[tree], x_tile)
            descend(operands, logits, children)

            # The output, from the left leaves and then the right ones.
            if is_forward:
                if starts_y_tile:
                    _fill(y_tile, ZERO)
                for side in range(2):
                    add_product(y_tile, leaf_weight[tree, side::2].T, children[side, last_level:])
                if ends_y_tile:
                    _add_tile(y, y_tile, first_output, stride, rows)
                continue

            # The leaves' gradients.
            if len(grad_leaf):
                for side in range(2):
                    probability = children[side, last_level:, :rows]
                    grad_y_rows = y[first_output::stride][:rows]
                    add_product(grad_leaf[tree, side::2], probability, grad_y_rows)
            if not needs_logit_gradients(gradients):
                continue

            # The logits' gradients, which overwrite the leaves' values.
            if starts_y_tile:
                _load_tile(y_tile, y, first_output, stride, rows)
            _fill(values, ZERO)
            add_product(values, leaf_weight[tree], y_tile)
            ascend(operands, logits, children, values, values)
            grad_logits = values[:splits]

            # The gradients of x and of the splits.
            if len(grad_x):
                add_product(grad_x_tile, split_weight[tree].T, grad_logits)
            if len(grad_split):
                add_product(grad_split[tree], grad_logits[:, :rows], x[first : first + rows])
            if len(grad_bias):
                for split in range(splits):
                    grad_bias[tree, split] += _sum(grad_logits[split, :rows])

        if len(grad_x):
            _add_tile(grad_x, grad_x_tile, first, 1, rows)


@kernel
def descend(operands: Operands, logits: ndarray, children: ndarray) -> None:
    """Compute the probability of every node of one tree, from the root down.

    Args:
        operands: The problem, for its routing.
        logits: [splits, rows].
        children: [2, splits, rows], written.
    """
    # The routing takes the whole tree at once. A call for each node would spend its time on set-up.
    left_factors = children[0].reshape(-1)
    right_factors = children[1].reshape(-1)
    branches(operands, logits.reshape(-1), left_factors, right_factors)
    has_nan = np.isnan(_sum(left_factors))

    # The root's factors already are its children's probabilities.
    for split in range(1, len(logits)):
        probability = children[(split - 1) % 2, (split - 1) // 2]
        left = children[0, split]
        right = children[1, split]
        for row in range(len(probability)):
            left_probability = probability[row] * left[row]
            right_probability = probability[row] * right[row]
            left[row] = left_probability
            right[row] = right_probability
        # A NaN split must not spoil the rows that never reach it.
        if has_nan:
            for row in range(len(probability)):
                if probability[row] == ZERO:
                    left[row] = ZERO
                    right[row] = ZERO


@kernel
def ascend(
    operands: Operands, logits: ndarray, children: ndarray, values: ndarray, grad_logits: ndarray
) -> None:
    """Compute the gradient of every logit of one tree, from the leaves up.

    Args:
        operands: The problem, for its routing.
        logits: [splits, rows].
        children: [2, splits, rows], from `descend`. Each probability is replaced by its mass.
        values: [leaves, rows], each leaf's grad_y · leaf_weight.
        grad_logits: [at least splits, rows], written. It may be `values` itself.
    """
    splits = len(logits)
    for leaf in range(len(values)):
        mass = children[leaf % 2, (splits + leaf - 1) // 2]
        value = values[leaf]
        for row in range(len(mass)):
            mass[row] *= value[row]

    for split in range(splits - 1, 0, -1):
        mass = children[(split - 1) % 2, (split - 1) // 2]
        left = children[0, split]
        right = children[1, split]
        for row in range(len(mass)):
            mass[row] = left[row] + right[row]

    left_masses = children[0].reshape(-1)
    right_masses = children[1].reshape(-1)
    out = grad_logits.reshape(-1)
    logit_gradients(operands, logits.reshape(-1), left_masses, right_masses, out)


@kernel
def _load_tile(tile: ndarray, source: ndarray, first: int, stride: int, rows: int) -> None:
    """tile = source[first::stride][:rows].T, padded with zeros."""
    for column in range(len(tile)):
        for row in range(tile.shape[1]):
            tile[column, row] = source[first + row * stride, column] if row < rows else ZERO


@kernel
def _add_tile(target: ndarray, tile: ndarray, first: int, stride: int, rows: int) -> None:
    """target[first::stride][:rows] += tile.T, without its padding."""
    for row in range(rows):
        for column in range(len(tile)):
            target[first + row * stride, column] += tile[column, row]


@kernel
def _fill(tile: ndarray, value: float) -> None:
    for i in range(len(tile)):
        for row in range(tile.shape[1]):
            tile[i, row] = value


@summing_kernel
def _sum(vector: ndarray) -> np.floating:
    total = ZERO
    for i in range(len(vector)):
        total += vector[i]
    return total
