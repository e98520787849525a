"""Float32 products on bfloat16 tensor cores.

A matrix is a tuple of bfloat16 terms that add up to it, each 2^-9 of the last: three hold a float32 exactly, and two a
float16. Unlike float16, bfloat16 has float32's range, so nothing is scaled and no row, split or output can cost another
its precision. A product of order n multiplies the pairs of terms whose ranks add up to less than n:

    order 1: 1 product, 9 bits      order 2: 3 products, 18 bits      order 3: 6 products, as good as float32
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..runtime.jit import INTERPRETED, rounded

TERMS = {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}
FULL_ORDER = tl.constexpr(3)
SLICE = tl.constexpr(16)  # one tensor-core instruction sums this many products, and truncates once


class Packing(NamedTuple):
    """Of a matrix that is stored as [rows, terms, width]."""

    terms: int
    width: int
    is_shuffled: bool  # for a block that holds it: see `block.shuffled`


@triton.jit
def to_terms(values: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    terms = ()
    for _ in tl.static_range(
        COUNT - 1
    ):  # rounded by hand, since converting there and back takes a slow unit
        term = (values.to(tl.int32, bitcast=True) + 0x8000 & -0x10000).to(tl.float32, bitcast=True)
        terms, values = terms + (term.to(tl.bfloat16),), values - term
    return terms + (rounded(values, tl.bfloat16),)


@triton.jit
def load_terms(
    pointers: tl.tensor, stride: tl.tensor, COUNT: tl.constexpr, mask: tl.tensor = None
) -> tl.tuple:
    terms = ()
    for rank in tl.static_range(COUNT):
        terms = terms + (tl.load(pointers + rank * stride, mask),)
    return terms


@triton.jit
def store_terms(pointers: tl.tensor, stride: tl.tensor, terms: tl.tuple) -> None:
    for rank in tl.static_range(len(terms)):
        tl.store(pointers + rank * stride, terms[rank])


@triton.jit
def transposed(terms: tl.tuple) -> tl.tuple:
    flipped = ()
    for rank in tl.static_range(len(terms)):
        flipped = flipped + (tl.trans(terms[rank]),)
    return flipped


@triton.jit
def in_registers(terms: tl.tuple) -> tl.tuple:
    """The same, but seemingly computed. Each product would read a loaded operand from shared memory again."""
    held = ()
    for rank in tl.static_range(len(terms)):
        held = held + (tl.split(tl.join(terms[rank], terms[rank]))[0],)
    return held


@triton.jit
def multiply(
    a: tl.tuple, b: tl.tuple, A_TERMS: tl.constexpr, ORDER: tl.constexpr, total: tl.tensor = None,
    LEAST_RANK: tl.constexpr = 0,
) -> tl.tensor:  # fmt: skip
    """a @ b + total. The small products come first, because tensor cores truncate each sum.

    With LEAST_RANK 1, the largest product is left out.

    Triton 3.6 tells calls apart by their tuples' contents alone. Without A_TERMS, it would take a product of three
    terms by two for one of two by three, and be wrong in the third digit.
    """
    tl.static_assert(len(a) == A_TERMS)
    for rank in tl.static_range(ORDER - 1, LEAST_RANK - 1, -1):
        for i in tl.static_range(rank + 1):
            if i < len(a) and rank - i < len(b):
                if INTERPRETED:  # it cannot multiply bfloat16
                    total = tl.dot(a[i].to(tl.float32), b[rank - i].to(tl.float32), total)
                else:
                    total = tl.dot(a[i], b[rank - i], total)
    return total


@triton.jit
def add_product(
    total: tl.tensor, a: tl.tuple, b: tl.tuple, A_TERMS: tl.constexpr, ORDER: tl.constexpr
) -> tl.tensor:
    """total + a @ b, where the total may hold any number of such products.

    Tensor cores would truncate the total at every instruction, always toward 0. So at full order it is added outside
    them, by fma, since Triton would hand a plain sum back to them.
    """
    if ORDER == FULL_ORDER:
        return tl.fma(multiply(a, b, A_TERMS, ORDER), 1.0, total)
    else:
        return multiply(a, b, A_TERMS, ORDER, total)


@triton.jit
def add_logits(
    total: tl.tensor, a: tl.tuple, b: tl.tuple, A_TERMS: tl.constexpr, ORDER: tl.constexpr
) -> tl.tensor:
    """total + a @ b, with the large product apart from the small ones.

    Alone, the large product has few bits to lose to truncation, and it may cancel a bias exactly.
    """
    if len(a) * len(b) == 1:
        return tl.fma(multiply(a, b, A_TERMS, 1), 1.0, total)
    else:
        small = multiply(a, b, A_TERMS, ORDER, None, 1)
        return tl.fma(small, 1.0, tl.fma(multiply(a, b, A_TERMS, 1), 1.0, total))


@triton.jit
def slices(tile: tl.tensor) -> tl.tuple:
    """[rows, columns] as tiles of up to SLICE columns."""
    if tile.shape[1] <= SLICE:
        return (tile,)
    else:
        halves = tl.reshape(tile, [tile.shape[0], 2, tile.shape[1] // 2])
        low, high = tl.split(tl.permute(halves, (0, 2, 1)))
        return slices(low) + slices(high)


@triton.jit
def compensated_product(
    a: tl.tuple, b: tl.tuple, b_slices: tl.tuple, A_TERMS: tl.constexpr
) -> tl.tuple:
    """a @ b at full order as (large, small), with what the tensor cores truncate put back.

    Truncation errs toward 0. Where a bias cancels a large feature, it would move every row's logit the same way, and
    the error would not average out over rows as rounding does. So the first terms are multiplied a slice at a time,
    twice. The second time starts from minus the first result, which leaves the part that was cut off.

    `b_slices` are those of b's first term, which a loop need make only once.
    """
    small = multiply(a, b, A_TERMS, FULL_ORDER, None, 1)
    large = tl.zeros_like(small)
    a_slices = slices(a[0])
    for i in tl.static_range(len(a_slices)):
        truncated = multiply((a_slices[i],), (b_slices[i],), 1, 1)
        large = truncated if i == 0 else tl.fma(truncated, 1.0, large)
        small = multiply((a_slices[i],), (b_slices[i],), 1, 1, tl.fma(truncated, -1.0, small))
    return large, small
