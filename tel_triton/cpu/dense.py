"""The routing kernel between the library's products, in Numba. See `products.Router` for the layouts."""

import numpy as np
from numpy import ndarray
from torch import Tensor

from ..problem import Problem
from ..products import Router
from . import threads
from .routing import ONE, ZERO, branches, logit_gradients, scalar_gamma
from .simd import kernel


@kernel
def _descend(logits: ndarray, gamma: float, routing: int, nodes: ndarray) -> None:
    """Fill nodes [2 * leaves - 1, rows] with one tree's probabilities."""
    for row in range(nodes.shape[1]):
        nodes[0, row] = ONE
    for node in range(len(logits)):
        parent, left, right = nodes[node], nodes[2 * node + 1], nodes[2 * node + 2]
        branches(logits[node], gamma, routing, left, right)
        for row in range(len(parent)):  # a NaN split must not spoil the rows that never get to it
            p, to_left, to_right = parent[row], left[row], right[row]
            left[row], right[row] = ZERO if p == ZERO else p * to_left, ZERO if p == ZERO else p * to_right


@kernel
def _route(
    part: int,
    parts: int,
    logits: ndarray,
    leaves: ndarray,
    grad_logits: ndarray,
    gamma: float,
    routing: int,
    scratch: ndarray,
) -> None:
    """Route a share of the trees forward, and backward too unless grad_logits is empty."""
    (trees, splits, rows), nodes = logits.shape, scratch[part]
    for tree in range(trees * part // parts, trees * (part + 1) // parts):
        _descend(logits[tree], gamma, routing, nodes)
        for leaf in range(splits + 1):
            outside, inside = leaves[tree, leaf], nodes[splits + leaf]
            if len(grad_logits):  # from here on, nodes hold masses
                for row in range(rows):
                    outside[row], inside[row] = inside[row], inside[row] * outside[row]
            else:
                for row in range(rows):
                    outside[row] = inside[row]
        for node in range(splits - 1 if len(grad_logits) else -1, -1, -1):
            parent, left, right = nodes[node], nodes[2 * node + 1], nodes[2 * node + 2]
            logit_gradients(logits[tree, node], gamma, routing, left, right, grad_logits[tree, node])
            for row in range(rows):
                parent[row] = left[row] + right[row]


_fork_route = threads.fork_join(_route)


@kernel
def _route_team(size: int, arguments: tuple) -> None:
    _fork_route(size, arguments)


def _launch(problem: Problem, logits: Tensor, leaves: Tensor, grad_logits: Tensor | None = None) -> None:
    array = logits.numpy()
    trees, splits, rows = array.shape
    parts = threads.count(array.size, trees)
    arrays = array, leaves.numpy(), array[:0] if grad_logits is None else grad_logits.numpy()
    scratch = np.empty((parts, 2 * splits + 1, rows), array.dtype)
    threads.run(_route, _route_team, parts, *arrays, scalar_gamma(problem), problem.routing, scratch)


ROUTER = Router(_launch, _launch, chunk_leaves=2**20)
