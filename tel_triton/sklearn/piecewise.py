"""The estimators' fast predictor: forward in float64, straight from a table's columns.

The layer's inputs are encoded features, each a piecewise-linear function of one column. What a
column adds to a logit is then piecewise linear too. So it is worked out once at the column's
*knots*, the values between which it is linear, and each row interpolates between two of them. That
takes two products for each column, however many encoded features the column has.

The knots' logits are made anew in each call, one tree at a time. They therefore stay in the cache,
and never lag behind the weights. They are held in *tables* of TABLE_WIDTH splits each.

A row's sums have a fixed order, so its output is the same in any batch.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from .. import Routing
from ..cpu import threads
from ..cpu.arrays import Operands
from ..cpu.codegen.routing import loop_addresses
from ..cpu.codegen.simd import TABLE_WIDTH, add_product, add_scaled, interpolate
from ..cpu.dense import descend
from ..cpu.jit import kernel

# This visits every node, whereas a row reaches few of a deeper tree's. The limit is not tuned.
MAX_DEPTH = 6
# The rows whose logits share the first-level cache with one tree's tables.
TILE_ROWS = 32
# The rows of a chunk, for which the tables are made once.
CHUNK_ROWS = 32 * TILE_ROWS

# The two rows of `Scratch.entries`.
KNOT = 0
INPUT = 1


class Knots(NamedTuple):
    """The layer's inputs at each column's knots. Beyond the outermost knots, they are constant.

    The last three fields are the entries of a sparse matrix, [knots + 1, inputs], sorted by input.
    Its last row is a base value for every input. Each other row is one knot's change from the base.

    Attributes:
        column: [columns in use], their numbers in the table of data.
        first: [columns in use + 1], where each column's knots start in `position`.
        position: [knots]. For each column, its knots in rising order, and then a NaN, which is the
            knot for a missing value.
        knot: [entries] in uint32, each entry's row.
        input: [entries] in uint32, each entry's column.
        value: [entries].
    """

    column: ndarray
    first: ndarray
    position: ndarray
    knot: ndarray
    input: ndarray
    value: ndarray


class Scratch(NamedTuple):
    """The kernel's working memory. Each array has [parts] before the shape that is given here.

    Attributes:
        lower_knots: [chunk's rows, columns], the knot at or below each value.
        shares: [chunk's rows, 2 * columns], the weights of that knot and of the next.
        is_used: [knots + 1], whether any of the chunk's rows needs the knot.
        entries: [2, entries], the KNOT and INPUT of the entries of the knots that are used.
        values: [entries], those entries' values.
        by_split: [inputs + tile's rows, TABLE_WIDTH], one table's splits as columns: their weights,
            and then their logits.
        tables: [tables, knots + 1, TABLE_WIDTH], the logits at the knots.
        nodes: [3 * splits, tile's rows], the logits and the `children` of `dense.descend`.
        sums: [tiles, outputs, tile's rows], the chunk's output.
    """

    lower_knots: ndarray
    shares: ndarray
    is_used: ndarray
    entries: ndarray
    values: ndarray
    by_split: ndarray
    tables: ndarray
    nodes: ndarray
    sums: ndarray


def forward(
    x: ndarray,
    knots: Knots,
    weight: Tensor,
    leaves: Tensor,
    bias: Tensor,
    gamma: float,
    routing: str | Routing,
) -> ndarray:
    """Compute the sum of the trees for a table of data.

    Args:
        x: [rows, columns], with NaN for a missing value.
        knots: How the columns are encoded as the layer's inputs.
        weight: The splits' weights, [trees, splits, inputs].
        leaves: The leaves' weights, [trees, splits + 1, outputs].
        bias: The splits' biases, [trees, splits].
        gamma: The band's width.
        routing: The layer's routing.

    Returns:
        [rows, outputs], in float64.

    Raises:
        ValueError: If the weights' shapes do not fit the knots, or each other.
    """
    operands = Operands(
        _as_kernel_array(x),
        _as_kernel_array(weight.numpy(force=True)),
        _as_kernel_array(leaves.numpy(force=True)),
        _as_kernel_array(bias.numpy(force=True)),
        np.float64(gamma),
        *loop_addresses(Routing.named(routing).name, 8),
    )
    _check_shapes(operands, knots)

    rows = len(operands.x)
    trees, splits, _ = operands.split_weight.shape
    tables = math.ceil(splits / TABLE_WIDTH)
    nanoseconds = rows * trees * tables * (10 + 2 * len(knots.column))
    parts = threads.count(nanoseconds, math.ceil(rows / TILE_ROWS))

    y = np.empty((rows, operands.leaf_weight.shape[2]))
    scratch = _allocate_scratch(operands, knots, parts, tables)
    threads.run(predict_rows, parts, operands, knots, y, scratch)
    return y


def _as_kernel_array(array: ndarray) -> ndarray:
    """Contiguous, aligned and writable float64. Any other kind would need its own compilation."""
    return np.require(array, float, ["C", "A", "W"])


def _check_shapes(operands: Operands, knots: Knots) -> None:
    """The kernel checks no bounds."""
    trees, splits, _ = operands.split_weight.shape
    outputs = operands.leaf_weight.shape[2]
    inputs = int(knots.input[-1]) + 1
    expected = [(trees, splits, inputs), (trees, splits + 1, outputs), (trees, splits)]
    found = [operands.split_weight.shape, operands.leaf_weight.shape, operands.split_bias.shape]
    if found != expected:
        raise ValueError(
            f"for these inputs the layer's weights must have shapes {expected}, got {found}"
        )


def _allocate_scratch(operands: Operands, knots: Knots, parts: int, tables: int) -> Scratch:
    _, splits, inputs = operands.split_weight.shape
    outputs = operands.leaf_weight.shape[2]
    columns = len(knots.column)
    entries = len(knots.value)
    table_rows = len(knots.position) + 1
    chunk_rows = min(CHUNK_ROWS, len(operands.x))
    tile_rows = min(TILE_ROWS, len(operands.x))
    tiles = math.ceil(chunk_rows / tile_rows)

    # PyTorch aligns to a cache line, and NumPy does not.
    aligned = torch.empty(parts, tables, table_rows, TABLE_WIDTH, dtype=torch.float64, device="cpu")
    return Scratch(
        lower_knots=np.empty((parts, chunk_rows, columns), np.uint32),
        shares=np.empty((parts, chunk_rows, 2 * columns)),
        is_used=np.empty((parts, table_rows), bool),
        entries=np.empty((parts, 2, entries), np.uint32),
        values=np.empty((parts, entries)),
        by_split=np.empty((parts, inputs + tile_rows, TABLE_WIDTH)),
        tables=aligned.numpy(),
        nodes=np.zeros((parts, 3 * splits, tile_rows)),
        sums=np.empty((parts, tiles, outputs, tile_rows)),
    )


@kernel
def predict_rows(
    part: int, parts: int, operands: Operands, knots: Knots, y: ndarray, scratch: Scratch
) -> None:
    """Compute the sum of the trees. A part owns consecutive rows, and takes them in chunks.

    Args:
        part: This part's number.
        parts: The number of parts.
        operands: The layer, with the table of data as its x.
        knots: How that table's columns are encoded as the layer's inputs.
        y: [rows, outputs], written.
        scratch: From `_allocate_scratch`.
    """
    trees, splits, inputs = operands.split_weight.shape
    last_level = splits // 2

    lower_knots = scratch.lower_knots[part]
    shares = scratch.shares[part]
    is_used = scratch.is_used[part]
    entries = scratch.entries[part]
    values = scratch.values[part]
    transposed_weight = scratch.by_split[part, :inputs]
    logits_by_row = scratch.by_split[part, inputs:]
    tables = scratch.tables[part]
    logits = scratch.nodes[part, :splits]
    children = scratch.nodes[part, splits:].reshape(2, splits, -1)
    sums = scratch.sums[part]
    tile_rows = sums.shape[2]

    stop = len(y) * (part + 1) // parts
    for start in range(len(y) * part // parts, stop, CHUNK_ROWS):
        # Find the knots that this chunk needs.
        rows = min(CHUNK_ROWS, stop - start)
        _locate(operands.x[start : start + rows], knots, lower_knots, shares)
        count = _select_entries(knots, lower_knots[:rows], entries, values, is_used)
        used_knots = entries[KNOT, :count]
        flat_sums = sums.reshape(-1)
        for i in range(len(flat_sums)):
            flat_sums[i] = 0

        for tree in range(trees):
            # The tree's logits at those knots.
            for number in range(len(tables)):
                table = tables[number]
                own_splits = slice(number * TABLE_WIDTH, (number + 1) * TABLE_WIDTH)
                weight = operands.split_weight[tree][own_splits]
                bias = operands.split_bias[tree][own_splits]
                _start_table(weight, bias, is_used, transposed_weight, table)
                add_scaled(table, used_knots, values, transposed_weight, entries[INPUT])

            # Each tile's logits, its probabilities, and its output, as in the dense algorithm.
            for first in range(0, rows, tile_rows):
                tile = slice(first, min(first + tile_rows, rows))
                _interpolate_logits(logits, tables, lower_knots[tile], shares[tile], logits_by_row)
                descend(operands, logits, children)
                for side in range(2):
                    leaf_weight = operands.leaf_weight[tree, side::2].T
                    add_product(sums[first // tile_rows], leaf_weight, children[side, last_level:])

        for row in range(rows):
            for output in range(y.shape[1]):
                y[start + row, output] = sums[row // tile_rows, output, row % tile_rows]


@kernel
def _locate(x: ndarray, knots: Knots, lower_knots: ndarray, shares: ndarray) -> None:
    """For each value of x, write the knot at or below it, and the shares of that and the next."""
    position = knots.position
    for i in range(len(knots.column)):
        column = np.uintp(knots.column[i])
        missing_knot = knots.first[i + 1] - 1

        # The rows bisect side by side, since each step of one row waits for the step before.
        for row in range(len(x)):
            lower_knots[row, i] = knots.first[i]
        candidates = missing_knot - knots.first[i]
        while candidates > 1:
            half = np.uint32(candidates // 2)
            for row in range(len(x)):
                is_in_upper_half = position[lower_knots[row, i] + half] <= x[row, column]
                # This is arithmetic, because a branch would be mispredicted half of the time.
                lower_knots[row, i] += half * np.uint32(is_in_upper_half)
            candidates -= half

        for row in range(len(x)):
            value = x[row, column]
            knot = lower_knots[row, i]
            lower_share = 1.0
            upper_share = 0.0
            if position[knot] < value < position[knot + 1]:
                # The differences of halves cannot overflow.
                low = position[knot] / 2
                middle = value / 2
                high = position[knot + 1] / 2
                # Neither share is taken as 1 less the other: a far knot's tiny share needs all of
                # its digits.
                lower_share = (high - middle) / (high - low)
                upper_share = (middle - low) / (high - low)
            lower_knots[row, i] = missing_knot if np.isnan(value) else knot
            shares[row, 2 * i] = lower_share
            shares[row, 2 * i + 1] = upper_share


@kernel
def _select_entries(
    knots: Knots, lower_knots: ndarray, entries: ndarray, values: ndarray, is_used: ndarray
) -> int:
    """Mark the knots that these rows use, copy those knots' entries, and count the entries.

    This keeps a small batch cheap, since one row uses few knots.
    """
    base = len(is_used) - 1
    for knot in range(len(is_used)):
        is_used[knot] = knot == base
    for knot in lower_knots.reshape(-1):
        is_used[knot] = True
        is_used[knot + 1] = True

    # There is no branch: every entry is written, and is then overwritten unless it counts.
    count = 0
    for i in range(len(values)):
        entry_knot = knots.knot[i]
        entries[KNOT, count] = entry_knot
        entries[INPUT, count] = knots.input[i]
        values[count] = knots.value[i]
        count += int(is_used[entry_knot])
    return count


@kernel
def _start_table(
    weight: ndarray, bias: ndarray, is_used: ndarray, transposed_weight: ndarray, table: ndarray
) -> None:
    """Transpose up to TABLE_WIDTH splits' weights, and clear their table but for their biases."""
    # Where there are fewer splits, the last one repeats.
    last_split = len(weight) - 1
    for i in range(len(transposed_weight)):
        for split in range(TABLE_WIDTH):
            transposed_weight[i, split] = weight[np.uintp(min(split, last_split)), i]

    for knot in range(len(table)):
        if is_used[knot]:
            for split in range(TABLE_WIDTH):
                table[knot, split] = 0
    for split in range(len(bias)):
        table[-1, split] = bias[split]


@kernel
def _interpolate_logits(
    logits: ndarray, tables: ndarray, lower_knots: ndarray, shares: ndarray, logits_by_row: ndarray
) -> None:
    """Write a tile's logits, [splits, rows]. Each table's are made row by row, and transposed."""
    rows = len(lower_knots)
    # Indexed by hand, this has a stride that the compiler knows.
    flat_logits = logits_by_row.reshape(-1)
    for number in range(len(tables)):
        for row in range(rows):
            interpolate(logits_by_row[row], tables[number], lower_knots[row], shares[row])
        first_split = number * TABLE_WIDTH
        for split in range(min(TABLE_WIDTH, len(logits) - first_split)):
            target = logits[first_split + split]
            for row in range(rows):
                target[row] = flat_logits[np.uintp(row * TABLE_WIDTH + split)]
