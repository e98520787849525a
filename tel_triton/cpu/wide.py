"""The dense algorithm for wide rows: library products, with one routing kernel each way between them.

There the products are nearly all the work, and BLAS has larger tiles than a fused kernel can afford.
Logits are [trees, leaves - 1, rows] and leaves [trees, leaves, rows], so that routing runs along the rows, which
come in chunks that bound the workspace. Every product has an `out` or is in place, which autocast leaves alone.
"""

import torch
from numpy import ndarray
from torch import Tensor

from ..problem import WORKSPACE_BYTES, Gradients, Problem, Shape
from . import threads
from .arrays import Packed, unpack_operands
from .dense import ascend, descend
from .jit import kernel

MIN_WIDTH = (
    192  # features + outputs; about where the fused kernel stops being faster, at depths 4 and 8
)
MIN_CHUNK_ROWS = 64


def suits(shape: Shape, item_size: int) -> bool:
    return (
        shape.features + shape.outputs >= MIN_WIDTH
        and _chunk_rows(shape, item_size) >= MIN_CHUNK_ROWS
    )


def forward(problem: Problem, packed: Packed, y: Tensor) -> list[Tensor]:
    """Fill in y. The tape is the logits, if the rows make one chunk."""
    leaf_weight, chunks = problem.leaf_weight, _chunks(problem)
    for rows in chunks:
        logits, out = _logits(problem, rows), y[rows]
        leaves = logits.new_empty(*leaf_weight.shape[:-1], len(out))
        _route(packed, logits, leaves, logits[:0])
        if problem.sum_trees:
            # With a few outputs, BLAS took up to seven times as long to make the product the right way round.
            out.T.copy_(
                torch.mm(
                    leaf_weight.flatten(0, 1).T,
                    leaves.flatten(0, 1),
                    out=out.new_empty(out.T.shape),
                )
            )
        else:
            torch.bmm(leaves.mT, leaf_weight, out=out.transpose(0, 1))
    return [logits] if len(chunks) == 1 else []


def backward(
    problem: Problem, packed: Packed, tape: list[Tensor], grad_y: Tensor, gradients: Gradients
) -> None:
    x, weight, leaf_weight, _ = problem.inputs
    for rows in _chunks(problem):
        (logits,) = tape or [_logits(problem, rows)]
        leaves, grad_logits = (
            logits.new_empty(*leaf_weight.shape[:-1], logits.shape[-1]),
            logits[:0],
        )
        upstream = grad_y[rows] if problem.sum_trees else grad_y[rows].transpose(0, 1)
        if gradients.through_splits:
            grad_logits = torch.empty_like(logits)
            torch.matmul(leaf_weight, upstream.mT, out=leaves)
        _route(packed, logits, leaves, grad_logits)
        if gradients.x is not None:
            gradients.x[rows].addmm_(grad_logits.flatten(0, 1).T, weight.flatten(0, 1))
        if gradients.split_weight is not None:
            gradients.split_weight.flatten(0, 1).addmm_(grad_logits.flatten(0, 1), x[rows])
        if gradients.split_bias is not None:
            gradients.split_bias.add_(grad_logits.sum(2))
        if gradients.leaf_weight is not None and problem.sum_trees:
            gradients.leaf_weight.flatten(0, 1).addmm_(leaves.flatten(0, 1), upstream)
        elif gradients.leaf_weight is not None:
            gradients.leaf_weight.baddbmm_(leaves, upstream)


def _chunk_rows(shape: Shape, item_size: int) -> int:
    """For each row and leaf, a chunk holds three numbers, and at most as many in scratch."""
    return WORKSPACE_BYTES // 2 // (6 * item_size * shape.trees << shape.depth)


def _chunks(problem: Problem) -> list[slice]:
    size = _chunk_rows(problem.shape, problem.x.itemsize)
    return [slice(start, start + size) for start in range(0, len(problem.x), size)]


def _logits(problem: Problem, rows: slice) -> Tensor:
    x, weight, bias = problem.x[rows], problem.split_weight, problem.split_bias
    logits = x.new_empty(*weight.shape[:-1], len(x))
    if bias is None:
        torch.mm(weight.flatten(0, 1), x.T, out=logits.flatten(0, 1))
    else:
        torch.addmm(bias.view(-1, 1), weight.flatten(0, 1), x.T, out=logits.flatten(0, 1))
    return logits


def _route(packed: Packed, logits: Tensor, leaves: Tensor, grad_logits: Tensor) -> None:
    trees, width, rows = leaves.shape
    parts = threads.count(leaves.numel(), trees)  # about a nanosecond each
    arrays = map(
        Tensor.numpy, (logits, leaves, grad_logits, leaves.new_empty(parts, 3 * width, rows))
    )
    threads.run(route_trees, parts, packed, *arrays)


@kernel
def _copy(target: ndarray, source: ndarray) -> None:
    for i in range(len(source)):
        target[i] = source[i]


@kernel
def route_trees(
    part: int,
    parts: int,
    packed: Packed,
    logits: ndarray,
    leaves: ndarray,
    grad_logits: ndarray,
    scratch: ndarray,
) -> None:
    """Fill in a share of the leaves' probabilities, and of grad_logits, for which they come as grad_y · leaf_weight."""
    operands, (trees, splits, _) = unpack_operands(packed), logits.shape
    children, values = (
        scratch[part, : 2 * splits].reshape(2, splits, -1),
        scratch[part, -splits - 1 :],
    )
    for tree in range(trees * part // parts, trees * (part + 1) // parts):
        descend(operands, logits[tree], children)
        if len(grad_logits):
            _copy(values.reshape(-1), leaves[tree].reshape(-1))
        for leaf in range(splits + 1):
            _copy(leaves[tree, leaf], children[leaf % 2, (splits + leaf - 1) // 2])
        if len(grad_logits):
            ascend(operands, logits[tree], children, values, grad_logits[tree])
