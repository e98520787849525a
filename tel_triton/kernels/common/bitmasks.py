"""The two bit masks that `sums` reads, so that it touches only what an algorithm has written.

The dense algorithm marks each block that a row reaches. The sparse one flags each GRAIN of a gradient that it adds to.
"""

import triton
import triton.language as tl

MARKS = tl.constexpr(16)  # to a word, as a thread has 16 leaves
GRAIN = tl.constexpr(64)
WORD = tl.constexpr(
    16 * GRAIN.value
)  # the elements that an int32 covers with 16 flags, which keep clear of its sign


@triton.jit
def first_bits(count: tl.tensor) -> tl.tensor:
    """Of a word of marks."""
    return (1 << tl.minimum(tl.maximum(count, 0), MARKS).to(tl.int32)) - 1


@triton.jit
def flag_bit(place: tl.tensor) -> tl.tensor:
    return 1 << (place // GRAIN & 15).to(tl.int32)


@triton.jit
def is_touched(flag_ptr: tl.tensor, place: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return (tl.load(flag_ptr) | tl.load(flag_ptr + 1 + place // WORD, mask) & flag_bit(place)) != 0
