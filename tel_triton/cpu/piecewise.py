"""Forward in float64, for a layer whose inputs are piecewise-linear functions of a table's columns.

What a column adds to a logit is then piecewise linear too, so it is worked out at the column's knots, and each row
interpolates between two of them. That takes two products a column, however many inputs the column has. The knots'
logits are made anew in each call, one tree at a time: they stay in the cache, and never lag behind the weights.
A row's sums have one order, so its output is the same in any batch.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ..routing import Routing
from . import threads
from .arrays import Operands
from .dense import descend
from .jit import kernel
from .routing import loops
from .simd import BLOCK, add_product, add_scaled, interpolate

MAX_DEPTH = 6  # it visits every node, and a row reaches few of a deeper tree's; not tuned
TILE = 32  # rows, whose logits share the first-level cache with one tree's knots
SLAB = 32 * TILE  # rows for which the knots' logits are made once


class Knots(NamedTuple):
    """The layer's inputs, at the values of each column between which they are linear. Beyond, they are constant."""

    column: ndarray  # [columns in use], into the table's
    first: ndarray  # [columns in use + 1], into `position`
    position: ndarray  # for each column, its knots in rising order, and then NaN for a gap
    # A sparse matrix [knots + 1, inputs], sorted by input. The last row is a base; the others are changes from it.
    knot: ndarray
    input: ndarray
    value: ndarray


class Scratch(NamedTuple):
    """Each has the parts as its first axis."""

    lower: ndarray  # [rows, columns]: the knot at or below each value
    shares: ndarray  # [rows, 2 * columns]: of that knot and the next
    is_used: ndarray  # [knots + 1]
    entries: ndarray  # [2, entries]: the used ones' knots and inputs
    values: ndarray  # [entries]
    blocks: (
        ndarray  # [inputs + TILE, BLOCK]: some splits' weights, transposed, and then their logits
    )
    table: ndarray  # [blocks, knots + 1, BLOCK]: the logits at the knots
    nodes: ndarray  # [3 * splits, TILE]: logits and children
    sums: ndarray  # [tiles, outputs, TILE]


def forward(
    x: ndarray,
    knots: Knots,
    weight: Tensor,
    leaves: Tensor,
    bias: Tensor,
    gamma: float,
    routing: str | Routing,
) -> ndarray:
    """The sum of the trees, for a float64 table x with NaN for its gaps."""
    # Any other kind of array would need a compilation of its own.
    arrays = [
        np.require(a, float, ["C", "A", "W"])
        for a in (x, *(t.numpy(force=True) for t in (weight, leaves, bias)))
    ]
    operands = Operands._make([*arrays, np.float64(gamma), *loops(Routing.named(routing).name, 8)])
    (trees, splits, inputs), outputs = operands.split_weight.shape, operands.leaf_weight.shape[2]
    shapes = [
        (trees, splits, int(knots.input[-1]) + 1),
        (trees, splits + 1, outputs),
        (trees, splits),
    ]
    if (found := [array.shape for array in operands[1:4]]) != shapes:  # the kernel checks no bounds
        raise ValueError(
            f"for these inputs the layer's weights must have shapes {shapes}, got {found}"
        )
    rows, columns, blocks = len(operands.x), len(knots.column), -(-splits // BLOCK)
    parts = threads.count(rows * trees * blocks * (10 + 2 * columns), -(-rows // TILE))
    slab, tile, y = min(SLAB, rows), min(TILE, rows), np.empty((rows, outputs))
    # PyTorch aligns to a cache line, and NumPy does not.
    table = torch.empty(
        parts, blocks, len(knots.position) + 1, BLOCK, dtype=torch.float64, device="cpu"
    )
    scratch = Scratch(
        np.empty((parts, slab, columns), np.uint32),
        np.empty((parts, slab, 2 * columns)),
        np.empty((parts, len(knots.position) + 1), bool),
        np.empty((parts, 2, len(knots.value)), np.uint32),
        np.empty((parts, len(knots.value))),
        np.empty((parts, inputs + tile, BLOCK)),
        table.numpy(),
        np.zeros((parts, 3 * splits, tile)),
        np.empty((parts, -(-slab // tile), outputs, tile)),
    )
    threads.run(visit, parts, operands, knots, y, scratch)
    return y


@kernel
def _locate(x: ndarray, knots: Knots, lower: ndarray, shares: ndarray) -> None:
    position = knots.position
    for i in range(len(knots.column)):
        column, gap = np.uintp(knots.column[i]), knots.first[i + 1] - 1
        count = gap - knots.first[i]
        for row in range(len(x)):
            lower[row, i] = knots.first[i]
        while count > 1:  # the rows bisect side by side, since each step waits for the one before
            half = np.uint32(count // 2)
            for row in range(len(x)):
                lower[row, i] += half * (position[lower[row, i] + half] <= x[row, column])
            count -= half
        for row in range(len(x)):
            value, knot, below, above = x[row, column], lower[row, i], 1.0, 0.0
            if position[knot] < value < position[knot + 1]:
                # In halves, which cannot overflow. Neither share is 1 less the other: a far knot's needs its digits.
                low, middle, high = position[knot] / 2, value / 2, position[knot + 1] / 2
                below, above = (high - middle) / (high - low), (middle - low) / (high - low)
            lower[row, i] = gap if np.isnan(value) else knot
            shares[row, 2 * i], shares[row, 2 * i + 1] = below, above


@kernel
def _select(
    knots: Knots, lower: ndarray, entries: ndarray, values: ndarray, is_used: ndarray
) -> int:
    """Copy the entries of the knots that these rows use, and count them. One row uses few."""
    for knot in range(len(is_used)):
        is_used[knot] = knot == len(is_used) - 1
    for knot in lower.reshape(-1):
        is_used[knot] = is_used[knot + 1] = True
    count = 0
    for i in range(len(values)):
        entries[0, count], entries[1, count], values[count] = (
            knots.knot[i],
            knots.input[i],
            knots.value[i],
        )
        count += is_used[knots.knot[i]]
    return count


@kernel
def _start_table(
    weight: ndarray, bias: ndarray, is_used: ndarray, transposed: ndarray, table: ndarray
) -> None:
    """For up to BLOCK splits. Where there are fewer, the last one repeats."""
    last = len(weight) - 1
    for i in range(len(transposed)):
        for node in range(BLOCK):
            transposed[i, node] = weight[np.uintp(min(node, last)), i]
    for knot in range(len(table)):
        for node in range(BLOCK if is_used[knot] else 0):
            table[knot, node] = 0
    for node in range(len(bias)):
        table[-1, node] = bias[node]


@kernel
def _fill_logits(
    logits: ndarray, table: ndarray, lower: ndarray, shares: ndarray, by_row: ndarray
) -> None:
    cells = by_row.reshape(-1)  # with a stride that the compiler knows
    for block in range(len(table)):
        for row in range(len(lower)):
            interpolate(by_row[row], table[block], lower[row], shares[row])
        for node in range(min(BLOCK, len(logits) - block * BLOCK)):
            target = logits[block * BLOCK + node]
            for row in range(len(lower)):
                target[row] = cells[np.uintp(row * BLOCK + node)]


@kernel
def visit(
    part: int, parts: int, operands: Operands, knots: Knots, y: ndarray, scratch: Scratch
) -> None:
    """Fill in a share of the rows of y."""
    lower, shares, table, sums = (
        scratch.lower[part],
        scratch.shares[part],
        scratch.table[part],
        scratch.sums[part],
    )
    entries, values, is_used = scratch.entries[part], scratch.values[part], scratch.is_used[part]
    (trees, splits, inputs), tile, stop = (
        operands.split_weight.shape,
        sums.shape[2],
        len(y) * (part + 1) // parts,
    )
    transposed, by_row = scratch.blocks[part, :inputs], scratch.blocks[part, inputs:]
    logits, children = (
        scratch.nodes[part, :splits],
        scratch.nodes[part, splits:].reshape(2, splits, -1),
    )
    for start in range(len(y) * part // parts, stop, SLAB):
        rows, cells = min(SLAB, stop - start), sums.reshape(-1)
        _locate(operands.x[start : start + rows], knots, lower, shares)
        count = _select(knots, lower[:rows], entries, values, is_used)
        for i in range(len(cells)):
            cells[i] = 0
        for tree in range(trees):
            for block in range(len(table)):
                nodes = slice(block * BLOCK, (block + 1) * BLOCK)
                weight, bias = operands.split_weight[tree][nodes], operands.split_bias[tree][nodes]
                _start_table(weight, bias, is_used, transposed, table[block])
                add_scaled(table[block], entries[0, :count], values, transposed, entries[1])
            for first in range(0, rows, tile):
                own = slice(first, min(first + tile, rows))
                _fill_logits(logits, table, lower[own], shares[own], by_row)
                descend(operands, logits, children)
                for side in range(2):
                    leaves = operands.leaf_weight[tree, side::2].T
                    add_product(sums[first // tile], leaves, children[side, splits // 2 :])
        for row in range(rows):
            for output in range(y.shape[1]):
                y[start + row, output] = sums[row // tile, output, row % tile]
