"""Flags for the few parts of deep trees' gradients that a tape adds to. Only there are their sums zeroed and read.

A gradient has a bit for each GRAIN of its elements, after a first word that stands for them all.
"""

import triton
import triton.language as tl

from ..common.bitmasks import GRAIN, WORD, flag_bit
from ..runtime.jit import jit_kernel, should_skip, wait_for_previous_kernel
from .tape import counts, is_whole, read_nodes

RECORDS = tl.constexpr(256)  # that a warp reads at a time


@triton.jit
def _flag(flag_ptr: tl.tensor, first_node: tl.tensor, node: tl.tensor, WIDTH: tl.constexpr) -> None:
    for start in range(0, WIDTH + GRAIN - 1, GRAIN):
        place = (first_node + node) * WIDTH + tl.minimum(start, WIDTH - 1)
        tl.atomic_or(flag_ptr + 1 + place // WORD, flag_bit(place), node >= 0, sem="relaxed")


@jit_kernel
def flag_touched(
    gate_ptr: tl.tensor, tape_ptr: tl.tensor, split_flag_ptr: tl.tensor, leaf_flag_ptr: tl.tensor,
    rows: tl.tensor, step: tl.tensor, room: tl.tensor, depth: tl.tensor,
    FEATURES: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    """A program reads the tape that it had in `sparse_forward_kernel`, and sets zeroed flags.

    A tape that has filled, or that the blocks wrote, may touch anything.
    """
    wait_for_previous_kernel(OVERLAPS)
    tape, is_known = tape_ptr + tl.program_id(0) * room * (2 * ROWS), ~should_skip(gate_ptr)
    if is_known:
        is_known = is_whole(tape, ROWS)
    if not is_known:
        tl.atomic_or(split_flag_ptr, 1, sem="relaxed")
        tl.atomic_or(leaf_flag_ptr, 1, sem="relaxed")
        return
    first_tree = (tl.program_id(0) // tl.cdiv(rows, ROWS) * step).to(tl.int64)
    leaves, forks = counts(tape, ROWS)
    for start in range(0, tl.max(leaves), RECORDS // ROWS):  # a row has fewer forks than leaves
        leaf, split = read_nodes(tape, room, start + tl.arange(0, RECORDS // ROWS), leaves, forks)
        _flag(leaf_flag_ptr, first_tree << depth, leaf, OUTPUTS)
        _flag(split_flag_ptr, (first_tree << depth) - first_tree, split, FEATURES)
