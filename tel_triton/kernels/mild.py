"""Float32 logits in three products instead of six, where the sizes of the rows and splits allow float16.

Two scaled float16 terms hold a number of up to LARGEST with an error of 2^-23 times it, or of 2^-32 if that is more. A
row's size is its largest entry, and a split's is its length. A program is *mild* if no product of the two passes
MOST_GAMMAS. Under a gentle routing, the gradients' error is then 4e-5 in the worst case found, where a bias cancels a
split on one feature. Any other program multiplies bfloat16 terms, which suit every scale.
"""

import triton
import triton.language as tl

from .block import SIZE
from .lists import SEGMENT_TILES
from .terms import add_to_bias, store_terms, transposed
from .tiles import load_operand, load_rows, stored_rows

SIZED_ROWS = tl.constexpr(16)  # that share one entry of the sizes
SCALE = tl.constexpr(2.0**7)  # of both factors
LARGEST, MOST_GAMMAS = tl.constexpr(256.0), tl.constexpr(64.0)


@triton.jit
def _to_terms(values: tl.tensor) -> tl.tuple:
    high = (values * SCALE).to(tl.float16)
    return high, (values * SCALE - high.to(tl.float32)).to(tl.float16)


@triton.jit
def _start(row: tl.tensor) -> tl.tensor:
    """In [rows / 2, terms, 2, 2 rows, 32]. A load takes 32 columns of each row, so two rows share each cache line."""
    return row // 2 * (4 * SIZE) + row % 2 * 32


@triton.jit
def store_mild(mild_ptr: tl.tensor, size_ptr: tl.tensor, row: tl.tensor, values: tl.tensor) -> None:
    """For a program that packs SIZED_ROWS rows."""
    column = tl.arange(0, SIZE)[None, :]
    store_terms(mild_ptr + _start(row)[:, None] + column // 32 * SIZE + column % 32, 2 * SIZE, _to_terms(values))
    tl.store(size_ptr + tl.program_id(0), tl.max(tl.abs(values)))


@triton.jit
def load_mild(mild_ptr: tl.tensor, row: tl.tensor) -> tl.tuple:
    """As `load_operand` does."""
    return load_rows(mild_ptr, _start(row), SIZE, 32, SIZE), load_rows(mild_ptr + 2 * SIZE, _start(row), SIZE, 32, SIZE)


@triton.jit
def mild_logits(bias: tl.tensor, x: tl.tuple, split: tl.tuple) -> tl.tensor:
    """Times SCALE²."""
    return add_to_bias(bias * (SCALE * SCALE), x, split, 2, 2)


@triton.jit
def _counted(size: tl.tensor) -> tl.tensor:
    """The addend stands for the error of small numbers, over a row of 64."""
    return tl.where(size <= LARGEST, size + 2.0**-6, float("inf"))


@triton.jit
def try_mild(
    size_ptr: tl.tensor, split_ptr: tl.tensor, list_ptr: tl.tensor, block: tl.tensor, first: tl.tensor,
    rows: tl.tensor, scale: tl.tensor, SPLITS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Whether the program is mild, its splits for `load_mild`'s rows, and the `scale` for its logits.

    The splits' terms are made here and not packed, since a deep layer has many more splits than rows.
    """
    first = first if list_ptr is None else first // SEGMENT_TILES * SEGMENT_TILES  # any of whose rows may be listed
    place = first * (SIZE // SIZED_ROWS) + tl.arange(0, SEGMENT_TILES * SIZE // SIZED_ROWS)
    sizes = tl.load(size_ptr + place, place < tl.cdiv(rows, SIZED_ROWS), 0)
    high, middle, low = load_operand(split_ptr, stored_rows(block), SPLITS)
    split = high.to(tl.float32) + (middle.to(tl.float32) + low.to(tl.float32))
    is_mild = _counted(tl.max(sizes)) * _counted(tl.sqrt(tl.max(tl.sum(split * split, 1)))) * scale <= MOST_GAMMAS
    return is_mild, transposed(_to_terms(split)), tl.where(is_mild, scale / (SCALE * SCALE), scale)
