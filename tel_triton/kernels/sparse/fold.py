"""The fold: from the masses of a track's leaves to the gradients of its forks' logits.

The walk wrote each fork before the leaves under it, and the left subtree before the right. Read
from last to first, a track is therefore an expression in postfix order, in which a leaf pushes
its mass and a fork adds the top two. `sparse/__init__.py` has an example.
"""

import triton
import triton.language as tl

from ..common.formula import run
from .tracks import (
    fork_slot,
    leaf_mass_at,
    leaf_slot,
    mass_at,
    read_counts,
    read_range,
    read_record,
)
from .traversal import locate_split, new_stack, push_or_pop


@triton.jit
def fold(
    # The program's tracks, and their masses, in which those of the leaves are filled in.
    tracks_ptr: tl.tensor,
    mass_ptr: tl.tensor,
    gamma: tl.tensor,
    # The slots in a track, and how many legs came before this one.
    capacity: tl.tensor,
    legs: tl.tensor,
    # The sizes, and the routing's `gradient` formula.
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    GRADIENT: tl.constexpr,
) -> tl.tensor:
    """Store the gradient of each fork's logit among the masses. It is 0 for an unfinished fork.

    Returns:
        [ROWS], the largest magnitude among each row's gradients.
    """
    peak = tl.zeros([ROWS], gamma.dtype)
    stack = new_stack(tl.zeros([ROWS], gamma.dtype), DEPTH + 1)
    leaves, forks = read_counts(tracks_ptr, ROWS)
    start, stop = read_range(tracks_ptr, ROWS)
    while tl.max(forks) > 0:
        # 1. Look at the last fork and the last leaf that are left. A row pushes the leaf if it is
        # under the fork. Otherwise all of the fork's leaves are in, and the row closes the fork.
        has_forks = forks > 0
        slot = fork_slot(forks - 1, capacity)
        split, logit_bits = read_record(tracks_ptr, slot, has_forks)
        leaf, _ = read_record(tracks_ptr, leaf_slot(leaves - 1), has_forks)
        leaf_mass = tl.load(leaf_mass_at(mass_ptr, leaves - 1, DEPTH, ROWS), has_forks, 0)
        first_leaf, height = locate_split(split.to(tl.int32), DEPTH)
        pushes = has_forks & (leaves > 0) & (leaf >= first_leaf)
        closes = has_forks & ~pushes

        # 2. A fork that ends in a later leg leaves its left mass for that one. Each height has
        # two slots for this, and a leg reads from one of them and writes to the other.
        first_right_leaf = first_leaf + (1 << (height - 1))
        carry_slot = 2 * (height - 1) + legs % 2
        is_unfinished = first_leaf + (1 << height) > stop
        carry_ptr = mass_at(mass_ptr, carry_slot, ROWS)
        left_mass = stack[0] + tl.load(carry_ptr, closes & (first_right_leaf <= start), 0)
        right_mass = stack[1]
        tl.store(mass_at(mass_ptr, carry_slot ^ 1, ROWS), left_mass, closes & is_unfinished)

        # 3. Find the gradient.
        logit = logit_bits.to(gamma.dtype, bitcast=True)
        gradient = run(GRADIENT, (logit, gamma, left_mass, right_mass))[0]
        gradient = tl.where(is_unfinished, 0, gradient)
        tl.store(mass_at(mass_ptr, slot, ROWS), gradient, closes)
        peak = tl.where(closes, tl.maximum(peak, tl.abs(gradient)), peak)

        # 4. Push the leaf's mass, or replace the top two masses with their sum.
        fork_mass = left_mass + right_mass
        stack = push_or_pop(stack, pushes, leaf_mass, closes)
        stack = (tl.where(closes, fork_mass, stack[0]),) + stack[1:]
        leaves -= pushes.to(tl.int32)
        forks -= closes.to(tl.int32)
    # Other threads than the writers will read the gradients.
    tl.debug_barrier()
    return peak
