"""The tree logic of the dense kernels, on a block of 64 columns in registers.

A block is one subtree of height 6 at the bottom of a deep tree, or 64 >> DEPTH whole shallow trees. Its
columns are ordered so that each level is the upper half of what remains once the levels below it are cut
off, with the left children before the right ones. For one tree of depth 3, by the turns that lead to them:

    splits   -    root  L    R    LL   RL   LR   RR
    leaves   LLL  RLL   LRL  RRL  LLR  RLR  LRR  RRR

Going down or up a level is then only a matter of naming registers. With several trees, each of those
places is one column per tree. The splits above a subtree, its ancestors, have a tile of their own.
"""

import triton
import triton.language as tl

from .routing import branches, logit_gradient

HEIGHT = tl.constexpr(6)
COLUMNS = tl.constexpr(64)


def count_blocks(trees: int, depth: int) -> int:
    return -(-(trees << depth) // COLUMNS.value)


@triton.constexpr_function
def trees_in_block(depth: int) -> int:
    return max(1, 64 >> depth)


@triton.jit
def locate(block: tl.tensor, trees: tl.tensor, DEPTH: tl.constexpr) -> tl.tuple:
    """For each column: its split and its leaf, both counted over all trees, and whether each exists."""
    LEVELS: tl.constexpr = DEPTH if DEPTH < HEIGHT else HEIGHT
    TREES: tl.constexpr = COLUMNS >> LEVELS
    column = tl.arange(0, COLUMNS)
    place = column // TREES
    width, offset, leaf = (
        tl.full([COLUMNS], 1, tl.int32),
        tl.zeros([COLUMNS], tl.int32),
        tl.zeros([COLUMNS], tl.int32),
    )
    for level in tl.static_range(LEVELS):
        turn, is_deeper = (place >> level) & 1, place >> (level + 1) > 0
        width, offset = tl.where(is_deeper, 2 * width, width), tl.where(is_deeper, 2 * offset + turn, offset)
        leaf = 2 * leaf + turn
    tree = (block >> (DEPTH - LEVELS)) * TREES + column % TREES
    split = tree * (2**DEPTH - 1) + (_root(block, DEPTH - LEVELS) * width + offset - 1)
    is_tree = tree < trees if TREES > 1 else tl.full([COLUMNS], True, tl.int1)
    return split, is_tree & (place > 0), block * COLUMNS + ((column % TREES << LEVELS) + leaf), is_tree


@triton.jit
def _root(block: tl.tensor, ANCESTORS: tl.constexpr) -> tl.tensor:
    """The block's top node, counted from 1 in its tree."""
    return (block % 2**ANCESTORS).to(tl.int32) + 2**ANCESTORS


@triton.jit
def locate_ancestors(block: tl.tensor, DEPTH: tl.constexpr) -> tl.tuple:
    """For each ancestor's column: its split, whether it exists, and whether the block lies on its right."""
    ANCESTORS: tl.constexpr = DEPTH - HEIGHT
    column = tl.arange(0, 16 if ANCESTORS <= 16 else 32)  # tl.dot takes no fewer than 16
    child = _root(block, ANCESTORS) >> column
    return (block >> ANCESTORS) * (2**DEPTH - 1) + ((child >> 1) - 1), column < ANCESTORS, (child & 1) == 1


@triton.jit
def _halves(tile: tl.tensor) -> tl.tuple:
    return tl.split(tl.permute(tl.reshape(tile, [tile.shape[0], 2, tile.shape[1] // 2]), (0, 2, 1)))


@triton.jit
def _concatenate(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.permute(tl.join(first, second), (0, 2, 1)), [first.shape[0], 2 * first.shape[1]])


@triton.jit
def product(factors: tl.tensor) -> tl.tensor:
    """Along each row, as [rows, 1]. Zero beats NaN: a NaN split must not spoil rows that never get to it."""
    if factors.shape[1] == 1:
        return factors
    else:
        first, second = _halves(factors)
        return product(tl.where((first == 0) | (second == 0), 0, first * second))


@triton.jit
def descend(logits: tl.tensor, roots: tl.tensor, band: tl.tuple, ROUTING: tl.constexpr) -> tl.tensor:
    """The leaves' probabilities, from the splits' logits and the probabilities [rows, trees] of the roots."""
    if logits.shape[1] == roots.shape[1]:
        return roots
    else:
        above, level = _halves(logits)
        parent = descend(above, roots, band, ROUTING)
        left, right = branches(tl.where(parent == 0, 0, level), band, ROUTING)  # zero beats NaN here too
        return _concatenate(parent * left, parent * right)


@triton.jit
def ascend(
    logits: tl.tensor, masses: tl.tensor, band: tl.tuple, ROUTING: tl.constexpr, TREES: tl.constexpr
) -> tl.tuple:
    """The logits' gradients and the roots' masses [rows, TREES], from the leaves' masses."""
    if logits.shape[1] == TREES:
        return tl.zeros(masses.shape, masses.dtype), masses
    else:
        above, level = _halves(logits)
        left, right = _halves(masses)
        gradients, roots = ascend(above, left + right, band, ROUTING, TREES)
        return _concatenate(gradients, logit_gradient(level, left, right, band, ROUTING)), roots
