"""Packing rows and trees for the tensor cores: padded with zeros, in blocks' order, as [row, term, column]."""

import triton
import triton.language as tl

from ..runtime.jit import jit_kernel, should_skip, take_gamma, wait_for_previous_kernel
from .bf16x3 import store_terms, to_terms
from .layout import SIZE, leaf_at, shuffled, split_at

ROWS = tl.constexpr(16)  # to a program


@triton.jit
def _pack(
    source: tl.tensor, first: tl.tensor, stop: tl.tensor, target_ptr: tl.tensor, row: tl.tensor,
    PACKING: tl.constexpr, CLEAN: tl.constexpr, ONES_AT: tl.constexpr = -1,
) -> tl.tensor:  # fmt: skip
    """Pack the columns [first, stop) of the rows at `source`. Returns 1 for a finite row, and NaN for any other.

    With CLEAN, what is not finite becomes 0, since on a tensor core it would spoil rows that never get to it.
    The column ONES_AT is set to 1.
    """
    WIDTH: tl.constexpr = PACKING.width
    CHUNK: tl.constexpr = min(WIDTH & -WIDTH, 256)
    flaws = tl.zeros([ROWS, CHUNK], tl.float32)
    for start in range(0, WIDTH, CHUNK):
        column = start + tl.arange(0, CHUNK)[None, :]
        values = tl.load(source[:, None] + column, (first <= column) & (column < stop), 0).to(
            tl.float32
        )
        flaws += values - values
        if CLEAN:
            values = tl.where(values - values == 0, values, 0)
        else:  # a GPU's own NaN has every bit set, and rounding would carry it out of the first term
            bits = tl.where(values == values, values.to(tl.int32, bitcast=True), 0x7FC00000)
            values = bits.to(tl.float32, bitcast=True)
        values = tl.where(column == ONES_AT, 1, values)
        target = target_ptr + row[:, None] * (PACKING.terms * WIDTH) + column
        store_terms(
            target,
            WIDTH,
            to_terms(shuffled(values) if PACKING.is_shuffled else values, PACKING.terms),
        )
    return 1 + tl.sum(flaws, 1)


@jit_kernel
def pack_grad_y(
    gate_ptr: tl.tensor, source_ptr: tl.tensor, target_ptr: tl.tensor,
    rows: tl.tensor, trees: tl.tensor, pitch: tl.tensor,
    OUTPUTS: tl.constexpr, GROUP: tl.constexpr, GRAD_Y: tl.constexpr, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    """A program packs ROWS rows of one GROUP of trees.

    The source is [rows, trees, OUTPUTS], with `pitch` trees from row to row, and a sum counts as one tree. The
    target is [groups, whole tiles of rows, terms, width].
    """
    wait_for_previous_kernel(OVERLAPS)
    if should_skip(gate_ptr):
        return
    place, padded = (
        tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS),
        tl.cdiv(rows, SIZE) * SIZE,
    )
    first_tree, row = tl.program_id(0) // (padded // ROWS) * GROUP, place % padded
    stop = tl.where(row < rows, tl.minimum(trees - first_tree, GROUP), 0)[:, None] * OUTPUTS
    source = source_ptr + (row * pitch + first_tree) * OUTPUTS
    _pack(source, 0, stop, target_ptr, place, GRAD_Y, False)


@jit_kernel
def pack_inputs(
    gate_ptr: tl.tensor, x_ptr: tl.tensor, split_ptr: tl.tensor, leaf_ptr: tl.tensor, bias_ptr: tl.tensor,
    packed_x_ptr: tl.tensor, root_ptr: tl.tensor, packed_split_ptr: tl.tensor, packed_bias_ptr: tl.tensor,
    split_map_ptr: tl.tensor, packed_leaf_ptr: tl.tensor, leaf_map_ptr: tl.tensor,
    rows: tl.tensor, trees: tl.tensor, depth: tl.tensor, top_trees: tl.tensor,
    gamma_ptr: tl.tensor, copy_ptr: tl.tensor, gamma: tl.float64,
    FEATURES: tl.constexpr, OUTPUTS: tl.constexpr, GROUP: tl.constexpr,
    X: tl.constexpr, SPLITS: tl.constexpr, LEAVES: tl.constexpr, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    """The first programs each pack ROWS rows of x, and the rest ROWS columns of a block.

    A row's root is the probability with which it enters a tree: 1, or NaN if it is not finite. Its padding starts with
    a 1, so that the product for the splits' gradient gives the biases' too.

    Blocks are counted tier by tier, and a top one has `top_trees` trees. A column's bias is NaN if its split is not
    finite, or gamma is not positive. The maps give its split and its leaf, counted over all trees, or -1. Where a
    block's GROUP trees each have outputs of their own, its leaves are block-diagonal.
    """
    wait_for_previous_kernel(OVERLAPS)
    if should_skip(gate_ptr):
        return
    band = take_gamma(gamma_ptr, copy_ptr, gamma, tl.float32)
    block, place = (
        tl.program_id(0) // (SIZE // ROWS),
        tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS),
    )
    if block < tl.cdiv(rows, SIZE):
        x, width = x_ptr + place * FEATURES, tl.where(place < rows, FEATURES, 0)[:, None]
        root = _pack(x, 0, width, packed_x_ptr, place, X, True, FEATURES)
        tl.store(root_ptr + place, root)
        return

    block, place = block - tl.cdiv(rows, SIZE), place - tl.cdiv(rows, SIZE) * SIZE
    top, height, subtrees = depth * 0, (depth - 1) % 6 + 1, top_trees
    while block >= tl.cdiv(trees << top, subtrees):
        block, top, height, subtrees = block - tl.cdiv(trees << top, subtrees), top + height, 6, 1
    column = (place % SIZE).to(tl.int32)
    leaf, levels, is_copy = split_at(column, height)
    subtree = block * subtrees + (leaf >> height)
    is_split = (levels <= height) & (leaf >> height < subtrees) & (subtree >> top < trees)
    node = ((subtree & (1 << top) - 1 | 1 << top) << height | leaf & (1 << height) - 1) >> levels
    split = (subtree >> top) * ((1 << depth) - 1) + node - 1
    source, stop = (
        split_ptr + split.to(tl.int64) * FEATURES,
        tl.where(is_split, FEATURES, 0)[:, None],
    )
    flaw = _pack(source, 0, stop, packed_split_ptr, place, SPLITS, True)
    bias = 0.0 if bias_ptr is None else tl.load(bias_ptr + split, is_split, 0).to(tl.float32)
    tl.store(packed_bias_ptr + place, tl.where(band > 0, bias * flaw, band))
    tl.store(split_map_ptr + place, tl.where(is_split & ~is_copy, split, -1))

    if top + height == depth:
        leaf, own = (
            block * (subtrees << height) + leaf_at(column),
            block.to(tl.int64) * SIZE + column,
        )
        is_leaf = (leaf_at(column) >> height < subtrees) & (leaf >> depth < trees)
        first = (leaf >> depth) % GROUP * OUTPUTS
        leaf_source, leaf_stop = (
            leaf_ptr + leaf.to(tl.int64) * OUTPUTS - first,
            tl.where(is_leaf, first + OUTPUTS, 0),
        )
        _pack(leaf_source, first[:, None], leaf_stop[:, None], packed_leaf_ptr, own, LEAVES, False)
        tl.store(leaf_map_ptr + own, tl.where(is_leaf, leaf, -1))
