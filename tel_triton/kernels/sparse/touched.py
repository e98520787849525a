"""Flags for the regions of the weights' gradients that the tracks on a tape add to.

Rows reach little of a deep tree. Where a gradient is summed in a wider dtype than its own, zeroing
and reading all of the sums would take longer than the backward kernel does. With these flags,
`copy_all` zeroes and reads only the regions touched. `common/bitmasks.py` has their layout.
"""

import triton
import triton.language as tl

from ..common.bitmasks import FLAG_ELEMENTS, flag_bit, flag_word_at
from ..runtime.jit import jit_kernel, should_skip, wait_for_previous_kernel
from .tracks import is_complete, read_counts, read_node_numbers, tracks_of_program

# The records that a warp reads at a time.
TILE_RECORDS = tl.constexpr(256)


@jit_kernel
def flag_touched(
    # The sparse algorithm's gate, or None.
    gate_ptr: tl.tensor,
    tape_ptr: tl.tensor,
    # The flags of split_weight's and leaf_weight's gradients. They must start at zero.
    split_flag_ptr: tl.tensor,
    leaf_flag_ptr: tl.tensor,
    # The sizes, as in forward. ROWS is the rows to a warp.
    rows: tl.tensor,
    group_trees: tl.tensor,
    capacity: tl.tensor,
    depth: tl.tensor,
    FEATURES: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    # Whether the launch may overlap the previous kernel.
    OVERLAPS: tl.constexpr,
) -> None:
    """Flag the weights of each leaf and each fork on the tape.

    A program owns the tracks that it had in `sparse_forward_kernel`.
    """
    wait_for_previous_kernel(OVERLAPS)
    tracks_ptr = tracks_of_program(tape_ptr, capacity, ROWS)

    # If the dense algorithm wrote the tape, or a track filled, anything may be touched.
    is_known = ~should_skip(gate_ptr)
    if is_known:
        is_known = is_complete(tracks_ptr, ROWS)
    if not is_known:
        tl.atomic_or(split_flag_ptr, 1, sem="relaxed")
        tl.atomic_or(leaf_flag_ptr, 1, sem="relaxed")
        return

    TILE_SLOTS: tl.constexpr = TILE_RECORDS // ROWS
    first_tree = (tl.program_id(0) // tl.cdiv(rows, ROWS) * group_trees).to(tl.int64)
    leaves, forks = read_counts(tracks_ptr, ROWS)
    # A row has fewer forks than leaves, so this loop covers both.
    for start in range(0, tl.max(leaves), TILE_SLOTS):
        index = start + tl.arange(0, TILE_SLOTS)
        leaf, split = read_node_numbers(tracks_ptr, capacity, index, leaves, forks)
        first_leaf = first_tree << depth
        _flag_rows(leaf_flag_ptr, first_leaf, leaf, OUTPUTS)
        first_split = first_leaf - first_tree
        _flag_rows(split_flag_ptr, first_split, split, FEATURES)


@triton.jit
def _flag_rows(
    flag_ptr: tl.tensor, first_node: tl.tensor, node: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """Set every flag that covers some of a node's row, unless the node is -1."""
    # A row need not start where a flag does, so the last step is to its last element.
    for column in range(0, WIDTH + FLAG_ELEMENTS - 1, FLAG_ELEMENTS):
        element = (first_node + node) * WIDTH + tl.minimum(column, WIDTH - 1)
        tl.atomic_or(flag_word_at(flag_ptr, element), flag_bit(element), node >= 0, sem="relaxed")
