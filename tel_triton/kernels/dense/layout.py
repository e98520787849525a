"""A block: 64 splits and the 64 leaves below them, laid out so that routing stays in a product's accumulators.

A block is one subtree of height 6, or several lower ones. Four threads share each row of a product, and thread t holds
the columns 8j + 2t and 8j + 2t + 1, which are its slots 2j and 2j + 1. Slots 1 to 15 are a heap of height 4, in which
slot n has the children 2n and 2n + 1, so those levels are only a matter of naming registers. Slot 0 has the two
levels above, which take a shuffle or two. With nodes counted from 1 in a subtree of height 6:

                slot 0       1    2   3    4 … 7      8 … 15     leaves, in slots 0 to 15
    thread 0    2            4    8   9    16 … 19    32 … 39    64 … 79
    thread 1    1            5    10  11   20 … 23    40 … 47    80 … 95
    thread 2    3            6    12  13   24 … 27    48 … 55    96 … 111
    thread 3    1, a copy    7    14  15   28 … 31    56 … 63    112 … 127

At height 5, slot 0 has the root of each pair of threads. Below that, a heap's lower levels are a forest.
Every reshape here is free only because it follows that layout: one wrong axis sends a tile through shared memory.
"""

import triton
import triton.language as tl

from ..common.formula import run

SIZE = tl.constexpr(64)  # a block's columns, and the rows that it takes at a time
FULL_HEIGHT = 6


@triton.jit
def leaf_at(column: tl.tensor) -> tl.tensor:
    """The column's leaf, counted from the left of its block."""
    return column // 2 % 4 * 16 + column // 8 * 2 + column % 2


@triton.jit
def split_at(column: tl.tensor, height: tl.tensor) -> tl.tuple:
    """A leaf under the column's split, how many levels lie between them, and whether the column is a copy."""
    thread, slot = leaf_at(column) // 16, leaf_at(column) % 16
    levels = 4 - (slot >= 2).to(tl.int32) - (slot >= 4).to(tl.int32) - (slot >= 8).to(tl.int32)
    leaf = thread * 16 + tl.where(slot > 0, (slot << levels) - 16, 0)
    levels = tl.where(slot > 0, levels, tl.where((height == 6) & (thread % 2 == 1), 6, 5))
    return leaf, levels, (slot == 0) & ((thread == 3) | ((thread == 1) & (height < 6)))


@triton.jit
def halves(tile: tl.tensor) -> tl.tuple:
    """Of the last of three axes."""
    return tl.split(
        tl.permute(tl.reshape(tile, tile.shape[:2] + [2, tile.shape[2] // 2]), (0, 1, 3, 2))
    )


@triton.jit
def abreast(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """The way back from `halves`."""
    return tl.reshape(
        tl.permute(tl.join(low, high), (0, 1, 3, 2)), low.shape[:2] + [2 * low.shape[2]]
    )


@triton.jit
def to_slots(tile: tl.tensor) -> tl.tensor:
    """[rows, columns] as [rows, threads, slots]."""
    return tl.reshape(tl.permute(tl.reshape(tile, [SIZE, 8, 4, 2]), (0, 2, 1, 3)), [SIZE, 4, 16])


@triton.jit
def to_columns(slots: tl.tensor) -> tl.tensor:
    tile = tl.permute(tl.reshape(slots, [SIZE, 4, 8, 2]), (0, 2, 1, 3))
    return tl.sum(
        tl.reshape(tile, [SIZE, SIZE, 1]), 2
    )  # hides the joins, which would cost moves and bank conflicts


@triton.jit
def inverse(gamma: tl.tensor) -> tl.tensor:
    """Rounded up, so that the band's edges lie outside it."""
    return tl.div_rn(1 + 2.0**-23, gamma)


@triton.jit
def to_levels(slots: tl.tensor) -> tl.tuple:
    """Slot 0, and then the heap's four levels: slot 1, slots 2 and 3, 4 to 7, and 8 to 15."""
    levels = ()
    for _ in tl.static_range(4):
        slots, level = halves(slots)
        levels = (level,) + levels
    return (slots,) + levels


@triton.jit
def _is_left(ABOVE: tl.constexpr) -> tl.tensor:
    """Whether a thread lies left of the split that is 1 or 2 levels above its heap."""
    return (tl.arange(0, 4)[None, :, None] & ABOVE) == 0


@triton.jit
def _sides(value: tl.tensor, ABOVE: tl.constexpr) -> tl.tuple:
    """What the threads on the left and on the right of that split hold. It takes one shuffle."""
    bits = tl.reshape(value, [SIZE, 2, 2]).to(tl.int32, bitcast=True)
    other = tl.reshape(
        (bits ^ tl.xor_sum(bits, 3 - ABOVE, keep_dims=True)).to(tl.float32, bitcast=True),
        value.shape,
    )
    return tl.where(_is_left(ABOVE), value, other), tl.where(_is_left(ABOVE), other, value)


@triton.jit
def _above(positions: tl.tuple, HEIGHT: tl.constexpr) -> tl.tuple:
    """The positions of the splits that are 1 and 2 levels above a thread's heap."""
    if HEIGHT == 6:
        return _sides(positions[0], 1)
    else:
        return positions[0], positions[0]


@triton.jit
def _descend(
    positions: tl.tuple, roots: tl.tensor, HEIGHT: tl.constexpr, SPLIT: tl.constexpr
) -> tl.tuple:
    upper, parent = _above(positions, HEIGHT), roots
    for above in tl.static_range(HEIGHT - 4, 0, -1):
        left, right = run(SPLIT, (upper[above - 1], roots))
        parent, roots = roots, tl.where(_is_left(above), left, right)
    heap = (parent, roots)
    for level in tl.static_range(max(1, 5 - HEIGHT), 5):
        left, right = run(SPLIT, (positions[level], heap[len(heap) - 1]))
        heap = heap + (tl.interleave(left, right),)
    return heap


@triton.jit
def descend(
    positions: tl.tuple,
    root: tl.tensor,
    is_flawed: tl.tensor,
    HEIGHT: tl.constexpr,
    SPLIT: tl.constexpr,
) -> tl.tuple:
    """The probabilities of the split above a thread's heap, of the heap's levels from the roots on, and of its leaves.

    Routing swallows a NaN position. So in a block that is flawed by one, a row that reaches it enters its tree as NaN.
    """
    FIRST: tl.constexpr = max(1, 5 - HEIGHT)  # the level of the roots
    roots = tl.broadcast_to(root, positions[FIRST].shape)
    if is_flawed:
        heap = _descend(positions, roots, HEIGHT, SPLIT)
        parent, grandparent = _above(positions, HEIGHT)
        met = (tl.where(grandparent == grandparent, parent, grandparent),) + positions[1:]
        for level in tl.static_range(FIRST - (HEIGHT > 4), 5):
            flaws = tl.where(
                (met[level] == met[level]) | (heap[level - FIRST + 1] == 0), 0, float("nan")
            )
            roots += tl.sum(tl.reshape(flaws, roots.shape + [flaws.shape[2] // roots.shape[2]]), 3)
    return _descend(positions, roots, HEIGHT, SPLIT)


@triton.jit
def ascend(
    positions: tl.tuple,
    root: tl.tensor,
    heap: tl.tuple,
    values: tl.tensor,
    HEIGHT: tl.constexpr,
    MERGE: tl.constexpr,
) -> tl.tuple:
    """From the leaves' values: each slot's gradient and, at height 6, the value of the whole block."""
    FIRST: tl.constexpr = max(1, 5 - HEIGHT)
    levels = ()
    for level in tl.static_range(4, FIRST - 1, -1):
        left, right = tl.split(tl.reshape(values, positions[level].shape + [2]))
        values, gradient = run(MERGE, (positions[level], heap[level - FIRST + 1], left, right))
        levels = (gradient,) + levels
    values += 0 * heap[1]  # so that the splits above a flaw get NaN too
    upper, gradients = _above(positions, HEIGHT), tl.zeros_like(values)
    for above in tl.static_range(1, HEIGHT - 3):
        parent = heap[0] if above == 1 else root
        values, gradient = run(MERGE, (upper[above - 1], parent) + _sides(values, above))
        gradients = tl.where(
            _is_left(1) if above == 1 else tl.arange(0, 4)[None, :, None] == 1, gradient, gradients
        )
    for level in tl.static_range(len(levels)):
        gradients = abreast(gradients, levels[level])
    return gradients, values


@triton.jit
def shuffled(tile: tl.tensor, MOST: tl.constexpr = 16) -> tl.tensor:
    """The columns in the order that gives each thread a quarter of each MOST, which it can load or add at once."""
    PIECE: tl.constexpr = min(MOST, tile.shape[1])
    parts = tl.reshape(tile, [tile.shape[0], tile.shape[1] // PIECE, 4, PIECE // 8, 2])
    return tl.reshape(tl.permute(parts, (0, 1, 3, 2, 4)), tile.shape)


@triton.jit
def unshuffled(tile: tl.tensor) -> tl.tensor:
    PIECE: tl.constexpr = min(16, tile.shape[1])
    parts = tl.reshape(tile, [tile.shape[0], tile.shape[1] // PIECE, PIECE // 8, 4, 2])
    return tl.reshape(tl.permute(parts, (0, 1, 3, 2, 4)), tile.shape)
