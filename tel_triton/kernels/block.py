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

from .formula import run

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
def unzip(tile: tl.tensor) -> tl.tuple:
    """[a, b, n] as n tiles [a, b]."""
    if tile.shape[2] == 1:
        return (tl.reshape(tile, [tile.shape[0], tile.shape[1]]),)
    else:
        halves = tl.reshape(tile, [tile.shape[0], tile.shape[1], 2, tile.shape[2] // 2])
        low, high = tl.split(tl.permute(halves, (0, 1, 3, 2)))
        return unzip(low) + unzip(high)


@triton.jit
def zipped(tiles: tl.tuple) -> tl.tensor:
    if len(tiles) == 2:
        return tl.join(tiles[0], tiles[1])
    else:
        both = tl.join(zipped(tiles[: len(tiles) // 2]), zipped(tiles[len(tiles) // 2 :]))
        return tl.reshape(tl.permute(both, (0, 1, 3, 2)), [SIZE, both.shape[1], len(tiles)])


@triton.jit
def to_slots(tile: tl.tensor) -> tl.tuple:
    """[rows, columns] as 16 tiles [rows, threads]."""
    return unzip(tl.reshape(tl.permute(tl.reshape(tile, [SIZE, 8, 4, 2]), (0, 2, 1, 3)), [SIZE, 4, 16]))


@triton.jit
def to_columns(slots: tl.tuple) -> tl.tensor:
    tile = tl.permute(tl.reshape(zipped(slots), [SIZE, 4, 8, 2]), (0, 2, 1, 3))
    return tl.sum(tl.reshape(tile, [SIZE, SIZE, 1]), 2)  # hides the joins, which would cost moves and bank conflicts


@triton.jit
def _is_left(LEVEL: tl.constexpr) -> tl.tensor:
    """Whether a thread lies left of the split that is 1 or 2 levels above its heap."""
    return (tl.arange(0, 4)[None, :] & LEVEL) == 0


@triton.jit
def _sides(value: tl.tensor, LEVEL: tl.constexpr) -> tl.tuple:
    """What the threads on the left and on the right of that split hold. It takes one shuffle."""
    bits = tl.reshape(value, [SIZE, 2, 2]).to(tl.int32, bitcast=True)
    other = tl.reshape((bits ^ tl.xor_sum(bits, 3 - LEVEL, keep_dims=True)).to(tl.float32, bitcast=True), [SIZE, 4])
    return tl.where(_is_left(LEVEL), value, other), tl.where(_is_left(LEVEL), other, value)


@triton.jit
def _above(positions: tl.tuple, HEIGHT: tl.constexpr) -> tl.tuple:
    """The positions of the splits that are 1 and 2 levels above a thread's heap."""
    if HEIGHT == 6:
        return _sides(positions[0], 1)
    else:
        return positions[0], positions[0]


@triton.jit
def repeated(tile: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    copies = ()
    for _ in tl.static_range(COUNT):
        copies = copies + (tile,)
    return copies


@triton.jit
def descend(positions: tl.tuple, roots: tl.tuple, HEIGHT: tl.constexpr, SPLIT: tl.constexpr) -> tl.tuple:
    """The probability of each entry of a thread's heap. Entries 16 to 31 are its leaves, and 0 is the split above."""
    FIRST: tl.constexpr = len(roots)  # the first slot that holds a root
    above, parent, root = _above(positions, HEIGHT), roots[0], roots[0]
    for level in tl.static_range(HEIGHT - 4, 0, -1):
        left, right = run(SPLIT, (above[level - 1], root))
        parent, root = root, tl.where(_is_left(level), left, right)
    heap = repeated(parent, FIRST) + ((root,) if HEIGHT > 4 else roots)
    for slot in tl.static_range(FIRST, 16):
        heap = heap + run(SPLIT, (positions[slot], heap[slot]))
    return heap


@triton.jit
def ascend(
    positions: tl.tuple, root: tl.tensor, heap: tl.tuple, values: tl.tuple, HEIGHT: tl.constexpr, MERGE: tl.constexpr
) -> tl.tuple:
    """From the leaves' values: each slot's gradient and, at height 6, the value of the whole block."""
    FIRST: tl.constexpr = 16 >> min(HEIGHT, 4)
    gradients = ()
    for slot in tl.static_range(15, FIRST - 1, -1):  # values[i] belongs to entry slot + 1 + i
        value, gradient = run(MERGE, (positions[slot], heap[slot], values[slot - 1], values[slot]))
        gradients, values = (gradient,) + gradients, (value,) + values
    above, spare = _above(positions, HEIGHT), tl.zeros([SIZE, 4], tl.float32)
    for level in tl.static_range(1, HEIGHT - 3):
        value, gradient = run(MERGE, (above[level - 1], heap[0] if level == 1 else root) + _sides(value, level))
        spare = tl.where(_is_left(1) if level == 1 else tl.arange(0, 4)[None, :] == 1, gradient, spare)
    return repeated(spare, FIRST) + gradients, value


@triton.jit
def shuffled(tile: tl.tensor, PIECE: tl.constexpr = 16) -> tl.tensor:
    """The columns in the order that gives each thread a quarter of each PIECE, which it can load or add at once."""
    parts = tl.reshape(tile, [tile.shape[0], tile.shape[1] // PIECE, 4, PIECE // 8, 2])
    return tl.reshape(tl.permute(parts, (0, 1, 3, 2, 4)), tile.shape)


@triton.jit
def unshuffled(tile: tl.tensor) -> tl.tensor:
    parts = tl.reshape(tile, [tile.shape[0], tile.shape[1] // 16, 2, 4, 2])
    return tl.reshape(tl.permute(parts, (0, 1, 3, 2, 4)), tile.shape)
