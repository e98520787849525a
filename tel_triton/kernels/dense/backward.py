"""The dense algorithm's backward kernel. The package's docstring has the algorithm and its words.

Some Triton releases miscompile wgmma on more than four warps, or on a transposed operand that was
computed rather than loaded. So the kernel is launched with four warps, and it sums the weights'
gradients transposed: x.T @ grad_logits, in which the transposed operand is a loaded one.
"""

import triton
import triton.language as tl

from ..runtime.jit import jit_kernel, should_skip, wait_for_previous_kernel
from .bf16x3 import (
    accumulate,
    add_by_size,
    in_registers,
    multiply,
    slices,
    store_pieces,
    to_pieces,
    transposed,
)
from .layout import SIZE, access_order, leaf_at, shuffled, to_columns, unshuffled
from .logits import held_logits, streamed_logits, unfused_logits
from .routing import ascend, descend, has_nan_split, load_scale
from .tiers.handover import load_child_values, load_root, store_root_value
from .tiers.row_lists import Block, list_start, own_tiles, rows_at
from .tiers.visits import load_visit_values
from .tiles import (
    load_columns,
    load_result,
    load_rows,
    load_stacked,
    operand_pointers,
    write_result,
)


@jit_kernel
def dense_backward_kernel(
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
    # Last tier with held or streamed leaves: the packed leaves.
    leaf_ptr: tl.tensor,
    # Any other last tier: grad_y @ leaf.T, as [rows, leaf_stride].
    leaf_value_ptr: tl.tensor,
    # Upper tier: the values that the tier below has stored.
    child_value_ptr: tl.tensor,
    # With `leaf_ptr`: packed grad_y, with `block_stride` rows for each group.
    grad_y_ptr: tl.tensor,
    # Where each block's own value goes, if a tier above needs it.
    root_value_ptr: tl.tensor,
    # Upper tier: forward's marks, which say which of the children's values were stored.
    mark_ptr: tl.tensor,
    # Above compact lists: the first visit of each word of those marks.
    first_visit_ptr: tl.tensor,
    # For each column, the number of its split among those of all trees, or -1.
    split_map_ptr: tl.tensor,
    # The same for its leaf.
    leaf_map_ptr: tl.tensor,
    # Unfused splits: the logits' gradient goes to [rows, SUM_ORDER, split_stride], for a matmul.
    grad_logit_ptr: tl.tensor,
    # The next four are zeroed sums to add to. Each is None if it is not needed, or if a matmul
    # computes it. This is [rows, pitch], where the pitch is FEATURES padded to a multiple of 4.
    grad_x_ptr: tl.tensor,
    # [splits, FEATURES].
    grad_split_ptr: tl.tensor,
    # [leaves, OUTPUTS].
    grad_leaf_ptr: tl.tensor,
    # [splits].
    grad_bias_ptr: tl.tensor,
    # The rows of x.
    rows: tl.tensor,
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
    # The last tier's blocks in each group.
    group_blocks: tl.tensor,
    # If DETERMINISTIC: the round's first tile.
    first_tile: tl.tensor,
    # If DETERMINISTIC: the tiles in a segment of the row lists.
    segment_tiles: tl.tensor,
    # The width of x, without padding.
    FEATURES: tl.constexpr,
    # Fused splits: the formats of the packed matrices.
    X_PACKING: tl.constexpr,
    SPLIT_PACKING: tl.constexpr,
    # Whether the splits are streamed.
    STREAMS: tl.constexpr,
    # Whether the leaves are streamed for their values. A matmul then computes their gradient.
    STREAMS_LEAVES: tl.constexpr,
    # Fused leaves: a tree's outputs.
    OUTPUTS: tl.constexpr,
    # The trees in a block that have outputs of their own, or 1.
    GROUP: tl.constexpr,
    # Fused leaves: the formats of the packed matrices.
    LEAF_PACKING: tl.constexpr,
    GRAD_Y_PACKING: tl.constexpr,
    # The height of the tier's subtrees.
    HEIGHT: tl.constexpr,
    # Whether this is the top tier.
    IS_TOP: tl.constexpr,
    # The routing's arithmetic. See routing.py.
    SPLIT_FORMULA: tl.constexpr,
    MERGE_FORMULA: tl.constexpr,
    # The order of the products for logits and values. See bf16x3.py.
    ORDER: tl.constexpr,
    # The order of the products for the gradients.
    SUM_ORDER: tl.constexpr,
    # Whether the launch is a round, in which no two programs write one address.
    DETERMINISTIC: tl.constexpr,
    # The widths of the accumulators for the weights' gradients. See `_add_outer_products`.
    GRAD_SPLIT_WIDTH: tl.constexpr,
    GRAD_LEAF_WIDTH: tl.constexpr,
    # For speed alone: whether x stays in registers for its products.
    X_IN_REGISTERS: tl.constexpr,
    # For speed alone: whether stage 3 is put off to the end of the loop.
    LEAVES_LAST: tl.constexpr,
    # For speed alone: whether to start before the previous kernel has ended.
    OVERLAPS: tl.constexpr,
) -> None:
    """Compute the gradients that come from the blocks of one tier.

    A program takes up to `program_tiles` tiles of one block's rows. For each tile it routes down
    again, finds the leaves' values, and merges those back up, which gives the logits' gradient. It
    adds to grad_x tile by tile. It sums the gradients of the weights that it holds in registers,
    and adds those to memory once, at the end.

    Several programs share a block, so they add to its weights' gradients with atomics. Several
    blocks share a row, so the same goes for grad_x. If the launch is DETERMINISTIC, each block
    instead stores its own part of grad_x, in [blocks, the round's rows, pitch], and each program
    adds to its own copy of the weights' gradients, in [programs · 64, width].

    A pointer that a launch does not use is None. Each test of one, like each test of a constant, is
    settled at compile time.
    """
    HOLDS_SPLITS: tl.constexpr = x_ptr is not None and not STREAMS
    HOLDS_LEAVES: tl.constexpr = leaf_ptr is not None and not STREAMS_LEAVES
    X_PITCH: tl.constexpr = (FEATURES + 3) // 4 * 4

    wait_for_previous_kernel(OVERLAPS)
    if should_skip(gate_ptr):
        return
    if DETERMINISTIC:
        number, first, stop = own_tiles(
            count_ptr, first_block, blocks, rows, program_tiles, first_tile, segment_tiles
        )
    else:
        number, first, stop = own_tiles(count_ptr, first_block, blocks, rows, program_tiles)
    if first >= stop:
        return
    start = list_start(start_ptr, number, first, rows, block_stride)
    column = number * SIZE + tl.arange(0, SIZE)
    block = Block(number, start, column, block_stride, list_ptr, visit_ptr, rows)

    # Load what the program holds for all of its tiles, and start its sums.
    bias = tl.load(bias_ptr + column)
    scale = load_scale(gamma_ptr)
    if HOLDS_SPLITS:
        split = load_rows(split_ptr, column, SPLIT_PACKING)
        grad_split = tl.zeros([GRAD_SPLIT_WIDTH, SIZE], tl.float32)
        split_slices = slices(split[0])
    if HOLDS_LEAVES:
        leaf = load_rows(leaf_ptr, column, LEAF_PACKING)
        grad_leaf = tl.zeros([GRAD_LEAF_WIDTH, SIZE], tl.float32)
    if leaf_ptr is not None:
        group = number // group_blocks
        grad_y_ptr += group * block_stride * (GRAD_Y_PACKING.pieces * GRAD_Y_PACKING.width)
    has_nan = has_nan_split(bias)
    if grad_x_ptr is not None and DETERMINISTIC:
        # Move to where row 0 would be in this block's part.
        block_in_round = number - first_block
        round_tiles = tl.num_programs(0) // blocks * program_tiles
        grad_x_ptr += (block_in_round * round_tiles - first_tile) * (SIZE * X_PITCH)
    # [warps, rows of threads, columns]. Each thread sums its own two rows, so the loop needs no
    # shuffle.
    grad_bias = tl.zeros([4, 8, SIZE], tl.float32)

    # Addresses that were hoisted out of the loop would spill. The kernel's shared memory leaves
    # almost no L1, so a spill is a trip to L2.
    for tile in tl.range(first, stop, disable_licm=True):
        entry = tl.arange(0, SIZE) + tile * SIZE
        row, is_row = rows_at(block, entry)

        # 1. logits = x @ split.T + bias
        if HOLDS_SPLITS:
            x = load_rows(x_ptr, row, X_PACKING)
            operand = in_registers(x) if X_IN_REGISTERS else x
            logits = held_logits(operand, split, split_slices, bias, X_PACKING, ORDER, SUM_ORDER)
        elif STREAMS:
            logits = streamed_logits(
                x_ptr, split_ptr, bias, block, row, X_PACKING, SPLIT_PACKING, ORDER, SUM_ORDER
            )
        else:
            logits = unfused_logits(logit_ptr, bias, block, tile, split_stride)

        # 2. Route down to the leaves.
        root = load_root(root_ptr, block, entry, row, is_row, IS_TOP)
        positions, probabilities = descend(logits, scale, root, has_nan, HEIGHT, SPLIT_FORMULA)

        # 3. grad_leaf += grad_y.T @ probability
        if HOLDS_LEAVES:
            grad_y = _load_grad_y(grad_y_ptr, row, GRAD_Y_PACKING)
        if grad_leaf_ptr is not None:
            probability = to_pieces(to_columns(probabilities[-1]), SUM_ORDER)
        if grad_leaf_ptr is not None and not LEAVES_LAST:
            grad_leaf = _add_outer_products(
                grad_leaf, grad_y, probability, grad_y_ptr, row, GRAD_Y_PACKING
            )

        # 4. values = grad_y @ leaf.T. The last tier divides them by gamma, so that stage 5 gives
        # the gradient of the logits, and not of the positions.
        if HOLDS_LEAVES:
            values = multiply(grad_y, transposed(leaf), len(grad_y), ORDER) * scale
        elif STREAMS_LEAVES:
            values = scale * _streamed_values(
                grad_y_ptr, leaf_ptr, row, column, GRAD_Y_PACKING, LEAF_PACKING, ORDER
            )
        elif leaf_value_ptr is not None:
            values = load_result(leaf_value_ptr + number * SIZE, tile, leaf_stride) * scale
        elif first_visit_ptr is not None:
            values = load_visit_values(child_value_ptr, first_visit_ptr, mark_ptr, block, row)
        else:
            values = load_child_values(child_value_ptr, mark_ptr, block, tile, row)

        # 5. Merge the values up to the root.
        grad_slots, root_value = ascend(
            values, positions, probabilities, root, HEIGHT, MERGE_FORMULA
        )
        if root_value_ptr is not None:
            store_root_value(root_value_ptr, root_value, block, tile)
        grad_logits = to_columns(grad_slots)

        # 6. grad_bias += grad_logits
        #    grad_x += grad_logits @ split
        #    grad_split += x.T @ grad_logits
        grad_bias += tl.sum(tl.reshape(grad_logits, [4, 2, 8, SIZE]), 1)
        grad_pieces = to_pieces(grad_logits, SUM_ORDER)
        if HOLDS_SPLITS:
            # A product starts with a fence, which would wait for grad_x's atomics. So with one
            # piece, grad_split's product comes before them. With more pieces that order would
            # spill registers, so it comes after.
            if grad_split_ptr is not None and SUM_ORDER == 1:
                grad_split = _add_outer_products(grad_split, x, grad_pieces, x_ptr, row, X_PACKING)
            if grad_x_ptr is not None:
                _add_to_grad_x(grad_x_ptr, grad_pieces, split, block, tile, X_PITCH, DETERMINISTIC)
            if grad_split_ptr is not None and SUM_ORDER > 1:
                grad_split = _add_outer_products(grad_split, x, grad_pieces, x_ptr, row, X_PACKING)
        elif STREAMS:
            for feature in range(0, X_PACKING.width, SIZE):
                if grad_x_ptr is not None:
                    span = feature + tl.arange(0, SIZE)
                    weights = load_columns(split_ptr, column, span, SPLIT_PACKING)
                    _add_to_grad_x(
                        grad_x_ptr,
                        grad_pieces,
                        weights,
                        block,
                        tile,
                        X_PITCH,
                        DETERMINISTIC,
                        feature,
                    )
                if grad_split_ptr is not None:
                    addend = _streamed_grad_split(x_ptr, grad_pieces, row, feature, X_PACKING)
                    split_row = _gradient_rows(split_map_ptr, block, DETERMINISTIC)
                    _add_to_grad_split(grad_split_ptr, addend, split_row, feature, FEATURES)
        elif grad_logit_ptr is not None:
            pointers = operand_pointers(grad_logit_ptr, row, column, split_stride, SUM_ORDER)
            store_pieces(pointers, split_stride, grad_pieces)

        # Load the bias again for the next tile: to keep it through the loop takes 16 registers.
        bias = tl.load(bias_ptr + column)
        # Stage 3, if it was put off.
        if grad_leaf_ptr is not None and LEAVES_LAST:
            grad_leaf = _add_outer_products(
                grad_leaf, grad_y, probability, grad_y_ptr, row, GRAD_Y_PACKING
            )

    # 7. Add the program's sums to the weights' gradients.
    split_row = _gradient_rows(split_map_ptr, block, DETERMINISTIC)
    if grad_leaf_ptr is not None:
        leaf_row = _gradient_rows(leaf_map_ptr, block, DETERMINISTIC)[:, None]
    grad_bias = tl.sum(tl.sum(grad_bias, 1), 0)
    if grad_split_ptr is not None and HOLDS_SPLITS:
        grad_split = _unstacked(grad_split, X_PACKING)
        _add_to_grad_split(grad_split_ptr, grad_split, split_row, 0, FEATURES)
        if X_PACKING.width > FEATURES:
            # The padding of x starts with a column of ones, whose weight's gradient is the bias's.
            # With the loop's own sum unused, the compiler drops it, which frees 16 registers.
            grad_bias = _gradient_of_ones(grad_split, FEATURES)
    if grad_bias_ptr is not None:
        tl.atomic_add(grad_bias_ptr + split_row, grad_bias, split_row >= 0, sem="relaxed")
    if grad_leaf_ptr is not None:
        _add_to_grad_leaf(
            grad_leaf_ptr, grad_leaf, leaf_row, OUTPUTS, GROUP, GRAD_Y_PACKING, HEIGHT
        )


@triton.jit
def _load_grad_y(grad_y_ptr: tl.tensor, row: tl.tensor, GRAD_Y_PACKING: tl.constexpr) -> tl.tuple:
    """A tile of grad_y. At a width of 8, its two pieces fill a product's 16 columns together."""
    if GRAD_Y_PACKING.width < 16:
        return load_stacked(grad_y_ptr, row, GRAD_Y_PACKING)
    else:
        return load_rows(grad_y_ptr, row, GRAD_Y_PACKING)


@triton.jit
def _streamed_values(
    grad_y_ptr: tl.tensor,
    leaf_ptr: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    GRAD_Y_PACKING: tl.constexpr,
    LEAF_PACKING: tl.constexpr,
    ORDER: tl.constexpr,
) -> tl.tensor:
    """grad_y[row] @ leaf[column].T, loading both packed operands 64 outputs at a time."""
    total = tl.zeros([SIZE, SIZE], tl.float32)
    for start in range(0, LEAF_PACKING.width, SIZE):
        output = start + tl.arange(0, SIZE)
        grad_y = load_columns(grad_y_ptr, row, output, GRAD_Y_PACKING)
        leaf = load_columns(leaf_ptr, column, output, LEAF_PACKING)
        total = add_by_size(total, grad_y, transposed(leaf), GRAD_Y_PACKING.pieces, ORDER)
    return total


@triton.jit
def _add_outer_products(
    total: tl.tensor,
    loaded: tl.tuple,
    computed: tl.tuple,
    matrix_ptr: tl.tensor,
    row: tl.tensor,
    PACKING: tl.constexpr,
) -> tl.tensor:
    """total + loaded.T @ computed: one tile's contribution to the gradient of a held weight.

    `loaded` is the rows `row` of the packed matrix at `matrix_ptr`. If `total` is twice as wide as
    they are, they are loaded again with their two pieces stacked. Each half of the total then sums
    one piece's products, and `_unstacked` adds the halves.
    """
    if total.shape[0] > loaded[0].shape[1]:
        loaded = load_stacked(matrix_ptr, row, PACKING)
    return accumulate(total, transposed(loaded), computed, len(loaded), len(computed))


@triton.jit
def _unstacked(total: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    """A total of `_add_outer_products` as [width, columns], with its halves added if it has two."""
    if total.shape[0] == PACKING.width:
        return total
    else:
        return tl.sum(tl.reshape(total, [2, PACKING.width, SIZE]), 0)


@triton.jit
def _streamed_grad_split(
    x_ptr: tl.tensor,
    grad_logits: tl.tuple,
    row: tl.tensor,
    first_feature: tl.tensor,
    X_PACKING: tl.constexpr,
) -> tl.tensor:
    """x.T @ grad_logits, for one tile and 64 of its features."""
    x = load_columns(x_ptr, row, first_feature + tl.arange(0, SIZE), X_PACKING)
    return multiply(transposed(x), grad_logits, X_PACKING.pieces, len(grad_logits))


@triton.jit
def _gradient_of_ones(grad_split: tl.tensor, FEATURES: tl.constexpr) -> tl.tensor:
    """The biases' gradient: that of the column of ones with which the padding of x starts."""
    feature = tl.trans(shuffled(tl.arange(0, grad_split.shape[0])[None, :]))
    return tl.sum(tl.where(feature == FEATURES, grad_split, 0), 0)


@triton.jit
def _gradient_rows(map_ptr: tl.tensor, block: Block, DETERMINISTIC: tl.constexpr) -> tl.tensor:
    """For each column, the row of a weight's gradient that it adds to, or -1 for none."""
    if DETERMINISTIC:
        return tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    else:
        return tl.load(map_ptr + block.column)


@triton.jit
def _add_to_grad_x(
    grad_x_ptr: tl.tensor,
    grad_logits: tl.tuple,
    split: tl.tuple,
    block: Block,
    tile: tl.tensor,
    PITCH: tl.constexpr,
    DETERMINISTIC: tl.constexpr,
    first_feature: tl.tensor = 0,
) -> None:
    """Add grad_logits @ split to a tile of grad_x, or store it in the block's own part."""
    grad_x = multiply(grad_logits, split, len(grad_logits), len(grad_logits))
    row, is_row = rows_at(block, access_order(tile))
    write_result(grad_x_ptr, grad_x, row, is_row, PITCH, not DETERMINISTIC, first_feature)


@triton.jit
def _add_to_grad_split(
    grad_split_ptr: tl.tensor,
    addend: tl.tensor,
    split_row: tl.tensor,
    first_feature: tl.tensor,
    FEATURES: tl.constexpr,
) -> None:
    """Add [shuffled features from `first_feature` on, columns] to the splits' gradient."""
    feature = first_feature + tl.arange(0, addend.shape[0])[None, :]
    pointers = grad_split_ptr + split_row.to(tl.int64)[:, None] * FEATURES + feature
    addend = unshuffled(tl.trans(addend))
    mask = (split_row[:, None] >= 0) & (feature < FEATURES)
    tl.atomic_add(pointers, addend, mask, sem="relaxed")


@triton.jit
def _add_to_grad_leaf(
    grad_leaf_ptr: tl.tensor,
    total: tl.tensor,
    leaf_row: tl.tensor,
    OUTPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    GRAD_Y_PACKING: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> None:
    """Add [the group's outputs, columns] to the leaves' gradient. A leaf takes its own tree's."""
    tree = (leaf_at(tl.arange(0, SIZE)) >> HEIGHT)[:, None] % GROUP
    output = tl.arange(0, GRAD_Y_PACKING.width)[None, :] - tree * OUTPUTS
    pointers = grad_leaf_ptr + leaf_row.to(tl.int64) * OUTPUTS + output
    mask = (leaf_row >= 0) & (output >= 0) & (output < OUTPUTS)
    addend = tl.trans(_unstacked(total, GRAD_Y_PACKING))
    if GRAD_Y_PACKING.is_shuffled:
        addend = unshuffled(addend)
    else:
        # The interpreter's atomics misread a view unless it is copied. The compiler drops this.
        addend = addend * 1.0
    tl.atomic_add(pointers, addend, mask, sem="relaxed")
