"""Lists of the rows that reach each block of the last tier, and a program's share of them.

The tier above leaves marks, [blocks / 16, rows] words with a bit for each block that the row reaches.
Rows are listed a segment at a time, so that a long batch has many programs to list it. With segments of 8 rows and
tiles of 2, a block that the rows 1, 4, 6 and 9 reach has the list [1 4 6 -1 . . . . | 9 -1 . .] and the counts [2, 1].
"""

import triton
import triton.language as tl

from ..common.bitmasks import MARKS, first_bits
from ..runtime.jit import jit_kernel, should_skip, wait_for_previous_kernel
from .layout import SIZE, leaf_at

SEGMENT_TILES = tl.constexpr(128)


@triton.jit
def _words(block: tl.tensor) -> tl.tensor:
    """Of marks, for each of a row's threads."""
    return block * (SIZE // MARKS) + tl.arange(0, SIZE // MARKS)[None, :]


@triton.jit
def mark(
    mark_ptr: tl.tensor, leaves: tl.tensor, block: tl.tensor, row: tl.tensor, blocks_below: tl.tensor,
    block_stride: tl.tensor,
) -> None:  # fmt: skip
    """Mark the blocks below this one that have a probability other than 0."""
    word = tl.sum(tl.where(leaves == 0, 0, 1 << tl.arange(0, MARKS)[None, None, :]), 2)
    word &= first_bits(blocks_below - _words(block) * MARKS)
    tl.store(mark_ptr + _words(block) * block_stride + row[:, None], word)


@triton.jit
def is_marked(
    mark_ptr: tl.tensor, block: tl.tensor, row: tl.tensor, block_stride: tl.tensor
) -> tl.tensor:
    """For each row and column, whether it reaches that block below this one."""
    word = tl.load(mark_ptr + _words(block) * block_stride + row[:, None]).to(tl.int32)
    words = tl.reshape(tl.broadcast_to(word[:, None, :, None], [SIZE, 8, 4, 2]), [SIZE, SIZE])
    return (words & 1 << leaf_at(tl.arange(0, SIZE))[None, :] % MARKS) != 0


@jit_kernel
def list_rows(
    gate_ptr: tl.tensor, mark_ptr: tl.tensor, list_ptr: tl.tensor, count_ptr: tl.tensor,
    rows: tl.tensor, block_stride: tl.tensor, segment: tl.tensor, CHUNK: tl.constexpr, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    """A program lists a block's rows in `segment` tiles. Lists are [blocks, rows], and counts [blocks, segments]."""
    wait_for_previous_kernel(OVERLAPS)
    if should_skip(gate_ptr):
        return
    segments = tl.cdiv(rows, segment * SIZE)
    block, first = tl.program_id(0) // segments, tl.program_id(0) % segments * segment * SIZE
    mark_ptr += (block // MARKS).to(tl.int64) * block_stride
    list_ptr += block.to(tl.int64) * block_stride
    end, stop = first, tl.minimum(first + segment * SIZE, rows)
    for start in range(first, stop, CHUNK):
        row = start + tl.reshape(
            tl.arange(0, CHUNK), [CHUNK // 8, 8]
        )  # a thread counts its own eight first
        word = tl.load(mark_ptr + row, row < block_stride, 0).to(tl.int32)
        is_reached = tl.where(row < stop, word >> block % MARKS & 1, 0)
        counts = tl.sum(is_reached, 1)
        place = (end + tl.cumsum(counts, 0) - counts)[:, None] + tl.cumsum(is_reached, 1) - 1
        tl.store(list_ptr + place, row, is_reached != 0)
        end += tl.sum(counts)
    rest = end + tl.arange(0, SIZE)
    tl.store(list_ptr + rest, -1, rest < tl.cdiv(end, SIZE) * SIZE)
    tl.store(count_ptr + tl.program_id(0), tl.cdiv(end - first, SIZE))


@triton.jit
def own_tiles(
    count_ptr: tl.tensor, first_block: tl.tensor, blocks: tl.tensor, rows: tl.tensor, step: tl.tensor,
    first_tile: tl.tensor = 0, segment: tl.tensor = SEGMENT_TILES,
) -> tl.tuple:  # fmt: skip
    """This program's block and its tiles [first, stop). With lists, `step` must divide a segment."""
    block = (first_block + tl.program_id(0) % blocks).to(tl.int64)
    first, stop = first_tile + tl.program_id(0) // blocks * step, tl.cdiv(rows, SIZE)
    if count_ptr is not None:
        stop = first // segment * segment + tl.load(
            count_ptr + block * tl.cdiv(stop, segment) + first // segment
        )
    return block, first, tl.minimum(first + step, stop)


@triton.jit
def rows_at(list_ptr: tl.tensor, own: tl.tensor, place: tl.tensor, rows: tl.tensor) -> tl.tuple:
    """The rows at these places of a block's list, and whether each is one. The others are safe to read."""
    if list_ptr is None:
        return place, place < rows
    else:
        row = tl.load(list_ptr + own + place)
        return tl.maximum(row, 0), row >= 0
