"""The walk: each row goes depth first through a group of trees, and notes what it reaches.

All of a warp's rows take one step together, each at a split of its own. Every tensor here is [32],
with an element for each thread, and several threads may stand for one row: see `subwarp.py`.
"""

import triton
import triton.language as tl

from ..common.formula import run
from .subwarp import WARP_SIZE, compute_logits, load_rows, load_splits, row_of_thread
from .tracks import (
    COUNTS_SLOT,
    HEADER_SLOTS,
    RANGE_SLOT,
    RECORD_WORDS,
    fork_slot,
    leaf_slot,
    record_at,
    write_record,
)
from .traversal import floor_log2, new_stack, push_or_pop, split_at


@triton.jit
def walk(
    # The inputs, from the program's first row and first tree. The bias may be None.
    x_ptr: tl.tensor,
    split_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    gamma: tl.tensor,
    # The program's tracks, and the slots in each.
    tracks_ptr: tl.tensor,
    capacity: tl.tensor,
    # How many rows x has from x_ptr on. The warp takes at most LAYOUT.rows of them.
    rows: tl.tensor,
    # The leaf at which each thread's leg starts: 0, or the stop that the last leg returned.
    start: tl.tensor,
    # The end of the group's leaves.
    group_stop: tl.tensor,
    # The sizes, the warp's layout, and the routing's `branches` formula.
    FEATURES: tl.constexpr,
    DEPTH: tl.constexpr,
    LAYOUT: tl.constexpr,
    BRANCHES: tl.constexpr,
) -> tl.tensor:
    """Walk one leg: write the leaves and forks that each row reaches, from leaf `start` on.

    Returns:
        [32], the leaf at which each thread's leg stops: `group_stop`, unless its track filled.
    """
    ROWS: tl.constexpr = LAYOUT.rows
    LEAVES: tl.constexpr = 2**DEPTH
    # The slots that a row must have free to go on: the header's, those of the carried masses, and
    # enough for the DEPTH forks and two leaves of one more descent.
    RESERVED_SLOTS: tl.constexpr = HEADER_SLOTS + 2 * DEPTH + DEPTH + 2

    row, is_writer = row_of_thread(LAYOUT)
    x = load_rows(x_ptr, tl.minimum(row, rows - 1), FEATURES, LAYOUT)
    active = (row < rows) & (start < group_stop)

    # The row's node, as `traversal.py` names it. It begins at the root of the tree with `start`.
    first_leaf = start & -LEAVES
    height = tl.full([WARP_SIZE], DEPTH, tl.int32)
    # Bit h is set if a right child of height h is still to visit. Its probability is on the stack.
    pending = tl.zeros([WARP_SIZE], tl.int32)
    leaves = tl.zeros([WARP_SIZE], tl.int32)
    forks = tl.zeros([WARP_SIZE], tl.int32)
    probability = tl.full([WARP_SIZE], 1, gamma.dtype)
    stack = new_stack(probability, max(1, DEPTH - 1))

    track_ptr = tracks_ptr + row * RECORD_WORDS
    split = split_at(first_leaf, height, DEPTH)
    weights = load_splits(split_ptr, bias_ptr, tl.where(active, split, 0), FEATURES, LAYOUT)
    while tl.max(active.to(tl.int32)) != 0:
        # 1. Route. The tests are written so that a NaN logit forks, which gets its gradient
        # written. It forks only once on a path, or else the row would visit every node below.
        logit = compute_logits(x, weights, FEATURES, LAYOUT, gamma.dtype)
        left_factor, right_factor = run(BRANCHES, (logit, gamma))
        goes_left = ~(left_factor == 0)
        goes_both_ways = goes_left & ~(right_factor == 0)
        path_has_no_nan = probability == probability
        is_fork = goes_both_ways & path_has_no_nan
        left = probability * left_factor
        right = probability * right_factor

        # 2. Choose the next node, and start to load its split. Stages 3 and 4 hide the latency.
        child_leaves = 1 << (height - 1)
        is_last_level = height == 1
        is_left_finished = first_leaf + child_leaves <= start
        enters_left = goes_left & ~is_left_finished
        next_first_leaf, height, resumed_bit = _next_node(
            first_leaf, height, pending, child_leaves, is_last_level, enters_left, LEAVES
        )
        next_split = split_at(next_first_leaf, height, DEPTH)
        split_to_load = tl.where(active & (next_first_leaf < group_stop), next_split, 0)
        weights = load_splits(split_ptr, bias_ptr, split_to_load, FEATURES, LAYOUT)

        # 3. Write this node to the track if it is a fork, and its children if they are leaves. A
        # fork's left subtree that an earlier leg finished gets a placeholder, of probability 0.
        fork_ptr = record_at(track_ptr, fork_slot(forks, capacity), ROWS)
        write_record(fork_ptr, split, logit, is_writer & active & is_fork)
        forks += (active & is_fork).to(tl.int32)

        writes_left = active & ((is_last_level & goes_left) | (is_left_finished & is_fork))
        writes_right = active & is_last_level & (is_fork | ~goes_left)
        left_ptr = record_at(track_ptr, leaf_slot(leaves), ROWS)
        left_or_zero = tl.where(is_left_finished, 0, left)
        write_record(left_ptr, first_leaf, left_or_zero, is_writer & writes_left)
        leaves += writes_left.to(tl.int32)
        right_ptr = record_at(track_ptr, leaf_slot(leaves), ROWS)
        write_record(right_ptr, first_leaf + 1, right, is_writer & writes_right)
        leaves += writes_right.to(tl.int32)

        # 4. Move. Entering a fork's left child pushes its right child, and the last level pops one.
        pushes = enters_left & is_fork & ~is_last_level
        split = next_split
        first_leaf = tl.where(active, next_first_leaf, first_leaf)
        resumed_probability = tl.where(pending == 0, 1, stack[0])
        child_probability = tl.where(enters_left, left, right)
        probability = tl.where(is_last_level, resumed_probability, child_probability)
        pending_after_pop = pending & ~resumed_bit
        # A child of height h has 2^h leaves, so that count is also its bit in `pending`.
        child_bit = child_leaves
        pending_after_descent = tl.where(pushes, pending | child_bit, pending)
        pending = tl.where(is_last_level, pending_after_pop, pending_after_descent)
        stack = push_or_pop(stack, pushes, right, is_last_level)

        # A row stops only at the end of a descent: when it has finished, or its track is full.
        is_descending = ~is_last_level
        can_go_on = (first_leaf < group_stop) & (leaves + forks + RESERVED_SLOTS <= capacity)
        active &= is_descending | can_go_on

    stop = tl.where(row < rows, first_leaf, group_stop)
    write_record(record_at(track_ptr, COUNTS_SLOT, ROWS), leaves, forks, is_writer)
    write_record(record_at(track_ptr, RANGE_SLOT, ROWS), start, stop, is_writer)
    # Other threads than the writers will read the tracks.
    tl.debug_barrier()
    return stop


@triton.jit
def _next_node(
    first_leaf: tl.tensor,
    height: tl.tensor,
    pending: tl.tensor,
    child_leaves: tl.tensor,
    is_last_level: tl.tensor,
    enters_left: tl.tensor,
    LEAVES: tl.constexpr,
) -> tl.tuple:
    """Return the next node's first leaf and height, and the bit of `pending` that a pop would take.

    Above the last level, the next node is a child. From the last level, it is the lowest right
    child that is pending. The next tree's root counts as one that always is, of height DEPTH.
    """
    candidates = pending | LEAVES
    # The lowest bit that is set, 2^height, is also the number of leaves under that node.
    resumed_bit = candidates & -candidates
    resumed_leaf = (first_leaf & -resumed_bit) + resumed_bit
    child_leaf = tl.where(enters_left, first_leaf, first_leaf + child_leaves)
    next_first_leaf = tl.where(is_last_level, resumed_leaf, child_leaf)
    next_height = tl.where(is_last_level, floor_log2(resumed_bit), height - 1)
    return next_first_leaf, next_height, resumed_bit
