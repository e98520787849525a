"""Shallow trees on wide rows: library products, with one fused routing kernel each way between them.

There the products are nearly all the work, and cuBLAS has larger tiles than the fused kernels can afford.
Logits are [trees, leaves - 1, rows] and leaves [trees, leaves, rows], so a thread routes within its own row.
Every product has an `out` or is in place, which autocast leaves alone.
"""

import torch
import triton.language as tl
from torch import Tensor

from ..problem import WORKSPACE_BYTES, Gradients, Memo, Problem
from .block import COLUMNS, HEIGHT, ascend, count_blocks, descend, locate, trees_in_block
from .program import COMPILER_OPTIONS, cdiv, launchable, own_part
from .routing import load_band

ROWS = 16  # for one warp; with 32, backward spills 1.5 KB
MIN_WIDTH = 256  # features + outputs, past which the fused kernels add most of their sums to memory


def suits(problem: Problem) -> bool:
    """All rows and trees must fit the workspace at once, so that the number of launches is fixed."""
    rows, features, outputs, trees, depth = problem.shape
    if features + outputs < MIN_WIDTH or depth > HEIGHT.value:
        return False
    is_float32 = all(tensor is None or tensor.dtype == torch.float32 for tensor in problem[:4])
    return is_float32 and 3 * 4 * (rows * trees << depth) <= WORKSPACE_BYTES


def forward(problem: Problem) -> tuple[Tensor, Memo]:
    logits, leaf_weight = _logits(problem), problem.leaf_weight
    y, leaves = (logits.new_empty(problem.output_shape), logits.new_empty(*leaf_weight.shape[:2], logits.shape[2]))
    _route(problem, logits, leaves, None)
    if problem.sum_trees:
        torch.mm(leaves.flatten(0, 1).T, leaf_weight.flatten(0, 1), out=y)
    else:
        torch.bmm(leaves.mT, leaf_weight, out=y.transpose(0, 1))
    return y, (logits,)


def backward(problem: Problem, memo: Memo, grad_y: Tensor, gradients: Gradients) -> None:
    logits, leaf_weight = memo[0] if memo else _logits(problem), problem.leaf_weight
    leaves = logits.new_empty(*leaf_weight.shape[:2], logits.shape[2])
    grad_y = grad_y if problem.sum_trees else grad_y.transpose(0, 1)
    if gradients.through_splits:
        grad_logits = torch.empty_like(logits)
        torch.matmul(leaf_weight, grad_y.mT, out=leaves)
        _route(problem, logits, leaves, grad_logits)
        if gradients.x is not None:
            torch.mm(grad_logits.flatten(0, 1).T, problem.split_weight.flatten(0, 1), out=gradients.x)
        if gradients.split_weight is not None:
            torch.mm(grad_logits.flatten(0, 1), problem.x, out=gradients.split_weight.flatten(0, 1))
        if gradients.split_bias is not None:
            torch.sum(grad_logits, 2, out=gradients.split_bias)
    else:
        _route(problem, logits, leaves, None)
    if gradients.leaf_weight is not None:
        torch.matmul(leaves, grad_y, out=gradients.leaf_weight)


def _logits(problem: Problem) -> Tensor:
    x, weight, bias = problem.x, problem.split_weight, problem.split_bias
    logits = x.new_empty(*weight.shape[:2], x.shape[0])
    if bias is None:
        torch.mm(weight.flatten(0, 1), x.T, out=logits.flatten(0, 1))
    else:
        torch.addmm(bias.view(-1, 1), weight.flatten(0, 1), x.T, out=logits.flatten(0, 1))
    return logits


def _route(problem: Problem, logits: Tensor, leaves: Tensor, grad_logits: Tensor | None) -> None:
    rows, _, _, trees, depth = problem.shape
    route[(cdiv(rows, ROWS) * count_blocks(trees, depth),)](
        logits, leaves, grad_logits, problem.gamma, rows, trees,
        DEPTH=depth, ROUTING=problem.routing, ROWS=ROWS, num_warps=1, **COMPILER_OPTIONS,
    )  # fmt: skip


@launchable
def route(
    logits_ptr: tl.tensor, leaves_ptr: tl.tensor, grad_logits_ptr: tl.tensor, gamma_ptr: tl.tensor,
    rows: tl.tensor, trees: tl.tensor, DEPTH: tl.constexpr, ROUTING: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns ROWS rows of one block, and fills `leaves` with their probabilities.

    Given grad_logits, it also fills those, and `leaves` must come holding grad_y · leaf_weight.
    """
    first_row, stop_row, block, _, _ = own_part(rows, ROWS, trees, 1)
    # The workspace bounds every offset, and 32 bits halve the registers that they take.
    row = (first_row.to(tl.int32) + tl.arange(0, ROWS))[:, None]
    split, is_split, leaf, is_leaf = locate(block.to(tl.int32), trees, DEPTH)
    split, is_split = split[None, :] * rows + row, is_split[None, :] & (row < stop_row)
    leaf, is_leaf = leaf[None, :] * rows + row, is_leaf[None, :] & (row < stop_row)
    band, logits = load_band(gamma_ptr), tl.load(logits_ptr + split, is_split, 0)
    probability = descend(logits, tl.full([ROWS, COLUMNS >> DEPTH], 1, tl.float32), band, ROUTING)
    if grad_logits_ptr is not None:
        masses = probability * tl.load(leaves_ptr + leaf, is_leaf, 0)
        gradients, _mass = ascend(logits, masses, band, ROUTING, trees_in_block(DEPTH))
        tl.store(grad_logits_ptr + split, gradients, is_split)
        tl.debug_barrier()  # the leaves are overwritten in place
    tl.store(leaves_ptr + leaf, probability, is_leaf)
