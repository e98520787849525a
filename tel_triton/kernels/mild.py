"""Float32 logits in three products instead of six, where the sizes of the rows and splits allow float16.

A row's size is its largest entry, and a split's is its length. A program is *mild* if its sizes fit float16 once they
are scaled, and no row's size · split's size / gamma passes MOST_GAMMAS. Under a gentle routing, the gradients' error is
then about 5e-5 in the worst case found, where a bias cancels one large feature. Any other program multiplies bfloat16
terms, which suit every scale.
"""

import triton
import triton.language as tl

from .block import SIZE
from .lists import SEGMENT_TILES
from .terms import add_logits, store_terms, transposed
from .tiles import load_operand, load_rows, stored_rows

SIZED_ROWS = tl.constexpr(16)  # that share one entry of the sizes
MOST_GAMMAS = tl.constexpr(64.0)

# Two terms hold a number to 2^-23 of itself, or to 2^-25 / its scale if that is more. Over 64 features, a row's small
# errors add up to 8 times the split's size, and a split's to 64 times the row's. With these scales, either is as if the
# size were larger by LEAST_SIZE.
X_SCALE, SPLIT_SCALE, LEAST_SIZE = tl.constexpr(2.0**7), tl.constexpr(2.0**10), tl.constexpr(2.0**-6)


@triton.jit
def _to_terms(values: tl.tensor) -> tl.tuple:
    high = values.to(tl.float16)
    return high, (values - high.to(tl.float32)).to(tl.float16)


@triton.jit
def _start(row: tl.tensor) -> tl.tensor:
    """A load takes half the columns of each row, so a cache line holds that half of two rows.

    The buffer is [pairs of rows, terms, halves, the two rows, 32 columns].
    """
    return row // 2 * (4 * SIZE) + row % 2 * 32


@triton.jit
def store_mild(mild_ptr: tl.tensor, size_ptr: tl.tensor, row: tl.tensor, x: tl.tensor) -> None:
    """For a program that packs SIZED_ROWS rows."""
    column = tl.arange(0, SIZE)[None, :]
    store_terms(mild_ptr + _start(row)[:, None] + column // 32 * SIZE + column % 32, 2 * SIZE, _to_terms(x * X_SCALE))
    tl.store(size_ptr + tl.program_id(0), tl.max(tl.abs(x)))


@triton.jit
def load_mild(mild_ptr: tl.tensor, row: tl.tensor) -> tl.tuple:
    """As `load_operand` does."""
    return load_rows(mild_ptr, _start(row), SIZE, 32, SIZE), load_rows(mild_ptr + 2 * SIZE, _start(row), SIZE, 32, SIZE)


@triton.jit
def mild_logits(bias: tl.tensor, x: tl.tuple, split: tl.tuple) -> tl.tensor:
    """Times both scales."""
    return add_logits(bias[None, :] * (X_SCALE * SPLIT_SCALE), x, split, 2, 2)


@triton.jit
def try_mild(
    size_ptr: tl.tensor, split_ptr: tl.tensor, list_ptr: tl.tensor, block: tl.tensor, first: tl.tensor,
    rows: tl.tensor, scale: tl.tensor, SPLITS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Whether the program is mild, its splits for `mild_logits`, and the `scale` for whichever logits it gets.

    It reads a segment's worth of sizes, which covers any program's rows. The splits' terms are made here and not
    packed, since a deep layer has many more splits than rows.
    """
    first = first if list_ptr is None else first // SEGMENT_TILES * SEGMENT_TILES
    place = first * (SIZE // SIZED_ROWS) + tl.arange(0, SEGMENT_TILES * SIZE // SIZED_ROWS)
    sizes = tl.load(size_ptr + place, place < tl.cdiv(rows, SIZED_ROWS), 0)
    high, middle, low = load_operand(split_ptr, stored_rows(block), SPLITS)
    split = high.to(tl.float32) + (middle.to(tl.float32) + low.to(tl.float32))
    x_size, split_size = tl.max(sizes) + LEAST_SIZE, tl.sqrt(tl.max(tl.sum(split * split, 1))) + LEAST_SIZE
    fits = tl.maximum(x_size * X_SCALE, split_size * SPLIT_SCALE) <= 2.0**15
    is_mild = fits & (x_size * split_size * scale <= MOST_GAMMAS)
    gain = tl.where(is_mild, scale / (X_SCALE * SPLIT_SCALE), scale)
    return is_mild, transposed(_to_terms(split * SPLIT_SCALE)), gain
