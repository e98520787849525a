"""Which thread holds which node of a block, so that routing stays in a product's accumulators.

In the result of a tensor-core product, four threads share each row. Thread t holds the columns
8j + 2t and 8j + 2t + 1, which we call its *slots* 2j and 2j + 1.

The splits are assigned to columns so that each thread's slots 1 to 15 are a *heap* of height 4, in
which slot n has the children 2n and 2n + 1. Routing through those four levels needs no other
thread. The four threads' slots 0 hold the two levels above, which take a warp shuffle or two. In a
subtree of height 6, with nodes counted from 1:

                slot 0       1    2   3    4 … 7      8 … 15     leaves, in slots 0 to 15
    thread 0    2            4    8   9    16 … 19    32 … 39    64 … 79
    thread 1    1            5    10  11   20 … 23    40 … 47    80 … 95
    thread 2    3            6    12  13   24 … 27    48 … 55    96 … 111
    thread 3    1, a copy    7    14  15   28 … 31    56 … 63    112 … 127

At height 5 a block has two trees, and slot 0 holds the root of each pair of threads. At height 4
each heap is a tree. Below that, the lower levels of a heap are several trees.

Every reshape here only renames registers, because it follows this layout. One wrong axis would send
the whole tile through shared memory, with no warning.
"""

import triton
import triton.language as tl

# The columns of a block, and the rows of a tile.
SIZE = tl.constexpr(64)
# The height of a subtree that fills a block.
FULL_HEIGHT = tl.constexpr(6)
# The threads that share a row, the slots of each, and the height of the heap in those slots.
THREADS = tl.constexpr(4)
SLOTS = tl.constexpr(16)
HEAP_HEIGHT = tl.constexpr(4)


@triton.jit
def leaf_at(column: tl.tensor) -> tl.tensor:
    """Return the leaf in a column, counted from the left of its block: thread · 16 + slot."""
    first_of_thread = column // 2 % THREADS * SLOTS
    return first_of_thread + column // 8 * 2 + column % 2


@triton.jit
def split_at(column: tl.tensor, height: tl.tensor) -> tl.tuple:
    """Locate the split in a column.

    Args:
        column: Columns of a block, from 0 to 63.
        height: The height of the block's subtrees.

    Returns:
        A leaf below the split, counted as by `leaf_at`; how many levels the split lies above that
        leaf; and whether the column only repeats another column's split.
    """
    thread = leaf_at(column) // SLOTS
    slot = leaf_at(column) % SLOTS

    # In the heap, slot 1 is four levels above the leaves, slots 2 and 3 are three, and so on.
    levels = 4 - (slot >= 2).to(tl.int32) - (slot >= 4).to(tl.int32) - (slot >= 8).to(tl.int32)
    leaf = thread * SLOTS + tl.where(slot > 0, (slot << levels) - SLOTS, 0)

    # Slot 0 is five levels above the leaves, but for the root of a full subtree.
    is_in_heap = slot > 0
    holds_root = (height == FULL_HEIGHT) & (thread % 2 == 1)
    levels = tl.where(is_in_heap, levels, tl.where(holds_root, 6, 5))
    is_copy = (slot == 0) & ((thread == 3) | ((thread == 1) & (height < FULL_HEIGHT)))
    return leaf, levels, is_copy


@triton.jit
def to_slots(tile: tl.tensor) -> tl.tensor:
    """View [rows, columns] as [rows, threads, slots]."""
    pairs = tl.reshape(tile, [SIZE, SLOTS // 2, THREADS, 2])
    return tl.reshape(tl.permute(pairs, (0, 2, 1, 3)), [SIZE, THREADS, SLOTS])


@triton.jit
def to_columns(slots: tl.tensor) -> tl.tensor:
    """View [rows, threads, slots] as [rows, columns]."""
    pairs = tl.reshape(slots, [SIZE, THREADS, SLOTS // 2, 2])
    tile = tl.permute(pairs, (0, 2, 1, 3))
    # A sum over one element hides from the compiler that the slots come from joins. It would
    # otherwise choose a layout that costs moves and bank conflicts.
    return tl.sum(tl.reshape(tile, [SIZE, SIZE, 1]), 2)


@triton.jit
def to_levels(slots: tl.tensor) -> tl.tuple:
    """Cut [rows, threads, 16] into five: slot 0, slot 1, slots 2 and 3, 4 to 7, and 8 to 15.

    So entry 0 lies above the heap, and entries 1 to 4 are the heap's levels.
    """
    levels = ()
    for _ in tl.static_range(HEAP_HEIGHT):
        halves = tl.reshape(slots, slots.shape[:2] + [2, slots.shape[2] // 2])
        slots, level = tl.split(tl.permute(halves, (0, 1, 3, 2)))
        levels = (level,) + levels
    return (slots,) + levels


@triton.jit
def append_level(slots: tl.tensor, level: tl.tensor) -> tl.tensor:
    """Concatenate two [rows, threads, n] along the slots. It undoes one step of `to_levels`."""
    halves = tl.permute(tl.join(slots, level), (0, 1, 3, 2))
    return tl.reshape(halves, slots.shape[:2] + [2 * slots.shape[2]])


@triton.jit
def shuffled(matrix: tl.tensor, MAX_SPAN: tl.constexpr = 16) -> tl.tensor:
    """Reorder columns so that each thread of a product holds a contiguous run of the original ones.

    A thread's columns come in pairs, which are too short for a vector load or atomic. After this,
    it holds a whole quarter of each span of MAX_SPAN columns. For a span of 16:

        column      0  1    2  3    4  5    6  7     8  9   10 11   12 13   14 15
        thread      0       1       2       3        0      1       2       3
        original    0  1    4  5    8  9    12 13    2  3   6  7    10 11   14 15

    Fused weights are packed in this order, so a product with them comes out in it too.
    """
    SPAN: tl.constexpr = min(MAX_SPAN, matrix.shape[1])
    pairs = tl.reshape(matrix, [matrix.shape[0], matrix.shape[1] // SPAN, THREADS, SPAN // 8, 2])
    return tl.reshape(tl.permute(pairs, (0, 1, 3, 2, 4)), matrix.shape)


@triton.jit
def unshuffled(matrix: tl.tensor) -> tl.tensor:
    """Undo `shuffled`, for spans of 16."""
    SPAN: tl.constexpr = min(16, matrix.shape[1])
    pairs = tl.reshape(matrix, [matrix.shape[0], matrix.shape[1] // SPAN, SPAN // 8, THREADS, 2])
    return tl.reshape(tl.permute(pairs, (0, 1, 3, 2, 4)), matrix.shape)


@triton.jit
def access_order(tile: tl.tensor) -> tl.tensor:
    """Return the 64 indices of a tile, in the order in which to load or store its rows.

    In a product, each of the four warps has 16 consecutive rows. A load or a store deals rows to
    the warps 8 at a time. In the order 0-7, 16-23, 32-39, 48-55, 8-15, 24-31, ... each row goes to
    the warp that has it in the product, so nothing moves between warps.
    """
    i = tl.arange(0, SIZE)
    first_of_warp = i // 8 % 4 * 16
    return first_of_warp + i // 32 * 8 + i % 8 + tile * SIZE


@triton.jit
def to_access_order(tile: tl.tensor) -> tl.tensor:
    """Reorder the rows of [64, n], or of [64, n, 1], as `access_order` does. Returns [64, n]."""
    by_warp = tl.reshape(tile, [4, 2, 8, tile.shape[1]])
    return tl.reshape(tl.permute(by_warp, (1, 0, 2, 3)), [SIZE, tile.shape[1]])
