"""Float32 products on bfloat16 tensor cores.

A matrix is a tuple of bfloat16 *pieces* that add up to it. A piece's *rank* is its index in the
tuple, and each is about 2^-9 of the one before. Three pieces hold a float32 exactly, and two hold
a float16. Unlike float16, bfloat16 has float32's range, so nothing needs scaling, and a large row,
split or output cannot cost another its precision.

A product of *order* n multiplies the pairs of pieces whose ranks add up to less than n:

    order 1    a0 b0                                  1 product      9 bits
    order 2    ... + a0 b1 + a1 b0                    3 products    18 bits
    order 3    ... + a0 b2 + a1 b1 + a2 b0            6 products    as good as float32

Tensor cores truncate their sums toward zero, so their errors do not average out as rounding errors
do. Several functions here therefore add outside the tensor cores. They write `tl.fma(a, 1.0, b)`
for a + b, because Triton would fold a plain sum back into the product's accumulator.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..runtime.jit import INTERPRETED, rounded

# How many pieces hold each dtype exactly.
PIECES = {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}
FULL_ORDER = tl.constexpr(3)
# One tensor-core instruction sums this many columns, and truncates once.
SLICE = tl.constexpr(16)


class Packing(NamedTuple):
    """The format of a packed matrix, which is stored as bfloat16 [rows, pieces, width].

    Attributes:
        pieces: How many pieces each element has.
        width: The number of columns, with their padding.
        is_shuffled: Whether the columns are in the order of `layout.shuffled`.
    """

    pieces: int
    width: int
    is_shuffled: bool


@triton.jit
def to_pieces(values: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """Cut float32 `values` into a tuple of COUNT bfloat16 pieces, the largest first."""
    pieces = ()
    for _ in tl.static_range(COUNT - 1):
        # Round to the upper 16 bits by hand: converting to bfloat16 and back takes a slow unit.
        bits = (values.to(tl.int32, bitcast=True) + 0x8000) & -0x10000
        piece = bits.to(tl.float32, bitcast=True)
        pieces = pieces + (piece.to(tl.bfloat16),)
        values = values - piece
    return pieces + (rounded(values, tl.bfloat16),)


@triton.jit
def load_pieces(
    pointers: tl.tensor, stride: tl.tensor, COUNT: tl.constexpr, mask: tl.tensor = None
) -> tl.tuple:
    """Load COUNT pieces that lie `stride` elements apart. `pointers` are the first one's."""
    pieces = ()
    for rank in tl.static_range(COUNT):
        pieces = pieces + (tl.load(pointers + rank * stride, mask),)
    return pieces


@triton.jit
def store_pieces(pointers: tl.tensor, stride: tl.tensor, pieces: tl.tuple) -> None:
    """Store pieces `stride` elements apart. `pointers` are the first one's."""
    for rank in tl.static_range(len(pieces)):
        tl.store(pointers + rank * stride, pieces[rank])


@triton.jit
def transposed(matrices: tl.tuple) -> tl.tuple:
    """Transpose each matrix of a tuple."""
    result = ()
    for i in tl.static_range(len(matrices)):
        result = result + (tl.trans(matrices[i]),)
    return result


@triton.jit
def in_registers(pieces: tl.tuple) -> tl.tuple:
    """Return the same pieces, but make the compiler keep them in registers.

    An operand that comes straight from a load stays in shared memory, and each product reads it
    again. A join and a split make it look computed.
    """
    result = ()
    for rank in tl.static_range(len(pieces)):
        twice = tl.join(pieces[rank], pieces[rank])
        result = result + (tl.split(twice)[0],)
    return result


@triton.jit
def slices(matrix: tl.tensor) -> tl.tuple:
    """Cut [rows, columns] into a tuple of matrices of up to SLICE columns, from left to right."""
    if matrix.shape[1] <= SLICE:
        return (matrix,)
    else:
        halves = tl.reshape(matrix, [matrix.shape[0], 2, matrix.shape[1] // 2])
        left, right = tl.split(tl.permute(halves, (0, 2, 1)))
        return slices(left) + slices(right)


@triton.jit
def multiply(
    a: tl.tuple,
    b: tl.tuple,
    A_PIECES: tl.constexpr,
    ORDER: tl.constexpr,
    total: tl.tensor = None,
    LEAST_RANK: tl.constexpr = 0,
) -> tl.tensor:
    """Compute total + a @ b on the tensor cores.

    The small products come first, so that truncation takes less from them.

    Args:
        a: The pieces of [m, k].
        b: The pieces of [k, n].
        A_PIECES: len(a). Triton 3.6 flattens a call's tuples before it looks for a function that it
            has compiled already. Without this argument it would take a product of three pieces by
            two for one of two by three, and be wrong in the third digit.
        ORDER: The product's order.
        total: Float32 [m, n], or None for zeros.
        LEAST_RANK: With 1, the largest product, a[0] @ b[0], is left out.

    Returns:
        Float32 [m, n].
    """
    tl.static_assert(len(a) == A_PIECES)
    for rank in tl.static_range(ORDER - 1, LEAST_RANK - 1, -1):
        for i in tl.static_range(rank + 1):
            if i < len(a) and rank - i < len(b):
                # The interpreter cannot multiply bfloat16.
                if INTERPRETED:
                    total = tl.dot(a[i].to(tl.float32), b[rank - i].to(tl.float32), total)
                else:
                    total = tl.dot(a[i], b[rank - i], total)
    return total


@triton.jit
def accumulate(
    total: tl.tensor, a: tl.tuple, b: tl.tuple, A_PIECES: tl.constexpr, ORDER: tl.constexpr
) -> tl.tensor:
    """Compute total + a @ b, for a total that collects many such products.

    Tensor cores would truncate the total at every instruction, so at full order it is added
    outside them. The arguments are those of `multiply`.
    """
    if ORDER == FULL_ORDER:
        return tl.fma(multiply(a, b, A_PIECES, ORDER), 1.0, total)
    else:
        return multiply(a, b, A_PIECES, ORDER, total)


@triton.jit
def add_by_size(
    total: tl.tensor, a: tl.tuple, b: tl.tuple, A_PIECES: tl.constexpr, ORDER: tl.constexpr
) -> tl.tensor:
    """Compute total + a @ b, with the largest product summed apart from the small ones.

    Alone, the largest product has few bits to lose to truncation, and it can cancel a bias in
    `total` exactly. The arguments are those of `multiply`.
    """
    if len(a) * len(b) == 1:
        return tl.fma(multiply(a, b, A_PIECES, 1), 1.0, total)
    else:
        small = multiply(a, b, A_PIECES, ORDER, LEAST_RANK=1)
        large = multiply(a, b, A_PIECES, 1)
        return tl.fma(small, 1.0, tl.fma(large, 1.0, total))


@triton.jit
def compensated_product(
    a: tl.tuple, b: tl.tuple, b_slices: tl.tuple, A_PIECES: tl.constexpr
) -> tl.tuple:
    """Compute a @ b at full order, and recover what the tensor cores truncate.

    Where a bias cancels a large feature, truncation would move every row's logit the same way. So
    the first pieces are multiplied a slice at a time, and twice. The second product starts from
    minus the first result, which leaves the part that was cut off.

    Args:
        a: The pieces of [m, k].
        b: The pieces of [k, n].
        b_slices: b[0], cut along k into slices. A caller's loop need make them only once.
        A_PIECES: len(a), as for `multiply`.

    Returns:
        A large and a small float32 [m, n], whose sum is the product.
    """
    small = multiply(a, b, A_PIECES, FULL_ORDER, LEAST_RANK=1)
    large = tl.zeros_like(small)
    a_slices = slices(a[0])
    for i in tl.static_range(len(a_slices)):
        a_slice = (a_slices[i],)
        b_slice = (b_slices[i],)
        truncated = multiply(a_slice, b_slice, 1, 1)
        if i == 0:
            large = truncated
        else:
            large = tl.fma(truncated, 1.0, large)
        small = multiply(a_slice, b_slice, 1, 1, tl.fma(truncated, -1.0, small))
    return large, small
