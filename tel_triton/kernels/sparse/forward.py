"""The sparse algorithm's forward kernel: walk, and add up the leaves that were reached."""

import triton
import triton.language as tl

from ..runtime.jit import jit_kernel, should_skip, take_gamma, wait_for_previous_kernel
from .program import (
    accumulate,
    add_atomically,
    column_tile,
    gather_stages,
    locate_program,
    node_rows,
)
from .subwarp import WARP_SIZE
from .tracks import read_counts, read_leaf, tracks_of_program
from .walk import walk


@jit_kernel
def sparse_forward_kernel(
    # The probe's votes, or None to run in any case.
    gate_ptr: tl.tensor,
    # The inputs: [rows, FEATURES], [trees, splits, FEATURES], [trees, leaves, OUTPUTS], and
    # [trees, splits] or None.
    x_ptr: tl.tensor,
    split_ptr: tl.tensor,
    leaf_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    # Where all programs' tracks go: the tape, or scratch if there is none.
    tracks_ptr: tl.tensor,
    # The parts of y, [programs, LAYOUT.rows, OUTPUTS].
    part_ptr: tl.tensor,
    # [rows, OUTPUTS] if SUM_TREES, and else a zeroed [rows, trees, OUTPUTS].
    y_ptr: tl.tensor,
    # Gamma, and where to copy it for backward, from `gamma_arguments`.
    gamma_ptr: tl.tensor,
    copy_ptr: tl.tensor,
    gamma: tl.float64,
    # The sizes that vary without a new compilation. A track has `capacity` slots.
    rows: tl.tensor,
    trees: tl.tensor,
    group_trees: tl.tensor,
    capacity: tl.tensor,
    # The layer's other sizes.
    FEATURES: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    # A `WarpLayout`, and the routing's `branches` formula.
    LAYOUT: tl.constexpr,
    BRANCHES: tl.constexpr,
    # Whether y is summed over trees, and whether the launch may overlap the previous kernel.
    SUM_TREES: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Compute y = the sum of probability · leaf_weight over the leaves that each row reaches.

    A program is one warp, and owns LAYOUT.rows rows in one group of `group_trees` trees. If y is
    summed over several groups, the kernel writes only the parts, and `add_parts` must follow.
    """
    wait_for_previous_kernel(OVERLAPS)
    if should_skip(gate_ptr):
        return
    ROWS: tl.constexpr = LAYOUT.rows
    SPLITS: tl.constexpr = 2**DEPTH - 1
    SUM: tl.constexpr = part_ptr.dtype.element_ty
    band_width = take_gamma(gamma_ptr, copy_ptr, gamma, SUM)
    row = tl.arange(0, ROWS)[:, None]

    # Move to this program's rows, trees and buffers.
    first_row, rows_left, first_tree, group_stop = locate_program(
        rows, trees, group_trees, DEPTH, ROWS
    )
    x_ptr += first_row * FEATURES
    y_ptr += (first_row if SUM_TREES else first_row * trees + first_tree) * OUTPUTS
    split_ptr += first_tree * SPLITS * FEATURES
    leaf_ptr += (first_tree << DEPTH) * OUTPUTS
    if bias_ptr is not None:
        bias_ptr += first_tree * SPLITS
    tracks_ptr = tracks_of_program(tracks_ptr, capacity, ROWS)
    part_ptr += tl.program_id(0) * ROWS * OUTPUTS

    # Each iteration is one leg, and there is usually only one.
    next_leaf = tl.zeros([WARP_SIZE], tl.int32)
    legs = 0
    while tl.min(next_leaf) < group_stop:
        next_leaf = walk(
            x_ptr,
            split_ptr,
            bias_ptr,
            band_width,
            tracks_ptr,
            capacity,
            rows_left,
            next_leaf,
            group_stop,
            FEATURES,
            DEPTH,
            LAYOUT,
            BRANCHES,
        )
        leaves, _ = read_counts(tracks_ptr, ROWS)
        is_final = (tl.min(next_leaf) >= group_stop) & (group_trees >= trees)
        for start in range(0, OUTPUTS, LAYOUT.tile_columns):
            column, is_column = column_tile(start, OUTPUTS, LAYOUT)
            if SUM_TREES:
                y = _sum_leaves(
                    tracks_ptr, leaves, leaf_ptr, column, is_column, OUTPUTS, DEPTH, SUM
                )
                offset = row * OUTPUTS + column
                y_tile_ptr = y_ptr + offset
                part_tile_ptr = part_ptr + offset
                mask = (row < rows_left) & is_column
                accumulate(y_tile_ptr, part_tile_ptr, y, mask, legs == 0, is_final)
            else:
                _add_each_tree(
                    y_ptr,
                    row,
                    trees,
                    tracks_ptr,
                    leaves,
                    leaf_ptr,
                    column,
                    is_column,
                    OUTPUTS,
                    DEPTH,
                    SUM,
                )
        legs += 1
        # The next leg writes over the tracks.
        tl.debug_barrier()


@triton.jit
def _sum_leaves(
    tracks_ptr: tl.tensor,
    leaves: tl.tensor,
    leaf_ptr: tl.tensor,
    column: tl.tensor,
    is_column: tl.tensor,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    SUM: tl.constexpr,
) -> tl.tensor:
    """Return some columns of the sum over all of each row's leaves, as [rows, columns]."""
    ROWS: tl.constexpr = leaves.shape[0]
    y = tl.zeros([ROWS, column.shape[1]], SUM)
    for i in tl.range(tl.max(leaves), num_stages=gather_stages(OUTPUTS, ROWS)):
        leaf, probability = read_leaf(tracks_ptr, i, i < leaves, SUM)
        # This test counts NaN as reached, and leaves out placeholders.
        is_reached = ~(probability[:, None] == 0)
        weight_ptr = node_rows(leaf_ptr, leaf, OUTPUTS, DEPTH) + column
        weights = tl.load(weight_ptr, is_reached & is_column, 0)
        y += probability[:, None] * weights.to(SUM)
    return y


@triton.jit
def _add_each_tree(
    y_ptr: tl.tensor,
    row: tl.tensor,
    trees: tl.tensor,
    tracks_ptr: tl.tensor,
    leaves: tl.tensor,
    leaf_ptr: tl.tensor,
    column: tl.tensor,
    is_column: tl.tensor,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    SUM: tl.constexpr,
) -> None:
    """As `_sum_leaves`, but add each tree's sum to that tree's own outputs.

    A row's leaves are in order, so its sum is written whenever it comes to another tree. Only one
    thread adds to each element, so the order of the atomics is fixed.
    """
    ROWS: tl.constexpr = leaves.shape[0]
    y = tl.zeros([ROWS, column.shape[1]], SUM)
    # The tree that `y` is for, or -1 at first. With the shape [ROWS, 1], Triton 3.6 would fail to
    # compile this for 8 outputs in half precision.
    tree = tl.full([ROWS], -1, tl.int32)
    first_y_row = row.to(tl.int64) * trees
    for i in tl.range(tl.max(leaves), num_stages=gather_stages(OUTPUTS, ROWS)):
        leaf, probability = read_leaf(tracks_ptr, i, i < leaves, SUM)
        is_reached = ~(probability[:, None] == 0)

        starts_tree = ~(probability == 0) & (leaf >> DEPTH != tree)
        is_complete = (starts_tree & (tree >= 0))[:, None] & is_column
        add_atomically(y_ptr + (first_y_row + tree[:, None]) * OUTPUTS, column, y, is_complete)
        y = tl.where(starts_tree[:, None], 0, y)
        tree = tl.where(starts_tree, leaf >> DEPTH, tree)

        weight_ptr = node_rows(leaf_ptr, leaf, OUTPUTS, DEPTH) + column
        weights = tl.load(weight_ptr, is_reached & is_column, 0)
        y += probability[:, None] * weights.to(SUM)
    last_y_ptr = y_ptr + (first_y_row + tree[:, None]) * OUTPUTS
    add_atomically(last_y_ptr, column, y, (tree[:, None] >= 0) & is_column)
