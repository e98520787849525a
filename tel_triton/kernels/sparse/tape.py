"""The walk, which writes what each row reaches to a tape, and the fold, which reads it backwards.

A warp's tape is [room, rows, 2] words. Each row fills its own column from both ends:

    0                 (leaves, forks)
    1                 the leaves [first, stop) that this tapeful covers, reached or not
    2 + i             leaf i: (its number, its probability)
    room - 1 - j      fork j: (its split, its logit)

A fork is a node where the row goes both ways, and no other has a gradient. When a tape fills, it is used, and the
walk starts again from the root. It passes by each subtree that is done, and writes a leaf of probability 0 for it.
The fold carries that subtree's mass over, so a fork gets its gradient once, in the tapeful where it ends. Given in
parts, the gradient would be a long sum that nearly cancels.
"""

import triton
import triton.language as tl

from ..common.formula import run
from .subwarp import fetch, hold, logits, own_lane


@triton.jit
def _shift(stack: tl.tuple, pushes: tl.tensor, value: tl.tensor, pops: tl.tensor) -> tl.tuple:
    """A stack in registers, which cannot be indexed."""
    padded, shifted = (value,) + stack + (stack[len(stack) - 1],), ()
    for i in tl.static_range(len(stack)):
        shifted = shifted + (tl.where(pushes, padded[i], tl.where(pops, padded[i + 2], stack[i])),)
    return shifted


@triton.jit
def _write(record_ptr: tl.tensor, number: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    WORD: tl.constexpr = record_ptr.dtype.element_ty
    record = tl.join(number.to(WORD), value.to(WORD, bitcast=value.dtype.is_floating()))
    tl.store(record_ptr[:, None] + tl.arange(0, 2)[None, :], record, mask[:, None])


@triton.jit
def _read(tape: tl.tensor, place: tl.tensor, mask: tl.tensor) -> tl.tuple:
    records = tape + 2 * (place * mask.shape[0] + tl.arange(0, mask.shape[0]))
    return tl.split(tl.load(records[:, None] + tl.arange(0, 2)[None, :], mask[:, None], 0))


@triton.jit
def _header(tape: tl.tensor, place: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    records = tape + 2 * (place * ROWS + tl.arange(0, ROWS))
    return tl.load(records).to(tl.int32), tl.load(records + 1).to(tl.int32)


@triton.jit
def counts(tape: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """Each row's leaves and forks."""
    return _header(tape, 0, ROWS)


@triton.jit
def is_whole(tape: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Whether a walk's last tapeful was also its first."""
    return tl.max(_header(tape, 1, ROWS)[0]) == 0


@triton.jit
def read_leaf(tape: tl.tensor, i: tl.tensor, mask: tl.tensor, SUM: tl.constexpr) -> tl.tuple:
    """The number and the probability of each row's leaf i."""
    number, reach = _read(tape, 2 + i, mask)
    return number.to(tl.int32), reach.to(SUM, bitcast=True)


@triton.jit
def read_fork(
    tape: tl.tensor, masses: tl.tensor, room: tl.tensor, j: tl.tensor, mask: tl.tensor
) -> tl.tuple:
    """The split of each row's fork j, or -1, and the gradient of its logit, after `fold`."""
    ROWS: tl.constexpr = mask.shape[0]
    lane = tl.arange(0, ROWS)
    split = tl.load(tape + 2 * (lane + (room - 1 - j) * ROWS), mask, -1)
    return split, tl.load(masses + lane + (room - 1 - j) * ROWS, mask, 0)


@triton.jit
def read_nodes(
    tape: tl.tensor, room: tl.tensor, i: tl.tensor, leaves: tl.tensor, forks: tl.tensor
) -> tl.tuple:
    """For several i, the numbers of each row's leaf i and of its fork i's split, or -1."""
    ROWS: tl.constexpr = leaves.shape[0]
    records, i = tape + 2 * tl.arange(0, ROWS)[None, :], i[:, None]
    leaf = tl.load(records + 2 * ROWS * (2 + i), i < leaves[None, :], -1)
    return leaf, tl.load(records + 2 * ROWS * (room - 1 - i), i < forks[None, :], -1)


@triton.jit
def leaf_masses(
    masses: tl.tensor, i: tl.tensor, DEPTH: tl.constexpr, ROWS: tl.constexpr
) -> tl.tensor:
    """Where `fold` expects the mass of each row's leaf i."""
    return masses + tl.arange(0, ROWS) + (2 * DEPTH + i) * ROWS


@triton.jit
def _log2(number: tl.tensor) -> tl.tensor:
    """Rounded down, for a number that a float32 holds."""
    return (number.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127


@triton.jit
def _split_at(place: tl.tensor, height: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    """Its number, counted over the warp's trees."""
    LEAVES: tl.constexpr = 2**DEPTH
    return (place & -LEAVES) - (place >> DEPTH) + ((place & LEAVES - 1 | LEAVES) >> height) - 1


@triton.jit
def _place_of(split: tl.tensor, DEPTH: tl.constexpr) -> tl.tuple:
    """The way back from `_split_at`: a split's place and height."""
    tree, node = split // (2**DEPTH - 1), split % (2**DEPTH - 1) + 1
    height = DEPTH - _log2(node)
    return (tree - 1 << DEPTH) + (node << height), height


@triton.jit
def walk(
    x_ptr: tl.tensor, split_ptr: tl.tensor, bias_ptr: tl.tensor, gamma: tl.tensor, tape: tl.tensor, room: tl.tensor,
    rows: tl.tensor, done: tl.tensor, stop: tl.tensor,
    FEATURES: tl.constexpr, DEPTH: tl.constexpr, TEAM: tl.constexpr, BRANCHES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Fill the tape with what each of the first `rows` rows reaches from leaf `done` on. Returns the leaf it got to.

    A thread's place is the first leaf under its node, counted over the warp's trees, and the node's height. Bit h of
    `pending` says that a right child of height h is waiting, with its probability on the stack.
    """
    LEAVES: tl.constexpr = 2**DEPTH
    RECORD: tl.constexpr = 2 * TEAM.rows
    lane, is_writer = own_lane(TEAM)
    x = hold(x_ptr, tl.minimum(lane, rows - 1), FEATURES, TEAM)
    active = (lane < rows) & (done < stop)
    place, height, pending = (
        done & -LEAVES,
        tl.full([32], DEPTH, tl.int32),
        tl.zeros([32], tl.int32),
    )
    leaves, forks, reach, stack = pending, pending, tl.full([32], 1, gamma.dtype), ()
    for _ in tl.static_range(max(1, DEPTH - 1)):
        stack = stack + (reach,)
    tape += 2 * lane
    split = _split_at(place, height, DEPTH)
    weights = fetch(split_ptr, bias_ptr, tl.where(active, split, 0), FEATURES, TEAM)
    while tl.max(active.to(tl.int32)) != 0:
        logit = logits(x, weights, FEATURES, TEAM, gamma.dtype)
        left, right = run(BRANCHES, (logit, gamma))
        # A NaN forks, so that its gradient is written, but only once, so that the row does not go everywhere.
        goes_left = ~(left == 0)
        is_fork = goes_left & ~(right == 0) & (reach == reach)
        left, right, half = reach * left, reach * right, 1 << height - 1
        is_low, is_old = height == 1, place + half <= done
        stays_left, size = goes_left & ~is_old, (pending | LEAVES) & -(pending | LEAVES)
        moved = tl.where(is_low, (place & -size) + size, tl.where(stays_left, place, place + half))
        height = tl.where(is_low, _log2(size), height - 1)
        next_split = _split_at(moved, height, DEPTH)
        weights = fetch(
            split_ptr, bias_ptr, tl.where(active & (moved < stop), next_split, 0), FEATURES, TEAM
        )

        # The rest of the turn is done while the next split is on its way.
        _write(tape + (room - 1 - forks) * RECORD, split, logit, is_writer & active & is_fork)
        forks += (active & is_fork).to(tl.int32)
        has_left = active & ((is_low & goes_left) | (is_old & is_fork))
        has_right = active & is_low & (is_fork | ~goes_left)
        _write(tape + (2 + leaves) * RECORD, place, tl.where(is_old, 0, left), is_writer & has_left)
        leaves += has_left.to(tl.int32)
        _write(tape + (2 + leaves) * RECORD, place + 1, right, is_writer & has_right)
        leaves += has_right.to(tl.int32)

        pushes, split, place = (
            stays_left & is_fork & ~is_low,
            next_split,
            tl.where(active, moved, place),
        )
        reach = tl.where(
            is_low, tl.where(pending == 0, 1, stack[0]), tl.where(stays_left, left, right)
        )
        pending = tl.where(is_low, pending & ~size, tl.where(pushes, pending | half, pending))
        stack = _shift(stack, pushes, right, is_low)
        active &= ~is_low | ((place < stop) & (leaves + forks + 3 * DEPTH + 4 <= room))
    place = tl.where(lane < rows, place, stop)
    _write(tape, leaves, forks, is_writer)
    _write(tape + RECORD, done, place, is_writer)
    tl.debug_barrier()
    return place


@triton.jit
def fold(
    tape: tl.tensor, masses: tl.tensor, gamma: tl.tensor, room: tl.tensor, tapefuls: tl.tensor,
    DEPTH: tl.constexpr, ROWS: tl.constexpr, GRADIENT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A leaf pushes its mass, and a fork adds the top two. Returns each row's largest gradient.

    `masses` is [room, rows]: two sets of DEPTH carried masses, the leaves' masses, and the forks' gradients from the
    end. A fork that is not finished leaves its left mass in one set, by height, and the next tapeful reads it there.
    """
    lane, peak, stack = tl.arange(0, ROWS), tl.zeros([ROWS], gamma.dtype), ()
    leaves, forks = counts(tape, ROWS)
    first, stop = _header(tape, 1, ROWS)
    for _ in tl.static_range(DEPTH + 1):
        stack = stack + (peak,)
    while tl.max(forks) > 0:
        has_forks = forks > 0
        split, logit = _read(tape, room - forks, has_forks)
        leaf = _read(tape, 1 + leaves, has_forks)[0]
        mass = tl.load(leaf_masses(masses, leaves - 1, DEPTH, ROWS), has_forks, 0)
        place, height = _place_of(split.to(tl.int32), DEPTH)
        pushes = (
            has_forks & (leaves > 0) & (leaf >= place)
        )  # a fork closes once every leaf under it is pushed
        closes, middle = has_forks & ~pushes, place + (1 << height - 1)
        carried, goes_on = 2 * (height - 1) + tapefuls % 2, place + (1 << height) > stop
        left = stack[0] + tl.load(masses + lane + carried * ROWS, closes & (middle <= first), 0)
        tl.store(masses + lane + (carried ^ 1) * ROWS, left, closes & goes_on)
        gradient = tl.where(
            goes_on,
            0,
            run(GRADIENT, (logit.to(gamma.dtype, bitcast=True), gamma, left, stack[1]))[0],
        )
        tl.store(masses + lane + (room - forks) * ROWS, gradient, closes)
        peak = tl.where(closes, tl.maximum(peak, tl.abs(gradient)), peak)
        total, stack = left + stack[1], _shift(stack, pushes, mass, closes)
        stack = (tl.where(closes, total, stack[0]),) + stack[1:]
        leaves, forks = leaves - pushes.to(tl.int32), forks - closes.to(tl.int32)
    tl.debug_barrier()
    return peak
