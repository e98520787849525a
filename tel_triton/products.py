"""Every node by library matrix products, with one fused routing kernel each way between them.

Rows are the last axis of every intermediate, so a routing kernel's lanes are rows and never exchange data.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .problem import Gradients, Memo, Problem


class Router(NamedTuple):
    """A device's routing kernels, over logits [trees, leaves - 1, rows] and leaves [trees, leaves, rows]."""

    # (problem, logits, leaves): fills leaves with their probabilities.
    forward: Callable[[Problem, Tensor, Tensor], None]
    # (problem, logits, leaves, grad_logits): leaves hold grad_y · leaf_weight, and get their probabilities.
    backward: Callable[[Problem, Tensor, Tensor, Tensor], None]
    chunk_leaves: int  # the most (row, leaf) pairs at a time


def forward(problem: Problem, router: Router) -> tuple[Tensor, Memo]:
    """The output, and the logits if they are a single chunk."""
    y = problem.x.new_zeros(problem.output_shape)
    chunks = list(_chunks(problem, router))
    for rows, trees in chunks:
        logits, leaf_weight = _logits(problem, rows, trees), problem.leaf_weight[trees]
        probability = logits.new_empty(*leaf_weight.shape[:2], logits.shape[2])
        router.forward(problem, logits, probability)
        if problem.sum_trees:
            y[rows].addmm_(probability.flatten(0, 1).T, leaf_weight.flatten(0, 1))
        else:
            y[rows, trees].transpose(0, 1).baddbmm_(probability.mT, leaf_weight)
    return y, (logits,) if len(chunks) == 1 else ()


def backward(problem: Problem, router: Router, memo: Memo, grad_y: Tensor, gradients: Gradients) -> None:
    for rows, trees in _chunks(problem, router):
        logits = memo[0] if memo else _logits(problem, rows, trees)
        leaf_weight = problem.leaf_weight[trees]
        leaves = logits.new_empty(*leaf_weight.shape[:2], logits.shape[2])
        grad_out = grad_y[rows] if problem.sum_trees else grad_y[rows, trees].transpose(0, 1)
        if gradients.through_splits:
            grad_logits = torch.empty_like(logits)
            torch.matmul(leaf_weight, grad_out.mT, out=leaves)
            router.backward(problem, logits, leaves, grad_logits)
            grad_logits = grad_logits.flatten(0, 1)
            if gradients.x is not None:
                gradients.x[rows].addmm_(grad_logits.T, problem.split_weight[trees].flatten(0, 1))
            if gradients.split_weight is not None:
                gradients.split_weight[trees].flatten(0, 1).addmm_(grad_logits, problem.x[rows])
            if gradients.split_bias is not None:
                gradients.split_bias[trees].flatten().add_(grad_logits.sum(1))
        else:
            router.forward(problem, logits, leaves)
        if gradients.leaf_weight is not None and problem.sum_trees:
            gradients.leaf_weight[trees].flatten(0, 1).addmm_(leaves.flatten(0, 1), grad_out)
        elif gradients.leaf_weight is not None:
            gradients.leaf_weight[trees].baddbmm_(leaves, grad_out)


def _chunks(problem: Problem, router: Router) -> Iterator[tuple[slice, slice]]:
    """Ranges of rows and trees, as near to square as the budget allows, which keeps the products efficient."""
    rows, _, _, trees, depth = problem.shape
    pairs = max(1, router.chunk_leaves >> depth)
    row_step = min(rows, pairs, max(pairs // trees, int(router.chunk_leaves**0.5)))
    tree_step = pairs // row_step
    for tree in range(0, trees, tree_step):
        for row in range(0, rows, row_step):
            yield slice(row, row + row_step), slice(tree, tree + tree_step)


def _logits(problem: Problem, rows: slice, trees: slice) -> Tensor:
    x, weight = problem.x[rows], problem.split_weight[trees]
    logits = x.new_empty(*weight.shape[:2], x.shape[0])
    # Autocast leaves products with out= alone.
    if problem.split_bias is None:
        torch.mm(weight.flatten(0, 1), x.T, out=logits.flatten(0, 1))
    else:
        torch.addmm(
            problem.split_bias[trees].view(-1, 1), weight.flatten(0, 1), x.T, out=logits.flatten(0, 1)
        )
    return logits
