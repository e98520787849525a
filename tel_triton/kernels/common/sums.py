"""Where results end up: partial sums added in a fixed order, and gradients zeroed or rounded in one launch."""

from collections.abc import Sequence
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
from .bitmasks import MARKS, first_bits, is_touched

COPY_CHUNK = tl.constexpr(4096)

Four = Sequence[Tensor | None]


class Target(NamedTuple):
    """A matrix for a kernel's result, which may come in groups of `width` columns."""

    matrix: Tensor  # its rows may be any distance apart
    width: int
    adds: bool  # or else the result replaces what is there
    unit: int  # a size that divides the width and the rows' pitch, whatever the number of trees
    row_map: Tensor | None = (
        None  # the matrix's row, or -1, for each row of each group; without it, groups lie abreast
    )
    has_blocks: bool = (
        False  # its columns are those of blocks: usually many, and stored `unshuffled`
    )

    @property
    def arguments(self) -> dict[str, Any]:
        rows, columns = self.matrix.shape
        return {
            "out_ptr": self.matrix, "map_ptr": self.row_map, "out_rows": rows, "out_columns": columns,
            "pitch": self.matrix.stride(0), "width": self.width, "adds": int(self.adds), "UNIT": gcd(self.unit, 16),
        }  # fmt: skip


@triton.jit
def write(
    values: tl.tensor, group: tl.tensor, row: tl.tensor, rows: tl.tensor, column: tl.tensor,
    out_ptr: tl.tensor, map_ptr: tl.tensor, out_rows: tl.tensor, out_columns: tl.tensor, pitch: tl.tensor,
    width: tl.tensor, adds: tl.tensor, UNIT: tl.constexpr,
) -> None:  # fmt: skip
    """Put a tile of one group, which has `rows` rows, in a `Target`. No other program may write the same place."""
    # Rounding these down changes nothing, but shows the compiler that it may use vectors.
    pitch, width, out_columns = (
        pitch // UNIT * UNIT,
        width // UNIT * UNIT,
        out_columns // UNIT * UNIT,
    )
    is_column = column < width
    if map_ptr is None:
        is_row, column = row < out_rows, group * width + column
    else:
        row = tl.load(map_ptr + group * rows + row, row < rows, -1)
        is_row = row >= 0
    pointers = out_ptr + row[:, None].to(tl.int64) * pitch + column[None, :]
    mask = is_row[:, None] & (is_column & (column < out_columns))[None, :]
    if adds != 0:
        values += tl.load(pointers, mask).to(values.dtype)
        tl.debug_barrier()  # threads that hold copies of an element must all read it before one writes it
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
    """Add up parts [count, rows, width], each `group_parts` of them, or else all, into a group of the target.

    The parts are numbered from `first`. With `marks`, only the rows that are marked hold anything. A program
    takes at least `least_rows`.
    """
    count, rows, width = parts.shape
    group_parts = group_parts or first + count
    groups, columns = (
        cdiv(first + count, group_parts) - first // group_parts,
        min(64, power_of_2(width)),
    )
    tile_rows, vector = (
        max(least_rows, (128 if marks is None else 32) // columns),
        max(4, 16 // parts.itemsize),
    )
    launch(
        sum_parts, groups * cdiv(rows, tile_rows) * cdiv(width, columns),
        gate, parts, marks, first, first + count, group_parts, rows, width,
        0 if marks is None else marks.stride(1), **target.arguments,
        PARTS=(256 if marks is None else 128) * vector // (tile_rows * columns), ROWS=tile_rows, COLUMNS=columns,
        VECTOR=gcd(width, vector), **with_registers(128),
    )  # fmt: skip


@jit_kernel
def sum_parts(
    gate_ptr: tl.tensor, part_ptr: tl.tensor, mark_ptr: tl.tensor,
    first: tl.tensor, stop: tl.tensor, group_parts: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    mark_stride: tl.tensor, out_ptr: tl.tensor, map_ptr: tl.tensor, out_rows: tl.tensor, out_columns: tl.tensor,
    pitch: tl.tensor, width: tl.tensor, adds: tl.tensor, UNIT: tl.constexpr,
    PARTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, VECTOR: tl.constexpr, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns a tile of one group, and reads PARTS parts at a time, or as many words' worth."""
    wait_for_previous_kernel(OVERLAPS)
    if should_skip(gate_ptr):
        return
    columns, across, down = (
        columns // VECTOR * VECTOR,
        tl.cdiv(columns, COLUMNS),
        tl.cdiv(rows, ROWS),
    )
    group = first // group_parts + tl.program_id(0) // (across * down)
    row = tl.program_id(0) // across % down * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    RUN: tl.constexpr = 1 if mark_ptr is None else MARKS
    own_first, stop = (
        tl.maximum(first, group * group_parts),
        tl.minimum(stop, (group + 1) * group_parts),
    )
    SUM: tl.constexpr = tl.float64 if part_ptr.dtype.element_ty == tl.float64 else tl.float32
    own_row, total = row[None, :, None], tl.zeros([PARTS, ROWS, COLUMNS], SUM)
    for start in tl.range(
        own_first // RUN * RUN, stop, PARTS * RUN, loop_unroll_factor=2 if RUN == 1 else 1
    ):
        part = (start + tl.arange(0, PARTS) * RUN)[:, None, None]
        is_held = (part < stop) & (own_row < (out_rows if map_ptr is None else rows))
        if mark_ptr is None:
            word = is_held.to(tl.int32)
        else:
            word = tl.load(
                mark_ptr + (part // MARKS).to(tl.int64) * mark_stride + own_row, is_held, 0
            ).to(tl.int32)
            word &= first_bits(stop - part) & ~first_bits(own_first - part)
        pointers = part_ptr + ((part - first) * rows + own_row) * columns + column[None, None, :]
        for i in tl.static_range(RUN):
            total += tl.load(
                pointers + i * rows * columns, ((word & 1 << i) != 0) & (column < columns), 0
            ).to(SUM)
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


def copy_all(
    gate: Tensor | None, targets: Four, sources: Four = (None,) * 4, flags: Four = (None,) * 4
) -> None:
    """Fill each of four contiguous targets that is not None from its source, or with zeros.

    With flags, a source counts as zero where it is not touched, and a target with no source is left alone there.
    """
    sizes = [0 if target is None else target.numel() for target in targets]
    if programs := sum(cdiv(size, COPY_CHUNK.value) for size in sizes):
        launch(copy_four, programs, gate, tuple(targets), tuple(sources), tuple(flags), *sizes)


@jit_kernel
def copy_four(
    gate_ptr: tl.tensor, targets_ptr: tl.tuple, sources_ptr: tl.tuple, flags_ptr: tl.tuple,
    first: tl.tensor, second: tl.tensor, third: tl.tensor, fourth: tl.tensor, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns a chunk of one target, of the four sizes given."""
    wait_for_previous_kernel(OVERLAPS)
    if should_skip(gate_ptr):
        return
    start, sizes = tl.program_id(0).to(tl.int64) * COPY_CHUNK, (first, second, third, fourth)
    for i in tl.static_range(4):
        if targets_ptr[i] is not None:
            place = start + tl.arange(0, COPY_CHUNK)
            if (start >= 0) & (
                start + COPY_CHUNK <= sizes[i]
            ):  # a mask that varies would rule out vectors
                _copy(
                    targets_ptr[i],
                    sources_ptr[i],
                    flags_ptr[i],
                    place,
                    tl.full([COPY_CHUNK], True, tl.int1),
                )
            elif (start >= 0) & (start < sizes[i]):
                _copy(targets_ptr[i], sources_ptr[i], flags_ptr[i], place, place < sizes[i])
            start -= tl.cdiv(sizes[i], COPY_CHUNK) * COPY_CHUNK


@triton.jit
def _copy(
    target_ptr: tl.tensor,
    source_ptr: tl.tensor,
    flag_ptr: tl.tensor,
    place: tl.tensor,
    mask: tl.tensor,
) -> None:
    is_sum = mask if flag_ptr is None else mask & is_touched(flag_ptr, place, mask)
    if source_ptr is None:
        tl.store(target_ptr + place, 0, is_sum)
    else:
        values = tl.load(source_ptr + place, is_sum, 0)
        tl.store(target_ptr + place, rounded(values, target_ptr.dtype.element_ty), mask)
