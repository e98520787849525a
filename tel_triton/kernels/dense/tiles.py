"""Loads and stores of a tile, each in the layout of the tensor-core product that it serves.

A plain load of an operand goes through shared memory. The *direct* loads and stores go straight
between memory and a product's registers. They take their rows in `access_order`, and their columns
`shuffled`, so that no element has to move from one thread to another.
"""

import triton
import triton.language as tl

from ..runtime.jit import rounded
from .bf16x3 import SLICE, load_pieces, slices
from .layout import SIZE, access_order, shuffled, to_access_order, unshuffled


@triton.jit
def load_columns(
    matrix_ptr: tl.tensor, row: tl.tensor, column: tl.tensor, PACKING: tl.constexpr
) -> tl.tuple:
    """Load some rows and columns of a packed matrix, as pieces of [rows, columns]."""
    pointers = matrix_ptr + row[:, None] * (PACKING.pieces * PACKING.width) + column[None, :]
    return load_pieces(pointers, PACKING.width, PACKING.pieces)


@triton.jit
def load_rows(matrix_ptr: tl.tensor, row: tl.tensor, PACKING: tl.constexpr) -> tl.tuple:
    """Load whole rows of a packed matrix, as pieces of [rows, width].

    A product sums over at least 16 columns. So a matrix of width 8 is loaded twice, side by side,
    to be multiplied with one from `load_stacked`.
    """
    column = tl.arange(0, max(16, PACKING.width)) % PACKING.width
    return load_columns(matrix_ptr, row, column, PACKING)


@triton.jit
def load_stacked(matrix_ptr: tl.tensor, row: tl.tensor, PACKING: tl.constexpr) -> tl.tuple:
    """Load the first two pieces of some rows side by side, as one piece of [rows, 2 · width].

    One product then does the work of two that are too narrow for the tensor cores.
    """
    column = tl.arange(0, 2 * PACKING.width)
    pointers = matrix_ptr + row[:, None] * (PACKING.pieces * PACKING.width) + column[None, :]
    return (tl.load(pointers),)


@triton.jit
def load_rows_direct(matrix_ptr: tl.tensor, row: tl.tensor, PACKING: tl.constexpr) -> tl.tuple:
    """Load whole rows of a packed matrix straight into registers, as pieces of [64, width].

    `row` must be in `access_order`. The columns come in another order than from `load_rows`, so
    both operands of a product must be loaded the same way.
    """
    PIECES: tl.constexpr = PACKING.pieces
    WIDTH: tl.constexpr = PACKING.width
    # Each of a row's four threads loads 8 bfloat16 numbers, or 16 bytes, at a time.
    MAX_SPAN: tl.constexpr = 32
    row_start = row * (PIECES * WIDTH)
    pieces = ()
    for rank in tl.static_range(PIECES):
        piece = _load_direct(matrix_ptr + rank * WIDTH, row_start, WIDTH, MAX_SPAN)
        pieces = pieces + (piece,)
    return pieces


@triton.jit
def load_result(matrix_ptr: tl.tensor, tile: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """Load a float32 [64, 64] that was stored `unshuffled`, in the layout of a product's result.

    Args:
        matrix_ptr: The first of the 64 columns, in row 0.
        tile: Which tile of rows to load.
        stride: The distance between rows.
    """
    row_start = access_order(tile).to(tl.int64) * stride
    # Each of a row's four threads loads 4 float32 numbers, or 16 bytes, at a time.
    return _load_direct(matrix_ptr, row_start, SIZE, MAX_SPAN=16)


@triton.jit
def _load_direct(
    matrix_ptr: tl.tensor, row_start: tl.tensor, WIDTH: tl.constexpr, MAX_SPAN: tl.constexpr
) -> tl.tensor:
    """Load [64, WIDTH] in a product's layout. A row's four threads share each span of columns."""
    SPAN: tl.constexpr = min(WIDTH, MAX_SPAN)
    SPANS: tl.constexpr = WIDTH // SPAN
    # The spans lie one below another in a single load, which compiles much sooner than one each.
    span_start = row_start[None, :] + tl.arange(0, SPANS)[:, None] * MAX_SPAN
    span_start = tl.reshape(span_start, [SPANS * SIZE])
    pointers = tl.multiple_of(matrix_ptr + span_start[:, None], [16, 16])
    spans = tl.load(pointers + tl.arange(0, SPAN)[None, :])
    # Undo `access_order`, and put each row's spans side by side.
    values = tl.permute(tl.reshape(spans, [SPANS, 2, 4, 8, SPAN]), (2, 1, 3, 0, 4))
    return shuffled(tl.reshape(values, [SIZE, WIDTH]), SPAN)


@triton.jit
def write_result(
    target_ptr: tl.tensor,
    result: tl.tensor,
    row: tl.tensor,
    is_row: tl.tensor,
    PITCH: tl.constexpr,
    ATOMIC: tl.constexpr,
    first_column: tl.tensor = 0,
) -> None:
    """Store a product's result, or add it, straight from its registers.

    Args:
        target_ptr: [rows, PITCH].
        result: [64, n], with `shuffled` columns. They are written `unshuffled`.
        row: [64], the target's rows, in `access_order`.
        is_row: [64], which of those to write.
        PITCH: The target's width. It is a multiple of 4, so that each thread writes vectors.
        ATOMIC: Whether to add atomically instead of storing.
        first_column: Where the result's columns start in the target.
    """
    # The result is written 16 columns at a time, as far as the target's width.
    spans = slices(to_access_order(unshuffled(result)))
    for i in tl.static_range(min(len(spans), (PITCH + SLICE - 1) // SLICE)):
        column = first_column + 16 * i + tl.arange(0, spans[i].shape[1])[None, :]
        pointers = target_ptr + row[:, None] * PITCH + column
        mask = is_row[:, None] & (column < PITCH)
        if column.shape[1] == 8:
            # A thread holds two of the eight columns. With the true alignment, Triton would give it
            # four, and move the other two from its neighbour.
            pointers = tl.multiple_of(pointers, [8, 8])
        if ATOMIC:
            # The interpreter misreads a result of tl.split unless it is copied. The compiler drops
            # the multiplication.
            tl.atomic_add(pointers, spans[i] * 1.0, mask, sem="relaxed")
        else:
            tl.store(pointers, rounded(spans[i], target_ptr.dtype.element_ty), mask)


@triton.jit
def operand_pointers(
    matrix_ptr: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    columns: tl.tensor,
    PIECES: tl.constexpr,
) -> tl.tensor:
    """Point to a tile's first piece in [rows, PIECES, columns], an operand of a matmul."""
    offset = row[:, None].to(tl.int64) * PIECES * columns + column[None, :]
    return matrix_ptr + offset
