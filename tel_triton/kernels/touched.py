"""Flags for the few parts of deep trees' gradients that a tape adds to. Only there are their sums zeroed and read.

A gradient has a bit for each GRAIN of its elements, after a first word that stands for them all.
"""

import triton
import triton.language as tl

from .launch import is_shut, launchable
from .tape import counts, is_whole, read_nodes

GRAIN = tl.constexpr(64)
WORD = tl.constexpr(16 * GRAIN.value)  # the elements that an int32 covers with 16 flags, which keep clear of its sign
RECORDS = tl.constexpr(256)  # that a warp reads at a time


@triton.jit
def _bit(place: tl.tensor) -> tl.tensor:
    return 1 << (place // GRAIN & 15).to(tl.int32)


@triton.jit
def is_touched(flag_ptr: tl.tensor, place: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return (tl.load(flag_ptr) | tl.load(flag_ptr + 1 + place // WORD, mask) & _bit(place)) != 0


@triton.jit
def _flag(flag_ptr: tl.tensor, first_node: tl.tensor, node: tl.tensor, WIDTH: tl.constexpr) -> None:
    for start in range(0, WIDTH + GRAIN - 1, GRAIN):
        place = (first_node + node) * WIDTH + tl.minimum(start, WIDTH - 1)
        tl.atomic_or(flag_ptr + 1 + place // WORD, _bit(place), node >= 0, sem="relaxed")


@launchable
def flag_touched(
    gate_ptr: tl.tensor, tape_ptr: tl.tensor, split_flag_ptr: tl.tensor, leaf_flag_ptr: tl.tensor,
    rows: tl.tensor, step: tl.tensor, room: tl.tensor, depth: tl.tensor,
    FEATURES: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    """A program reads the tape that it had in `walk_forward`, and sets zeroed flags.

    A tape that has filled, or that the blocks wrote, may touch anything.
    """
    tape, is_known = tape_ptr + tl.program_id(0) * room * (2 * ROWS), ~is_shut(gate_ptr, OVERLAPS)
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
