"""Routing a tile through a block: down from logits to probabilities, and up from values.

Tensors here are [rows, threads, n], in the layout that layout.py draws. Two tuples recur:

    positions        The splits' positions, as `to_levels` cuts them. Entry 0 is slot 0, which lies
                     above a thread's heap, and entries 1 to 4 are the heap's levels.
    probabilities    Entry 0 is the probability of the split just above a thread's heap. Then come
                     the heap's levels, from the first that the trees use, and last the leaves.

The routing's own arithmetic comes as two formulas, which `formula.run` unrolls:

    SPLIT_FORMULA   (position, probability) -> (left probability, right probability)
    MERGE_FORMULA   (position, probability, left value, right value) -> (value, position's gradient)
"""

import triton
import triton.language as tl

from ..common.formula import run
from ..runtime.jit import nan_unless_positive
from .layout import (
    FULL_HEIGHT,
    HEAP_HEIGHT,
    SIZE,
    THREADS,
    append_level,
    to_levels,
    to_slots,
)

# Two splits lie above a thread's heap: its parent and its grandparent. Each has a bit in the
# thread's index, which is 0 in the threads to the split's left, and 1 in those to its right.
PARENT_BIT = tl.constexpr(1)
GRANDPARENT_BIT = tl.constexpr(2)


@triton.jit
def load_scale(gamma_ptr: tl.tensor) -> tl.tensor:
    """Return 1 / gamma, rounded up so that a logit on the band's edge falls outside the band."""
    gamma = nan_unless_positive(tl.load(gamma_ptr))
    return tl.div_rn(1 + 2.0**-23, gamma)


@triton.jit
def has_nan_split(bias: tl.tensor) -> tl.tensor:
    """Whether any split of a block is not finite. Packing has made such a split's bias NaN."""
    return tl.min((bias == bias).to(tl.int32)) == 0


@triton.jit
def descend(
    logits: tl.tensor,
    scale: tl.tensor,
    root: tl.tensor,
    has_nan: tl.tensor,
    HEIGHT: tl.constexpr,
    SPLIT_FORMULA: tl.constexpr,
) -> tl.tuple:
    """Route a tile of rows from a block's roots to its leaves.

    Args:
        logits: [rows, columns].
        scale: From `load_scale`.
        root: [rows, threads, 1], the probability with which each row enters the block.
        has_nan: From `has_nan_split`.
        HEIGHT: The height of the block's subtrees.
        SPLIT_FORMULA: The routing's formula for the way down.

    Returns:
        The tuples `positions` and `probabilities`. The leaves' probabilities,
        [rows, threads, slots], are `probabilities[-1]`.
    """
    positions = to_levels(to_slots(logits * scale + 0.5))
    roots = tl.broadcast_to(root, positions[_first_level(HEIGHT)].shape)
    if has_nan:
        roots = _spread_nan(positions, roots, HEIGHT, SPLIT_FORMULA)
    return positions, _probabilities(positions, roots, HEIGHT, SPLIT_FORMULA)


@triton.jit
def ascend(
    values: tl.tensor,
    positions: tl.tuple,
    probabilities: tl.tuple,
    root: tl.tensor,
    HEIGHT: tl.constexpr,
    MERGE_FORMULA: tl.constexpr,
) -> tl.tuple:
    """Merge the leaves' values up to a block's roots, and find each split's gradient on the way.

    Args:
        values: [rows, columns], the leaves' values.
        positions: From `descend`.
        probabilities: From `descend`.
        root: As for `descend`.
        HEIGHT: The height of the block's subtrees.
        MERGE_FORMULA: The routing's formula for the way up.

    Returns:
        The positions' gradients, [rows, threads, slots], which are 0 in a slot that is unused or a
        copy. And the roots' values. At full height those are [rows, threads, 1], and a row's
        threads agree.
    """
    FIRST: tl.constexpr = _first_level(HEIGHT)
    values = to_slots(values)

    # Up through each thread's own heap.
    heap_gradients = ()
    for level in tl.static_range(HEAP_HEIGHT, FIRST - 1, -1):
        left, right = tl.split(tl.reshape(values, positions[level].shape + [2]))
        probability = probabilities[level - FIRST + 1]
        values, gradient = run(MERGE_FORMULA, (positions[level], probability, left, right))
        heap_gradients = (gradient,) + heap_gradients
    # If `_spread_nan` has made a heap's probability NaN, the splits above it must get NaN too.
    values += 0 * probabilities[1]

    # Up through the splits that threads share. Each gradient goes to the thread whose slot 0 holds
    # that split.
    parent, grandparent = _shared_positions(positions, HEIGHT)
    gradients = tl.zeros_like(values)
    if HEIGHT > HEAP_HEIGHT:
        left, right = _exchange(values, PARENT_BIT)
        values, gradient = run(MERGE_FORMULA, (parent, probabilities[0], left, right))
        gradients = tl.where(_is_left_of(PARENT_BIT), gradient, gradients)
    if HEIGHT == FULL_HEIGHT:
        left, right = _exchange(values, GRANDPARENT_BIT)
        values, gradient = run(MERGE_FORMULA, (grandparent, root, left, right))
        gradients = tl.where(_thread() == 1, gradient, gradients)

    for i in tl.static_range(len(heap_gradients)):
        gradients = append_level(gradients, heap_gradients[i])
    return gradients, values


@triton.constexpr_function
def _first_level(height: int) -> int:
    """The first of a heap's levels, 1 to 4, that subtrees of this height use."""
    return max(1, HEAP_HEIGHT.value + 1 - height)


@triton.jit
def _probabilities(
    positions: tl.tuple, roots: tl.tensor, HEIGHT: tl.constexpr, SPLIT_FORMULA: tl.constexpr
) -> tl.tuple:
    """Pass the roots' probabilities down, level by level."""
    # Down through the splits that threads share. Each thread follows its own side.
    parent, grandparent = _shared_positions(positions, HEIGHT)
    parent_probability = roots
    probability = roots
    if HEIGHT == FULL_HEIGHT:
        left, right = run(SPLIT_FORMULA, (grandparent, roots))
        parent_probability = tl.where(_is_left_of(GRANDPARENT_BIT), left, right)
    if HEIGHT > HEAP_HEIGHT:
        left, right = run(SPLIT_FORMULA, (parent, parent_probability))
        probability = tl.where(_is_left_of(PARENT_BIT), left, right)

    # Down through each thread's own heap.
    probabilities = (parent_probability, probability)
    for level in tl.static_range(_first_level(HEIGHT), HEAP_HEIGHT + 1):
        left, right = run(SPLIT_FORMULA, (positions[level], probability))
        probability = tl.interleave(left, right)
        probabilities = probabilities + (probability,)
    return probabilities


@triton.jit
def _spread_nan(
    positions: tl.tuple, roots: tl.tensor, HEIGHT: tl.constexpr, SPLIT_FORMULA: tl.constexpr
) -> tl.tensor:
    """Return `roots`, with NaN wherever a row reaches a NaN position below that root.

    SPLIT_FORMULA clamps a position, which would turn NaN into an ordinary probability.
    """
    FIRST: tl.constexpr = _first_level(HEIGHT)
    probabilities = _probabilities(positions, roots, HEIGHT, SPLIT_FORMULA)

    # Level 0 stands for both of the shared splits, if the subtrees are high enough to have any.
    TOP: tl.constexpr = 0 if HEIGHT > HEAP_HEIGHT else FIRST
    parent, grandparent = _shared_positions(positions, HEIGHT)
    shared = tl.where(grandparent == grandparent, parent, grandparent)
    levels = (shared,) + positions[1:]

    for level in tl.static_range(TOP, HEAP_HEIGHT + 1):
        is_number = levels[level] == levels[level]
        is_unreached = probabilities[level - FIRST + 1] == 0
        nans = tl.where(is_number | is_unreached, 0, float("nan"))
        by_root = tl.reshape(nans, roots.shape + [nans.shape[2] // roots.shape[2]])
        roots += tl.sum(by_root, 3)
    return roots


@triton.jit
def _shared_positions(positions: tl.tuple, HEIGHT: tl.constexpr) -> tl.tuple:
    """The positions of the parent and of the grandparent of each thread's heap."""
    if HEIGHT == FULL_HEIGHT:
        # In each pair of threads, the left one holds their parent, and the right one the root.
        return _exchange(positions[0], PARENT_BIT)
    else:
        return positions[0], positions[0]


@triton.jit
def _exchange(own: tl.tensor, ANCESTOR_BIT: tl.constexpr) -> tl.tuple:
    """What the threads to the left and to the right of an ancestor hold, by one warp shuffle."""
    # The axes are the rows, the side of the grandparent, and the side of the parent.
    bits = tl.reshape(own, [SIZE, 2, 2]).to(tl.int32, bitcast=True)
    AXIS: tl.constexpr = 2 if ANCESTOR_BIT == PARENT_BIT else 1
    # Triton has no shuffle, but a reduction over two threads is one, and a ^ (a ^ b) is b.
    other_bits = bits ^ tl.xor_sum(bits, AXIS, keep_dims=True)
    other = tl.reshape(other_bits.to(tl.float32, bitcast=True), own.shape)
    left = tl.where(_is_left_of(ANCESTOR_BIT), own, other)
    right = tl.where(_is_left_of(ANCESTOR_BIT), other, own)
    return left, right


@triton.jit
def _is_left_of(ANCESTOR_BIT: tl.constexpr) -> tl.tensor:
    return (_thread() & ANCESTOR_BIT) == 0


@triton.jit
def _thread() -> tl.tensor:
    return tl.arange(0, THREADS)[None, :, None]
