"""A block's loads and stores of tiles, each in the layout of the product that it serves."""

import triton
import triton.language as tl

from ..runtime.jit import rounded
from .bf16x3 import add_product, load_terms, slices, transposed
from .layout import SIZE, shuffled, unshuffled
from .row_lists import rows_at


@triton.jit
def load_columns(
    matrix_ptr: tl.tensor, row: tl.tensor, column: tl.tensor, PACKING: tl.constexpr
) -> tl.tuple:
    pointers = matrix_ptr + row[:, None] * (PACKING.terms * PACKING.width) + column[None, :]
    return load_terms(pointers, PACKING.width, PACKING.terms)


@triton.jit
def load_packed(matrix_ptr: tl.tensor, row: tl.tensor, PACKING: tl.constexpr) -> tl.tuple:
    """A product sums at least 16 columns, so 8 come twice, to meet those of `load_stacked`."""
    return load_columns(
        matrix_ptr, row, tl.arange(0, max(16, PACKING.width)) % PACKING.width, PACKING
    )


@triton.jit
def load_stacked(matrix_ptr: tl.tensor, row: tl.tensor, PACKING: tl.constexpr) -> tl.tuple:
    """The first two terms side by side, as one term of twice the width."""
    column = tl.arange(0, 2 * PACKING.width)
    return (tl.load(matrix_ptr + row[:, None] * (PACKING.terms * PACKING.width) + column[None, :]),)


@triton.jit
def add_outer(
    total: tl.tensor,
    matrix_ptr: tl.tensor,
    row: tl.tensor,
    loaded: tl.tuple,
    factors: tl.tuple,
    PACKING: tl.constexpr,
) -> tl.tensor:
    """total + loaded.T @ factors, for these rows of a packed matrix. A total of twice the width takes them stacked."""
    if total.shape[0] > loaded[0].shape[1]:
        loaded = load_stacked(matrix_ptr, row, PACKING)
    return add_product(total, transposed(loaded), factors, len(loaded), len(factors))


@triton.jit
def folded(total: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    """The sum of its halves, if `add_outer` has used two."""
    return (
        total
        if total.shape[0] == PACKING.width
        else tl.sum(tl.reshape(total, [2, PACKING.width, SIZE]), 0)
    )


@triton.jit
def stored_rows(tile: tl.tensor) -> tl.tensor:
    """A product's warp has 16 rows and a load's or store's has 8, so those take the order that moves nothing."""
    i = tl.arange(0, SIZE)
    return i // 8 % 4 * 16 + i // 32 * 8 + i % 8 + tile * SIZE


@triton.jit
def stored_at(list_ptr: tl.tensor, own: tl.tensor, tile: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """A tile of a block's rows, in that order."""
    return rows_at(list_ptr, own, stored_rows(tile), rows)[0]


@triton.jit
def load_rows(
    matrix_ptr: tl.tensor,
    start: tl.tensor,
    WIDTH: tl.constexpr,
    PIECE: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    """The rows that `stored_rows` names, in a product's layout. Four threads share each PIECE of a row's columns.

    The pieces lie one below another in one load, which compiles much sooner than a load for each.
    """
    PIECES: tl.constexpr = WIDTH // PIECE
    start = tl.reshape(start[None, :] + tl.arange(0, PIECES)[:, None] * STRIDE, [PIECES * SIZE])
    pointers = tl.multiple_of(matrix_ptr + start[:, None], [16, 16]) + tl.arange(0, PIECE)[None, :]
    values = tl.permute(tl.reshape(tl.load(pointers), [PIECES, 2, 4, 8, PIECE]), (2, 1, 3, 0, 4))
    return shuffled(tl.reshape(values, [SIZE, WIDTH]), PIECE)


@triton.jit
def load_operand(matrix_ptr: tl.tensor, row: tl.tensor, PACKING: tl.constexpr) -> tl.tuple:
    """As `load_packed`, but straight into registers, so with the columns in another order."""
    WIDTH: tl.constexpr = PACKING.width
    TERMS: tl.constexpr = PACKING.terms
    start, terms = row * (TERMS * WIDTH), ()
    for rank in tl.static_range(TERMS):
        terms = terms + (load_rows(matrix_ptr + rank * WIDTH, start, WIDTH, min(WIDTH, 32), 32),)
    return terms


@triton.jit
def read_product(matrix_ptr: tl.tensor, tile: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """The way back from `add_rows`: a tile that `product` has stored, in the layout of a product's accumulators."""
    return load_rows(matrix_ptr, stored_rows(tile).to(tl.int64) * stride, SIZE, 16, 16)


@triton.jit
def add_rows(
    target_ptr: tl.tensor, values: tl.tensor, list_ptr: tl.tensor, own: tl.tensor, tile: tl.tensor, rows: tl.tensor,
    PITCH: tl.constexpr, ATOMIC: tl.constexpr, start: tl.tensor = 0,
) -> None:  # fmt: skip
    """Add, or store, a product with shuffled columns straight from its accumulators, 16 columns at a time."""
    row, is_row = rows_at(list_ptr, own, stored_rows(tile), rows)
    values = tl.reshape(unshuffled(values), [4, 2, 8, values.shape[1]])
    pieces = slices(tl.reshape(tl.permute(values, (1, 0, 2, 3)), [SIZE, values.shape[3]]))
    for j in tl.static_range(min(len(pieces), (PITCH + 15) // 16)):
        column = start + 16 * j + tl.arange(0, pieces[j].shape[1])[None, :]
        pointers, mask = (
            target_ptr + row[:, None] * PITCH + column,
            is_row[:, None] & (column < PITCH),
        )
        if (
            column.shape[1] == 8
        ):  # or else a thread would be given four columns, two of them another's
            pointers = tl.multiple_of(pointers, [8, 8])
        if ATOMIC:  # the interpreter misreads a result of tl.split unless it is copied; the compiler drops this
            tl.atomic_add(pointers, pieces[j] * 1.0, mask, sem="relaxed")
        else:
            tl.store(pointers, rounded(pieces[j], target_ptr.dtype.element_ty), mask)


@triton.jit
def add_splits(
    target_ptr: tl.tensor,
    values: tl.tensor,
    number: tl.tensor,
    start: tl.tensor,
    FEATURES: tl.constexpr,
) -> None:
    """Add a product [shuffled features from `start` on, columns] to the splits with these numbers."""
    feature = start + tl.arange(0, values.shape[0])[None, :]
    pointers = target_ptr + number.to(tl.int64)[:, None] * FEATURES + feature
    tl.atomic_add(
        pointers,
        unshuffled(tl.trans(values)),
        (number[:, None] >= 0) & (feature < FEATURES),
        sem="relaxed",
    )
