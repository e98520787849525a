"""The dense algorithm for wide rows, on any device: library products, with one routing kernel each way between them.

There the products are nearly all the work, and BLAS has larger tiles than a fused kernel can afford.
Logits are [trees, leaves - 1, rows] and leaves [trees, leaves, rows], so that routing runs along the rows.
Every product has an `out` or is in place, which autocast leaves alone.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .problem import Gradients, Memo, Problem

# route(problem, logits, leaves, grad_logits) fills `leaves` with their probabilities. Given grad_logits, it
# fills those too, and `leaves` must come holding grad_y · leaf_weight.
Route = Callable[[Problem, Tensor, Tensor, Tensor | None], None]


def forward(problem: Problem, route: Route) -> tuple[Tensor, Memo]:
    logits, leaf_weight = _logits(problem), problem.leaf_weight
    y, leaves = logits.new_empty(problem.output_shape), logits.new_empty(*leaf_weight.shape[:2], logits.shape[2])
    route(problem, logits, leaves, None)
    if problem.sum_trees:
        torch.mm(leaves.flatten(0, 1).T, leaf_weight.flatten(0, 1), out=y)
    else:
        torch.bmm(leaves.mT, leaf_weight, out=y.transpose(0, 1))
    return y, (logits,)


def backward(problem: Problem, route: Route, memo: Memo, grad_y: Tensor, gradients: Gradients) -> None:
    logits, leaf_weight = memo[0] if memo else _logits(problem), problem.leaf_weight
    leaves = logits.new_empty(*leaf_weight.shape[:2], logits.shape[2])
    grad_y = grad_y if problem.sum_trees else grad_y.transpose(0, 1)
    if gradients.through_splits:
        grad_logits = torch.empty_like(logits)
        torch.matmul(leaf_weight, grad_y.mT, out=leaves)
        route(problem, logits, leaves, grad_logits)
        if gradients.x is not None:
            torch.mm(grad_logits.flatten(0, 1).T, problem.split_weight.flatten(0, 1), out=gradients.x)
        if gradients.split_weight is not None:
            gradients.split_weight.flatten(0, 1).addmm_(grad_logits.flatten(0, 1), problem.x)
        if gradients.split_bias is not None:
            gradients.split_bias.add_(grad_logits.sum(2))
    else:
        route(problem, logits, leaves, None)
    if gradients.leaf_weight is not None:
        if problem.sum_trees:
            gradients.leaf_weight.flatten(0, 1).addmm_(leaves.flatten(0, 1), grad_y)
        else:
            gradients.leaf_weight.baddbmm_(leaves, grad_y)


def _logits(problem: Problem) -> Tensor:
    x, weight, bias = problem.x, problem.split_weight, problem.split_bias
    logits = x.new_empty(*weight.shape[:2], x.shape[0])
    if bias is None:
        torch.mm(weight.flatten(0, 1), x.T, out=logits.flatten(0, 1))
    else:
        torch.addmm(bias.view(-1, 1), weight.flatten(0, 1), x.T, out=logits.flatten(0, 1))
    return logits
