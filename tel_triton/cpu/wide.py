"""The dense algorithm for wide rows: library products, with one routing kernel each way between them.

There the products are nearly all the work, and BLAS has larger tiles than a fused kernel can afford.
Logits are [trees, leaves - 1, rows] and leaves [trees, leaves, rows], so that routing runs along the rows, which
come in chunks that bound the workspace. Every product has an `out` or is in place, which autocast leaves alone.
"""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ..problem import WORKSPACE_BYTES, Shape
from . import threads
from .arrays import GradientArrays, Operands
from .dense import ascend, descend
from .jit import kernel

MIN_WIDTH = 192  # features + outputs; about where the fused kernel stops being faster, at depths 4 and 8
MIN_CHUNK_ROWS = 64


def suits(shape: Shape, item_size: int) -> bool:
    return shape.features + shape.outputs >= MIN_WIDTH and _chunk_rows(shape, item_size) >= MIN_CHUNK_ROWS


def forward(operands: Operands, shape: Shape, y: ndarray) -> list[ndarray]:
    """Fill in y. The tape is the logits, if the rows make one chunk."""
    leaf_weight, chunks = torch.from_numpy(operands.leaf_weight), _chunks(shape, y.itemsize)
    for rows in chunks:
        logits, out = _logits(operands, rows), torch.from_numpy(y[rows])
        leaves = logits.new_empty(shape.trees, 2**shape.depth, len(out))
        _route(operands, logits, leaves, logits[:0])
        if out.dim() == 2:
            torch.mm(leaves.flatten(0, 1).T, leaf_weight.flatten(0, 1), out=out)
        else:
            torch.bmm(leaves.mT, leaf_weight, out=out.transpose(0, 1))
    return [logits.numpy()] if len(chunks) == 1 else []


def backward(operands: Operands, shape: Shape, tape: list[ndarray], grad_y: ndarray, gradients: GradientArrays) -> None:
    weight, leaf_weight = torch.from_numpy(operands.split_weight), torch.from_numpy(operands.leaf_weight)
    grad_x, grad_weight, grad_leaf, grad_bias = map(torch.from_numpy, gradients)
    for rows in _chunks(shape, grad_y.itemsize):
        logits, upstream = torch.from_numpy(*tape) if tape else _logits(operands, rows), torch.from_numpy(grad_y[rows])
        leaves, grad_logits = logits.new_empty(shape.trees, 2**shape.depth, len(upstream)), logits[:0]
        upstream = upstream if upstream.dim() == 2 else upstream.transpose(0, 1)
        if len(grad_x) or len(grad_weight) or len(grad_bias):
            grad_logits = torch.empty_like(logits)
            torch.matmul(leaf_weight, upstream.mT, out=leaves)
        _route(operands, logits, leaves, grad_logits)
        if len(grad_x):
            torch.mm(grad_logits.flatten(0, 1).T, weight.flatten(0, 1), out=grad_x[0, rows])
        if len(grad_weight):
            grad_weight.flatten(0, 1).addmm_(grad_logits.flatten(0, 1), torch.from_numpy(operands.x[rows]))
        if len(grad_bias):
            grad_bias.add_(grad_logits.sum(2))
        if len(grad_leaf) and upstream.dim() == 2:
            grad_leaf.flatten(0, 1).addmm_(leaves.flatten(0, 1), upstream)
        elif len(grad_leaf):
            grad_leaf.baddbmm_(leaves, upstream)


def _chunk_rows(shape: Shape, item_size: int) -> int:
    """For each row and leaf, a chunk holds three numbers, and at most as many in scratch."""
    return WORKSPACE_BYTES // 2 // (6 * item_size * shape.trees << shape.depth)


def _chunks(shape: Shape, item_size: int) -> list[slice]:
    size = _chunk_rows(shape, item_size)
    return [slice(start, start + size) for start in range(0, shape.rows, size)]


def _logits(operands: Operands, rows: slice) -> Tensor:
    x, weight = torch.from_numpy(operands.x[rows]), torch.from_numpy(operands.split_weight)
    logits = x.new_empty(*weight.shape[:-1], len(x))
    if len(operands.split_bias):
        bias = torch.from_numpy(operands.split_bias).view(-1, 1)
        torch.addmm(bias, weight.flatten(0, 1), x.T, out=logits.flatten(0, 1))
    else:
        torch.mm(weight.flatten(0, 1), x.T, out=logits.flatten(0, 1))
    return logits


def _route(operands: Operands, logits: Tensor, leaves: Tensor, grad_logits: Tensor) -> None:
    trees, width, rows = leaves.shape
    parts = threads.count(leaves.numel(), trees)  # about a nanosecond each
    scratch = np.empty((parts, 3 * width, rows), operands.x.dtype)
    threads.run(route_trees, route_team, parts, operands, logits.numpy(), leaves.numpy(), grad_logits.numpy(), scratch)


@kernel
def _copy(target: ndarray, source: ndarray) -> None:
    for i in range(len(source)):
        target[i] = source[i]


@kernel
def route_trees(
    part: int, parts: int, operands: Operands, logits: ndarray, leaves: ndarray, grad_logits: ndarray, scratch: ndarray
) -> None:
    """Fill in a share of the leaves' probabilities, and of grad_logits, for which they come as grad_y · leaf_weight."""
    trees, splits, _ = logits.shape
    children, values = scratch[part, : 2 * splits].reshape(2, splits, -1), scratch[part, -splits - 1 :]
    for tree in range(trees * part // parts, trees * (part + 1) // parts):
        descend(operands, logits[tree], children)
        if len(grad_logits):
            _copy(values.reshape(-1), leaves[tree].reshape(-1))
        for leaf in range(splits + 1):
            _copy(leaves[tree, leaf], children[leaf % 2, (splits + leaf - 1) // 2])
        if len(grad_logits):
            ascend(operands, logits[tree], children, values, grad_logits[tree])


_fork_route = threads.fork_join(route_trees)


@kernel
def route_team(threads: int, arguments: tuple) -> None:
    _fork_route(threads, arguments)
