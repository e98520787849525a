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

from .launch import INTERPRETED, rounded

TERMS = {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}


class Packing(NamedTuple):
    """Of a matrix that is stored as [rows, terms, width]."""

    terms: int
    width: int
    is_shuffled: bool  # for a block that holds it: see `block.shuffled`


@triton.jit
def to_terms(values: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    terms = ()
    for _ in tl.static_range(COUNT - 1):  # rounded by hand, since converting there and back takes a slow unit
        term = (values.to(tl.int32, bitcast=True) + 0x8000 & -0x10000).to(tl.float32, bitcast=True)
        terms, values = terms + (term.to(tl.bfloat16),), values - term
    return terms + (rounded(values, tl.bfloat16),)


@triton.jit
def load_terms(pointers: tl.tensor, stride: tl.tensor, COUNT: tl.constexpr, mask: tl.tensor = None) -> tl.tuple:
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
def add_logits(total: tl.tensor, a: tl.tuple, b: tl.tuple, A_TERMS: tl.constexpr, ORDER: tl.constexpr) -> tl.tensor:
    """total + a @ b, with as little truncation as can be: it errs always toward 0, so rows do not average it away.

    The total, the large product and the small ones are added outside the tensor cores, by fma, since Triton would hand
    a plain sum back to them. Alone, the large product has few bits to lose, and it may cancel a bias exactly.
    """
    if len(a) * len(b) == 1:
        return tl.fma(multiply(a, b, A_TERMS, 1), 1.0, total)
    else:
        small = multiply(a, b, A_TERMS, ORDER, None, 1)
        return tl.fma(small, 1.0, tl.fma(multiply(a, b, A_TERMS, 1), 1.0, total))
