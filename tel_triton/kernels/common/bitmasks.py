"""Two bit masks that say which regions of a buffer hold anything, so the rest is never read.

*Marks* are the dense algorithm's. A row has a bit for each block, which is set if the row reaches
it. `sums.py` adds only the partial sums that are marked.

*Flags* are the sparse algorithm's. A gradient has a bit for each FLAG_ELEMENTS of its elements,
which is set if backward adds to any of them. They are int32 words, and come after one word whose
lowest bit stands for them all. `copies.py` zeroes and reads only the sums that are flagged.
"""

import triton
import triton.language as tl

from ..runtime.jit import cdiv

# Marks to a word. One thread of the dense algorithm has 16 of a block's leaves.
MARKS = tl.constexpr(16)
ALL_MARKS = tl.constexpr((1 << MARKS.value) - 1)

FLAG_ELEMENTS = tl.constexpr(64)
# Only half of an int32 is used, which keeps the flags clear of its sign.
WORD_FLAGS = tl.constexpr(16)
WORD_ELEMENTS = tl.constexpr(WORD_FLAGS.value * FLAG_ELEMENTS.value)


@triton.jit
def first_bits(count: tl.tensor) -> tl.tensor:
    """Return a word of marks with its lowest `count` bits set. Any count is allowed."""
    clamped = tl.minimum(tl.maximum(count, 0), MARKS).to(tl.int32)
    return (1 << clamped) - 1


@triton.jit
def count_bits(word: tl.tensor) -> tl.tensor:
    """Return how many marks are set in a word, which may have been widened with its sign."""
    return popcount((word & ALL_MARKS).to(tl.uint32))


@triton.jit
def popcount(bits: tl.tensor) -> tl.tensor:
    """Return how many bits of a uint32 are set."""
    # The interpreter has no instruction for this. LLVM knows the idiom, and emits one.
    # It uses all 32 bits and its product wraps, so Triton's check for overflow is turned off.
    pairs = tl.sub(bits, (bits >> 1) & 0x55555555, sanitize_overflow=False)
    nibbles = (pairs & 0x33333333) + ((pairs >> 2) & 0x33333333)
    octets = (nibbles + (nibbles >> 4)) & 0x0F0F0F0F
    sums = tl.mul(octets, 0x01010101, sanitize_overflow=False)
    return (sums >> 24).to(tl.int32)


def flag_words(elements: int) -> int:
    """Return how many words hold the flags of a gradient with this many elements."""
    return 1 + cdiv(elements, WORD_ELEMENTS.value)


@triton.jit
def flag_word_at(flag_ptr: tl.tensor, element: tl.tensor) -> tl.tensor:
    """Return the address of the word that has an element's flag."""
    return flag_ptr + 1 + element // WORD_ELEMENTS


@triton.jit
def flag_bit(element: tl.tensor) -> tl.tensor:
    """Return a word in which only an element's flag is set."""
    return 1 << ((element // FLAG_ELEMENTS) & (WORD_FLAGS - 1)).to(tl.int32)


@triton.jit
def is_touched(flag_ptr: tl.tensor, element: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Return whether each element is flagged. The result is undefined where masked."""
    all_flagged = tl.load(flag_ptr)
    word = tl.load(flag_word_at(flag_ptr, element), mask)
    return (all_flagged | (word & flag_bit(element))) != 0
