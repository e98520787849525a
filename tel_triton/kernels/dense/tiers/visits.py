"""Compact lists: buffers with an entry for each block that a row reaches, and for no other.

A deep tree has hundreds of blocks in its last tier, and a row reaches few of them. Each that it
reaches is a *visit*. A compact plan numbers the visits, and indexes the last tier's roots, values
and parts of y by that number. Only the marks still grow as blocks × rows.

A parent's tile takes its numbers from a counter. It deals them out row by row, and within a row
from left to right. Beside each word of marks it stores the number of that word's first visit.
With words of 4 marks, and a counter that stood at 20:

    marks, by row      first visits        the list of block 1
    0110 0000          20  22              rows      0   2
    0000 1001          22  22              visits    20  24
    0100 0000          24  25

The tiles reach the counter in any order, but no result depends on the numbers.

There is room for only so many visits. If the trees are softer than that, `list_visits` swaps the
two gates, and so gives way to the sparse algorithm before anything reads a visit.
"""

import triton
import triton.language as tl
from torch import Tensor

from ...common.bitmasks import MARKS, count_bits
from ...common.sums import Target, write
from ...runtime.jit import (
    VOTES,
    cdiv,
    jit_kernel,
    power_of_2,
    should_skip,
    wait_for_previous_kernel,
)
from ...runtime.replay import launch
from ..layout import SIZE, THREADS, leaf_at
from .row_lists import (
    SEGMENT_TILES,
    Block,
    by_column,
    scan_marks,
    word_offsets,
    write_list,
)

# The two counters: the visits so far, and the tiles of all lists.
VISITS = tl.constexpr(0)
LIST_TILES = tl.constexpr(1)

# What a warp of `sum_visits` loads at a time, and the most columns that it takes.
SUM_ELEMENTS = 512
SUM_COLUMNS = 64


# Before the top tier.


@triton.jit
def reset_counters(counter_ptr: tl.tensor, is_skipped: tl.tensor) -> None:
    """Zero both counters, or make them negative if the dense algorithm's gate is shut.

    That may write to the sparse algorithm's part of the tape, which is filled only afterwards.
    """
    tl.store(counter_ptr + tl.arange(0, 2), tl.where(is_skipped, -1, 0), tl.program_id(0) == 0)


# In a parent.


@triton.jit
def store_visit_roots(
    child_root_ptr: tl.tensor,
    first_visit_ptr: tl.tensor,
    counter_ptr: tl.tensor,
    probability: tl.tensor,
    marks: tl.tensor,
    block: Block,
    row: tl.tensor,
    max_visits: tl.tensor,
) -> None:
    """Number a tile's visits to the tier below, and store the root of each.

    Args:
        child_root_ptr: The roots, [max_visits].
        first_visit_ptr: The first visit of each word of marks.
        counter_ptr: The counters.
        probability: [rows, columns], the probabilities of this block's leaves.
        marks: [rows, threads], the words of marks for those leaves.
        block: This block.
        row: [rows].
        max_visits: How many visits there is room for. Later ones are counted, but not stored.
    """
    counts = tl.reshape(count_bits(marks), [SIZE * THREADS])
    tile_first = tl.atomic_add(counter_ptr + VISITS, tl.sum(counts), sem="relaxed")
    first = tl.reshape(tile_first + tl.cumsum(counts, 0) - counts, [SIZE, THREADS])
    tl.store(first_visit_ptr + word_offsets(block, row), first)

    fitting_marks = tl.where(first + count_bits(marks) <= max_visits, marks, 0)
    visit, is_visit = _visits_by_column(fitting_marks, first)
    tl.store(child_root_ptr + visit, probability, is_visit)


@triton.jit
def load_visit_values(
    child_value_ptr: tl.tensor,
    first_visit_ptr: tl.tensor,
    mark_ptr: tl.tensor,
    block: Block,
    row: tl.tensor,
) -> tl.tensor:
    """Load the values of a parent's leaves, [rows, columns]. Those not reached have 0."""
    marks = tl.load(mark_ptr + word_offsets(block, row)).to(tl.int32)
    first = tl.load(first_visit_ptr + word_offsets(block, row))
    visit, is_visit = _visits_by_column(marks, first)
    return tl.load(child_value_ptr + visit, is_visit, 0)


@triton.jit
def _visits_by_column(marks: tl.tensor, first: tl.tensor) -> tl.tuple:
    """From words of [rows, threads]: each leaf's visit, and whether there is one."""
    slot = leaf_at(tl.arange(0, SIZE))[None, :] % MARKS
    words = by_column(marks)
    return _visit_of(words, by_column(first), slot), (words & (1 << slot)) != 0


@triton.jit
def _visit_of(word: tl.tensor, first: tl.tensor, bit: tl.tensor) -> tl.tensor:
    """The visit that one bit of a word of marks stands for."""
    return first + count_bits(word & ((1 << bit) - 1))


# Between the parents and the last tier.


@jit_kernel
def list_visits(
    # The dense algorithm's gate and the sparse one's, which are swapped on an overflow.
    gate_ptr: tl.tensor,
    other_gate_ptr: tl.tensor,
    # The inputs, each [blocks / 16, block_stride].
    mark_ptr: tl.tensor,
    first_visit_ptr: tl.tensor,
    counter_ptr: tl.tensor,
    # The row of each entry of the lists, and its visit. There is room for every visit, and for a
    # tile of padding in each list.
    list_ptr: tl.tensor,
    visit_ptr: tl.tensor,
    # For each block and segment, how many tiles its list has, and the first of them.
    count_ptr: tl.tensor,
    start_ptr: tl.tensor,
    # The rows of x, and those padded to whole tiles.
    rows: tl.tensor,
    block_stride: tl.tensor,
    # How many visits there is room for.
    max_visits: tl.tensor,
    # How many rows to scan at a time.
    SCAN_ROWS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """As `list_rows`, but a program first counts its rows, and takes just the room for those."""
    wait_for_previous_kernel(OVERLAPS)
    # The first program may change the gate, so the counter tells whether it is shut.
    visits = tl.load(counter_ptr + VISITS)
    if (visits > max_visits) & (tl.program_id(0) == 0):
        votes = tl.load(gate_ptr + tl.arange(0, VOTES))
        # Each warp holds a copy, and must have read it before the gate changes.
        tl.debug_barrier()
        tl.store(other_gate_ptr + tl.arange(0, VOTES), votes)
        tl.store(gate_ptr + tl.arange(0, VOTES), -votes)
    if (visits < 0) | (visits > max_visits):
        return

    SEGMENT_ROWS: tl.constexpr = SEGMENT_TILES * SIZE
    segments = tl.cdiv(rows, SEGMENT_ROWS)
    block = tl.program_id(0) // segments
    first_row = tl.program_id(0) % segments * SEGMENT_ROWS
    stop_row = tl.minimum(first_row + SEGMENT_ROWS, rows)
    word_start = (block // MARKS).to(tl.int64) * block_stride
    mark_ptr += word_start
    bit = block % MARKS

    length = 0
    for start in range(first_row, stop_row, SCAN_ROWS):
        _, marks = scan_marks(mark_ptr, bit, start, stop_row, block_stride, SCAN_ROWS)
        length += tl.sum(marks)
    tiles = tl.cdiv(length, SIZE)
    tl.store(count_ptr + tl.program_id(0), tiles)
    if tiles == 0:
        return
    first_tile = tl.atomic_add(counter_ptr + LIST_TILES, tiles, sem="relaxed")
    tl.store(start_ptr + tl.program_id(0), first_tile)
    list_ptr += first_tile * SIZE
    visit_ptr += first_tile * SIZE
    write_list(list_ptr, mark_ptr, bit, first_row, stop_row, block_stride, SCAN_ROWS)

    # The list is far shorter than the segment, so the visits are looked up from it.
    tl.debug_barrier()
    for tile in range(tiles):
        entry = tile * SIZE + tl.arange(0, SIZE)
        row = tl.load(list_ptr + entry, entry < length, 0)
        word = tl.load(mark_ptr + row).to(tl.int32)
        first = tl.load(first_visit_ptr + word_start + row)
        tl.store(visit_ptr + entry, tl.where(entry < length, _visit_of(word, first, bit), 0))


# After the last tier.


def add_visits(
    gate: Tensor | None,
    parts: Tensor,
    marks: Tensor,
    first_visits: Tensor,
    groups: int,
    target: Target,
) -> None:
    """Add up the visits' parts of y in a fixed order, and write the totals to a target.

    Args:
        gate: The probe's gate.
        parts: [visits, pitch].
        marks: The last tier's marks, [parents, words, padded rows].
        first_visits: The first visit of each such word.
        groups: How many groups the target has. Each takes as many parents.
        target: Where the totals go.
    """
    parents, _, padded_rows = marks.shape
    pitch = parts.shape[1]
    columns = min(SUM_COLUMNS, power_of_2(pitch))
    launch(
        sum_visits,
        groups * len(target.matrix) * cdiv(pitch, columns),
        gate_ptr=gate,
        part_ptr=parts,
        mark_ptr=marks,
        first_visit_ptr=first_visits,
        group_parents=parents // groups,
        block_stride=padded_rows,
        **target.arguments,
        PITCH=pitch,
        PARENTS=SUM_ELEMENTS // columns,
        COLUMNS=columns,
        num_warps=1,
    )


@jit_kernel
def sum_visits(
    gate_ptr: tl.tensor,
    # The inputs of `add_visits`.
    part_ptr: tl.tensor,
    mark_ptr: tl.tensor,
    first_visit_ptr: tl.tensor,
    # The parents in each group.
    group_parents: tl.tensor,
    # The rows padded to whole tiles.
    block_stride: tl.tensor,
    # The target, from `Target.arguments`.
    out_ptr: tl.tensor,
    map_ptr: tl.tensor,
    out_rows: tl.tensor,
    out_columns: tl.tensor,
    pitch: tl.tensor,
    width: tl.tensor,
    adds: tl.tensor,
    UNIT: tl.constexpr,
    # The width of a part.
    PITCH: tl.constexpr,
    # A program loads [PARENTS, COLUMNS] at a time.
    PARENTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Sum the parts of a row's visits. A program owns some columns of one row of one group."""
    wait_for_previous_kernel(OVERLAPS)
    if should_skip(gate_ptr):
        return
    COLUMN_TILES: tl.constexpr = (PITCH + COLUMNS - 1) // COLUMNS
    column = tl.program_id(0) % COLUMN_TILES * COLUMNS + tl.arange(0, COLUMNS)
    row = tl.program_id(0) // COLUMN_TILES % out_rows
    group = tl.program_id(0) // COLUMN_TILES // out_rows

    total = tl.zeros([PARENTS, COLUMNS], tl.float32)
    for start in range(0, group_parents, PARENTS):
        # A row's visits below one parent are consecutive, from its first word's to its last's.
        parent = start + tl.arange(0, PARENTS)[:, None]
        is_parent = parent < group_parents
        first_word = (group * group_parents + parent) * THREADS * block_stride + row
        last_word = first_word + (THREADS - 1) * block_stride
        first = tl.load(first_visit_ptr + first_word, is_parent, 0)
        last_marks = tl.load(mark_ptr + last_word, is_parent, 0).to(tl.int32)
        stop = tl.load(first_visit_ptr + last_word, is_parent, 0) + count_bits(last_marks)
        for step in tl.range(0, tl.max(stop - first), loop_unroll_factor=2):
            visit = first + step
            mask = (visit < stop) & (column < PITCH)
            total += tl.load(part_ptr + visit * PITCH + column, mask, 0)
    write(
        tl.sum(total, 0, keep_dims=True),
        group,
        row + tl.arange(0, 1),
        out_rows,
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
