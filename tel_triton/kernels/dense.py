"""The dense kernels: every node on tensor cores, a tile of rows against a block of 64 nodes at a time."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..problem import Gradients, Problem
from ..routing import HARD
from . import chunks, matmul
from .block import COLUMNS, HEIGHT, ascend, count_blocks, descend, locate, locate_ancestors, product, trees_in_block
from .choice import prefers_dense
from .program import cdiv, constants, exclusive_passes, is_deterministic, launchable, own_part
from .routing import branches, load_band, logit_gradient
from .tiles import DenseTile


def forward(problem: Problem, tile: DenseTile, votes: Tensor | None, y: Tensor, tree_step: int) -> None:
    rows, _, _, trees, depth = problem.shape
    dense_forward[(cdiv(rows, tile.rows) * cdiv(trees, tree_step),)](
        *problem[:5], votes, y, rows, trees, count_blocks(tree_step, depth), **_options(problem, tile)
    )


def backward(
    problem: Problem, tile: DenseTile, votes: Tensor | None, grad_y: Tensor, gradients: Gradients, row_step: int
) -> None:
    rows, _, _, trees, depth = problem.shape
    blocks = count_blocks(trees, depth)

    def launch(gradients: Gradients, row_step: int, block_step: int, atomic: bool) -> None:
        dense_backward[(cdiv(rows, row_step) * cdiv(blocks, block_step),)](
            *problem[:5], votes, grad_y, *gradients, rows, row_step, trees, block_step,
            **_options(problem, tile), ATOMIC=atomic,
        )  # fmt: skip

    if not is_deterministic():
        return launch(gradients, row_step, 1, True)
    for own in exclusive_passes(gradients):
        if own.x is not None:
            launch(own, tile.rows, blocks, False)
        else:  # a whole tree, because its blocks share ancestors
            launch(own, rows, count_blocks(1, depth), False)


def _options(problem: Problem, tile: DenseTile) -> dict[str, int]:
    # 1 / gamma magnifies a logit's error, and a hard split must place a row that lies exactly on its threshold.
    products = 4 if problem.routing == HARD else 3
    if (
        torch.float32 not in (problem.x.dtype, problem.split_weight.dtype)
        or torch.backends.cuda.matmul.fp32_precision == "tf32"
    ):
        products = 1
    return constants(problem) | {
        "ROWS": tile.rows,
        "X_CHUNK": tile.x_chunk,
        "Y_CHUNK": tile.y_chunk,
        "X_HELD": tile.x_held,
        "Y_HELD": tile.y_held,
        "PRODUCTS": products,
        "num_warps": tile.warps,
    }


@triton.jit
def _logits(
    x_row: tl.tensor, is_row: tl.tensor, split_ptr: tl.tensor, bias_ptr: tl.tensor,
    split: tl.tensor, is_split: tl.tensor, FEATURES: tl.constexpr, CHUNK: tl.constexpr, PRODUCTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    logits = matmul.inner_products(x_row, is_row, split_ptr + split * FEATURES, is_split, FEATURES, CHUNK, PRODUCTS)
    if bias_ptr is not None:
        logits += tl.load(bias_ptr + split, is_split, 0).to(tl.float32)[None, :]
    return logits


@triton.jit
def _reach_roots(
    x_row: tl.tensor, is_row: tl.tensor, split_ptr: tl.tensor, bias_ptr: tl.tensor, block: tl.tensor, band: tl.tuple,
    FEATURES: tl.constexpr, DEPTH: tl.constexpr, ROUTING: tl.constexpr, CHUNK: tl.constexpr, PRODUCTS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The probabilities [rows, trees] of the block's roots, and the logits of its ancestors if it has any."""
    if DEPTH > HEIGHT:
        split, is_split, is_right = locate_ancestors(block, DEPTH)
        logits = _logits(x_row, is_row, split_ptr, bias_ptr, split, is_split, FEATURES, CHUNK, PRODUCTS)
        left, right = branches(logits, band, ROUTING)
        roots = product(tl.where(is_split[None, :], tl.where(is_right[None, :], right, left), 1))
    else:
        roots = tl.full([x_row.shape[0], COLUMNS >> DEPTH], 1, tl.float32)
        logits = roots
    return roots, logits


@triton.jit
def _output_rows(
    row: tl.tensor, is_row: tl.tensor, is_leaf: tl.tensor, block: tl.tensor, part: tl.tensor, trees: tl.tensor,
    DEPTH: tl.constexpr, SUM_TREES: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The rows of y that a part of the block feeds, their mask, and the part's leaves.

    The whole block is one part when trees are summed. Otherwise each of its trees is.
    """
    if SUM_TREES:
        return row, is_row, is_leaf
    else:
        tree = tl.broadcast_to((block * COLUMNS >> DEPTH) + part, row.shape)
        is_in_part = tl.arange(0, COLUMNS) % trees_in_block(DEPTH) == part
        return row * trees + tree, is_row & (tree < trees), is_leaf & is_in_part


@launchable
def dense_forward(
    x_ptr: tl.tensor, split_ptr: tl.tensor, leaf_ptr: tl.tensor, bias_ptr: tl.tensor, gamma_ptr: tl.tensor,
    votes_ptr: tl.tensor, y_ptr: tl.tensor, rows: tl.tensor, trees: tl.tensor, step: tl.tensor,
    FEATURES: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, ROUTING: tl.constexpr, SUM_TREES: tl.constexpr,
    ROWS: tl.constexpr, X_CHUNK: tl.constexpr, Y_CHUNK: tl.constexpr, X_HELD: tl.constexpr, Y_HELD: tl.constexpr,
    PRODUCTS: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns ROWS rows in a group of `step` blocks, which make up whole trees.

    y is [groups, rows, OUTPUTS], a partial sum for each group, or [rows, trees, OUTPUTS]. It must be zeroed
    unless all its columns are held.
    """
    if votes_ptr is not None:  # noqa: SIM102
        if not prefers_dense(votes_ptr):
            return
    first_row, stop_row, block, stop_block, group = own_part(rows, ROWS, _blocks(trees, DEPTH), step)
    row = first_row + tl.arange(0, ROWS)
    band, is_row, x_row = load_band(gamma_ptr), row < stop_row, x_ptr + row * FEATURES
    y = chunks.repeat(tl.zeros([ROWS, Y_CHUNK], tl.float32), Y_HELD)
    while block < stop_block:
        split, is_split, leaf, is_leaf = locate(block, trees, DEPTH)
        roots, _ = _reach_roots(
            x_row, is_row, split_ptr, bias_ptr, block, band, FEATURES, DEPTH, ROUTING, X_CHUNK, PRODUCTS
        )
        logits = _logits(x_row, is_row, split_ptr, bias_ptr, split, is_split, FEATURES, X_CHUNK, PRODUCTS)
        probability = descend(logits, roots, band, ROUTING)
        for part in range(1 if SUM_TREES else trees_in_block(DEPTH)):
            out, is_out, feeds = _output_rows(row, is_row, is_leaf, block, part, trees, DEPTH, SUM_TREES)
            y_row = y_ptr + (group * rows + out if SUM_TREES else out) * OUTPUTS
            y = matmul.add_product(
                y, y_row, is_out, probability, leaf_ptr + leaf * OUTPUTS, feeds, OUTPUTS, Y_CHUNK, PRODUCTS, False
            )
        block += 1
    chunks.flush(y, y_ptr + (group * rows + row) * OUTPUTS, is_row, OUTPUTS, False)


@triton.jit
def _blocks(trees: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    return tl.cdiv(tl.cast(trees, tl.int64) << DEPTH, COLUMNS)


@triton.jit
def _spread(
    gradients: tl.tensor, held: tl.tuple,
    x_ptr: tl.tensor, split_ptr: tl.tensor, grad_x_ptr: tl.tensor, grad_split_ptr: tl.tensor,
    row: tl.tensor, is_row: tl.tensor, split: tl.tensor, is_split: tl.tensor,
    FEATURES: tl.constexpr, CHUNK: tl.constexpr, PRODUCTS: tl.constexpr, ATOMIC: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Pass the logits' gradients on to x and to the splits. Returns the splits' new held chunks."""
    row, split = row * FEATURES, split * FEATURES
    if grad_x_ptr is not None:
        matmul.add_product(
            (), grad_x_ptr + row, is_row, gradients, split_ptr + split, is_split, FEATURES, CHUNK, PRODUCTS, ATOMIC
        )
    if grad_split_ptr is not None:
        held = matmul.add_transposed_product(
            held, grad_split_ptr + split, is_split, gradients, x_ptr + row, is_row, FEATURES, CHUNK, PRODUCTS, ATOMIC
        )
    return held


@launchable
def dense_backward(
    x_ptr: tl.tensor, split_ptr: tl.tensor, leaf_ptr: tl.tensor, bias_ptr: tl.tensor, gamma_ptr: tl.tensor,
    votes_ptr: tl.tensor, grad_y_ptr: tl.tensor,
    grad_x_ptr: tl.tensor, grad_split_ptr: tl.tensor, grad_leaf_ptr: tl.tensor, grad_bias_ptr: tl.tensor,
    rows: tl.tensor, row_step: tl.tensor, trees: tl.tensor, step: tl.tensor,
    FEATURES: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, ROUTING: tl.constexpr, SUM_TREES: tl.constexpr,
    ROWS: tl.constexpr, X_CHUNK: tl.constexpr, Y_CHUNK: tl.constexpr, X_HELD: tl.constexpr, Y_HELD: tl.constexpr,
    PRODUCTS: tl.constexpr, ATOMIC: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes `row_step` rows through `step` blocks, and adds to the zeroed gradients that are not None.

    It routes again rather than keep anything from forward. A block's own gradients stay in registers while
    the rows go by. An ancestor's gradient is linear in the masses below it, so each block adds its share.
    """
    if votes_ptr is not None:  # noqa: SIM102
        if not prefers_dense(votes_ptr):
            return
    THROUGH_SPLITS: tl.constexpr = grad_x_ptr is not None or (grad_split_ptr is not None or grad_bias_ptr is not None)
    first_row, stop_row, block, stop_block, _group = own_part(rows, row_step, _blocks(trees, DEPTH), step)
    band = load_band(gamma_ptr)
    while block < stop_block:
        split, is_split, leaf, is_leaf = locate(block, trees, DEPTH)
        grad_split = chunks.repeat(tl.zeros([X_CHUNK, COLUMNS], tl.float32), X_HELD)
        grad_leaf = chunks.repeat(tl.zeros([Y_CHUNK, COLUMNS], tl.float32), Y_HELD)
        grad_bias = tl.zeros([8, COLUMNS], tl.float32)  # a product's rows lie across 8 threads, so sum those last
        start = first_row
        while start < stop_row:
            row = start + tl.arange(0, ROWS)
            is_row, x_row = row < stop_row, x_ptr + row * FEATURES
            roots, above = _reach_roots(
                x_row, is_row, split_ptr, bias_ptr, block, band, FEATURES, DEPTH, ROUTING, X_CHUNK, PRODUCTS
            )
            logits = _logits(x_row, is_row, split_ptr, bias_ptr, split, is_split, FEATURES, X_CHUNK, PRODUCTS)
            probability, values = descend(logits, roots, band, ROUTING), tl.zeros([ROWS, COLUMNS], tl.float32)
            for part in range(1 if SUM_TREES else trees_in_block(DEPTH)):
                out, is_out, feeds = _output_rows(row, is_row, is_leaf, block, part, trees, DEPTH, SUM_TREES)
                grad_y_row = grad_y_ptr + out * OUTPUTS
                if grad_leaf_ptr is not None:
                    grad_leaf = matmul.add_transposed_product(
                        grad_leaf, grad_leaf_ptr + leaf * OUTPUTS, feeds, probability, grad_y_row, is_out,
                        OUTPUTS, Y_CHUNK, PRODUCTS, ATOMIC,
                    )  # fmt: skip
                if THROUGH_SPLITS:
                    values += matmul.inner_products(
                        grad_y_row, is_out, leaf_ptr + leaf * OUTPUTS, feeds, OUTPUTS, Y_CHUNK, PRODUCTS
                    )
            if THROUGH_SPLITS:
                gradients, mass = ascend(logits, probability * values, band, ROUTING, trees_in_block(DEPTH))
                grad_bias += tl.sum(tl.reshape(gradients, [ROWS // 8, 8, COLUMNS]), 0)
                grad_split = _spread(
                    gradients, grad_split, x_ptr, split_ptr, grad_x_ptr, grad_split_ptr, row, is_row, split, is_split,
                    FEATURES, X_CHUNK, PRODUCTS, ATOMIC,
                )  # fmt: skip
                if DEPTH > HEIGHT:
                    ancestor, is_ancestor, is_right = locate_ancestors(block, DEPTH)
                    left, right = tl.where(is_right[None, :], 0, mass), tl.where(is_right[None, :], mass, 0)
                    shares = tl.where(is_ancestor[None, :], logit_gradient(above, left, right, band, ROUTING), 0)
                    _spread(
                        shares, (), x_ptr, split_ptr, grad_x_ptr, grad_split_ptr, row, is_row, ancestor, is_ancestor,
                        FEATURES, X_CHUNK, PRODUCTS, ATOMIC,
                    )  # fmt: skip
                    if grad_bias_ptr is not None:
                        chunks.add_at(grad_bias_ptr + ancestor, tl.sum(shares, 0), is_ancestor, ATOMIC)
            start += ROWS
        if grad_split_ptr is not None:
            matmul.flush_transposed(grad_split, grad_split_ptr + split * FEATURES, is_split, FEATURES, ATOMIC)
        if grad_leaf_ptr is not None:
            matmul.flush_transposed(grad_leaf, grad_leaf_ptr + leaf * OUTPUTS, is_leaf, OUTPUTS, ATOMIC)
        if grad_bias_ptr is not None:
            chunks.add_at(grad_bias_ptr + split, tl.sum(grad_bias, 0), is_split, ATOMIC)
        block += 1
