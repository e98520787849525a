"""Every node's probability from every split's logit, for `leaf_probabilities` and `decision_path`.

Unlike the dense algorithm, this keeps the layout that users get, with the nodes as the last axis.
It treats each *pair* of a row and a tree on its own.
"""

import numpy as np
from numpy import ndarray
from torch import Tensor

from ..routing import Routing
from . import threads
from .arrays import ONE, ZERO
from .codegen.routing import Curve, branches, logit_gradients, loop_addresses
from .jit import kernel

# Small trees are routed several pairs at a time, so that each call has about this many splits.
TILE_SPLITS = 1024
NANOSECONDS_PER_SPLIT = 3

# The rows of a part's scratch: a tile's left and right factors, and then two for one tree's nodes.
LEFT = 0
RIGHT = 1
TREE = 2
SCRATCH_ROWS = 4


def run(
    logit: Tensor, gamma: float, routing: Routing, nodes: Tensor, grad_logit: Tensor | None = None
) -> None:
    """Compute the probabilities of each tree's last nodes, or their backward.

    Args:
        logit: [rows, trees, splits], in float32 or float64.
        gamma: The band's width. If it is not positive, it counts as NaN.
        routing: The routing.
        nodes: [rows, trees, count], for the last `count` nodes: the leaves, or all. In forward it
            is contiguous and is written. In backward it holds those probabilities' gradients.
        grad_logit: None in forward. In backward, it is contiguous like `logit`, and is written.
    """
    splits = logit.shape[-1]
    logits = logit.numpy(force=True).reshape(-1, splits)
    node_array = nodes.numpy(force=True).reshape(-1, nodes.shape[-1])
    if grad_logit is None:
        grad_logits = logits[:0]
    else:
        grad_logits = grad_logit.numpy(force=True).reshape(-1, splits)

    real = logits.dtype.type
    loops = loop_addresses(routing.name, logit.itemsize)
    curve = Curve(real(gamma if gamma > 0 else np.nan), *loops)

    parts = threads.count(NANOSECONDS_PER_SPLIT * logit.numel(), len(logits))
    scratch = np.empty((parts, SCRATCH_ROWS, max(TILE_SPLITS, splits + 1)), logits.dtype)
    threads.run(route_pairs, parts, curve, logits, node_array, grad_logits, scratch)


@kernel
def route_pairs(
    part: int,
    parts: int,
    curve: Curve,
    logits: ndarray,
    nodes: ndarray,
    grad_logits: ndarray,
    scratch: ndarray,
) -> None:
    """Compute nodes' probabilities, or the logits' gradients. A part owns consecutive pairs.

    Args:
        part: This part's number.
        parts: The number of parts.
        curve: The routing.
        logits: [pairs, splits].
        nodes: [pairs, count]. Forward writes the last `count` nodes' probabilities here, and
            backward reads their gradients.
        grad_logits: [pairs, splits], written. It is empty in forward.
        scratch: [parts, SCRATCH_ROWS, at least splits + 1].
    """
    pairs, splits = logits.shape
    count = nodes.shape[1]
    is_backward = len(grad_logits) > 0

    # A tile's factors. Backward replaces them with the masses of each split's subtrees.
    tile_left = scratch[part, LEFT]
    tile_right = scratch[part, RIGHT]
    tile_pairs = len(tile_left) // splits

    # One pair's probabilities, which backward likewise replaces with masses, and views of them.
    tree = scratch[part, TREE:].reshape(-1)[: 2 * splits + 1]
    hidden_nodes = tree[:-count]
    shown_nodes = tree[-count:]
    children = tree[1:].reshape(-1, 2)

    stop = pairs * (part + 1) // parts
    for first in range(pairs * part // parts, stop, tile_pairs):
        tile = slice(first, min(first + tile_pairs, stop))
        tile_logits = logits[tile].reshape(-1)
        branches(curve, tile_logits, tile_left, tile_right)

        for i in range(tile.stop - first):
            left = tile_left[i * splits :]
            right = tile_right[i * splits :]
            pair = nodes[first + i]

            # The probabilities, from the root down. A NaN split must not spoil the rows that never
            # reach it.
            tree[0] = ONE
            for split in range(splits):
                probability = tree[split]
                children[split, 0] = probability * left[split] if probability != ZERO else ZERO
                children[split, 1] = probability * right[split] if probability != ZERO else ZERO
            if not is_backward:
                for node in range(count):
                    pair[node] = shown_nodes[node]
                continue

            # A node's own mass is its probability times that probability's gradient.
            hidden_nodes[:] = ZERO
            for node in range(count):
                probability = shown_nodes[node]
                shown_nodes[node] = probability * pair[node] if probability != ZERO else ZERO

            # Add the subtrees' masses, from the leaves up.
            for from_end in range(splits):
                # An unsigned index skips Numba's test for a negative one.
                parent = np.uintp(splits - 1 - from_end)
                left_mass = children[parent, 0]
                right_mass = children[parent, 1]
                left[parent] = left_mass
                right[parent] = right_mass
                tree[parent] += left[parent] + right[parent]

        if is_backward:
            gradient = grad_logits[tile].reshape(-1)
            logit_gradients(curve, tile_logits, tile_left, tile_right, gradient)
            # A split with no mass below it has no gradient, even if its logit is NaN.
            for split in range(len(gradient)):
                has_mass = (tile_left[split] != ZERO) | (tile_right[split] != ZERO)
                gradient[split] = gradient[split] if has_mass else ZERO
