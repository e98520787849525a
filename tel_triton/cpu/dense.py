"""The dense algorithm in Numba: every node of one tree at a time, for a tile of rows that stays in the cache.

Rows are the last axis of every intermediate, so all the work is in vector loops over them. The products are
our own because library ones, with a routing kernel between them, spent most of their time on page faults
and on products a few columns wide: twice as long at depth 8 with 32 features. Wide rows go to `wide`.
"""

import numpy as np
from numpy import ndarray

from ..problem import Shape
from .arrays import (
    ZERO,
    Operands,
    Packed,
    array_at,
    output_rows,
    share,
    through_splits,
    unpack_operands,
    unpack_results,
)
from .jit import kernel, summing_kernel
from .routing import branches, logit_gradients
from .simd import add_product

VECTOR = 16  # rows; a tile is a multiple of it


def scratch_shape(shape: Shape) -> tuple[int, int]:
    """Of one part: logits, children, leaves' values, x, grad_x, and y or grad_y, for a tile of rows.

    A long tile spreads each loop's set-up over more rows, and a short one keeps a large tree in the cache.
    """
    tile = 128 if shape.depth <= 7 else 64 if shape.depth <= 12 else VECTOR
    return (4 << shape.depth) + 2 * shape.features + shape.outputs, min(
        tile, -(-shape.rows // VECTOR) * VECTOR
    )


@kernel
def _fill(matrix: ndarray, value: float) -> None:
    for i in range(len(matrix)):
        for row in range(matrix.shape[1]):
            matrix[i, row] = value


@kernel
def _transpose(target: ndarray, source: ndarray, first: int, stride: int, rows: int) -> None:
    """Make a tile of source's rows first, first + stride, ..., and pad it with zeros."""
    for i in range(len(target)):
        for row in range(target.shape[1]):
            target[i, row] = source[first + row * stride, i] if row < rows else ZERO


@kernel
def _add_transposed(target: ndarray, source: ndarray, first: int, stride: int, rows: int) -> None:
    for row in range(rows):
        for i in range(len(source)):
            target[first + row * stride, i] += source[i, row]


@summing_kernel
def _sum(vector: ndarray) -> np.floating:
    total = ZERO
    for i in range(len(vector)):
        total += vector[i]
    return total


@kernel
def descend(operands: Operands, logits: ndarray, children: ndarray) -> None:
    """From one tree's logits, fill in the probabilities of each split's children: [2, splits, rows], left first.

    The routing takes the whole tree in one call, since a call for each node would spend its time on set-up.
    """
    branches(operands, logits.reshape(-1), children[0].reshape(-1), children[1].reshape(-1))
    has_nan = np.isnan(_sum(children[0].reshape(-1)))
    for node in range(1, len(logits)):
        parent, left, right = (
            children[(node - 1) % 2, (node - 1) // 2],
            children[0, node],
            children[1, node],
        )
        for row in range(len(parent)):
            left[row], right[row] = parent[row] * left[row], parent[row] * right[row]
        for row in range(
            len(parent) if has_nan else 0
        ):  # a NaN split must not spoil rows that never get to it
            if parent[row] == ZERO:
                left[row], right[row] = ZERO, ZERO


@kernel
def ascend(
    operands: Operands, logits: ndarray, children: ndarray, values: ndarray, out: ndarray
) -> None:
    """From the leaves' values, turn the children's probabilities into masses, and fill in the logits' gradients."""
    for leaf in range(len(values)):
        mass, value = children[leaf % 2, (len(logits) + leaf - 1) // 2], values[leaf]
        for row in range(len(mass)):
            mass[row] *= value[row]
    for node in range(len(logits) - 1, 0, -1):
        parent, left, right = (
            children[(node - 1) % 2, (node - 1) // 2],
            children[0, node],
            children[1, node],
        )
        for row in range(len(parent)):
            parent[row] = left[row] + right[row]
    logit_gradients(
        operands,
        logits.reshape(-1),
        children[0].reshape(-1),
        children[1].reshape(-1),
        out.reshape(-1),
    )


@kernel
def visit(part: int, parts: int, packed: Packed, results: Packed, room: Packed) -> None:
    """Add a share of the outputs to y, or with y as grad_y, add a share of the gradients."""
    operands, (address, shape) = unpack_operands(packed), room
    (y, gradients), scratch = (
        unpack_results(results, operands, parts),
        array_at(address, shape, operands.gamma),
    )
    x, weight, leaf_weight, bias = (
        operands.x,
        operands.split_weight,
        operands.leaf_weight,
        operands.split_bias,
    )
    grad_x, grad_weight, grad_leaf, grad_bias = gradients
    is_forward, first_row, stop_row, first_tree, stop_tree = share(part, parts, operands, gradients)
    (_, splits, features), leaves = weight.shape, leaf_weight.shape[1]
    tree_tiles, row_tiles = scratch[part, : 4 * leaves], scratch[part, 4 * leaves :]
    logits, values = tree_tiles[:splits], tree_tiles[3 * leaves :]
    children = tree_tiles[leaves : leaves + 2 * splits].reshape(2, splits, -1)
    x_tile, grad_x_tile, y_tile = (
        row_tiles[:features],
        row_tiles[features : 2 * features],
        row_tiles[2 * features :],
    )
    for first in range(first_row, stop_row, scratch.shape[2]):
        rows = min(scratch.shape[2], stop_row - first)
        _transpose(x_tile, x, first, 1, rows)
        if len(grad_x):
            _fill(grad_x_tile, ZERO)
        for tree in range(first_tree, stop_tree):
            stride, offset = output_rows(y, x, tree)
            for node in range(splits):
                _fill(logits[node : node + 1], bias[tree, node] if len(bias) else ZERO)
            add_product(logits, weight[tree], x_tile)
            descend(operands, logits, children)
            if is_forward:
                if stride > 1 or tree == first_tree:
                    _fill(y_tile, ZERO)
                for side in range(2):
                    add_product(y_tile, leaf_weight[tree, side::2].T, children[side, splits // 2 :])
                if stride > 1 or tree == stop_tree - 1:
                    _add_transposed(y, y_tile, first * stride + offset, stride, rows)
                continue
            for side in range(2 if len(grad_leaf) else 0):
                probability = children[side, splits // 2 :, :rows]
                add_product(
                    grad_leaf[tree, side::2],
                    probability,
                    y[first * stride + offset :: stride][:rows],
                )
            if not through_splits(gradients):
                continue
            if stride > 1 or tree == first_tree:
                _transpose(y_tile, y, first * stride + offset, stride, rows)
            _fill(values, ZERO)
            add_product(values, leaf_weight[tree], y_tile)
            ascend(operands, logits, children, values, values)
            if len(grad_x):
                add_product(grad_x_tile, weight[tree].T, values[:splits])
            if len(grad_weight):
                add_product(grad_weight[tree], values[:splits, :rows], x[first : first + rows])
            for node in range(splits if len(grad_bias) else 0):
                grad_bias[tree, node] += _sum(values[node, :rows])
        if len(grad_x):
            _add_transposed(grad_x[part], grad_x_tile, first, 1, rows)
