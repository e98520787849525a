"""The two launches that steer gamma: one tallies a sample, and one applies the rule.

In `_layer/steering`, `engines.py` says what a tally is, and `rule.py` holds the rule.
"""

from math import gcd

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..checks import MIN_GAMMA
from .common.formula import run
from .runtime import replay
from .runtime.device import launch_context, on_device_of
from .runtime.jit import cdiv, jit_kernel, power_of_2
from .runtime.replay import launch

# The paths that a warp follows at once. It has not been tuned.
LANES = tl.constexpr(16)
# The threads that read one split together, and the widest load of each. With more of them, every
# thread would hold a copy of more lanes' state.
SPLIT_THREADS = 8
VECTOR_BYTES = 16
# The loads of a split that are in flight together.
UNROLLED_LOADS = tl.constexpr(4)
# The tallies that `move_gamma_kernel` adds up at a time.
TILE_TALLIES = tl.constexpr(1024)
NARROWEST_EDGE = tl.constexpr(MIN_GAMMA / 2)


def tally(
    x: Tensor, stride: int, split_weight: Tensor, split_bias: Tensor | None, gamma: Tensor
) -> Tensor:
    """Count the leaves that every `stride`-th row reaches.

    Args:
        x: [..., features], contiguous and with at least one row.
        stride: The distance between the sample's rows.
        split_weight: [trees, splits, features].
        split_bias: [trees, splits], or None.
        gamma: 0-d, on x's device.

    Returns:
        [pairs, 3] in float64, a tally for each pair of a row and a tree.
    """
    split_weight = split_weight.contiguous()
    split_bias = None if split_bias is None else split_bias.contiguous()
    trees, splits, features = split_weight.shape
    sample_rows = cdiv(x.numel() // features, stride)

    def work() -> tuple[Tensor]:
        # A vector must divide the row, so that every row is aligned to it.
        vector = gcd(features, VECTOR_BYTES // split_weight.itemsize)
        tallies = x.new_empty(trees * sample_rows, 3, dtype=torch.float64)
        launch(
            tally_kernel,
            len(tallies),
            x,
            split_weight,
            split_bias,
            gamma,
            tallies,
            sample_rows,
            stride,
            splits,
            FEATURES=features,
            COLUMNS=min(SPLIT_THREADS * vector, power_of_2(features)),
            num_warps=1,
        )
        return (tallies,)

    with on_device_of(x, "triton"):
        key = (tally, sample_rows, stride, split_weight.shape, launch_context())
        (tallies,) = replay.run(key, (x, split_weight, split_bias, gamma, None), work)
    assert tallies is not None
    return tallies


def move_gamma(gamma: Tensor, tallies: Tensor, rule: str, target: float, depth: int) -> None:
    """Add up the tallies, and overwrite gamma with what the rule makes of them.

    Args:
        gamma: 0-d, in float64.
        tallies: [any, 3], contiguous.
        rule: The text of a formula of gamma, the target, the leaves in a tree, and a tally.
        target: The leaves that a row should reach.
        depth: The trees' depth.
    """
    count = tallies.shape[0]

    def work() -> tuple[()]:
        launch(move_gamma_kernel, 1, gamma, tallies, count, target, 2**depth, RULE=rule)
        return ()

    with on_device_of(gamma, "triton"):
        key = (move_gamma, count, rule, depth, launch_context())
        replay.run(key, (gamma, tallies, target, None), work)


@jit_kernel
def tally_kernel(
    # The inputs: [any, FEATURES], [trees, splits, FEATURES], [trees, splits] or None, and 0-d.
    x_ptr: tl.tensor,
    split_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    gamma_ptr: tl.tensor,
    # The output, [trees, sample_rows, 3].
    tally_ptr: tl.tensor,
    # The sample is every `row_step`-th row of x.
    sample_rows: tl.tensor,
    row_step: tl.tensor,
    splits: tl.tensor,
    # The width of x, and how much of it is loaded at a time.
    FEATURES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Count the leaves that one row reaches in one tree. A program is one warp, and owns a pair.

    One path after another would take as many steps as the row reaches splits, each a wait for
    memory. So LANES lanes start at the root together, and at each fork half of them go each way. A
    lane that is alone on its path walks what lies below it depth first.

    Nodes are numbered from 1 here, so that n has the children 2n and 2n + 1. A split's *bit* is the
    number of leaves under each of its children.
    """
    SUM: tl.constexpr = tl.float64 if x_ptr.dtype.element_ty == tl.float64 else tl.float32
    pair = tl.program_id(0).to(tl.int64)
    x_ptr += pair % sample_rows * row_step * FEATURES
    first_split = pair // sample_rows * splits
    edge = 0.5 * tl.load(gamma_ptr).to(SUM)

    lane = tl.arange(0, LANES)
    node = tl.full([LANES], 1, tl.int32)
    bit = tl.zeros([LANES], tl.int32) + (splits + 1) // 2
    # The lanes that are on this lane's path, itself included.
    sharers = tl.full([LANES], LANES, tl.int32)
    # Whether the row would reach the node at the narrowest gamma too.
    is_always_reached = tl.full([LANES], True, tl.int1)
    # The bits of the forks whose other child is still to visit, and of those that no gamma removes.
    pending = tl.zeros([LANES], tl.int32)
    fixed = tl.zeros([LANES], tl.int32)
    # A row reaches one leaf more than it has forks. Lanes that meet one together each count a share
    # of it, in units of 1 / LANES.
    forks = tl.zeros([LANES], tl.int32)
    fixed_forks = tl.zeros([LANES], tl.int32)
    nans = tl.zeros([LANES], tl.int32)

    # A lane that has finished has the bit 0, and waits at the root.
    while tl.max(bit) > 0:
        is_active = bit > 0
        logit = _logits(x_ptr, split_ptr, bias_ptr, first_split + node - 1, FEATURES, COLUMNS, SUM)
        is_fork = is_active & (tl.abs(logit) < edge)
        is_fixed_fork = is_fork & is_always_reached & (tl.abs(logit) < NARROWEST_EDGE)
        forks += tl.where(is_fork, LANES // sharers, 0)
        fixed_forks += tl.where(is_fixed_fork, LANES // sharers, 0)
        nans |= (logit != logit).to(tl.int32)

        # Go down to the child that the row leans to. At a fork, the other child goes to half of the
        # sharers or, if there are none, is left pending. Leaves need no visit.
        is_shared = is_fork & (sharers > 1)
        sharers = tl.where(is_shared, sharers // 2, sharers)
        takes_other = is_shared & ((lane & sharers) != 0)
        node = 2 * node + ((logit < 0) != takes_other).to(tl.int32)
        is_always_reached = tl.where(takes_other, is_fixed_fork, is_always_reached)
        defers = is_fork & ~is_shared & (bit > 1)
        pending = tl.where(defers, pending | bit, pending)
        fixed = tl.where(defers & is_fixed_fork, fixed | bit, fixed)

        # From a leaf, go to the other child of the lowest pending fork, if there is one.
        is_at_leaf = bit <= 1
        lowest = tl.where(is_at_leaf, pending & -pending, 0)
        other_child = (node // tl.maximum(lowest, 1)) ^ 1
        node = tl.where(is_at_leaf, tl.where(lowest > 0, other_child, 1), node)
        bit = tl.where(is_at_leaf, lowest, bit) // 2
        is_always_reached = tl.where(is_at_leaf, (fixed & lowest) != 0, is_always_reached)
        pending &= ~lowest
        fixed &= ~lowest

    leaves = 1 + tl.sum(forks) // LANES
    fewest_leaves = (1 + tl.sum(fixed_forks) // LANES).to(tl.float64)
    tl.store(tally_ptr + 3 * pair, 1)
    tl.store(tally_ptr + 3 * pair + 1, leaves)
    tl.store(tally_ptr + 3 * pair + 2, tl.where(tl.max(nans) > 0, float("nan"), fewest_leaves))


@triton.jit
def _logits(
    x_ptr: tl.tensor,
    split_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    split: tl.tensor,
    FEATURES: tl.constexpr,
    COLUMNS: tl.constexpr,
    SUM: tl.constexpr,
) -> tl.tensor:
    """Return the logit of the row at `x_ptr` at each lane's split, as [LANES]."""
    sums = tl.zeros([LANES, COLUMNS], SUM)
    for start in tl.range(0, FEATURES, COLUMNS, loop_unroll_factor=UNROLLED_LOADS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        x = tl.load(x_ptr + column, column < FEATURES, 0).to(SUM)
        weight = tl.load(split_ptr + split[:, None] * FEATURES + column, column < FEATURES, 0)
        # A plain product could be fused into the sum across threads, which would then round
        # differently in each of the threads that stand for a lane.
        sums = tl.fma(tl.broadcast_to(x, sums.shape), weight.to(SUM), sums)
    logit = tl.sum(sums, 1)
    if bias_ptr is not None:
        logit += tl.load(bias_ptr + split).to(SUM)
    return logit


@jit_kernel
def move_gamma_kernel(
    # Gamma in float64, which is overwritten, and the tallies, [count, 3].
    gamma_ptr: tl.tensor,
    tally_ptr: tl.tensor,
    count: tl.tensor,
    # The rule's other inputs, and its formula.
    target: tl.float64,
    tree_leaves: tl.tensor,
    RULE: tl.constexpr,
) -> None:
    """Add up the tallies and apply the rule, in one program."""
    pairs = tl.zeros([TILE_TALLIES], tl.float64)
    leaves = tl.zeros([TILE_TALLIES], tl.float64)
    fewest_leaves = tl.zeros([TILE_TALLIES], tl.float64)
    for start in range(0, count, TILE_TALLIES):
        index = start + tl.arange(0, TILE_TALLIES).to(tl.int64)
        pairs += tl.load(tally_ptr + 3 * index, index < count, 0)
        leaves += tl.load(tally_ptr + 3 * index + 1, index < count, 0)
        fewest_leaves += tl.load(tally_ptr + 3 * index + 2, index < count, 0)

    settings = (tl.full([], target, tl.float64), tl.full([], tree_leaves, tl.float64))
    totals = (tl.sum(pairs), tl.sum(leaves), tl.sum(fewest_leaves))
    (moved,) = run(RULE, (tl.load(gamma_ptr),) + settings + totals)
    # Every warp must have read gamma before one writes it.
    tl.debug_barrier()
    tl.store(gamma_ptr, moved)
