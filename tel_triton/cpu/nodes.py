"""Every node's probability from every split's logit, in the layout that users get: [rows * trees, nodes]."""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray
from torch import Tensor

from ..routing import Routing
from . import threads
from .arrays import ONE, ZERO
from .jit import kernel
from .routing import branches, logit_gradients, loops

TILE_SPLITS = 1024  # for each call of the routing's loops, where the trees are smaller


class Curve(NamedTuple):
    """The fields of `Operands` that a routing's loops need."""

    gamma: Any
    branches_loop: int
    gradient_loop: int


def run(
    logit: Tensor, gamma: float, routing: Routing, nodes: Tensor, grad_logit: Tensor | None = None
) -> None:
    """Fill in the probabilities of each tree's last nodes, or with `nodes` as their gradient, fill in grad_logit."""
    tensors = logit, nodes, logit[:0] if grad_logit is None else grad_logit
    logits, *arrays = (each.numpy(force=True).reshape(-1, each.shape[-1]) for each in tensors)
    pairs, splits = logits.shape
    curve = Curve(
        logits.dtype.type(gamma if gamma > 0 else np.nan), *loops(routing.name, logit.itemsize)
    )
    parts = threads.count(3 * logit.numel(), pairs)
    scratch = np.empty((parts, 4, max(TILE_SPLITS, splits + 1)), logits.dtype)
    threads.run(visit, parts, curve, logits, *arrays, scratch)


@kernel
def visit(
    part: int,
    parts: int,
    curve: Curve,
    logits: ndarray,
    nodes: ndarray,
    grad_logits: ndarray,
    scratch: ndarray,
) -> None:
    (pairs, splits), lefts, rights = logits.shape, scratch[part, 0], scratch[part, 1]
    tree = scratch[part, 2:].reshape(-1)[
        : 2 * splits + 1
    ]  # one tree's probabilities, and then its masses
    inner, given, children = (
        tree[: -nodes.shape[1]],
        tree[-nodes.shape[1] :],
        tree[1:].reshape(-1, 2),
    )
    tile, stop = len(lefts) // splits, pairs * (part + 1) // parts
    for first in range(pairs * part // parts, stop, tile):
        own = slice(first, min(first + tile, stop))
        branches(curve, logits[own].reshape(-1), lefts, rights)
        for i in range(own.stop - first):
            left, right, pair = lefts[i * splits :], rights[i * splits :], nodes[first + i]
            tree[0] = ONE
            for split in range(splits):  # a NaN split must not spoil the rows that never get to it
                parent = tree[split]
                children[split, 0] = parent * left[split] if parent != ZERO else ZERO
                children[split, 1] = parent * right[split] if parent != ZERO else ZERO
            if not len(grad_logits):
                for node in range(len(given)):
                    pair[node] = given[node]
                continue
            inner[:] = ZERO
            for node in range(len(given)):
                given[node] = given[node] * pair[node] if given[node] != ZERO else ZERO
            for later in range(splits):
                fork = np.uintp(splits - 1 - later)
                left[fork], right[fork] = children[fork, 0], children[fork, 1]
                tree[fork] += left[fork] + right[fork]
        if len(grad_logits):
            gradient = grad_logits[own].reshape(-1)
            logit_gradients(curve, logits[own].reshape(-1), lefts, rights, gradient)
            for split in range(len(gradient)):
                gradient[split] = (
                    gradient[split] if (lefts[split] != ZERO) | (rights[split] != ZERO) else ZERO
                )
