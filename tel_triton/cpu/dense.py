"""The routing kernels between the library's products, in Numba. See `products.Router` for the layouts."""

import numpy as np
from numpy import ndarray

from .routing import ONE, ZERO, branches, logit_gradients
from .simd import kernel


@kernel
def _descend(logits: ndarray, gamma: float, routing: int, nodes: ndarray) -> None:
    """Fill nodes [2 * leaves - 1, rows] with one tree's probabilities."""
    nodes[0] = ONE
    for node in range(len(logits)):
        parent, left, right = nodes[node], nodes[2 * node + 1], nodes[2 * node + 2]
        branches(logits[node], gamma, routing, left, right)
        for row in range(len(parent)):  # a NaN split must not spoil the rows that never get to it
            p, to_left, to_right = parent[row], left[row], right[row]
            left[row], right[row] = ZERO if p == ZERO else p * to_left, ZERO if p == ZERO else p * to_right


@kernel
def route(
    logits: ndarray,
    leaves: ndarray,
    grad_logits: ndarray,
    gamma: float,
    routing: int,
    first_tree: int,
    stop_tree: int,
) -> None:
    """Route these trees forward, and backward too unless grad_logits is empty."""
    _, splits, rows = logits.shape
    nodes = np.empty((2 * splits + 1, rows), logits.dtype)
    for tree in range(first_tree, stop_tree):
        _descend(logits[tree], gamma, routing, nodes)
        outside, inside = leaves[tree].reshape(-1), nodes[splits:].reshape(-1)
        if not len(grad_logits):
            for i in range(len(inside)):
                outside[i] = inside[i]
            continue
        for i in range(len(inside)):  # from here on, nodes hold masses
            outside[i], inside[i] = inside[i], inside[i] * outside[i]
        for node in range(splits - 1, -1, -1):
            parent, left, right = nodes[node], nodes[2 * node + 1], nodes[2 * node + 2]
            logit_gradients(logits[tree, node], gamma, routing, left, right, grad_logits[tree, node])
            for row in range(rows):
                parent[row] = left[row] + right[row]
