"""The dense algorithm for wide rows: PyTorch's matrix products, with a routing kernel between them.

With long rows the products are nearly all of the work, and BLAS has larger tiles than a fused
kernel can afford.

The logits are [trees, splits, rows] and the leaves' probabilities [trees, leaves, rows], so that
routing runs along the rows. The rows come in chunks, which bounds the workspace. Every product has
an `out` or is in place, because autocast leaves those alone.
"""

from collections.abc import Sequence

import torch
from numpy import ndarray
from torch import Tensor

from ..problem import WORKSPACE_BYTES, Gradients, Problem, Shape
from . import threads
from .arrays import Packed, unpack_operands
from .dense import ascend, descend
from .jit import kernel

# Of features and outputs together. The fused kernel stops being faster about here, as measured at
# depths 4 and 8.
MIN_WIDTH = 192
MIN_CHUNK_ROWS = 64
# For each row and leaf of one tree, scratch holds two children's probabilities and a value.
SCRATCH_PER_LEAF = 3
# A chunk holds a logit, its gradient and a probability, and at most as much again in scratch.
NUMBERS_PER_LEAF = 3 + SCRATCH_PER_LEAF


def suits(shape: Shape, item_size: int) -> bool:
    """Whether to use this algorithm in place of the dense one, with numbers of this size."""
    is_wide = shape.features + shape.outputs >= MIN_WIDTH
    return is_wide and _chunk_rows(shape, item_size) >= MIN_CHUNK_ROWS


def forward(problem: Problem, packed: Packed, y: Tensor) -> tuple[Tensor, ...]:
    """Compute the output.

    Args:
        problem: With every input in the dtype of sums.
        packed: The same, from `pack_operands`.
        y: Of `problem.output_shape`, written.

    Returns:
        The tape: the logits if the rows make a single chunk, and otherwise nothing.
    """
    leaf_weight = problem.leaf_weight
    trees, leaves, _ = leaf_weight.shape
    chunks = _chunks(problem)
    for rows in chunks:
        out = y[rows]
        logits = _logits(problem, rows)
        probability = logits.new_empty(trees, leaves, len(out))
        _route(packed, logits, probability, grad_logits=logits[:0])
        if problem.sum_trees:
            # With few outputs, BLAS takes up to seven times as long to make y as its transpose.
            transposed = out.new_empty(out.T.shape)
            torch.mm(leaf_weight.flatten(0, 1).T, probability.flatten(0, 1), out=transposed)
            out.T.copy_(transposed)
            # Or it would stay allocated beside the next chunk's.
            del transposed
        else:
            torch.bmm(probability.mT, leaf_weight, out=out.transpose(0, 1))
    return (logits,) if len(chunks) == 1 else ()


def backward(
    problem: Problem, packed: Packed, tape: Sequence[Tensor], grad_y: Tensor, gradients: Gradients
) -> None:
    """Add to the gradients.

    Args:
        problem: With every input in the dtype of sums.
        packed: The same, from `pack_operands`.
        tape: What `forward` returned. If it is empty, the logits are computed again.
        grad_y: Of `problem.output_shape`.
        gradients: Added to, with None for those that are not needed.
    """
    x, split_weight, leaf_weight, _ = problem.inputs
    grad_x, grad_split, grad_leaf, grad_bias = gradients
    trees, leaves, _ = leaf_weight.shape
    for rows in _chunks(problem):
        logits = tape[0] if tape else _logits(problem, rows)
        # This is [rows, outputs] if the trees are summed, and otherwise [trees, rows, outputs].
        chunk_grad_y = grad_y[rows] if problem.sum_trees else grad_y[rows].transpose(0, 1)

        # `per_leaf` goes into the kernel as the leaves' values, and comes out as probabilities.
        per_leaf = logits.new_empty(trees, leaves, logits.shape[-1])
        grad_logits = logits[:0]
        if gradients.through_splits:
            grad_logits = torch.empty_like(logits)
            torch.matmul(leaf_weight, chunk_grad_y.mT, out=per_leaf)
        _route(packed, logits, per_leaf, grad_logits)

        if grad_x is not None:
            grad_x[rows].addmm_(grad_logits.flatten(0, 1).T, split_weight.flatten(0, 1))
        if grad_split is not None:
            grad_split.flatten(0, 1).addmm_(grad_logits.flatten(0, 1), x[rows])
        if grad_bias is not None:
            grad_bias.add_(grad_logits.sum(2))
        if grad_leaf is not None:
            if problem.sum_trees:
                grad_leaf.flatten(0, 1).addmm_(per_leaf.flatten(0, 1), chunk_grad_y)
            else:
                grad_leaf.baddbmm_(per_leaf, chunk_grad_y)


def _chunk_rows(shape: Shape, item_size: int) -> int:
    """The rows whose intermediates fit in half of the workspace."""
    all_leaves = shape.trees << shape.depth
    return WORKSPACE_BYTES // 2 // (all_leaves * NUMBERS_PER_LEAF * item_size)


def _chunks(problem: Problem) -> list[slice]:
    size = _chunk_rows(problem.shape, problem.x.itemsize)
    return [slice(start, start + size) for start in range(0, len(problem.x), size)]


def _logits(problem: Problem, rows: slice) -> Tensor:
    """Every split's logit for these rows: [trees, splits, rows]."""
    x = problem.x[rows]
    trees, splits, _ = problem.split_weight.shape
    weight = problem.split_weight.flatten(0, 1)
    logits = x.new_empty(trees, splits, len(x))
    if problem.split_bias is None:
        torch.mm(weight, x.T, out=logits.flatten(0, 1))
    else:
        torch.addmm(problem.split_bias.view(-1, 1), weight, x.T, out=logits.flatten(0, 1))
    return logits


def _route(packed: Packed, logits: Tensor, per_leaf: Tensor, grad_logits: Tensor) -> None:
    """Launch `route_trees`."""
    trees, leaves, rows = per_leaf.shape
    # Each row and leaf takes about a nanosecond.
    parts = threads.count(per_leaf.numel(), trees)
    scratch = per_leaf.new_empty(parts, SCRATCH_PER_LEAF * leaves, rows)
    arrays = map(Tensor.numpy, (logits, per_leaf, grad_logits, scratch))
    threads.run(route_trees, parts, packed, *arrays)


@kernel
def route_trees(
    part: int,
    parts: int,
    packed: Packed,
    logits: ndarray,
    per_leaf: ndarray,
    grad_logits: ndarray,
    scratch: ndarray,
) -> None:
    """Compute the leaves' probabilities from the logits, and if asked, the logits' gradients.

    A part owns some trees, for all of the chunk's rows.

    Args:
        part: This part's number.
        parts: The number of parts.
        packed: The problem, from `pack_operands`, for its routing.
        logits: [trees, splits, rows].
        per_leaf: [trees, leaves, rows], written with the probabilities. If gradients are asked for,
            it must come in holding each leaf's value, grad_y · leaf_weight.
        grad_logits: [trees, splits, rows], written. It is empty if no gradients are asked for.
        scratch: [parts, SCRATCH_PER_LEAF * leaves, rows].
    """
    operands = unpack_operands(packed)
    trees, splits, _ = logits.shape
    leaves = splits + 1
    children = scratch[part, : 2 * splits].reshape(2, splits, -1)
    values = scratch[part, -leaves:]
    needs_gradients = len(grad_logits) > 0

    for tree in range(trees * part // parts, trees * (part + 1) // parts):
        descend(operands, logits[tree], children)
        if needs_gradients:
            _copy(values.reshape(-1), per_leaf[tree].reshape(-1))
        for leaf in range(leaves):
            _copy(per_leaf[tree, leaf], children[leaf % 2, (splits + leaf - 1) // 2])
        if needs_gradients:
            ascend(operands, logits[tree], children, values, grad_logits[tree])


@kernel
def _copy(target: ndarray, source: ndarray) -> None:
    for i in range(len(source)):
        target[i] = source[i]
