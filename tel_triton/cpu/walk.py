"""The sparse algorithm in Numba: reached nodes forward, fractional nodes backward.

A tile of rows goes down a tree level by level, as a list of (row, node, probability) entries. Each step is
a long loop with no data-dependent branch, so dot products overlap and nothing is mispredicted. A level is
expanded at most TILE entries at a time, depth first, so the lists stay small when every leaf is reached.

Weights come as matrices with one row per split or leaf of every tree. An absent tensor is an empty array,
which spares a compilation for each combination.
"""

import numpy as np
from numpy import ndarray

from .routing import ONE, ZERO, branches, logit_gradients
from .simd import add_scaled, dot, kernel

TILE = 256
PROBE_PATHS = 128
u32 = np.uint32  # unsigned indices skip Numba's test for negative ones


@kernel
def estimate_visits(x: ndarray, weight: ndarray, bias: ndarray, gamma: float, depth: int) -> float:
    """The mean number of splits that a row reaches in a tree under smooth-step routing.

    This is Knuth's estimate of a tree's size: follow one random path, and double its weight at each fork.
    """
    splits, visits, random = 2**depth - 1, 0.0, 1
    for path in range(PROBE_PATHS):
        row, root = path * len(x) // PROBE_PATHS, path * 7919 % (len(weight) // splits) * splits
        node, paths = 0, 1.0
        for _ in range(depth):
            visits += paths
            logit = dot(x, row, weight, root + node) + (bias[root + node] if len(bias) else ZERO)
            forks = abs(logit) < gamma / 2
            random = random * 48271 & 0xFFFFFFFF
            paths *= 1 + forks
            node = 2 * node + 1 + (random >> 31 if forks else int(logit < 0))
    return visits / PROBE_PATHS


@kernel
def _expand(
    x: ndarray, weight: ndarray, bias: ndarray, gamma: float, routing: int,
    parents: tuple[ndarray, ...], children: tuple[ndarray, ...], scratch: ndarray,
) -> int:  # fmt: skip
    """List the children that the parents reach, and return their number. The logits stay in scratch[0]."""
    row, node, probability = parents
    child_row, child_node, child_probability = children
    logit, left, right = scratch[0, : len(row)], scratch[1], scratch[2]
    for i in range(len(row)):
        logit[i] = dot(x, row[i], weight, node[i])
    if len(bias):
        for i in range(len(row)):
            logit[i] += bias[node[i]]
    branches(logit, gamma, routing, left, right)
    count = np.uintp(0)
    for i in range(len(row)):  # a child that is not reached is written too, and then overwritten
        r, n, p, to_left, to_right = row[i], node[i], probability[i], left[i], right[i]
        child_row[count], child_node[count], child_probability[count] = r, 2 * n + 1, p * to_left
        count += np.uintp(to_left != ZERO)
        child_row[count], child_node[count], child_probability[count] = r, 2 * n + 2, p * to_right
        count += np.uintp(to_right > ZERO)
    return np.intp(count)


@kernel
def _close(
    x: ndarray, weight: ndarray, gamma: float, routing: int,
    row: ndarray, node: ndarray, mass: ndarray, child_mass: ndarray, scratch: ndarray, fractional: ndarray,
    grad_x: ndarray, grad_weight: ndarray, grad_bias: ndarray,
) -> None:  # fmt: skip
    """Pass the children's masses up to their parents, and add the gradients of the fractional ones."""
    logit, left, right, gradient = scratch[0, : len(row)], scratch[1], scratch[2], scratch[3]
    child = np.uintp(0)
    for i in range(len(row)):
        goes_left, goes_right = left[i] != ZERO, right[i] > ZERO
        first, second = child_mass[child], child_mass[child + np.uintp(goes_left)]
        left[i], right[i] = first if goes_left else ZERO, second if goes_right else ZERO
        mass[i] = left[i] + right[i]
        child += np.uintp(goes_left) + np.uintp(goes_right)
    logit_gradients(logit, gamma, routing, left, right, gradient)
    count = np.uintp(0)
    for i in range(len(row)):
        fractional[count] = i
        count += np.uintp(gradient[i] != ZERO)
    if len(grad_x):
        for i in fractional[:count]:
            add_scaled(grad_x, row[i], gradient[i], weight, node[i])
    if len(grad_weight):
        for i in fractional[:count]:
            add_scaled(grad_weight, node[i], gradient[i], x, row[i])
    if len(grad_bias):
        for i in fractional[:count]:
            grad_bias[node[i]] += gradient[i]


@kernel
def walk(
    x: ndarray, weight: ndarray, leaf: ndarray, bias: ndarray, gamma: float, routing: int, depth: int,
    y: ndarray, grad_x: ndarray, grad_weight: ndarray, grad_leaf: ndarray, grad_bias: ndarray,
    first_row: int, stop_row: int, first_tree: int, stop_tree: int,
) -> None:  # fmt: skip
    """With no gradient to fill, add these rows' and trees' outputs to y. Otherwise y is grad_y.

    y is [rows, outputs], or [rows * trees, outputs] for per-tree outputs.
    """
    splits, ys_per_row = 2**depth - 1, len(y) // len(x)
    through_splits = len(grad_x) + len(grad_weight) + len(grad_bias) > 0
    lists = (depth + 1, 2 * TILE + 1)
    row, node, probability = np.empty(lists, u32), np.empty(lists, u32), np.empty(lists, x.dtype)
    mass, scratch, fractional = (
        np.empty(lists, x.dtype),
        np.empty((depth, 4, TILE), x.dtype),
        np.empty(TILE, u32),
    )
    # Of a level's `size` entries, [start, stop) are those whose subtrees are being walked.
    size, start, stop = (
        np.empty(depth + 1, np.intp),
        np.empty(depth + 1, np.intp),
        np.empty(depth + 1, np.intp),
    )

    for tree in range(first_tree, stop_tree):
        own = slice(tree * splits, (tree + 1) * splits)
        for tile in range(first_row, stop_row, TILE):
            xs, grad_xs = x[tile:], grad_x[tile:]
            level, size[0], stop[0] = 0, min(TILE, stop_row - tile), 0
            for i in range(size[0]):
                row[0, i], node[0, i], probability[0, i] = i, 0, ONE
            while level >= 0:
                if level < depth and stop[level] < size[level]:
                    start[level], stop[level] = stop[level], min(stop[level] + TILE, size[level])
                    now = slice(start[level], stop[level])
                    parents = row[level, now], node[level, now], probability[level, now]
                    children = row[level + 1], node[level + 1], probability[level + 1]
                    size[level + 1] = _expand(
                        xs, weight[own], bias[own], gamma, routing, parents, children, scratch[level]
                    )
                    level += 1
                    stop[level] = 0
                    continue
                if level == depth:
                    first_y, first_leaf = tile * ys_per_row + tree % ys_per_row, tree * (splits + 1) - splits
                    rows, leaves, share, masses = row[depth], node[depth], probability[depth], mass[depth]
                    if through_splits:
                        for i in range(size[depth]):
                            masses[i] = share[i] * dot(
                                y, first_y + rows[i] * ys_per_row, leaf, first_leaf + leaves[i]
                            )
                    if len(grad_leaf):
                        for i in range(size[depth]):
                            add_scaled(
                                grad_leaf, first_leaf + leaves[i], share[i], y, first_y + rows[i] * ys_per_row
                            )
                    elif not through_splits:
                        for i in range(size[depth]):
                            add_scaled(
                                y, first_y + rows[i] * ys_per_row, share[i], leaf, first_leaf + leaves[i]
                            )
                level -= 1
                if through_splits and level >= 0:
                    now = slice(start[level], stop[level])
                    _close(
                        xs, weight[own], gamma, routing,
                        row[level, now], node[level, now], mass[level, now], mass[level + 1], scratch[level], fractional,
                        grad_xs, grad_weight[own], grad_bias[own],
                    )  # fmt: skip
