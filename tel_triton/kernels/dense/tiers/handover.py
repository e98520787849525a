"""What passes between tiers: the probability of a block's root goes down, and its value comes up.

Leaf i of block b is the root of block 64 b + i in the next tier. Roots and values both go through
a float32 buffer of [blocks of the upper tier, rows, 64 leaves]. The upper block, or *parent*,
writes or reads whole tiles of it, and each of its *children* reads or writes one column.

The top tier has no parent. All of its blocks share one root for each row. With compact lists, the
last tier has a root and a value for each visit instead, and visits.py has its parents' side.
"""

import triton
import triton.language as tl

from ..layout import SIZE, SLOTS, THREADS, access_order, to_access_order
from ..tiles import load_result, write_result
from .row_lists import Block, load_marks, rows_at, visits_at


@triton.jit
def store_child_roots(
    child_root_ptr: tl.tensor, probability: tl.tensor, block: Block, tile: tl.tensor
) -> None:
    """Store a parent's leaf probabilities, [rows, columns], as the roots of its children."""
    own_ptr = child_root_ptr + block.start * SIZE
    row = access_order(tile)
    write_result(own_ptr, probability, row, row < block.stride, SIZE, ATOMIC=False)


@triton.jit
def load_root(
    root_ptr: tl.tensor,
    block: Block,
    entry: tl.tensor,
    row: tl.tensor,
    is_row: tl.tensor,
    IS_TOP: tl.constexpr,
) -> tl.tensor:
    """Load the probability with which each row enters a block, as [rows, threads, 1].

    It is 0 for padding, which therefore adds nothing to any result.
    """
    if IS_TOP:
        offset = row
    else:
        offset = _offset_in_parent(block, entry, row)
    root = tl.load(root_ptr + offset, is_row, 0)
    return tl.reshape(tl.broadcast_to(root[:, None], [SIZE, THREADS]), [SIZE, THREADS, 1])


@triton.jit
def store_root_value(
    root_value_ptr: tl.tensor, value: tl.tensor, block: Block, tile: tl.tensor
) -> None:
    """Store a child's value for its parent. It is [rows, threads, 1], and a row's threads agree."""
    entry = access_order(tile)
    row, is_row = rows_at(block, entry)
    # The store keeps the threads' axis, so that the values need not move. Thread 0 alone writes.
    thread = tl.arange(0, THREADS)[None, :]
    offset = _offset_in_parent(block, entry, row)[:, None]
    value = to_access_order(value)
    tl.store(root_value_ptr + offset + thread, value, is_row[:, None] & (thread == 0))


@triton.jit
def load_child_values(
    child_value_ptr: tl.tensor, mark_ptr: tl.tensor, block: Block, tile: tl.tensor, row: tl.tensor
) -> tl.tensor:
    """Load the values of a parent's leaves, [rows, columns]."""
    values = load_result(child_value_ptr + block.start * SIZE, tile, SIZE)
    # A child with a row list has stored nothing for the rows that do not reach it.
    return tl.where(load_marks(mark_ptr, block, row), values, 0)


@triton.jit
def _offset_in_parent(block: Block, entry: tl.tensor, row: tl.tensor) -> tl.tensor:
    """Where a child's root or value lies in the buffer, for some entries and their rows."""
    if block.visit_ptr is not None:
        return visits_at(block, entry)
    else:
        row_start = (block.number // SIZE * block.stride + row) * SIZE
        # The parent stores its columns `unshuffled`: each span of 16 has four slots of each thread.
        span = block.number % SLOTS // 4
        span_start = span * 16
        thread = block.number % SIZE // SLOTS
        return row_start + (span_start + thread * 4 + block.number % 4)
