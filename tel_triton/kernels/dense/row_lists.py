"""Which rows a program takes: marks, the row lists made from them, and a program's tiles.

A block of an upper tier leaves a *mark* for each row and each block below it that the row reaches.
Marks are bits, in int16 words [blocks / 16, rows]. `list_rows` turns the last tier's marks into a
list of rows for each block.

The rows are listed a *segment* at a time, so that a long batch has many programs to list it. Each
segment's list is padded with -1 to a whole tile, and has a count of its tiles. With segments of 8
rows and tiles of 2, a block that the rows 1, 4, 6 and 9 reach would have

    list      1 4 | 6 -1 | . . | . . || 9 -1 | . .
    counts    2                         1
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.bitmasks import MARKS, first_bits
from ..runtime.jit import jit_kernel, should_skip, wait_for_previous_kernel
from .layout import SIZE, SLOTS, THREADS, leaf_at

SEGMENT_TILES = tl.constexpr(128)


class Block(NamedTuple):
    """A program's block, and where it finds its rows. It exists only inside kernels.

    Attributes:
        number: The block's index in its tier.
        start: Where its rows start in a buffer of [blocks, rows]: number · stride.
        column: [64], the indices of its columns among the tier's.
        stride: The rows of each block in such a buffer: `rows`, padded to whole tiles.
        list_ptr: The tier's row lists, [blocks, stride], or None if the block takes every row.
        rows: The rows of x.
    """

    number: tl.tensor
    start: tl.tensor
    column: tl.tensor
    stride: tl.tensor
    list_ptr: tl.tensor
    rows: tl.tensor


@triton.jit
def own_tiles(
    count_ptr: tl.tensor,
    first_block: tl.tensor,
    blocks: tl.tensor,
    rows: tl.tensor,
    program_tiles: tl.tensor,
    first_tile: tl.tensor = 0,
    segment_tiles: tl.tensor = SEGMENT_TILES,
) -> tl.tuple:
    """Find this program's work. Consecutive programs take the same tiles of different blocks.

    Args:
        count_ptr: [blocks, segments], the tiles in each segment's list, or None without lists.
        first_block: The first block of the launch.
        blocks: How many blocks the launch has.
        rows: The rows of x.
        program_tiles: The most tiles that a program takes. With lists, it must divide a segment.
        first_tile: The first tile of the launch.
        segment_tiles: The tiles in a segment.

    Returns:
        The block's number, its first tile, and the tile at which to stop. The range is empty if
        the block's list ends before it.
    """
    block = (first_block + tl.program_id(0) % blocks).to(tl.int64)
    first = first_tile + tl.program_id(0) // blocks * program_tiles
    stop = tl.cdiv(rows, SIZE)
    if count_ptr is not None:
        segment = first // segment_tiles
        first_of_segment = segment * segment_tiles
        segments = tl.cdiv(stop, segment_tiles)
        stop = first_of_segment + tl.load(count_ptr + block * segments + segment)
    return block, first, tl.minimum(first + program_tiles, stop)


@triton.jit
def rows_at(block: Block, entry: tl.tensor) -> tl.tuple:
    """Look up entries of a block's row list.

    Returns:
        The rows, and whether each is a real row or padding. Padding is safe to read from any
        packed matrix, so those loads need no mask.
    """
    if block.list_ptr is None:
        return entry, entry < block.rows
    else:
        row = tl.load(block.list_ptr + block.start + entry)
        return tl.maximum(row, 0), row >= 0


@triton.jit
def store_marks(
    mark_ptr: tl.tensor, leaves: tl.tensor, block: Block, row: tl.tensor, blocks_below: tl.tensor
) -> None:
    """Mark the blocks below this one that each row reaches.

    Args:
        mark_ptr: The marks of the tier below.
        leaves: [rows, threads, slots], the probabilities of this block's leaves.
        block: This block.
        row: [rows].
        blocks_below: The blocks in the tier below. Leaves beyond those are padding.
    """
    bits = tl.where(leaves == 0, 0, 1 << tl.arange(0, MARKS)[None, None, :])
    word = tl.sum(bits, 2)
    word &= first_bits(blocks_below - _word_index(block.number) * MARKS)
    tl.store(mark_ptr + _word_index(block.number) * block.stride + row[:, None], word)


@triton.jit
def load_marks(mark_ptr: tl.tensor, block: Block, row: tl.tensor) -> tl.tensor:
    """Return [rows, columns]: whether the row reaches the block below that leaf of this one."""
    word = tl.load(mark_ptr + _word_index(block.number) * block.stride + row[:, None]).to(tl.int32)
    # Give each column the word of the thread that holds it.
    words = tl.broadcast_to(word[:, None, :, None], [SIZE, SLOTS // 2, THREADS, 2])
    words = tl.reshape(words, [SIZE, SIZE])
    slot = leaf_at(tl.arange(0, SIZE))[None, :] % MARKS
    return (words & (1 << slot)) != 0


@triton.jit
def _word_index(block: tl.tensor) -> tl.tensor:
    """[1, threads]. A thread's 16 leaves fill one word of marks."""
    return block * THREADS + tl.arange(0, THREADS)[None, :]


@jit_kernel
def list_rows(
    gate_ptr: tl.tensor,
    # The input: int16 [blocks / 16, block_stride].
    mark_ptr: tl.tensor,
    # The outputs: int32 [blocks, block_stride] and [blocks, segments].
    list_ptr: tl.tensor,
    count_ptr: tl.tensor,
    # The rows of x.
    rows: tl.tensor,
    # Those rows padded to whole tiles: the distance from one block's list to the next.
    block_stride: tl.tensor,
    # The tiles in a segment.
    segment_tiles: tl.tensor,
    # How many rows to scan at a time.
    SCAN_ROWS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Turn marks into row lists, by a prefix sum. A program owns one segment of one block."""
    wait_for_previous_kernel(OVERLAPS)
    if should_skip(gate_ptr):
        return
    segments = tl.cdiv(rows, segment_tiles * SIZE)
    block = tl.program_id(0) // segments
    first_row = tl.program_id(0) % segments * segment_tiles * SIZE
    mark_ptr += (block // MARKS).to(tl.int64) * block_stride
    list_ptr += block.to(tl.int64) * block_stride

    list_end = first_row
    stop_row = tl.minimum(first_row + segment_tiles * SIZE, rows)
    for start in range(first_row, stop_row, SCAN_ROWS):
        # Each thread has eight consecutive rows, which it counts before the scan across threads.
        row = start + tl.reshape(tl.arange(0, SCAN_ROWS), [SCAN_ROWS // 8, 8])
        word = tl.load(mark_ptr + row, row < block_stride, 0).to(tl.int32)
        marks = tl.where(row < stop_row, (word >> (block % MARKS)) & 1, 0)
        counts = tl.sum(marks, 1)
        first_entry = list_end + tl.cumsum(counts, 0) - counts
        entry = first_entry[:, None] + tl.cumsum(marks, 1) - 1
        tl.store(list_ptr + entry, row, marks != 0)
        list_end += tl.sum(counts)

    padding = list_end + tl.arange(0, SIZE)
    tl.store(list_ptr + padding, -1, padding < tl.cdiv(list_end, SIZE) * SIZE)
    tl.store(count_ptr + tl.program_id(0), tl.cdiv(list_end - first_row, SIZE))
