"""Writing a kernel's result to a matrix, and adding partial sums into one in a fixed order.

Where several programs contribute to one element, each stores its own *part*, and `add_parts` adds
those up. Unlike atomics, that gives the same bits every time, and rounds half precision only once.
"""

from math import gcd
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..runtime.jit import (
    cdiv,
    jit_kernel,
    power_of_2,
    rounded,
    should_skip,
    wait_for_previous_kernel,
    with_registers,
)
from ..runtime.replay import launch
from .bitmasks import MARKS, first_bits

MAX_TILE_COLUMNS = 64
# The widest load of one thread.
VECTOR_BYTES = 16


class Target(NamedTuple):
    """A matrix that takes a kernel's result. The result may come in groups of `width` columns.

    Attributes:
        matrix: [rows, columns]. Its rows may be any distance apart.
        width: The columns in one group of the result.
        adds: Whether the result is added to the matrix. If not, it replaces what is there.
        unit: A size that divides the width and the rows' stride, whatever the number of trees.
        row_map: For each row of each group, its row in the matrix, or -1 to drop it. Without a
            map, the groups lie side by side.
        has_blocks: Whether the columns are those of the dense algorithm's blocks. There are then
            usually many, and a product stores them in the order that the blocks' kernels read.
    """

    matrix: Tensor
    width: int
    adds: bool
    unit: int
    row_map: Tensor | None = None
    has_blocks: bool = False

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments that a kernel takes for this target, and passes on to `write`."""
        rows, columns = self.matrix.shape
        return {
            "out_ptr": self.matrix,
            "map_ptr": self.row_map,
            "out_rows": rows,
            "out_columns": columns,
            "pitch": self.matrix.stride(0),
            "width": self.width,
            "adds": int(self.adds),
            "UNIT": gcd(self.unit, 16),
        }


@triton.jit
def write(
    # A tile of the result, [len(row), len(column)], and where it is in a group of `rows` rows.
    values: tl.tensor,
    group: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    column: tl.tensor,
    # The target, from `Target.arguments`. `pitch` is the stride of its rows.
    out_ptr: tl.tensor,
    map_ptr: tl.tensor,
    out_rows: tl.tensor,
    out_columns: tl.tensor,
    pitch: tl.tensor,
    width: tl.tensor,
    adds: tl.tensor,
    UNIT: tl.constexpr,
) -> None:
    """Put a tile of a result in a `Target`. No other program may write the same elements."""
    # Rounding these down changes nothing, but shows the compiler that it may use vectors.
    pitch = pitch // UNIT * UNIT
    width = width // UNIT * UNIT
    out_columns = out_columns // UNIT * UNIT

    is_column = column < width
    if map_ptr is None:
        is_row = row < out_rows
        column = group * width + column
    else:
        row = tl.load(map_ptr + group * rows + row, row < rows, -1)
        is_row = row >= 0
    pointers = out_ptr + row[:, None].to(tl.int64) * pitch + column[None, :]
    mask = is_row[:, None] & (is_column & (column < out_columns))[None, :]

    if adds != 0:
        values += tl.load(pointers, mask).to(values.dtype)
        # Threads that hold copies of an element must all read it before one writes it.
        tl.debug_barrier()
    tl.store(pointers, rounded(values, out_ptr.dtype.element_ty), mask)


def add_parts(
    gate: Tensor | None,
    parts: Tensor,
    target: Target,
    first: int = 0,
    group_parts: int = 0,
    marks: Tensor | None = None,
    least_rows: int = 8,
) -> None:
    """Add up partial sums in a fixed order, and write the totals to a target.

    Args:
        gate: The probe's votes, or None to run in any case.
        parts: [count, rows, width], contiguous.
        target: Where the totals go.
        first: The number of parts[0], if `parts` is a slice of a longer sequence.
        group_parts: How many parts make one group of the target. Part i belongs to the group
            i // group_parts. With 0, they all make one group.
        marks: Which rows of each part hold anything, as in `bitmasks.py`. Its last two axes are
            words and rows. With None, all rows do.
        least_rows: The fewest rows that a program takes.
    """
    count, rows, width = parts.shape
    stop = first + count
    group_parts = group_parts or stop
    groups = cdiv(stop, group_parts) - first // group_parts

    # A program's tile of the target, and the vectors that it loads at once. With marks both are
    # smaller, since each load is unrolled over the parts of a word.
    if marks is None:
        tile_elements = 128
        vectors = 256
        mark_stride = 0
    else:
        tile_elements = 32
        vectors = 128
        mark_stride = marks.stride(1)
    tile_columns = min(MAX_TILE_COLUMNS, power_of_2(width))
    tile_rows = max(least_rows, tile_elements // tile_columns)
    vector = max(4, VECTOR_BYTES // parts.itemsize)

    launch(
        sum_parts,
        groups * cdiv(rows, tile_rows) * cdiv(width, tile_columns),
        gate_ptr=gate,
        part_ptr=parts,
        mark_ptr=marks,
        first=first,
        stop=stop,
        group_parts=group_parts,
        rows=rows,
        columns=width,
        mark_stride=mark_stride,
        **target.arguments,
        PARTS=vectors * vector // (tile_rows * tile_columns),
        ROWS=tile_rows,
        COLUMNS=tile_columns,
        VECTOR=gcd(width, vector),
        **with_registers(128),
    )


@jit_kernel
def sum_parts(
    # The probe's votes, or None to run in any case.
    gate_ptr: tl.tensor,
    # The parts, [stop - first, rows, columns], and their marks or None. See `add_parts`.
    part_ptr: tl.tensor,
    mark_ptr: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    group_parts: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    mark_stride: tl.tensor,
    # The target, from `Target.arguments`.
    out_ptr: tl.tensor,
    map_ptr: tl.tensor,
    out_rows: tl.tensor,
    out_columns: tl.tensor,
    pitch: tl.tensor,
    width: tl.tensor,
    adds: tl.tensor,
    UNIT: tl.constexpr,
    # A program loads [PARTS, ROWS, COLUMNS] at a time. VECTOR divides `columns`.
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
    # Whether the launch may overlap the previous kernel.
    OVERLAPS: tl.constexpr,
) -> None:
    """Sum the parts of each group. A program owns a [ROWS, COLUMNS] tile of one group."""
    wait_for_previous_kernel(OVERLAPS)
    if should_skip(gate_ptr):
        return
    SUM: tl.constexpr = tl.float64 if part_ptr.dtype.element_ty == tl.float64 else tl.float32
    # Parts are read in runs that share a word of marks. Without marks, a run is one part.
    RUN: tl.constexpr = 1 if mark_ptr is None else MARKS
    UNROLL: tl.constexpr = 2 if mark_ptr is None else 1

    # Rounding this down changes nothing, but shows the compiler that it may use vectors.
    part_pitch = columns // VECTOR * VECTOR
    column_tiles = tl.cdiv(columns, COLUMNS)
    row_tiles = tl.cdiv(rows, ROWS)
    group = first // group_parts + tl.program_id(0) // (column_tiles * row_tiles)
    row = tl.program_id(0) // column_tiles % row_tiles * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(0) % column_tiles * COLUMNS + tl.arange(0, COLUMNS)
    group_first = tl.maximum(first, group * group_parts)
    group_stop = tl.minimum(stop, (group + 1) * group_parts)

    tile_row = row[None, :, None]
    total = tl.zeros([PARTS, ROWS, COLUMNS], SUM)
    aligned_first = group_first // RUN * RUN
    for start in tl.range(aligned_first, group_stop, PARTS * RUN, loop_unroll_factor=UNROLL):
        # The first part of each run, and a word that says which of the run's parts to read.
        part = (start + tl.arange(0, PARTS) * RUN)[:, None, None]
        in_range = (part < group_stop) & (tile_row < (out_rows if map_ptr is None else rows))
        if mark_ptr is None:
            word = in_range.to(tl.int32)
        else:
            word_ptr = mark_ptr + (part // MARKS).to(tl.int64) * mark_stride + tile_row
            word = tl.load(word_ptr, in_range, 0).to(tl.int32)
            # A word may straddle either end of the group.
            word &= first_bits(group_stop - part) & ~first_bits(group_first - part)

        run_ptr = part_ptr + ((part - first) * rows + tile_row) * part_pitch + column[None, None, :]
        for i in tl.static_range(RUN):
            pointers = run_ptr + i * rows * part_pitch
            mask = ((word & (1 << i)) != 0) & (column < part_pitch)
            total += tl.load(pointers, mask, 0).to(SUM)
    write(
        tl.sum(total, 0),
        group,
        row,
        rows,
        column,
        out_ptr,
        map_ptr,
        out_rows,
        out_columns,
        pitch,
        width,
        adds,
        UNIT,
    )
