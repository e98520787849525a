"""How a warp computes one logit for each of its rows, when each row is at a different split.

If each thread read its own split, a load would touch 32 cache lines and use little of each. So the
warp is cut into sub-warps. A sub-warp takes its rows in turn, and all its threads read that row's
split together, in whole cache lines. Shuffles then give each thread the logit of its own row.

With R rows to a sub-warp, its thread t stands for its row t % R. For 16 rows in sub-warps of 8:

    thread   0 1 2 3 4 5 6 7 | 8 9 10 11 12 13 14 15 | ...
    row      0 1 2 3 0 1 2 3 | 4 5  6  7  4  5  6  7 | ...

A *tile* here is one load by the whole warp, of shape [R · 32, vector]. Its line 32 j + t is thread
t's part of row j of its sub-warp.
"""

from typing import NamedTuple

import triton
import triton.language as tl

WARP_SIZE = tl.constexpr(32)


class WarpLayout(NamedTuple):
    """How a warp holds its rows. Kernels take it as a compile-time constant.

    Attributes:
        rows: Rows to a warp.
        subwarp_threads: Threads to a sub-warp.
        vector: Elements that a thread reads in one load.
        held_features: Columns of x that stay in registers throughout a walk.
        tile_columns: Columns of y, or of a gradient, that the warp sums at a time.
    """

    rows: int
    subwarp_threads: int
    vector: int
    held_features: int
    tile_columns: int


@triton.jit
def row_of_thread(LAYOUT: tl.constexpr) -> tl.tuple:
    """Return each thread's row in the warp, and whether it is that row's first thread, as [32]."""
    THREADS: tl.constexpr = LAYOUT.subwarp_threads
    SUBWARP_ROWS: tl.constexpr = LAYOUT.rows * THREADS // WARP_SIZE
    thread = tl.arange(0, WARP_SIZE)
    row = thread // THREADS * SUBWARP_ROWS + thread % SUBWARP_ROWS
    is_first = thread % THREADS < SUBWARP_ROWS
    return row, is_first


@triton.jit
def load_rows(
    matrix_ptr: tl.tensor, row: tl.tensor, FEATURES: tl.constexpr, LAYOUT: tl.constexpr
) -> tl.tuple:
    """Load the held columns of some rows of a matrix, each row by a whole sub-warp.

    Args:
        matrix_ptr: [any, FEATURES], contiguous.
        row: [32], the row that each thread asks for.

    Returns:
        The rows' addresses, and a tuple of tiles.
    """
    THREADS: tl.constexpr = LAYOUT.subwarp_threads
    line = tl.arange(0, LAYOUT.rows * THREADS)
    if line.shape[0] > WARP_SIZE:
        # Line 32 j + t is for the row that thread j of t's sub-warp asked for.
        asking_thread = line % WARP_SIZE // THREADS * THREADS + line // WARP_SIZE
        row = tl.gather(row, asking_thread, 0)
    row_ptr = matrix_ptr + row.to(tl.int64)[:, None] * FEATURES
    return row_ptr, _load_tiles(row_ptr, 0, LAYOUT.held_features, LAYOUT)


@triton.jit
def load_splits(
    split_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    split: tl.tensor,
    FEATURES: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tuple:
    """Start to load each thread's split. Return what `load_rows` does, and then the biases."""
    bias = tl.zeros([WARP_SIZE], tl.float32) if bias_ptr is None else tl.load(bias_ptr + split)
    return load_rows(split_ptr, split, FEATURES, LAYOUT) + (bias,)


@triton.jit
def compute_logits(
    x: tl.tuple, splits: tl.tuple, FEATURES: tl.constexpr, LAYOUT: tl.constexpr, SUM: tl.constexpr
) -> tl.tensor:
    """Return each thread's logit, as [32] in the dtype SUM.

    Args:
        x: The rows, from `load_rows`.
        splits: Their splits, from `load_splits`.
    """
    HELD: tl.constexpr = LAYOUT.held_features
    x_row_ptr, x_tiles = x
    split_row_ptr, split_tiles, bias = splits
    sums = _add_products(tl.zeros(split_tiles[0].shape, SUM), x_tiles, split_tiles)

    # Columns that do not fit in registers are read again for each split.
    if HELD < FEATURES:
        TAIL: tl.constexpr = FEATURES % HELD
        TAIL_START: tl.constexpr = FEATURES - TAIL
        for start in range(HELD, TAIL_START, HELD):
            more_x = _load_tiles(x_row_ptr, start, HELD, LAYOUT)
            more_split = _load_tiles(split_row_ptr, start, HELD, LAYOUT)
            sums = _add_products(sums, more_x, more_split)
        sums = _add_products(
            sums,
            _load_tiles(x_row_ptr, TAIL_START, TAIL, LAYOUT),
            _load_tiles(split_row_ptr, TAIL_START, TAIL, LAYOUT),
        )

    thread_sums = tl.reshape(tl.sum(sums, 1), [sums.shape[0] // WARP_SIZE, WARP_SIZE])
    return _reduce_scatter(thread_sums, 1, LAYOUT.subwarp_threads) + bias.to(SUM)


@triton.jit
def _load_tiles(
    row_ptr: tl.tensor, start: tl.tensor, WIDTH: tl.constexpr, LAYOUT: tl.constexpr
) -> tl.tuple:
    """Load WIDTH columns from `start`. As a tuple, all the tiles are loaded before any is used."""
    THREADS: tl.constexpr = LAYOUT.subwarp_threads
    TILE_WIDTH: tl.constexpr = THREADS * LAYOUT.vector
    thread_column = tl.arange(0, row_ptr.shape[0]) % THREADS * LAYOUT.vector
    column = thread_column[:, None] + tl.arange(0, LAYOUT.vector)[None, :]
    tiles = ()
    for offset in tl.static_range(0, WIDTH, TILE_WIDTH):
        if offset + TILE_WIDTH <= WIDTH:
            tile = tl.load(row_ptr + start + offset + column)
        else:
            tile = tl.load(row_ptr + start + offset + column, offset + column < WIDTH, 0)
        tiles = tiles + (tile,)
    return tiles


@triton.jit
def _add_products(sums: tl.tensor, x_tiles: tl.tuple, split_tiles: tl.tuple) -> tl.tensor:
    """Add the tiles' elementwise products to the sums.

    Every product is an explicit fma. The compiler could fuse a plain product into the sum across
    threads, which would then round differently in each of the threads that stand for a row. At the
    band's edge, they would take different paths.
    """
    for i in tl.static_range(len(x_tiles)):
        sums = tl.fma(x_tiles[i].to(sums.dtype), split_tiles[i].to(sums.dtype), sums)
    return sums


@triton.jit
def _reduce_scatter(sums: tl.tensor, BIT: tl.constexpr, THREADS: tl.constexpr) -> tl.tensor:
    """Sum [R, 32] over each sub-warp's THREADS threads, so that thread t gets the total t % R.

    This is a butterfly, with one exchange for each BIT of a thread's index, from 1 up. While it has
    several sums, a thread keeps half of them and gives its partner the other half.
    """
    thread = tl.arange(0, WARP_SIZE)[None, :]
    if BIT == THREADS:
        return tl.reshape(sums, [WARP_SIZE])
    else:
        if sums.shape[0] > 1:
            pairs = tl.reshape(sums, [sums.shape[0] // 2, 2, WARP_SIZE])
            even, odd = tl.split(tl.permute(pairs, (0, 2, 1)))
            keeps_odd = (thread & BIT) != 0
            kept = tl.where(keeps_odd, odd, even)
            given = tl.where(keeps_odd, even, odd)
        else:
            kept = sums
            given = sums
        received = tl.gather(given, tl.broadcast_to(thread ^ BIT, given.shape), 1)
        return _reduce_scatter(kept + received, 2 * BIT, THREADS)
