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

from ...common.bitmasks import MARKS, first_bits
from ...runtime.jit import jit_kernel, should_skip, wait_for_previous_kernel
from ..layout import SIZE, SLOTS, THREADS, leaf_at

SEGMENT_TILES = tl.constexpr(128)


class Block(NamedTuple):
    """A program's block, and where it finds its rows. It exists only inside kernels.

    Attributes:
        number: The block's index in its tier.
        start: Where its rows start in a buffer of [blocks, rows]: number · stride. With compact
            lists, it is what `list_start` gives.
        column: [64], the indices of its columns among the tier's.
        stride: The rows of each block in such a buffer: `rows`, padded to whole tiles.
        list_ptr: The tier's row lists, [blocks, stride], or None if the block takes every row.
        visit_ptr: With compact lists, the visit of each of their entries, or else None.
        rows: The rows of x.
    """

    number: tl.tensor
    start: tl.tensor
    column: tl.tensor
    stride: tl.tensor
    list_ptr: tl.tensor
    visit_ptr: tl.tensor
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
def list_start(
    start_ptr: tl.tensor,
    number: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    block_stride: tl.tensor,
) -> tl.tensor:
    """Return where entry 0 of a block's list lies, or would lie.

    Args:
        start_ptr: [blocks, segments], the first tile of each compact list, or None.
        number: The block's index in its tier.
        first: The program's first tile, which tells the segment.
        rows: The rows of x.
        block_stride: Those rows padded to whole tiles.
    """
    if start_ptr is None:
        return number * block_stride
    else:
        segment = first // SEGMENT_TILES
        segments = tl.cdiv(rows, SEGMENT_TILES * SIZE)
        first_tile = tl.load(start_ptr + number * segments + segment)
        return (first_tile - segment * SEGMENT_TILES) * SIZE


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
def visits_at(block: Block, entry: tl.tensor) -> tl.tensor:
    """Look up the visits of entries of a compact list. Padding has visit 0."""
    return tl.load(block.visit_ptr + block.start + entry)


@triton.jit
def store_marks(
    mark_ptr: tl.tensor, leaves: tl.tensor, block: Block, row: tl.tensor, blocks_below: tl.tensor
) -> tl.tensor:
    """Mark the blocks below this one that each row reaches, and return the words, [rows, threads].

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
    tl.store(mark_ptr + word_offsets(block, row), word)
    return word


@triton.jit
def load_marks(mark_ptr: tl.tensor, block: Block, row: tl.tensor) -> tl.tensor:
    """Return [rows, columns]: whether the row reaches the block below that leaf of this one."""
    words = tl.load(mark_ptr + word_offsets(block, row)).to(tl.int32)
    slot = leaf_at(tl.arange(0, SIZE))[None, :] % MARKS
    return (by_column(words) & (1 << slot)) != 0


@triton.jit
def by_column(words: tl.tensor) -> tl.tensor:
    """Spread [rows, threads] to [rows, columns]: each column gets the word of its thread."""
    spread = tl.broadcast_to(words[:, None, :, None], [SIZE, SLOTS // 2, THREADS, 2])
    return tl.reshape(spread, [SIZE, SIZE])


@triton.jit
def word_offsets(block: Block, row: tl.tensor) -> tl.tensor:
    """Return [rows, threads]: where a parent's words lie among the marks of the tier below."""
    return _word_index(block.number) * block.stride + row[:, None]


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
    stop_row = tl.minimum(first_row + segment_tiles * SIZE, rows)
    mark_ptr += (block // MARKS).to(tl.int64) * block_stride
    list_ptr += block.to(tl.int64) * block_stride + first_row
    bit = block % MARKS
    length = write_list(list_ptr, mark_ptr, bit, first_row, stop_row, block_stride, SCAN_ROWS)
    tl.store(count_ptr + tl.program_id(0), tl.cdiv(length, SIZE))


@triton.jit
def write_list(
    list_ptr: tl.tensor,
    mark_ptr: tl.tensor,
    bit: tl.tensor,
    first_row: tl.tensor,
    stop_row: tl.tensor,
    block_stride: tl.tensor,
    SCAN_ROWS: tl.constexpr,
) -> tl.tensor:
    """List the rows of a segment whose words have this bit, pad the list, and return its length."""
    length = 0
    for start in range(first_row, stop_row, SCAN_ROWS):
        row, marks = scan_marks(mark_ptr, bit, start, stop_row, block_stride, SCAN_ROWS)
        # Each thread counts its own rows before the scan across threads.
        counts = tl.sum(marks, 1)
        first_entry = length + tl.cumsum(counts, 0) - counts
        entry = first_entry[:, None] + tl.cumsum(marks, 1) - 1
        tl.store(list_ptr + entry, row, marks != 0)
        length += tl.sum(counts)

    padding = length + tl.arange(0, SIZE)
    tl.store(list_ptr + padding, -1, padding < tl.cdiv(length, SIZE) * SIZE)
    return length


@triton.jit
def scan_marks(
    mark_ptr: tl.tensor,
    bit: tl.tensor,
    start: tl.tensor,
    stop_row: tl.tensor,
    block_stride: tl.tensor,
    SCAN_ROWS: tl.constexpr,
) -> tl.tuple:
    """Return SCAN_ROWS rows from `start` on, eight to a thread, and their marks as 1 or 0."""
    row = start + tl.reshape(tl.arange(0, SCAN_ROWS), [SCAN_ROWS // 8, 8])
    word = tl.load(mark_ptr + row, row < block_stride, 0).to(tl.int32)
    return row, tl.where(row < stop_row, (word >> bit) & 1, 0)
