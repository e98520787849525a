"""The numbering of nodes, and a stack in registers, which the walk and the fold both need.

They name a node by its *first leaf*, the leftmost under it, and its *height*. So it covers the
leaves [first_leaf, first_leaf + 2^height). In the weights, a tree's splits are in breadth-first
order. Both numberings run on from one tree of a group to the next. At depth 2:

                     tree 0        tree 1
    split          0   1   2     3   4   5
    first leaf     0   0   2     4   4   6
    height         2   1   1     2   1   1
"""

import triton
import triton.language as tl

FLOAT32_MANTISSA_BITS = tl.constexpr(23)
FLOAT32_EXPONENT_BIAS = tl.constexpr(127)


@triton.jit
def floor_log2(number: tl.tensor) -> tl.tensor:
    """Return floor(log2(number)), for a positive integer that a float32 holds exactly."""
    bits = number.to(tl.float32).to(tl.int32, bitcast=True)
    return (bits >> FLOAT32_MANTISSA_BITS) - FLOAT32_EXPONENT_BIAS


@triton.jit
def split_at(first_leaf: tl.tensor, height: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    """Return the number of the split that has this first leaf and height."""
    LEAVES: tl.constexpr = 2**DEPTH
    # Each earlier tree has one split fewer than it has leaves.
    earlier_splits = (first_leaf & -LEAVES) - (first_leaf >> DEPTH)
    # In a heap whose root is 1, leaf i is LEAVES + i, and a shift right goes to the parent.
    heap_index = ((first_leaf & (LEAVES - 1)) | LEAVES) >> height
    return earlier_splits + heap_index - 1


@triton.jit
def locate_split(split: tl.tensor, DEPTH: tl.constexpr) -> tl.tuple:
    """Return a split's first leaf and height. It is the inverse of `split_at`."""
    SPLITS: tl.constexpr = 2**DEPTH - 1
    tree = split // SPLITS
    heap_index = split % SPLITS + 1
    height = DEPTH - floor_log2(heap_index)
    # A leaf's index in the heap is its number plus one tree's worth of leaves, hence `tree - 1`.
    first_leaf = ((tree - 1) << DEPTH) + (heap_index << height)
    return first_leaf, height


@triton.jit
def new_stack(value: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    """Return a stack of SIZE copies of a value. A stack is a tuple, and its top is item 0."""
    stack = ()
    for _ in tl.static_range(SIZE):
        stack = stack + (value,)
    return stack


@triton.jit
def push_or_pop(stack: tl.tuple, pushes: tl.tensor, value: tl.tensor, pops: tl.tensor) -> tl.tuple:
    """Return the stack with `value` pushed where `pushes`, and else its top dropped where `pops`.

    Registers cannot be indexed, so there is no stack pointer, and every item moves instead.
    """
    padded = (value,) + stack + (stack[len(stack) - 1],)
    moved = ()
    for i in tl.static_range(len(stack)):
        unless_pushed = tl.where(pops, padded[i + 2], stack[i])
        moved = moved + (tl.where(pushes, padded[i], unless_pushed),)
    return moved
