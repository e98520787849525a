"""Lists of the rows that reach each block of the last tier, and a program's share of them.

Rows are listed a segment at a time, so that a long batch has many programs to list it. With segments of 8 rows and
tiles of 2, a block that the rows 1, 4, 6 and 9 reach has the list [1 4 6 -1 . . . . | 9 -1 . .] and the counts [2, 1].
"""

import triton
import triton.language as tl

from .block import SIZE
from .launch import is_shut, launchable

SEGMENT_TILES = tl.constexpr(128)
CHUNK = tl.constexpr(2048)


@launchable
def list_rows(
    gate_ptr: tl.tensor, root_ptr: tl.tensor, list_ptr: tl.tensor, count_ptr: tl.tensor,
    rows: tl.tensor, block_stride: tl.tensor,
) -> None:  # fmt: skip
    """A program lists one segment of one block. Roots and lists are [blocks, rows], and counts [blocks, segments]."""
    if is_shut(gate_ptr):
        return
    segments = tl.cdiv(rows, SEGMENT_TILES * SIZE)
    own, first = (tl.program_id(0) // segments).to(tl.int64) * block_stride, tl.program_id(0) % segments
    first *= SEGMENT_TILES * SIZE
    end = first
    for start in range(first, tl.minimum(first + SEGMENT_TILES * SIZE, rows), CHUNK):
        row = start + tl.arange(0, CHUNK)
        is_reached = (~(tl.load(root_ptr + own + row, row < block_stride, 0) == 0) & (row < rows)).to(tl.int32)
        tl.store(list_ptr + own + end + tl.cumsum(is_reached, 0) - 1, row, is_reached != 0)
        end += tl.sum(is_reached)
    rest = end + tl.arange(0, SIZE)
    tl.store(list_ptr + own + rest, -1, rest < tl.cdiv(end, SIZE) * SIZE)
    tl.store(count_ptr + tl.program_id(0), tl.cdiv(end - first, SIZE))


@triton.jit
def own_tiles(
    count_ptr: tl.tensor, first_block: tl.tensor, blocks: tl.tensor, rows: tl.tensor, step: tl.tensor
) -> tl.tuple:
    """This program's block and its tiles [first, stop). With lists, `step` must divide a segment."""
    block, first = (first_block + tl.program_id(0) % blocks).to(tl.int64), tl.program_id(0) // blocks * step
    stop = tl.cdiv(rows, SIZE)
    if count_ptr is not None:
        segment = first // SEGMENT_TILES
        stop = segment * SEGMENT_TILES + tl.load(count_ptr + block * tl.cdiv(stop, SEGMENT_TILES) + segment)
    return block, first, tl.minimum(first + step, stop)


@triton.jit
def rows_at(list_ptr: tl.tensor, own: tl.tensor, place: tl.tensor, rows: tl.tensor) -> tl.tuple:
    """The rows at these places of a block's list, and whether each is one. The others are safe to read."""
    if list_ptr is None:
        return place, place < rows
    else:
        row = tl.load(list_ptr + own + place)
        return tl.maximum(row, 0), row >= 0
