"""The two kernels of the dense algorithm. A program owns one block, and takes up to `step` tiles of rows through it.

Each side of a block is in one of these states, which the pointers that are not None tell apart.

    splits    x and split: the kernel multiplies them.        logit: `product` has, since the rows are wide.
              With STREAMS it holds no splits, and reads both 64 features at a time.
    leaves    leaf: the kernel multiplies them.               leaf_side: `product` does, since the outputs are wide.
              below: they are the roots of the next tier's blocks.

x, split, leaf and grad_y are as `pack` leaves them. Matrices shared with `product` are [rows, (terms,) columns].
The pitches of y and grad_x are multiples of 4, so that a thread writes vectors.

Both passes must agree on which blocks a row reaches. So an upper tier never takes x from registers, which may add
the features in another order.

Some Triton releases miscompile wgmma on a computed tile that is transposed, or on more than four warps. So these
kernels have four, and sum the weights' gradients transposed.
"""

import triton
import triton.language as tl

from ..runtime.jit import jit_kernel, nan_unless_positive, should_skip, wait_for_previous_kernel
from .bf16x3 import (
    FULL_ORDER,
    add_logits,
    compensated_product,
    in_registers,
    multiply,
    slices,
    store_terms,
    to_terms,
    transposed,
)
from .layout import (
    SIZE,
    ascend,
    descend,
    inverse,
    leaf_at,
    shuffled,
    to_columns,
    to_levels,
    to_slots,
    unshuffled,
)
from .row_lists import is_marked, mark, own_tiles, rows_at
from .tiers import load_root, store_value
from .tiles import (
    add_outer,
    add_rows,
    add_splits,
    folded,
    load_columns,
    load_operand,
    load_packed,
    load_stacked,
    read_product,
    stored_at,
    stored_rows,
)


@triton.jit
def _add_logits(
    total: tl.tensor, x: tl.tuple, split: tl.tuple, split_slices: tl.tuple,
    X_TERMS: tl.constexpr, ORDER: tl.constexpr, SUM_ORDER: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """total + x @ split.T, where `split_slices` are the slices of the splits' first term."""
    if SUM_ORDER == FULL_ORDER:
        large, small = compensated_product(x, transposed(split), transposed(split_slices), X_TERMS)
        return (total + large) + small
    else:
        return add_logits(total, x, transposed(split), X_TERMS, ORDER)


@triton.jit
def _streamed_products(
    x_ptr: tl.tensor, split_ptr: tl.tensor, row: tl.tensor, column: tl.tensor,
    X: tl.constexpr, SPLITS: tl.constexpr, ORDER: tl.constexpr, SUM_ORDER: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    total = tl.zeros([SIZE, SIZE], tl.float32)
    for start in range(0, X.width, SIZE):
        split = load_columns(split_ptr, column, start + tl.arange(0, SIZE), SPLITS)
        x = load_columns(x_ptr, row, start + tl.arange(0, SIZE), X)
        total = _add_logits(total, x, split, slices(split[0]), X.terms, ORDER, SUM_ORDER)
    return total


@triton.jit
def _numbers(map_ptr: tl.tensor, column: tl.tensor, IN_ORDER: tl.constexpr) -> tl.tensor:
    """The row of a gradient that each column adds to, or -1."""
    return tl.program_id(0) * SIZE + tl.arange(0, SIZE) if IN_ORDER else tl.load(map_ptr + column)


@jit_kernel
def dense_forward_kernel(
    gate_ptr: tl.tensor, gamma_ptr: tl.tensor, x_ptr: tl.tensor, split_ptr: tl.tensor, logit_ptr: tl.tensor,
    bias_ptr: tl.tensor, root_ptr: tl.tensor, list_ptr: tl.tensor, count_ptr: tl.tensor,
    leaf_ptr: tl.tensor, leaf_side_ptr: tl.tensor, below_ptr: tl.tensor, mark_ptr: tl.tensor, y_ptr: tl.tensor,
    rows: tl.tensor, blocks_below: tl.tensor, block_stride: tl.tensor, split_stride: tl.tensor, leaf_stride: tl.tensor,
    first_block: tl.tensor, blocks: tl.tensor, step: tl.tensor,
    X: tl.constexpr, SPLITS: tl.constexpr, STREAMS: tl.constexpr,
    OUTPUTS: tl.constexpr, GROUP: tl.constexpr, LEAVES: tl.constexpr,
    HEIGHT: tl.constexpr, IS_TOP: tl.constexpr, SPLIT: tl.constexpr, ORDER: tl.constexpr, SUM_ORDER: tl.constexpr,
    PREFETCHES: tl.constexpr, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    """Stores the leaves' probabilities, or else the block's share of y: [blocks, rows, a pitch of GROUP · OUTPUTS]."""
    wait_for_previous_kernel(OVERLAPS)
    is_idle = should_skip(gate_ptr)
    block, first, stop = own_tiles(count_ptr, first_block, blocks, rows, step)
    if is_idle | (first >= stop):
        return
    own, column = block * block_stride, block * SIZE + tl.arange(0, SIZE)
    bias, scale = tl.load(bias_ptr + column), inverse(nan_unless_positive(tl.load(gamma_ptr)))
    IS_DIRECT: tl.constexpr = x_ptr is not None and not STREAMS and below_ptr is None
    if IS_DIRECT:
        split = load_operand(split_ptr, stored_rows(block), SPLITS)
        if PREFETCHES:
            x = load_operand(x_ptr, stored_at(list_ptr, own, first, rows), X)
    elif x_ptr is not None and not STREAMS:
        split = load_packed(split_ptr, column, SPLITS)
    if x_ptr is not None and not STREAMS:
        split_slices = slices(split[0])
    if leaf_ptr is not None:
        leaf = load_columns(leaf_ptr, column, tl.arange(0, LEAVES.width), LEAVES)
    is_flawed = tl.min((bias == bias).to(tl.int32)) == 0  # last, since no load can pass its barrier
    for tile in tl.range(
        first, stop, disable_licm=SUM_ORDER == FULL_ORDER
    ):  # hoisted, its addresses would spill
        row, is_row = rows_at(list_ptr, own, tl.arange(0, SIZE) + tile * SIZE, rows)
        if STREAMS:
            logits = (
                _streamed_products(x_ptr, split_ptr, row, column, X, SPLITS, ORDER, SUM_ORDER)
                + bias[None, :]
            )
        elif IS_DIRECT and PREFETCHES:
            next_row = stored_at(list_ptr, own, tl.minimum(tile + 1, stop - 1), rows)
            logits = _add_logits(
                bias[None, :], in_registers(x), split, split_slices, X.terms, ORDER, SUM_ORDER
            )
            x = load_operand(x_ptr, next_row, X)  # it arrives while this tile is routed
        elif IS_DIRECT:
            x = load_operand(x_ptr, stored_at(list_ptr, own, tile, rows), X)
            logits = _add_logits(bias[None, :], x, split, split_slices, X.terms, ORDER, SUM_ORDER)
        elif x_ptr is not None:
            x = load_packed(x_ptr, row, X)
            logits = _add_logits(bias[None, :], x, split, split_slices, X.terms, ORDER, SUM_ORDER)
        else:
            logits = read_product(logit_ptr + block * SIZE, tile, split_stride) + bias[None, :]
        root = load_root(root_ptr, block, row, is_row, block_stride, IS_TOP)
        positions = to_levels(to_slots(logits * scale + 0.5))
        leaves = descend(positions, root, is_flawed, HEIGHT, SPLIT)[-1]
        probability = to_columns(leaves)
        if below_ptr is not None:
            add_rows(
                below_ptr + own * SIZE, probability, None, own, tile, block_stride, SIZE, False
            )
            mark(mark_ptr, leaves, block, row, blocks_below, block_stride)
        elif leaf_side_ptr is not None:
            place = row[:, None].to(tl.int64) * SUM_ORDER * leaf_stride + column[None, :]
            store_terms(leaf_side_ptr + place, leaf_stride, to_terms(probability, SUM_ORDER))
        else:
            y = multiply(to_terms(probability, SUM_ORDER), leaf, SUM_ORDER, SUM_ORDER)
            if GROUP > 1:  # noqa: SIM102
                if is_flawed:  # a NaN probability would reach the other trees' outputs too
                    output = shuffled(tl.arange(0, LEAVES.width)[None, :])
                    is_own = (leaf_at(tl.arange(0, SIZE)) >> HEIGHT)[:, None] == output // OUTPUTS
                    is_nan = ~(probability == probability)
                    y = multiply(
                        to_terms(tl.where(is_nan, 0, probability), SUM_ORDER),
                        leaf,
                        SUM_ORDER,
                        SUM_ORDER,
                    )
                    hits = multiply(
                        to_terms(is_nan.to(tl.float32), 1), to_terms(is_own.to(tl.float32), 1), 1, 1
                    )
                    y = tl.where(hits > 0, float("nan"), y)
            PITCH: tl.constexpr = (GROUP * OUTPUTS + 3) // 4 * 4
            add_rows(
                y_ptr + (own - first_block * block_stride) * PITCH,
                y,
                list_ptr,
                own,
                tile,
                rows,
                PITCH,
                False,
            )


@jit_kernel
def dense_backward_kernel(
    gate_ptr: tl.tensor, gamma_ptr: tl.tensor, x_ptr: tl.tensor, split_ptr: tl.tensor, logit_ptr: tl.tensor,
    bias_ptr: tl.tensor, root_ptr: tl.tensor, list_ptr: tl.tensor, count_ptr: tl.tensor,
    leaf_ptr: tl.tensor, leaf_side_ptr: tl.tensor, below_ptr: tl.tensor, grad_y_ptr: tl.tensor, value_ptr: tl.tensor,
    mark_ptr: tl.tensor, split_map_ptr: tl.tensor, leaf_map_ptr: tl.tensor, grad_logit_ptr: tl.tensor,
    grad_x_ptr: tl.tensor, grad_split_ptr: tl.tensor, grad_leaf_ptr: tl.tensor, grad_bias_ptr: tl.tensor,
    rows: tl.tensor, block_stride: tl.tensor, split_stride: tl.tensor, leaf_stride: tl.tensor,
    first_block: tl.tensor, blocks: tl.tensor, step: tl.tensor, group_blocks: tl.tensor,
    first_tile: tl.tensor, segment: tl.tensor,
    FEATURES: tl.constexpr, X: tl.constexpr, SPLITS: tl.constexpr,
    OUTPUTS: tl.constexpr, GROUP: tl.constexpr, LEAVES: tl.constexpr, GRAD_Y: tl.constexpr,
    HEIGHT: tl.constexpr, IS_TOP: tl.constexpr, SPLIT: tl.constexpr, MERGE: tl.constexpr,
    ORDER: tl.constexpr, SUM_ORDER: tl.constexpr, IN_ORDER: tl.constexpr,
    STREAMS: tl.constexpr, X_IN_REGISTERS: tl.constexpr, LEAVES_LAST: tl.constexpr,
    X_SUMS: tl.constexpr, Y_SUMS: tl.constexpr, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    """Routes again, and adds to the zeroed gradients that are not None.

    `leaf_side` or `below` holds the leaves' values, and the block stores its own for the tier above. With IN_ORDER,
    the launch is a `Turn` from `first_tile` on, and no two programs write one address. Each block stores its share of
    grad_x in [blocks, the turn's rows, pitch], and each program adds to its own 64 rows of the weights' gradients.
    X_SUMS and Y_SUMS are the heights of the totals for `add_outer`.
    """
    wait_for_previous_kernel(OVERLAPS)
    is_idle = should_skip(gate_ptr)
    turn = (first_tile, segment) if IN_ORDER else ()
    block, first, stop = own_tiles(count_ptr, first_block, blocks, rows, step, *turn)
    if is_idle | (first >= stop):
        return
    PITCH: tl.constexpr = (FEATURES + 3) // 4 * 4
    own, column = block * block_stride, block * SIZE + tl.arange(0, SIZE)
    bias, scale = tl.load(bias_ptr + column), inverse(nan_unless_positive(tl.load(gamma_ptr)))
    if x_ptr is not None and not STREAMS:
        split, grad_split = (
            load_packed(split_ptr, column, SPLITS),
            tl.zeros([X_SUMS, SIZE], tl.float32),
        )
        split_slices = slices(split[0])
    if leaf_ptr is not None:
        leaf, grad_leaf = (
            load_packed(leaf_ptr, column, LEAVES),
            tl.zeros([Y_SUMS, SIZE], tl.float32),
        )
        grad_y_ptr += block // group_blocks * block_stride * (GRAD_Y.terms * GRAD_Y.width)
    is_flawed = tl.min((bias == bias).to(tl.int32)) == 0
    if grad_x_ptr is not None and IN_ORDER:
        grad_x_ptr += (
            (block - first_block) * (tl.num_programs(0) // blocks * step) - first_tile
        ) * (SIZE * PITCH)
    grad_bias = tl.zeros(
        [4, 8, SIZE], tl.float32
    )  # by warp and thread, so that the loop needs no shuffle
    # Hoisted, the products' addresses would spill, and beside so much shared memory a spill goes to L2.
    for tile in tl.range(first, stop, disable_licm=True):
        row, is_row = rows_at(list_ptr, own, tl.arange(0, SIZE) + tile * SIZE, rows)
        if STREAMS:
            logits = (
                _streamed_products(x_ptr, split_ptr, row, column, X, SPLITS, ORDER, SUM_ORDER)
                + bias[None, :]
            )
        elif x_ptr is not None:
            x = load_packed(x_ptr, row, X)
            operand = in_registers(x) if X_IN_REGISTERS else x
            logits = _add_logits(
                bias[None, :], operand, split, split_slices, X.terms, ORDER, SUM_ORDER
            )
        else:
            logits = read_product(logit_ptr + block * SIZE, tile, split_stride) + bias[None, :]
        root = load_root(root_ptr, block, row, is_row, block_stride, IS_TOP)
        positions = to_levels(to_slots(logits * scale + 0.5))
        heap = descend(positions, root, is_flawed, HEIGHT, SPLIT)
        if leaf_ptr is not None:
            grad_y = (load_stacked if GRAD_Y.width < 16 else load_packed)(grad_y_ptr, row, GRAD_Y)
        if grad_leaf_ptr is not None:
            probability = to_terms(to_columns(heap[-1]), SUM_ORDER)
            if not LEAVES_LAST:
                grad_leaf = add_outer(grad_leaf, grad_y_ptr, row, grad_y, probability, GRAD_Y)

        if below_ptr is not None:  # a block has stored no value for a row that does not reach it
            values = read_product(below_ptr + own * SIZE, tile, SIZE)
            values = tl.where(is_marked(mark_ptr, block, row, block_stride), values, 0)
        elif leaf_side_ptr is not None:
            values = read_product(leaf_side_ptr + block * SIZE, tile, leaf_stride) * scale
        else:
            values = multiply(grad_y, transposed(leaf), len(grad_y), ORDER) * scale
        gradients, value = ascend(positions, root, heap, to_slots(values), HEIGHT, MERGE)
        if value_ptr is not None:
            store_value(value_ptr, value, list_ptr, block, tile, rows, block_stride)
        grad_logits = to_columns(gradients)
        grad_bias += tl.sum(tl.reshape(grad_logits, [4, 2, 8, SIZE]), 1)
        terms = to_terms(grad_logits, SUM_ORDER)
        if grad_logit_ptr is not None:
            place = row[:, None].to(tl.int64) * SUM_ORDER * split_stride + column[None, :]
            store_terms(grad_logit_ptr + place, split_stride, terms)
        if STREAMS:
            for start in range(0, X.width, SIZE):
                if grad_x_ptr is not None:
                    split_slice = load_columns(
                        split_ptr, column, start + tl.arange(0, SIZE), SPLITS
                    )
                    grad_x = multiply(terms, split_slice, SUM_ORDER, SUM_ORDER)
                    add_rows(
                        grad_x_ptr, grad_x, list_ptr, own, tile, rows, PITCH, not IN_ORDER, start
                    )
                if grad_split_ptr is not None:
                    x_slice = load_columns(x_ptr, row, start + tl.arange(0, SIZE), X)
                    share = multiply(transposed(x_slice), terms, X.terms, SUM_ORDER)
                    add_splits(
                        grad_split_ptr,
                        share,
                        _numbers(split_map_ptr, column, IN_ORDER),
                        start,
                        FEATURES,
                    )
        else:
            # This product's fence would wait for grad_x's atomics. But with two terms, it spills if it comes first.
            if grad_split_ptr is not None and SUM_ORDER == 1:
                grad_split = add_outer(grad_split, x_ptr, row, x, terms, X)
            if grad_x_ptr is not None:
                grad_x = multiply(terms, split, SUM_ORDER, SUM_ORDER)
                add_rows(grad_x_ptr, grad_x, list_ptr, own, tile, rows, PITCH, not IN_ORDER)
            if grad_split_ptr is not None and SUM_ORDER > 1:
                grad_split = add_outer(grad_split, x_ptr, row, x, terms, X)
        bias = tl.load(
            bias_ptr + column
        )  # again, since to keep it through the turn would take 16 registers
        if grad_leaf_ptr is not None and LEAVES_LAST:
            grad_leaf = add_outer(grad_leaf, grad_y_ptr, row, grad_y, probability, GRAD_Y)

    number = _numbers(split_map_ptr, column, IN_ORDER)
    if grad_leaf_ptr is not None:
        leaf_number = _numbers(leaf_map_ptr, column, IN_ORDER)[:, None]
    grad_bias = tl.sum(tl.sum(grad_bias, 1), 0)
    if grad_split_ptr is not None and not STREAMS:
        grad_split = folded(grad_split, X)
        add_splits(grad_split_ptr, grad_split, number, 0, FEATURES)
        if (
            X.width > FEATURES
        ):  # x has a column of ones, so the compiler can drop the loop's sum and its 16 registers
            is_one = tl.trans(shuffled(tl.arange(0, X.width)[None, :])) == FEATURES
            grad_bias = tl.sum(tl.where(is_one, grad_split, 0), 0)
    if grad_bias_ptr is not None:
        tl.atomic_add(grad_bias_ptr + number, grad_bias, number >= 0, sem="relaxed")
    if grad_leaf_ptr is not None:
        tree = (leaf_at(tl.arange(0, SIZE)) >> HEIGHT)[:, None] % GROUP
        output = tl.arange(0, LEAVES.width)[None, :] - tree * OUTPUTS
        leaf_pointers = grad_leaf_ptr + leaf_number.to(tl.int64) * OUTPUTS + output
        is_output = (leaf_number >= 0) & (output >= 0) & (output < OUTPUTS)
        grad_leaf = tl.trans(folded(grad_leaf, GRAD_Y))
        grad_leaf = unshuffled(grad_leaf) if GRAD_Y.is_shuffled else grad_leaf * 1.0
        tl.atomic_add(leaf_pointers, grad_leaf, is_output, sem="relaxed")
