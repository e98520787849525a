"""The dense algorithm's forward kernel. The package's docstring has the algorithm and its words.

Some Triton releases miscompile wgmma on more than four warps, so the kernel is launched with four.
"""

import triton
import triton.language as tl

from ..runtime.jit import jit_kernel, should_skip, wait_for_previous_kernel
from .bf16x3 import FULL_ORDER, in_registers, multiply, slices, store_pieces, to_pieces
from .layout import SIZE, access_order, leaf_at, shuffled, to_columns
from .logits import held_logits, streamed_logits, unfused_logits
from .routing import descend, has_nan_split, load_scale
from .tiers.handover import load_root, store_child_roots
from .tiers.row_lists import Block, list_start, own_tiles, rows_at, store_marks, visits_at
from .tiers.visits import store_visit_roots
from .tiles import load_columns, load_rows, load_rows_direct, operand_pointers, write_result


@jit_kernel
def dense_forward_kernel(
    # The probe's gate, or None to run in any case.
    gate_ptr: tl.tensor,
    # The width of the band.
    gamma_ptr: tl.tensor,
    # Fused splits: packed x.
    x_ptr: tl.tensor,
    # Fused splits: the tier's packed splits.
    split_ptr: tl.tensor,
    # Unfused splits: x @ split.T, as [rows, split_stride].
    logit_ptr: tl.tensor,
    # The biases, [columns].
    bias_ptr: tl.tensor,
    # The probability with which each row enters each block. See tiers/handover.py.
    root_ptr: tl.tensor,
    # The row lists, or None if each block takes every row. See tiers/row_lists.py.
    list_ptr: tl.tensor,
    # The tiles in each segment of those lists.
    count_ptr: tl.tensor,
    # Compact lists: each one's first tile, and the visit of each entry. See tiers/visits.py.
    start_ptr: tl.tensor,
    visit_ptr: tl.tensor,
    # Last tier with fused leaves: the packed leaves.
    leaf_ptr: tl.tensor,
    # Last tier with unfused leaves: their probabilities go to [rows, SUM_ORDER, leaf_stride].
    probability_ptr: tl.tensor,
    # Upper tier: where the roots of the tier below go.
    child_root_ptr: tl.tensor,
    # Upper tier: where the marks of the tier below go.
    mark_ptr: tl.tensor,
    # Above compact lists: where each word's first visit goes, and the counters.
    first_visit_ptr: tl.tensor,
    counter_ptr: tl.tensor,
    # Last tier with fused leaves: each block's part of y goes to [blocks, block_stride, pitch].
    # The pitch is GROUP · OUTPUTS, padded to a multiple of 4. Compact lists have [visits, pitch].
    y_ptr: tl.tensor,
    # The rows of x.
    rows: tl.tensor,
    # Upper tier: the blocks of the tier below.
    blocks_below: tl.tensor,
    # Above compact lists: how many visits there is room for.
    max_visits: tl.tensor,
    # The rows padded to whole tiles, which each block has in a buffer [blocks, rows]. The suffix
    # lets Triton assume a multiple of 16: see runtime/jit.py.
    block_stride: tl.tensor,
    # The columns of all tiers.
    split_stride: tl.tensor,
    # The columns of the last tier.
    leaf_stride: tl.tensor,
    # The launch's first block, counted within the tier.
    first_block: tl.tensor,
    # How many blocks the launch has.
    blocks: tl.tensor,
    # The most tiles that a program takes.
    program_tiles: tl.tensor,
    # Fused splits: the formats of the packed matrices.
    X_PACKING: tl.constexpr,
    SPLIT_PACKING: tl.constexpr,
    # Whether the splits are streamed.
    STREAMS: tl.constexpr,
    # Fused leaves: a tree's outputs.
    OUTPUTS: tl.constexpr,
    # The trees in a block that have outputs of their own, or 1.
    GROUP: tl.constexpr,
    # Fused leaves: their packed format.
    LEAF_PACKING: tl.constexpr,
    # The height of the tier's subtrees.
    HEIGHT: tl.constexpr,
    # Whether this is the top tier.
    IS_TOP: tl.constexpr,
    # The routing's arithmetic. See routing.py.
    SPLIT_FORMULA: tl.constexpr,
    # The order of the product for the logits. See bf16x3.py.
    ORDER: tl.constexpr,
    # The order of the product for y.
    SUM_ORDER: tl.constexpr,
    # For speed alone: whether to load the next tile's x early.
    PREFETCHES: tl.constexpr,
    # For speed alone: whether to start before the previous kernel has ended.
    OVERLAPS: tl.constexpr,
) -> None:
    """Route rows through the blocks of one tier.

    A program takes up to `program_tiles` tiles of one block's rows, and other programs take the
    rest. For each tile it computes the logits, routes them down to the leaves, and stores what the
    next kernel needs.

    A pointer that a launch does not use is None. Each test of one, like each test of a constant, is
    settled at compile time.
    """
    HOLDS_SPLITS: tl.constexpr = x_ptr is not None and not STREAMS
    # Direct loads are faster, but add up the features in another order than backward does. That is
    # safe in the last tier only: both passes must agree on which blocks a row reaches.
    LOADS_DIRECT: tl.constexpr = HOLDS_SPLITS and child_root_ptr is None

    wait_for_previous_kernel(OVERLAPS)
    if should_skip(gate_ptr):
        return
    number, first, stop = own_tiles(count_ptr, first_block, blocks, rows, program_tiles)
    if first >= stop:
        return
    start = list_start(start_ptr, number, first, rows, block_stride)
    column = number * SIZE + tl.arange(0, SIZE)
    block = Block(number, start, column, block_stride, list_ptr, visit_ptr, rows)

    # Load what the program holds for all of its tiles.
    bias = tl.load(bias_ptr + column)
    scale = load_scale(gamma_ptr)
    if LOADS_DIRECT:
        split = load_rows_direct(split_ptr, access_order(number), SPLIT_PACKING)
        if PREFETCHES:
            x = load_rows_direct(x_ptr, _direct_rows(block, first), X_PACKING)
    elif HOLDS_SPLITS:
        split = load_rows(split_ptr, column, SPLIT_PACKING)
    if HOLDS_SPLITS:
        split_slices = slices(split[0])
    if leaf_ptr is not None:
        leaf = load_columns(leaf_ptr, column, tl.arange(0, LEAF_PACKING.width), LEAF_PACKING)
    # This comes last, because it has a barrier that no load can move across.
    has_nan = has_nan_split(bias)

    # At full precision, addresses that were hoisted out of the loop would spill.
    for tile in tl.range(first, stop, disable_licm=SUM_ORDER == FULL_ORDER):
        entry = tl.arange(0, SIZE) + tile * SIZE
        row, is_row = rows_at(block, entry)

        # 1. logits = x @ split.T + bias
        if LOADS_DIRECT and PREFETCHES:
            next_row = _direct_rows(block, tl.minimum(tile + 1, stop - 1))
            logits = held_logits(
                in_registers(x), split, split_slices, bias, X_PACKING, ORDER, SUM_ORDER
            )
            # The next tile's x arrives while this one is routed.
            x = load_rows_direct(x_ptr, next_row, X_PACKING)
        elif HOLDS_SPLITS:
            if LOADS_DIRECT:
                x = load_rows_direct(x_ptr, _direct_rows(block, tile), X_PACKING)
            else:
                x = load_rows(x_ptr, row, X_PACKING)
            logits = held_logits(x, split, split_slices, bias, X_PACKING, ORDER, SUM_ORDER)
        elif STREAMS:
            logits = streamed_logits(
                x_ptr, split_ptr, bias, block, row, X_PACKING, SPLIT_PACKING, ORDER, SUM_ORDER
            )
        else:
            logits = unfused_logits(logit_ptr, bias, block, tile, split_stride)

        # 2. Route down to the leaves.
        root = load_root(root_ptr, block, entry, row, is_row, IS_TOP)
        _, probabilities = descend(logits, scale, root, has_nan, HEIGHT, SPLIT_FORMULA)
        probability = to_columns(probabilities[-1])

        # 3. Hand the leaves' probabilities to the tier below, to a matmul, or to the held leaves.
        if first_visit_ptr is not None:
            marks = store_marks(mark_ptr, probabilities[-1], block, row, blocks_below)
            store_visit_roots(
                child_root_ptr,
                first_visit_ptr,
                counter_ptr,
                probability,
                marks,
                block,
                row,
                max_visits,
            )
        elif child_root_ptr is not None:
            store_child_roots(child_root_ptr, probability, block, tile)
            store_marks(mark_ptr, probabilities[-1], block, row, blocks_below)
        elif probability_ptr is not None:
            pointers = operand_pointers(probability_ptr, row, column, leaf_stride, SUM_ORDER)
            store_pieces(pointers, leaf_stride, to_pieces(probability, SUM_ORDER))
        else:
            y = _weigh_leaves(probability, leaf, SUM_ORDER)
            if GROUP > 1:  # noqa: SIM102 (the first test is at compile time, the second at run time)
                if has_nan:
                    y = _weigh_leaves_with_nan(probability, leaf, OUTPUTS, HEIGHT, SUM_ORDER)
            _store_part(y_ptr, y, block, tile, first_block, GROUP * OUTPUTS)


@triton.jit
def _direct_rows(block: Block, tile: tl.tensor) -> tl.tensor:
    """A tile's rows, in the order that `load_rows_direct` needs."""
    row, _ = rows_at(block, access_order(tile))
    return row


@triton.jit
def _weigh_leaves(probability: tl.tensor, leaf: tl.tuple, SUM_ORDER: tl.constexpr) -> tl.tensor:
    """probability @ leaf: the block's part of y, with `shuffled` columns."""
    return multiply(to_pieces(probability, SUM_ORDER), leaf, SUM_ORDER, SUM_ORDER)


@triton.jit
def _weigh_leaves_with_nan(
    probability: tl.tensor,
    leaf: tl.tuple,
    OUTPUTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    SUM_ORDER: tl.constexpr,
) -> tl.tensor:
    """As `_weigh_leaves`, but a NaN probability spoils only the outputs of its own tree.

    Where a block's trees have outputs of their own, `leaf` is block-diagonal. In a plain product,
    NaN times its zeros would reach the other trees' outputs too.
    """
    output = shuffled(tl.arange(0, leaf[0].shape[1])[None, :])
    tree_of_leaf = leaf_at(tl.arange(0, SIZE)) >> HEIGHT
    is_own_output = tree_of_leaf[:, None] == output // OUTPUTS
    is_nan = ~(probability == probability)
    y = _weigh_leaves(tl.where(is_nan, 0, probability), leaf, SUM_ORDER)

    # A second product counts the NaN probabilities that belong to each output.
    nans = to_pieces(is_nan.to(tl.float32), 1)
    own_outputs = to_pieces(is_own_output.to(tl.float32), 1)
    nan_counts = multiply(nans, own_outputs, 1, 1)
    return tl.where(nan_counts > 0, float("nan"), y)


@triton.jit
def _store_part(
    y_ptr: tl.tensor,
    y: tl.tensor,
    block: Block,
    tile: tl.tensor,
    first_block: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """Store a tile of the block's part of y. Another kernel adds the parts, in a fixed order."""
    PITCH: tl.constexpr = (WIDTH + 3) // 4 * 4
    entry = access_order(tile)
    row, is_row = rows_at(block, entry)
    if block.visit_ptr is None:
        part_ptr = y_ptr + (block.start - first_block * block.stride) * PITCH
        write_result(part_ptr, y, row, is_row, PITCH, ATOMIC=False)
    else:
        write_result(y_ptr, y, visits_at(block, entry), is_row, PITCH, ATOMIC=False)
