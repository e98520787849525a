"""What a program of the forward or backward kernel owns, and how it reads and writes matrices.

A program is one warp. It owns a few consecutive rows, one group of trees, and a track for each row.
It moves its pointers to its own rows and trees first, so that a tile's offsets are 32 bits and
mostly constant.
"""

import triton
import triton.language as tl

from ..runtime.jit import rounded

PIPELINE_STAGES = 3
FLOAT64_BYTES = tl.constexpr(8)


@triton.jit
def locate_program(
    rows: tl.tensor,
    trees: tl.tensor,
    group_trees: tl.tensor,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tuple:
    """Find this program's rows and trees. Programs are numbered group by group.

    Returns:
        Its first row, the number of rows from there to the end of x, its first tree, and the
        end of its group's leaves, which are numbered from 0.
    """
    first_tree = tl.program_id(0) // tl.cdiv(rows, ROWS) * group_trees
    first_row = tl.program_id(0) % tl.cdiv(rows, ROWS) * ROWS
    group_stop = tl.minimum(group_trees, trees - first_tree) << DEPTH
    return first_row.to(tl.int64), rows - first_row, first_tree.to(tl.int64), group_stop


@triton.jit
def column_tile(start: tl.tensor, WIDTH: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tuple:
    """Return a tile's columns from `start`, and which are below WIDTH, as [1, columns] each."""
    COLUMNS: tl.constexpr = min(LAYOUT.tile_columns, triton.next_power_of_2(WIDTH))
    column = start + tl.arange(0, COLUMNS)[None, :]
    return column, column < WIDTH


@triton.constexpr_function
def gather_stages(width: int, rows: int) -> int:
    """Return `num_stages` for a loop in which each of a warp's rows gathers a row of weights."""
    # A warp with one row has too few iterations to gain from a pipeline.
    if rows == 1:
        return 1
    # Triton stages rows of an odd width by columns, which makes every bank conflict.
    if width % 2 == 1 and width > 8:
        return 1
    return PIPELINE_STAGES


@triton.jit
def node_rows(
    group_ptr: tl.tensor, node: tl.tensor, WIDTH: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    """Return the address of each node's row in a group's weights, or their gradient, as [rows, 1].

    The plan keeps a group small enough for 32-bit offsets, unless one tree alone is too large.
    Nodes that are int64 stay so.
    """
    OFFSET: tl.constexpr = tl.int64 if WIDTH << DEPTH >= 2**31 else node.dtype
    return group_ptr + node.to(OFFSET)[:, None] * WIDTH


@triton.jit
def accumulate(
    result_ptr: tl.tensor,
    part_ptr: tl.tensor,
    values: tl.tensor,
    mask: tl.tensor,
    is_first: tl.tensor,
    is_final: tl.tensor,
) -> None:
    """Add one leg's values to a sum that only this program writes.

    The sum waits in the program's part between legs. If there are several groups it stays
    there, for `add_parts`. Otherwise the last leg `is_final`, and stores it in the result, so
    that half precision is rounded only once.
    """
    if not is_first:
        values += tl.load(part_ptr, mask, 0)
        # Threads that hold copies of an element must all read it before one writes it.
        tl.debug_barrier()
    if is_final:
        tl.store(result_ptr, rounded(values, result_ptr.dtype.element_ty), mask)
    else:
        tl.store(part_ptr, values, mask)


@triton.jit
def add_atomically(
    base_ptr: tl.tensor,
    offset: tl.tensor,
    values: tl.tensor,
    mask: tl.tensor,
    bound: tl.tensor = None,
) -> None:
    """Add values at `base_ptr + offset`.

    Args:
        bound: For deterministic mode, a bound on the magnitude of each float64 sum. The values are
            then rounded to a grid so coarse that every sum is exact, and so the same in any order.
    """
    pointers = base_ptr + offset
    values = values.to(base_ptr.dtype.element_ty)
    if values.dtype == tl.float64:
        # There are no vector atomics in float64, so a thread with two adjacent elements would split
        # their sector between two instructions. Claiming the least alignment gives each thread one.
        pointers = tl.multiple_of(pointers, [FLOAT64_BYTES] * len(pointers.shape))
    if bound is not None:
        values = (values + 4 * bound) - 4 * bound
    tl.atomic_add(pointers, values, mask, sem="relaxed")
