"""The walk, which writes what each row reaches to a tape, and the fold, which reads it backwards.

A warp's tape is [room, rows, 2] words. Each row fills its own column from both ends:

    0                 (leaves, forks), or (leaves, ~forks) unless it is whole: all of the walk is in this one tapeful
    1 + i             leaf i: (its number, its probability)
    room - 2 - 2j     fork j: (the leaves before it, unused)
    room - 1 - 2j     fork j: (its split, its logit)

A fork is a node where the row goes both ways, and no other has a gradient. When a tape fills, it is used, and the
walk starts again from the root. It passes by each subtree that is done, and writes a leaf of probability 0 for it.
Gradients are linear in the leaves' masses, so the tapefuls add up.
"""

import triton
import triton.language as tl

from .formula import run
from .team import hold, logits, own_lane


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
    record = tl.join(number.to(WORD), value.to(WORD, bitcast=True))
    tl.store(record_ptr[:, None] + tl.arange(0, 2)[None, :], record, mask[:, None])


@triton.jit
def read(tape: tl.tensor, place: tl.tensor, mask: tl.tensor, SUM: tl.constexpr) -> tl.tuple:
    """A record of each row: a number and a value."""
    records = tape + 2 * (place * mask.shape[0] + tl.arange(0, mask.shape[0]))
    number, value = tl.split(tl.load(records[:, None] + tl.arange(0, 2)[None, :], mask[:, None], 0))
    return number.to(tl.int32), value.to(SUM, bitcast=True)


@triton.jit
def counts(tape: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """Each row's leaves and forks."""
    header = tape + 2 * tl.arange(0, ROWS)
    forks = tl.load(header + 1).to(tl.int32)
    return tl.load(header).to(tl.int32), tl.maximum(forks, ~forks)


@triton.jit
def is_whole(tape: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    return tl.min(tl.load(tape + 2 * tl.arange(0, ROWS) + 1)) >= 0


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
    RECORD: tl.constexpr = 2 * TEAM[0]
    lane, is_writer = own_lane(TEAM)
    x = hold(x_ptr, tl.minimum(lane, rows - 1), FEATURES, TEAM, gamma.dtype)
    active = (lane < rows) & (done < stop)
    place, height, pending = done & -LEAVES, tl.full([32], DEPTH, tl.int32), tl.zeros([32], tl.int32)
    leaves, forks, reach, stack = pending, pending, tl.full([32], 1, gamma.dtype), ()
    for _ in tl.static_range(max(1, DEPTH - 1)):
        stack = stack + (reach,)
    tape += 2 * lane
    while tl.max(active.to(tl.int32)) != 0:
        split = (place & -LEAVES) - (place >> DEPTH) + ((place & LEAVES - 1 | LEAVES) >> height) - 1
        logit = logits(x, split_ptr, bias_ptr, tl.where(active, split, 0), FEATURES, TEAM)
        left, right = run(BRANCHES, (logit, gamma))
        # A NaN forks, so that its gradient is written, but only once, so that the row does not go everywhere.
        goes_left = ~(left == 0)
        is_fork = goes_left & ~(right == 0) & (reach == reach)
        left, right, half = reach * left, reach * right, 1 << height - 1
        is_low, is_old = height == 1, place + half <= done

        _write(tape + (room - 1 - 2 * forks) * RECORD, split, logit, is_writer & active & is_fork)
        tl.store(tape + (room - 2 - 2 * forks) * RECORD, leaves, is_writer & active & is_fork)
        forks += (active & is_fork).to(tl.int32)
        has_left = active & ((is_low & goes_left) | (is_old & is_fork))
        has_right = active & is_low & (is_fork | ~goes_left)
        _write(tape + (1 + leaves) * RECORD, place, tl.where(is_old, 0, left), is_writer & has_left)
        leaves += has_left.to(tl.int32)
        _write(tape + (1 + leaves) * RECORD, place + 1, right, is_writer & has_right)
        leaves += has_right.to(tl.int32)

        goes_left &= ~is_old
        pushes, size = goes_left & is_fork & ~is_low, (pending | LEAVES) & -(pending | LEAVES)
        moved = tl.where(is_low, (place & -size) + size, tl.where(goes_left, place, place + half))
        place = tl.where(active, moved, place)
        height = tl.where(is_low, (size.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127, height - 1)
        reach = tl.where(is_low, tl.where(pending == 0, 1, stack[0]), tl.where(goes_left, left, right))
        pending = tl.where(is_low, pending & ~size, tl.where(pushes, pending | half, pending))
        stack = _shift(stack, pushes, right, is_low)
        active &= ~is_low | ((place < stop) & (leaves + 2 * forks + 2 * DEPTH + 3 <= room))
    place = tl.where(lane < rows, place, stop)
    header = tl.join(leaves, tl.where((done == 0) & (place >= stop), forks, ~forks))
    tl.store(tape[:, None] + tl.arange(0, 2)[None, :], header, is_writer[:, None])
    tl.debug_barrier()
    return place


@triton.jit
def fold(
    tape: tl.tensor, masses: tl.tensor, gamma: tl.tensor, room: tl.tensor,
    DEPTH: tl.constexpr, ROWS: tl.constexpr, GRADIENT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A leaf pushes its mass, and a fork adds the top two. Returns each row's largest gradient.

    `masses` is [room, rows]. It has leaf i's at 1 + i, and gets the gradient of fork j's logit at room - 1 - j.
    """
    lane, peak, stack = tl.arange(0, ROWS), tl.zeros([ROWS], gamma.dtype), ()
    leaves, forks = counts(tape, ROWS)
    for _ in tl.static_range(DEPTH + 1):
        stack = stack + (peak,)
    while tl.max(forks) > 0:
        fork = tape + 2 * (lane + (room + 1 - 2 * forks) * ROWS)
        closes = tl.load(fork - 2 * ROWS, forks > 0, -1) == leaves
        logit = tl.load(fork + 1, forks > 0, 0).to(gamma.dtype, bitcast=True)
        pushes, mass = (forks > 0) & ~closes, tl.load(masses + lane + leaves * ROWS, forks > 0, 0)
        gradient = run(GRADIENT, (logit, gamma, stack[0], stack[1]))[0]
        tl.store(masses + lane + (room - forks) * ROWS, gradient, closes)
        peak = tl.where(closes, tl.maximum(peak, tl.abs(gradient)), peak)
        total, stack = stack[0] + stack[1], _shift(stack, pushes, mass, closes)
        stack = (tl.where(closes, total, stack[0]),) + stack[1:]
        leaves, forks = leaves - pushes.to(tl.int32), forks - closes.to(tl.int32)
    tl.debug_barrier()
    return peak
