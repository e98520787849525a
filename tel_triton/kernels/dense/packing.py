"""The kernels that pack x, the weights and grad_y for the tensor cores.

A packed matrix is bfloat16 [rows, pieces, width], padded with zeros to whole tiles or blocks. The
weights' rows are put in the order of the blocks' columns, which layout.py draws.

On a tensor core, a number that is not finite would spoil rows that never reach it. So in x and in
the splits it is packed as 0, and NaN comes back through the row's root or the split's bias.
"""

import triton
import triton.language as tl

from ..runtime.jit import jit_kernel, should_skip, take_gamma, wait_for_previous_kernel
from .bf16x3 import store_pieces, to_pieces
from .layout import FULL_HEIGHT, SIZE, leaf_at, shuffled, split_at
from .tiers.visits import reset_counters

# The rows that one program packs.
PROGRAM_ROWS = tl.constexpr(16)
# The bits of a float32 NaN that stays NaN when it is rounded to bfloat16.
QUIET_NAN = tl.constexpr(0x7FC00000)


@jit_kernel
def pack_inputs(
    gate_ptr: tl.tensor,
    # The layer's inputs. The bias may be None.
    x_ptr: tl.tensor,
    split_ptr: tl.tensor,
    leaf_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    # The results start here, with packed x.
    packed_x_ptr: tl.tensor,
    # For each row, the probability of entering a tree, which is 1 or NaN.
    root_ptr: tl.tensor,
    # The split and the bias of each column of all tiers.
    packed_split_ptr: tl.tensor,
    packed_bias_ptr: tl.tensor,
    # The number of each such split, or -1.
    split_map_ptr: tl.tensor,
    # The leaf of each column of the last tier.
    packed_leaf_ptr: tl.tensor,
    # The number of each such leaf, or -1.
    leaf_map_ptr: tl.tensor,
    # The two counters of compact lists, to be reset, or None.
    counter_ptr: tl.tensor,
    # The chunk's size.
    rows: tl.tensor,
    trees: tl.tensor,
    depth: tl.tensor,
    # The trees in a block of the top tier.
    top_trees: tl.tensor,
    # Gamma as a tensor or as a number, and where to copy it. See `take_gamma`.
    gamma_ptr: tl.tensor,
    copy_ptr: tl.tensor,
    gamma: tl.float64,
    # The widths of the inputs.
    FEATURES: tl.constexpr,
    OUTPUTS: tl.constexpr,
    # The trees in a block that have outputs of their own, or 1.
    GROUP: tl.constexpr,
    # The `Packing` of each result.
    X_PACKING: tl.constexpr,
    SPLIT_PACKING: tl.constexpr,
    LEAF_PACKING: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Pack x and all the weights in one launch.

    The first programs each own PROGRAM_ROWS rows of x, and the rest as many columns of a block.
    Blocks are counted tier by tier. Splits and leaves are numbered over all trees, as the rows of
    their flattened weights are.
    """
    wait_for_previous_kernel(OVERLAPS)
    is_skipped = should_skip(gate_ptr)
    if counter_ptr is not None:
        reset_counters(counter_ptr, is_skipped)
    if is_skipped:
        return
    band = take_gamma(gamma_ptr, copy_ptr, gamma, tl.float32)
    tile = tl.program_id(0) // (SIZE // PROGRAM_ROWS)
    row = tl.program_id(0).to(tl.int64) * PROGRAM_ROWS + tl.arange(0, PROGRAM_ROWS)
    x_tiles = tl.cdiv(rows, SIZE)
    if tile < x_tiles:
        _pack_x(x_ptr, packed_x_ptr, root_ptr, row, rows, FEATURES, X_PACKING)
        return

    block = tile - x_tiles
    packed_row = row - x_tiles * SIZE
    block, level, height, subtrees = _find_tier(block, trees, depth, top_trees)
    column = (packed_row % SIZE).to(tl.int32)

    split, is_split, is_copy = _find_split(column, block, level, height, subtrees, trees, depth)
    source = split_ptr + split.to(tl.int64) * FEATURES
    stop = tl.where(is_split, FEATURES, 0)[:, None]
    one_or_nan = _pack(
        source, 0, stop, packed_split_ptr, packed_row, SPLIT_PACKING, FINITE_ONLY=True
    )
    if bias_ptr is None:
        bias = 0.0
    else:
        bias = tl.load(bias_ptr + split, is_split, 0).to(tl.float32)
    # The bias is NaN if the split is not finite. It is also NaN, as `band` is, unless gamma > 0.
    tl.store(packed_bias_ptr + packed_row, tl.where(band > 0, bias * one_or_nan, band))
    tl.store(split_map_ptr + packed_row, tl.where(is_split & ~is_copy, split, -1))

    is_last_tier = level + height == depth
    if is_last_tier:
        leaf = block * (subtrees << height) + leaf_at(column)
        leaf_row = block.to(tl.int64) * SIZE + column
        is_leaf = ((leaf_at(column) >> height) < subtrees) & ((leaf >> depth) < trees)
        # Each tree of a group has its own range of outputs, so the leaves are block-diagonal.
        first = (leaf >> depth) % GROUP * OUTPUTS
        leaf_source = leaf_ptr + leaf.to(tl.int64) * OUTPUTS - first
        leaf_stop = tl.where(is_leaf, first + OUTPUTS, 0)
        _pack(
            leaf_source, first[:, None], leaf_stop[:, None], packed_leaf_ptr, leaf_row, LEAF_PACKING
        )
        tl.store(leaf_map_ptr + leaf_row, tl.where(is_leaf, leaf, -1))


@jit_kernel
def pack_grad_y(
    gate_ptr: tl.tensor,
    # [rows, trees, OUTPUTS].
    grad_y_ptr: tl.tensor,
    # The result, [groups, padded rows, pieces, width].
    packed_ptr: tl.tensor,
    # The chunk's size. A sum over trees counts as one tree.
    rows: tl.tensor,
    trees: tl.tensor,
    # How many trees lie between one row of grad_y and the next.
    tree_pitch: tl.tensor,
    # A tree's outputs.
    OUTPUTS: tl.constexpr,
    # The trees in a group.
    GROUP: tl.constexpr,
    # The format of the result.
    GRAD_Y_PACKING: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Pack grad_y, group by group. A program owns PROGRAM_ROWS rows of one group."""
    wait_for_previous_kernel(OVERLAPS)
    if should_skip(gate_ptr):
        return
    packed_row = tl.program_id(0).to(tl.int64) * PROGRAM_ROWS + tl.arange(0, PROGRAM_ROWS)
    padded_rows = tl.cdiv(rows, SIZE) * SIZE
    first_tree = tl.program_id(0) // (padded_rows // PROGRAM_ROWS) * GROUP
    row = packed_row % padded_rows
    own_trees = tl.where(row < rows, tl.minimum(trees - first_tree, GROUP), 0)
    stop = own_trees[:, None] * OUTPUTS
    source = grad_y_ptr + (row * tree_pitch + first_tree) * OUTPUTS
    _pack(source, 0, stop, packed_ptr, packed_row, GRAD_Y_PACKING)


@triton.jit
def _pack_x(
    x_ptr: tl.tensor,
    packed_x_ptr: tl.tensor,
    root_ptr: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    FEATURES: tl.constexpr,
    X_PACKING: tl.constexpr,
) -> None:
    """Pack some rows of x, and store their roots.

    The padding starts with a column of ones, so that the product for the splits' gradient gives the
    biases' gradient too.
    """
    source = x_ptr + row * FEATURES
    stop = tl.where(row < rows, FEATURES, 0)[:, None]
    root = _pack(source, 0, stop, packed_x_ptr, row, X_PACKING, FINITE_ONLY=True, ONES_AT=FEATURES)
    tl.store(root_ptr + row, root)


@triton.jit
def _find_tier(
    block: tl.tensor, trees: tl.tensor, depth: tl.tensor, top_trees: tl.tensor
) -> tl.tuple:
    """Locate a block that is counted over all tiers.

    Returns its number in its own tier, the level at which that tier starts, the height of its
    subtrees, and how many subtrees a block has.
    """
    level = 0
    height = (depth - 1) % FULL_HEIGHT + 1
    subtrees = top_trees
    while block >= tl.cdiv(trees << level, subtrees):
        block -= tl.cdiv(trees << level, subtrees)
        level += height
        height = FULL_HEIGHT
        subtrees = 1
    return block, level, height, subtrees


@triton.jit
def _find_split(
    column: tl.tensor,
    block: tl.tensor,
    level: tl.tensor,
    height: tl.tensor,
    subtrees: tl.tensor,
    trees: tl.tensor,
    depth: tl.tensor,
) -> tl.tuple:
    """For each column: its split's number, whether it has a split, and whether it is a copy."""
    leaf, levels_up, is_copy = split_at(column, height)
    # Counted over the whole tier, so its upper bits are the tree, and its lower bits a path in it.
    subtree = block * subtrees + (leaf >> height)
    is_split = (levels_up <= height) & ((leaf >> height) < subtrees) & ((subtree >> level) < trees)
    # Nodes are counted from 1, so that a node's parent is its number shifted right.
    root_node = (subtree & ((1 << level) - 1)) | (1 << level)
    leaf_node = (root_node << height) | (leaf & ((1 << height) - 1))
    node = leaf_node >> levels_up
    tree = subtree >> level
    return tree * ((1 << depth) - 1) + node - 1, is_split, is_copy


@triton.jit
def _pack(
    source: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    target_ptr: tl.tensor,
    target_row: tl.tensor,
    PACKING: tl.constexpr,
    FINITE_ONLY: tl.constexpr = False,
    ONES_AT: tl.constexpr = -1,
) -> tl.tensor:
    """Pack PROGRAM_ROWS rows.

    Args:
        source: [rows], a pointer to column 0 of each row.
        first: [rows, 1] or a number, the first column to read. Those before it become 0.
        stop: [rows, 1], the column at which to stop reading. The rest become 0.
        target_ptr: The packed matrix.
        target_row: [rows], the rows of it to write.
        PACKING: Its format.
        FINITE_ONLY: Whether to pack 0 in place of what is not finite.
        ONES_AT: A column to fill with 1.

    Returns:
        [rows], with 1 for a finite row and NaN for any other.
    """
    WIDTH: tl.constexpr = PACKING.width
    # The largest power of 2 that divides the width, up to 256.
    STEP: tl.constexpr = min(WIDTH & -WIDTH, 256)
    nans = tl.zeros([PROGRAM_ROWS, STEP], tl.float32)
    for start in range(0, WIDTH, STEP):
        column = start + tl.arange(0, STEP)[None, :]
        values = tl.load(source[:, None] + column, (first <= column) & (column < stop), 0)
        values = values.to(tl.float32)
        zero_or_nan = values - values
        nans += zero_or_nan
        if FINITE_ONLY:
            values = tl.where(zero_or_nan == 0, values, 0)
        else:
            # A GPU's own NaN has every bit set, so rounding would carry it out of the first piece.
            bits = tl.where(values == values, values.to(tl.int32, bitcast=True), QUIET_NAN)
            values = bits.to(tl.float32, bitcast=True)
        values = tl.where(column == ONES_AT, 1, values)
        pointers = target_ptr + target_row[:, None] * (PACKING.pieces * WIDTH) + column
        if PACKING.is_shuffled:
            values = shuffled(values)
        store_pieces(pointers, WIDTH, to_pieces(values, PACKING.pieces))
    return 1 + tl.sum(nans, 1)
