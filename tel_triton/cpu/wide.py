"""The CPU's part of `tel_triton.wide`: its routing kernel, and chunks of rows that bound the workspace."""

from typing import Any

import numpy as np
from numpy import ndarray
from torch import Tensor

from .. import wide
from ..problem import WORKSPACE_BYTES, Gradients, Memo, Problem, Shape
from . import threads
from .dense import ascend, descend
from .simd import kernel

MIN_WIDTH = 192  # features + outputs; about where the fused kernel stops being faster, at depths 4 and 8
MIN_CHUNK_ROWS = 64


def suits(shape: Shape, item_size: int) -> bool:
    return shape.features + shape.outputs >= MIN_WIDTH and _chunk_rows(shape, item_size) >= MIN_CHUNK_ROWS


def forward(problem: Problem) -> tuple[Tensor, Memo]:
    chunks = problem.x.split(_chunk_rows(problem.shape, problem.x.itemsize))
    if len(chunks) == 1:
        return wide.forward(problem, route)
    y = problem.x.new_empty(problem.output_shape)
    for x, own in zip(chunks, y.split(len(chunks[0])), strict=True):
        own.copy_(wide.forward(problem._replace(x=x), route)[0])
    return y, ()


def backward(problem: Problem, memo: Memo, grad_y: Tensor, gradients: Gradients) -> None:
    step = _chunk_rows(problem.shape, problem.x.itemsize)
    for start in range(0, len(problem.x), step):
        rows = slice(start, start + step)
        wide.backward(problem._replace(x=problem.x[rows]), route, memo, grad_y[rows], gradients.of_rows(rows))


def _chunk_rows(shape: Shape, item_size: int) -> int:
    """For each row and leaf, a chunk holds three numbers, and at most as many in scratch."""
    return WORKSPACE_BYTES // 2 // (6 * item_size * shape.trees << shape.depth)


def route(problem: Problem, logits: Tensor, leaves: Tensor, grad_logits: Tensor | None) -> None:
    arrays = logits.numpy(), leaves.numpy(), (logits[:0] if grad_logits is None else grad_logits).numpy()
    parts = threads.count(leaves.numel(), len(leaves))  # about a nanosecond each
    scratch = np.empty((parts, 3 * leaves.shape[1], leaves.shape[2]), arrays[0].dtype)
    gamma = problem.gamma_tensor().numpy()[()]
    threads.run(route_trees, route_team, parts, gamma, problem.routing, *arrays, scratch)


@kernel
def _copy(target: ndarray, source: ndarray) -> None:
    for i in range(len(source)):
        target[i] = source[i]


@kernel
def route_trees(
    part: int, parts: int, gamma: Any, routing: int,
    logits: ndarray, leaves: ndarray, grad_logits: ndarray, scratch: ndarray,
) -> None:  # fmt: skip
    """Route a share of the trees."""
    trees, splits, _ = logits.shape
    children, values = scratch[part, : 2 * splits].reshape(2, splits, -1), scratch[part, -splits - 1 :]
    for tree in range(trees * part // parts, trees * (part + 1) // parts):
        descend(logits[tree], gamma, routing, children)
        if len(grad_logits):
            _copy(values.reshape(-1), leaves[tree].reshape(-1))
        for leaf in range(splits + 1):
            _copy(leaves[tree, leaf], children[leaf % 2, (splits + leaf - 1) // 2])
        if len(grad_logits):
            ascend(logits[tree], gamma, routing, children, values, grad_logits[tree])


_fork_route = threads.fork_join(route_trees)


@kernel
def route_team(threads: int, arguments: tuple) -> None:
    _fork_route(threads, arguments)
