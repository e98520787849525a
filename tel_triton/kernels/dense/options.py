"""The launch options of the forward and backward kernels, which are there for speed.

Triton waits for each product, so these kernels are bound by latency, and only another program on
the same multiprocessor can fill the gaps. The options aim at four such programs in forward, and two
in backward. Each function for `Choices` lists them fastest first, and the first that fits is taken.
"""

from ..runtime.compiler import Choices
from ..runtime.jit import cdiv, power_of_2, with_registers
from .bf16x3 import SLICE, Packing
from .plan import MAX_PROGRAM_TILES, SIZE, Plan, Tier

# The registers of a thread, if four programs of four warps are to fit a multiprocessor.
FORWARD_REGISTERS = 128
# A tier with lists counts as large if each multiprocessor would have more tiles than this, were
# every list full.
LARGE_TIER_TILES = 64


def tiles_per_program(plan: Plan, rows: int, tier: Tier, is_last_tier: bool) -> int:
    """Return the most tiles that a program takes, in a tier of a chunk with this many rows."""
    settings = plan.job.settings
    multiprocessors = plan.job.gpu.multiprocessors
    tiles = cdiv(rows, SIZE)
    programs = settings.block_programs * multiprocessors

    is_above_compact_lists = plan.job.is_compact and not is_last_tier
    if not plan.has_lists or tier.first == 0 or is_above_compact_lists:
        # Round the programs down, since a few more would take a whole wave of their own.
        programs_per_block = max(programs // tier.blocks, cdiv(tiles, MAX_PROGRAM_TILES))
        return cdiv(tiles, programs_per_block)

    if plan.job.is_compact:
        # Most of these lists are a tile or two long, and any further program would be idle.
        return MAX_PROGRAM_TILES

    # With lists, the result must divide a segment, so it is a power of 2.
    tier_tiles = tiles * tier.blocks
    if tier_tiles > LARGE_TIER_TILES * multiprocessors:
        has_slow_tiles = plan.x_packing.width > SIZE and not plan.streams
        return cdiv(settings.list_step, 2) if has_slow_tiles else settings.list_step
    return min(MAX_PROGRAM_TILES, power_of_2(cdiv(tier_tiles, max(1, programs))))


def forward_choices(plan: Plan, is_last_tier: bool) -> Choices:
    """Return the forward kernel's options, with room for four programs up to 64 features."""
    if plan.streams:
        return Choices([{"PREFETCHES": False, "num_stages": stages} for stages in (2, 1)])
    holds_little = not plan.fuses_splits or plan.x_packing.width <= SIZE
    options = {"PREFETCHES": holds_little and plan.x_packing.pieces == 1, "num_stages": 1}
    # Under the cap, two cases would spill: products other than wgmma, which hold the splits in
    # registers too, and the compensated products of an upper tier or beside compact lists.
    is_tight = plan.is_full_precision and (plan.job.is_compact or not is_last_tier)
    if holds_little and plan.job.gpu.has_wgmma and not is_tight:
        options |= with_registers(FORWARD_REGISTERS)
    return Choices([options])


def backward_choices(plan: Plan, is_last_tier: bool) -> Choices:
    """Return the backward kernel's options, which load ahead as far as two programs have room."""
    holds_leaves = is_last_tier and plan.backward_fuses_leaves
    plain = {
        "GRAD_SPLIT_WIDTH": _accumulator_width(plan, plan.x_packing),
        "GRAD_LEAF_WIDTH": _accumulator_width(plan, plan.grad_y_packing) if holds_leaves else 0,
        "X_IN_REGISTERS": False,
        "LEAVES_LAST": False,
        "num_stages": 1,
    }
    if plan.streams:
        return Choices([plain | {"num_stages": 2}, plain])

    if is_last_tier and plan.streams_leaves:
        return Choices([plain | {"num_stages": stages} for stages in (3, 2, 1)], resident=2)

    x_fills_tile = plan.x_packing.width >= SIZE
    # An x of under 64 columns would not be loaded ahead if it went to registers. An upper tier's x
    # never goes there: that may add up the features in another order, and both passes must agree on
    # the blocks reached.
    x_in_registers = is_last_tier and x_fills_tile
    # Triton loads num_stages - 1 tiles ahead. With row lists, the rows' load depends on the list's,
    # and each of the two gets half of that distance.
    stages_per_tile = 2 if is_last_tier and plan.has_lists else 1
    # Loading further ahead than this was no faster on an H100.
    distances = (1,) if x_fills_tile and plan.x_packing.pieces > 1 else (2, 1)
    # With the leaves last, the probabilities wait in shared memory. In registers, two pieces of
    # them would spill. But the widest rows spill anyway, and more so with the leaves last.
    spills_anyway = plan.x_packing.width > SIZE and not plan.is_full_precision
    tries_leaves_last = (
        holds_leaves and plan.fuses_splits and plan.sum_order > 1 and not spills_anyway
    )

    options = []
    for tiles_ahead in distances:
        stages = 1 + tiles_ahead * stages_per_tile
        pipelined = plain | {"X_IN_REGISTERS": x_in_registers, "num_stages": stages}
        if tries_leaves_last:
            options.append(pipelined | {"LEAVES_LAST": True})
        options.append(pipelined)
    options.append(plain)
    return Choices(options, resident=2)


def _accumulator_width(plan: Plan, packing: Packing) -> int:
    """The width of the accumulator [width, 64] that sums a weight's gradient in registers.

    wgmma needs a width of 64, and other products spill at 32. So two pieces of 32 are stacked.
    """
    has_two_pieces = plan.sum_order == 2 and packing.pieces > 1
    may_stack = has_two_pieces and plan.job.gpu.has_wgmma and not plan.streams
    if may_stack and packing.width == SIZE // 2:
        return SIZE
    return max(SLICE.value, packing.width)
