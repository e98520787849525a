"""The sparse algorithm's backward kernel. For each leg of the walk, it has three stages:

1. `_differentiate_leaves` adds to the leaves' gradient, and finds each leaf's mass.
2. `fold` turns the masses into the gradient of each fork's logit.
3. `_differentiate_forks` passes those on to the gradients of x, the splits and the biases.

For row-sparse gradients, an earlier launch only notes which nodes those stages will add to.
"""

import triton
import triton.language as tl

from ..runtime.jit import jit_kernel, nan_unless_positive, should_skip, wait_for_previous_kernel
from .fold import fold
from .node_set import LEAF, SPLIT, find_rank, insert_tracks
from .program import (
    accumulate,
    add_atomically,
    column_tile,
    gather_stages,
    locate_program,
    node_rows,
)
from .subwarp import WARP_SIZE
from .tracks import (
    RECORD_WORDS,
    is_complete,
    leaf_mass_at,
    read_counts,
    read_fork_gradient,
    read_leaf,
)
from .walk import walk


@jit_kernel
def sparse_backward_kernel(
    # The probe's votes, or None to run in any case.
    gate_ptr: tl.tensor,
    # Forward's copy of gamma, and its inputs.
    gamma_ptr: tl.tensor,
    x_ptr: tl.tensor,
    split_ptr: tl.tensor,
    leaf_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    # Forward's tracks, which are only read, and only if `has_tape`.
    tape_ptr: tl.tensor,
    # Scratch for each program: tracks to walk again on, their masses, and its part of grad_x.
    tracks_ptr: tl.tensor,
    mass_ptr: tl.tensor,
    part_ptr: tl.tensor,
    # [rows, OUTPUTS] if SUM_TREES, and else [rows, grad_y_trees, OUTPUTS].
    grad_y_ptr: tl.tensor,
    # Deterministic mode launches the kernel twice, and otherwise these are None. The first launch
    # stores the peaks, [programs, LAYOUT.rows]: the most that each row gives to any one bias. The
    # second bounds its sums by the three values of a `Bounds`.
    peak_ptr: tl.tensor,
    max_grad_bias_ptr: tl.tensor,
    max_x_ptr: tl.tensor,
    max_grad_y_ptr: tl.tensor,
    # The gradients, each None if it is not needed. Those of the weights must start at zero.
    grad_x_ptr: tl.tensor,
    grad_split_ptr: tl.tensor,
    grad_leaf_ptr: tl.tensor,
    grad_bias_ptr: tl.tensor,
    # Row-sparse gradients launch the kernel twice with a `NodeSet`, and otherwise these are None.
    # The first launch has no gradients, and fills the set. In the second, the weights' gradients
    # have rows for its members alone.
    bits_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    # The sizes, as in forward.
    rows: tl.tensor,
    trees: tl.tensor,
    group_trees: tl.tensor,
    capacity: tl.tensor,
    # Switches, 0 or 1, that need no new compilation. With `adds_grad_x`, part_ptr is a zeroed
    # grad_x, to which all groups add. Otherwise grad_x is stored as forward stores y.
    has_tape: tl.tensor,
    adds_grad_x: tl.tensor,
    # The trees and the rows of the whole call, of which this launch may be one chunk.
    grad_y_trees: tl.tensor,
    total_rows: tl.tensor,
    # The layer's other sizes.
    FEATURES: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    # A `WarpLayout`, and the routing's formulas. GRADIENT is None if no fork needs a gradient.
    LAYOUT: tl.constexpr,
    BRANCHES: tl.constexpr,
    GRADIENT: tl.constexpr,
    # Whether y was summed over trees, and whether the launch may overlap the previous kernel.
    SUM_TREES: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Compute the gradients of x and of the weights, from the leaves and forks in the tracks.

    A program owns the same rows and trees as in forward. It reads its tracks from the tape if there
    is one and they are complete, and otherwise it walks again.
    """
    wait_for_previous_kernel(OVERLAPS)
    if should_skip(gate_ptr):
        return
    ROWS: tl.constexpr = LAYOUT.rows
    SPLITS: tl.constexpr = 2**DEPTH - 1
    SUM: tl.constexpr = mass_ptr.dtype.element_ty

    # Move to this program's rows, trees and buffers.
    first_row, rows_left, first_tree, group_stop = locate_program(
        rows, trees, group_trees, DEPTH, ROWS
    )
    first_split = first_tree * SPLITS
    gamma = nan_unless_positive(tl.load(gamma_ptr))
    x_ptr += first_row * FEATURES
    split_ptr += first_split * FEATURES
    first_record = tl.program_id(0) * capacity * ROWS
    row = tl.arange(0, ROWS)[:, None]
    mass_ptr += first_record

    uses_tape = has_tape != 0
    if uses_tape:
        uses_tape = is_complete(tape_ptr + first_record * RECORD_WORDS, ROWS)
    tracks_ptr = tl.where(uses_tape, tape_ptr, tracks_ptr) + first_record * RECORD_WORDS

    # Each iteration is one leg, and there is usually only one.
    next_leaf = tl.zeros([WARP_SIZE], tl.int32)
    legs = 0
    peak = tl.zeros([ROWS], SUM)
    while tl.min(next_leaf) < group_stop:
        if uses_tape:
            # The tape holds the whole walk, so this only makes the loop end after one leg.
            next_leaf += group_stop
        else:
            next_leaf = walk(
                x_ptr,
                split_ptr,
                None if bias_ptr is None else bias_ptr + first_split,
                gamma,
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
        leaves, forks = read_counts(tracks_ptr, ROWS)
        if GRADIENT is not None or grad_leaf_ptr is not None:
            _differentiate_leaves(
                tracks_ptr,
                leaves,
                leaf_ptr,
                grad_y_ptr,
                None if GRADIENT is None else mass_ptr,
                grad_leaf_ptr,
                bits_ptr,
                ends_ptr,
                max_grad_y_ptr,
                total_rows,
                first_row,
                rows_left,
                first_tree,
                grad_y_trees,
                OUTPUTS,
                DEPTH,
                LAYOUT,
                SUM_TREES,
                SUM,
            )
        elif bits_ptr is not None:
            insert_tracks(
                bits_ptr, ends_ptr, tracks_ptr, capacity, leaves, forks, first_tree, DEPTH
            )
        if GRADIENT is not None:
            leg_peak = fold(tracks_ptr, mass_ptr, gamma, capacity, legs, DEPTH, ROWS, GRADIENT)
            peak = tl.maximum(peak, leg_peak)
            is_final = (tl.min(next_leaf) >= group_stop) & (group_trees >= trees)
            _differentiate_forks(
                tracks_ptr,
                mass_ptr,
                capacity,
                forks,
                x_ptr,
                split_ptr,
                grad_split_ptr,
                grad_bias_ptr,
                max_grad_bias_ptr,
                max_x_ptr,
                bits_ptr,
                ends_ptr,
                grad_x_ptr,
                part_ptr,
                adds_grad_x,
                legs,
                is_final,
                row,
                first_row,
                rows_left,
                first_split,
                FEATURES,
                DEPTH,
                LAYOUT,
            )
        legs += 1
        # The next leg writes over the tracks.
        tl.debug_barrier()
    if peak_ptr is not None:
        tl.store(peak_ptr + tl.program_id(0) * ROWS + tl.arange(0, ROWS), peak)


@triton.jit
def _differentiate_leaves(
    # The program's tracks, and the number of leaves in each.
    tracks_ptr: tl.tensor,
    leaves: tl.tensor,
    # The whole of leaf_weight and of grad_y.
    leaf_ptr: tl.tensor,
    grad_y_ptr: tl.tensor,
    # The outputs: the program's masses, and the whole of the leaves' gradient. Either may be None.
    mass_ptr: tl.tensor,
    grad_leaf_ptr: tl.tensor,
    # The nodes that the gradient has rows for, or None for all.
    bits_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    # For deterministic mode, or else None: each output's largest |grad_y|, and the rows in the sum.
    max_grad_y_ptr: tl.tensor,
    total_rows: tl.tensor,
    # Where the program's rows and trees are.
    first_row: tl.tensor,
    rows_left: tl.tensor,
    first_tree: tl.tensor,
    grad_y_trees: tl.tensor,
    # As in the kernel.
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    LAYOUT: tl.constexpr,
    SUM_TREES: tl.constexpr,
    SUM: tl.constexpr,
) -> None:
    """For each leaf in a track, add probability · grad_y to its gradient, and store its mass."""
    ROWS: tl.constexpr = LAYOUT.rows
    row = tl.arange(0, ROWS)[:, None]
    first_leaf = first_tree << DEPTH
    grad_y_ptr += (first_row if SUM_TREES else first_row * grad_y_trees + first_tree) * OUTPUTS
    for start in range(0, OUTPUTS, LAYOUT.tile_columns):
        column, is_column = column_tile(start, OUTPUTS, LAYOUT)
        if max_grad_y_ptr is None:
            bound = None
        else:
            bound = tl.load(max_grad_y_ptr + column, is_column).to(tl.float64) * total_rows
        if SUM_TREES:
            shared_ptr = grad_y_ptr + row * OUTPUTS + column
            grad_y = tl.load(shared_ptr, (row < rows_left) & is_column, 0).to(SUM)

        for i in tl.range(tl.max(leaves), num_stages=gather_stages(OUTPUTS, ROWS)):
            leaf, probability = read_leaf(tracks_ptr, i, i < leaves, SUM)
            # This test counts NaN as reached, and leaves out placeholders.
            is_reached = ~(probability[:, None] == 0) & is_column
            if not SUM_TREES:
                y_row = row.to(tl.int64) * grad_y_trees + (leaf[:, None] >> DEPTH)
                tree_ptr = grad_y_ptr + y_row * OUTPUTS + column
                grad_y = tl.load(tree_ptr, (row < rows_left) & is_column, 0).to(SUM)
            weight_ptr = node_rows(leaf_ptr + first_leaf * OUTPUTS, leaf, OUTPUTS, DEPTH) + column
            weights = tl.load(weight_ptr, is_reached, 0)

            if grad_leaf_ptr is not None:
                first, target, has_target = _gradient_row(
                    bits_ptr, ends_ptr, first_leaf, leaf, ~(probability == 0), LEAF
                )
                target_ptr = node_rows(grad_leaf_ptr + first * OUTPUTS, target, OUTPUTS, DEPTH)
                adds = has_target[:, None] & is_column
                add_atomically(target_ptr, column, probability[:, None] * grad_y, adds, bound)
            if mass_ptr is not None:
                leaf_mass_ptr = leaf_mass_at(mass_ptr, i, DEPTH, ROWS)
                mass = probability * tl.sum(grad_y * weights.to(SUM), 1)
                # The first tile of columns stores the mass, and the others add to it. Only this
                # warp adds here, so the order is fixed.
                tl.store(leaf_mass_ptr, mass, (i < leaves) & (start == 0))
                if LAYOUT.tile_columns < OUTPUTS:
                    tl.atomic_add(leaf_mass_ptr, mass, (i < leaves) & (start > 0), sem="relaxed")
        tl.debug_barrier()


@triton.jit
def _differentiate_forks(
    # The program's tracks, their masses after the fold, and the number of forks in each.
    tracks_ptr: tl.tensor,
    mass_ptr: tl.tensor,
    capacity: tl.tensor,
    forks: tl.tensor,
    # The inputs, from the program's first row and first tree.
    x_ptr: tl.tensor,
    split_ptr: tl.tensor,
    # The whole gradients of the splits and biases, and what bounds them in deterministic mode.
    grad_split_ptr: tl.tensor,
    grad_bias_ptr: tl.tensor,
    max_grad_bias_ptr: tl.tensor,
    max_x_ptr: tl.tensor,
    # The nodes that those gradients have rows for, or None for all.
    bits_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    # The whole of grad_x and of its parts, and how to write them: see `accumulate`.
    grad_x_ptr: tl.tensor,
    part_ptr: tl.tensor,
    adds_grad_x: tl.tensor,
    legs: tl.tensor,
    is_final: tl.tensor,
    # The program's rows, numbered from 0 as [ROWS, 1], and where they and its trees are.
    row: tl.tensor,
    first_row: tl.tensor,
    rows_left: tl.tensor,
    first_split: tl.tensor,
    # As in the kernel.
    FEATURES: tl.constexpr,
    DEPTH: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    """For each fork in a track, differentiate logit = x · split_weight + split_bias."""
    ROWS: tl.constexpr = LAYOUT.rows
    SUM: tl.constexpr = mass_ptr.dtype.element_ty
    for start in range(0, FEATURES, LAYOUT.tile_columns):
        feature, is_feature = column_tile(start, FEATURES, LAYOUT)
        offset = row * FEATURES + feature
        has_forks = (forks[:, None] > 0) & is_feature
        x = tl.load(x_ptr + offset, has_forks, 0).to(SUM)
        grad_x = tl.zeros(x.shape, SUM)
        if max_x_ptr is None:
            bias_bound = None
            split_bound = None
        else:
            bias_bound = tl.load(max_grad_bias_ptr).to(tl.float64)
            split_bound = tl.load(max_x_ptr + feature, is_feature).to(tl.float64) * bias_bound

        for j in tl.range(tl.max(forks), num_stages=gather_stages(FEATURES, ROWS)):
            split, grad_logit = read_fork_gradient(tracks_ptr, mass_ptr, capacity, j, j < forks)
            is_fork = (split[:, None] >= 0) & is_feature
            weights = tl.load(node_rows(split_ptr, split, FEATURES, DEPTH) + feature, is_fork, 0)
            grad_x += grad_logit[:, None] * weights.to(SUM)
            first, target, has_target = _gradient_row(
                bits_ptr, ends_ptr, first_split, split, split >= 0, SPLIT
            )
            if grad_split_ptr is not None:
                target_ptr = node_rows(grad_split_ptr + first * FEATURES, target, FEATURES, DEPTH)
                adds = has_target[:, None] & is_feature
                add_atomically(target_ptr, feature, grad_logit[:, None] * x, adds, split_bound)
            if grad_bias_ptr is not None:
                # The bias is added once, with the first tile of columns.
                adds_bias = has_target & (start == 0)
                add_atomically(grad_bias_ptr + first, target, grad_logit, adds_bias, bias_bound)

        if grad_x_ptr is not None:
            if adds_grad_x != 0:
                add_atomically(part_ptr + first_row * FEATURES, offset, grad_x, has_forks)
            else:
                result_tile_ptr = grad_x_ptr + first_row * FEATURES + offset
                part_tile_ptr = part_ptr + tl.program_id(0) * ROWS * FEATURES + offset
                mask = (row < rows_left) & is_feature
                accumulate(result_tile_ptr, part_tile_ptr, grad_x, mask, legs == 0, is_final)


@triton.jit
def _gradient_row(
    bits_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    first_node: tl.tensor,
    node: tl.tensor,
    mask: tl.tensor,
    KIND: tl.constexpr,
) -> tl.tuple:
    """Find the rows of a weight's gradient for some nodes of the group that starts at `first_node`.

    Returns:
        A first row, each node's row counted from that one, and whether the node has a row.
    """
    if bits_ptr is None:
        return first_node, node, mask
    else:
        # A walk rounds as the one that made the set did, so every node should be a member. If a
        # compiler ever broke that, a node outside the set must still not add to another's row.
        rank, is_member = find_rank(bits_ptr, ends_ptr, first_node + node, mask, KIND)
        return tl.zeros_like(first_node), rank.to(tl.int64), is_member
