"""The sparse algorithm in Numba: reached nodes forward, fractional nodes backward.

A tile of rows goes down a tree level by level, as a list of paths. Each path moves to its first reached
child in place, and a path at a fractional node also appends a path for the right child. All of it is in
long loops with no data-dependent branch, so dot products overlap and nothing is mispredicted.

The finished list is the paper's fractional tree: one entry per leaf reached, and all but the rows' first
paths name the fork that made them. Backward needs nothing else. Forward leaves the lists on a tape if they
fit; otherwise backward makes them again.

For example, take rows 0 and 1 in a tree of depth 2. Row 0 forks at the root, and then goes left at both nodes 1
and 2. Row 1 goes right twice. The list is:

    entry  ROW  NODE after each level  as a leaf  PARENT  FORK_NODE
    0      0    1, 3                   0
    1      1    2, 6                   3
    2      0    2, 5                   2          0       0

Backward reads it from the end. At entry 2, the fork's right mass is that entry's and its left mass is its
parent's, entry 0. That gives node 0 its gradient, and entry 0 then holds both masses, for any fork above.
"""

import numpy as np
from numpy import ndarray

from .arrays import (
    ONE,
    ZERO,
    GradientArrays,
    Operands,
    Packed,
    output_rows,
    share,
    through_splits,
    unpack_operands,
    unpack_results,
)
from .blocked_sums import add_back, set_aside
from .jit import kernel, summing_kernel
from .routing import branches, logit_gradients
from .simd import add_scaled, dots, prefetch, widened

# A tape is links [parts, 4, entries] and values [parts, 2, entries], with these rows.
ROW, NODE, PARENT, FORK_NODE = range(4)
PROBABILITY, FORK_LOGIT = range(2)
SCRATCH_ROWS = 5  # in each part, each as long as the longest list
LOGIT, LEFT, RIGHT, INDEX, IS_FORK = range(SCRATCH_ROWS)
CURSORS = INDEX  # `replay` traces nothing, so this row is free there
GRADIENT = RIGHT  # in backward
# Each list follows a header entry. One of size 0 ends the tape.
TREE, ROOTS, SIZE = range(3)

MAX_PATHS = (
    2**13
)  # in a list; a tile that needs more is halved, and a single row is walked in pieces
PIECE_DEPTH = 12  # a piece's leaves, and the other pieces' roots at depth 24, just fit a list
TILE_PATHS = 2048  # what tiles aim at, so that a list stays in the cache
WARM_BYTES = 2**19  # a second-level cache
PROBE_PATHS = 32


@summing_kernel
def _dot(a: ndarray, b: ndarray) -> np.floating:
    total = ZERO
    for i in range(len(a)):
        total += a[i] * widened(b[i])
    return total


@kernel
def estimate(packed: Packed) -> tuple[float, float]:
    """The mean numbers of splits and of leaves that a row reaches in a tree under a routing with a band.

    This is Knuth's estimate of a tree's size: follow one random path, and double its weight at each fork.
    """
    operands = unpack_operands(packed)
    x, weight, bias, gamma = operands.x, operands.split_weight, operands.split_bias, operands.gamma
    splits, leaves, random = 0.0, 0.0, 1
    for path in range(PROBE_PATHS):
        row, tree, node, paths = path * len(x) // PROBE_PATHS, path * 7919 % len(weight), 0, 1.0
        while node < weight.shape[1]:
            logit = _dot(x[row], weight[tree, node]) + (
                widened(bias[tree, node]) if len(bias) else ZERO
            )
            forks, random = abs(logit) < gamma / 2, random * 48271 & 0xFFFFFFFF
            splits, paths = splits + paths, paths * (1 + forks)
            node = 2 * node + 1 + (random >> 31 if forks else int(logit < 0))
        leaves += paths
    return splits / PROBE_PATHS, leaves / PROBE_PATHS


@kernel
def _trace(
    operands: Operands, tree: int, first_row: int, roots: int, piece: int,
    links: ndarray, values: ndarray, at: int, scratch: ndarray,
) -> int:  # fmt: skip
    """Make these rows' list at entry `at`, and return its size, or 0 if that would pass MAX_PATHS.

    Given a piece, only that subtree of depth PIECE_DEPTH keeps its probability. Outputs and gradients are
    linear in the leaves' probabilities, so the pieces add up to the whole.
    """
    x, weight, bias = operands.x, operands.split_weight, operands.split_bias
    row, node, parent, fork_node = (
        links[ROW][at:],
        links[NODE][at:],
        links[PARENT][at:],
        links[FORK_NODE][at:],
    )
    probability, fork_logit = values[PROBABILITY][at:], values[FORK_LOGIT][at:]
    logit, left, right = scratch[LOGIT], scratch[LEFT], scratch[RIGHT]
    index, is_fork = scratch[INDEX].view(np.uint32), scratch[IS_FORK].view(np.uint32)
    for i in range(roots):
        row[i], node[i], probability[i] = first_row + i, 0, ONE
    size, width, splits = roots, 1, weight[tree]
    while width <= len(splits):
        if piece >= 0 and width << PIECE_DEPTH == len(splits) + 1:
            for i in range(size):
                probability[i] = probability[i] if node[i] == width - 1 + piece else ZERO
        dots(logit, x, row[:size], splits, node, bias[tree] if len(bias) else splits[0, :0])
        branches(operands, logit[:size], left, right)
        for i in range(
            size
        ):  # a NaN logit forks too, so that backward meets it, but its NaN paths never do
            is_fork[i] = (left[i] != ZERO) & (right[i] != ZERO) & (probability[i] > ZERO)
        forks = np.uintp(0)  # unsigned indices skip Numba's test for negative ones
        for i in range(size):
            index[forks] = i
            forks += is_fork[i]
        if size + int(np.intp(forks)) > MAX_PATHS:
            return 0
        for fork in range(forks):
            i, j = index[fork], np.uintp(size) + fork
            row[j], node[j], probability[j] = row[i], 2 * node[i] + 2, probability[i] * right[i]
            parent[j], fork_node[j], fork_logit[j] = i, node[i], logit[i]
        for i in range(size):
            is_right = (
                left[i] == ZERO
            )  # by arithmetic: a choice would compile to a branch in the loop's scalar tail
            node[i], probability[i] = (
                2 * node[i] + 1 + is_right,
                probability[i] * (left[i] + np.float32(is_right)),
            )
        size, width = size + int(np.intp(forks)), 2 * width
    for i in range(size):
        node[i] -= len(splits)
    return size


@kernel
def fold(
    operands: Operands, grad_y: ndarray, links: ndarray, values: ndarray, at: int, scratch: ndarray
) -> None:
    """Fill scratch[GRADIENT] with the gradient of each fork's logit, in the list whose header is at entry `at`."""
    tree, roots, size = links[TREE, at], links[ROOTS, at], links[SIZE, at]
    paths, forks = slice(at + 1, at + 1 + size), slice(at + 1 + roots, at + 1 + size)
    stride, offset = output_rows(grad_y, operands.x, tree)
    mass, left, probability, parent = (
        scratch[LOGIT],
        scratch[LEFT],
        values[PROBABILITY][paths],
        links[PARENT][forks],
    )
    dots(
        mass,
        grad_y[offset::stride],
        links[ROW][paths],
        operands.leaf_weight[tree],
        links[NODE][paths],
        mass[:0],
    )
    for i in range(len(probability)):
        mass[i] *= probability[i]
    right = mass[roots:]
    for later in range(len(parent)):  # backwards, so that both subtrees of a fork are complete
        fork = np.uintp(len(parent) - 1 - later)
        left[fork] = mass[parent[fork]]
        mass[parent[fork]] += right[fork]
    logit_gradients(operands, values[FORK_LOGIT][forks], left, right, scratch[GRADIENT])


@kernel
def _add_to_rows(
    target: ndarray,
    rows: ndarray,
    scale: ndarray,
    table: ndarray,
    nodes: ndarray,
    is_alone: bool,
    spare: ndarray,
) -> None:
    """`add_scaled`. A row with a list to itself may reach millions of leaves, so that list is summed apart."""
    if not is_alone or len(rows) == 0:
        return add_scaled(target, rows, scale, table, nodes)
    for start in range(0, target.shape[1], len(spare)):
        columns = slice(start, start + len(spare))
        total = target[rows[0], columns]
        for i in range(len(total)):
            spare[i], total[i] = total[i], ZERO
        add_scaled(target[:, columns], rows, scale, table[:, columns], nodes)
        for i in range(len(total)):
            total[i] += spare[i]


@kernel
def add_to_grad_x(
    grad_x: ndarray, rows: ndarray, splits: ndarray, nodes: ndarray, roots: int, scratch: ndarray
) -> None:
    """After `fold`. It starts from the list's end, where the terms are smallest."""
    gradient = scratch[GRADIENT][: len(rows)]
    _add_to_rows(grad_x, rows[::-1], gradient[::-1], splits, nodes[::-1], roots == 1, scratch[LEFT])


@kernel
def _backpropagate(
    operands: Operands, grad_y: ndarray, gradients: GradientArrays, part: int,
    links: ndarray, values: ndarray, at: int, scratch: ndarray, stash: Packed | None,
) -> None:  # fmt: skip
    """Add the gradients of the list whose header is at entry `at`."""
    x, weight = operands.x, operands.split_weight
    grad_x, grad_weight, grad_leaf, grad_bias = gradients
    tree, roots, size = links[TREE, at], links[ROOTS, at], links[SIZE, at]
    paths, forks = slice(at + 1, at + 1 + size), slice(at + 1 + roots, at + 1 + size)
    row, leaf, probability = links[ROW][paths], links[NODE][paths], values[PROBABILITY][paths]
    set_aside(stash, part, gradients, tree, roots, links[FORK_NODE][forks], leaf)
    stride, offset = output_rows(grad_y, x, tree)
    if len(grad_leaf):
        add_scaled(grad_leaf[tree], leaf, probability, grad_y[offset::stride], row)
    if not through_splits(gradients):
        return
    fold(operands, grad_y, links, values, at, scratch)
    row, node, gradient = links[ROW][forks], links[FORK_NODE][forks], scratch[GRADIENT]
    if len(grad_x):
        add_to_grad_x(grad_x[part], row, weight[tree], node, roots, scratch)
    if len(grad_weight):
        add_scaled(grad_weight[tree], node, gradient, x, row)
    if len(grad_bias):
        for i in range(len(row)):
            grad_bias[tree][node[i]] += gradient[i]


@kernel
def _warm(operands: Operands, gradients: GradientArrays, tree: int, paths: int) -> None:
    """Stream a tree into the cache, if the last one had paths enough to gather most of it line by line."""
    weight, leaf_weight = operands.split_weight, operands.leaf_weight
    if paths > weight.shape[1] and weight[tree].nbytes + leaf_weight[tree].nbytes <= WARM_BYTES:
        prefetch(weight[tree])
        prefetch(leaf_weight[tree])
        for array in (gradients.split_weight, gradients.leaf_weight):
            prefetch(array[tree : tree + 1])


@kernel
def walk(
    part: int, parts: int, packed: Packed, results: Packed,
    links: ndarray, values: ndarray, scratch: ndarray, stash: Packed | None, backward: bool | None,
) -> None:  # fmt: skip
    """Add a share of the outputs to y, and keep the lists if they fit; or with y as grad_y, add gradients.

    In forward, `backward` is None rather than False, so that Numba compiles only what forward runs.
    """
    operands = unpack_operands(packed)
    y, gradients = unpack_results(results, operands, parts)
    x, leaf_weight = operands.x, operands.leaf_weight
    links, values, scratch = links[part], values[part], scratch[part]
    is_forward, first_row, stop_row, first_tree, stop_tree = share(part, parts, operands, gradients)
    at, keeps, tile, paths = 0, is_forward, 128, 0
    for tree in range(first_tree, stop_tree):
        stride, offset = output_rows(y, x, tree)
        _warm(operands, gradients, tree, paths)
        row, piece, paths = first_row, -1, 0
        while row < stop_row:
            roots = min(tile, stop_row - row)
            size = _trace(operands, tree, row, roots, piece, links, values, at + 1, scratch)
            if size == 0:
                tile, piece = max(1, roots // 2), -1 if roots > 1 else 0
                continue
            links[TREE, at], links[ROOTS, at], links[SIZE, at] = tree, roots, size
            paths += size
            if backward is None:
                rows, leaves, probability = (
                    links[ROW][at + 1 :],
                    links[NODE][at + 1 :],
                    values[PROBABILITY][at + 1 :],
                )
                # Only pieces are summed apart. Whether a smaller row is alone depends on how the rows are shared out.
                target, spare = y[offset::stride], scratch[LEFT]
                _add_to_rows(
                    target, rows[:size], probability, leaf_weight[tree], leaves, piece >= 0, spare
                )
            else:
                _backpropagate(operands, y, gradients, part, links, values, at, scratch, stash)
            keeps = (
                keeps
                and at + size + 2 + min(MAX_PATHS, len(x) * leaf_weight.shape[1]) <= links.shape[1]
            )
            at = at + 1 + size if keeps else 0
            if piece >= 0 and piece + 1 < leaf_weight.shape[1] >> PIECE_DEPTH:
                piece += 1
            else:
                row, piece, tile = row + roots, -1, max(1, TILE_PATHS * roots // size)
    links[SIZE, at] = 0
    add_back(stash, part, gradients)


@kernel
def replay(
    part: int, parts: int, packed: Packed, results: Packed,
    links: ndarray, values: ndarray, scratch: ndarray, stash: Packed | None,
) -> None:  # fmt: skip
    """Add the gradients of a share of the trees, from the tape that forward kept."""
    operands = unpack_operands(packed)
    grad_y, gradients = unpack_results(results, operands, parts)
    _, _, _, first_tree, stop_tree = share(part, parts, operands, gradients)
    scratch = scratch[part]
    cursors = scratch[CURSORS].view(np.uint32)[
        : len(links)
    ]  # one in the tape of each of forward's parts
    cursors[:] = 0
    paths = 0
    for tree in range(stop_tree):
        if tree >= first_tree:
            _warm(operands, gradients, tree, paths)
        paths = 0
        for writer in range(len(links)):
            at = np.intp(cursors[writer])
            while links[writer, SIZE, at] and links[writer, TREE, at] == tree:
                if tree >= first_tree:
                    _backpropagate(
                        operands,
                        grad_y,
                        gradients,
                        part,
                        links[writer],
                        values[writer],
                        at,
                        scratch,
                        stash,
                    )
                paths, at = paths + links[writer, SIZE, at], at + 1 + links[writer, SIZE, at]
            cursors[writer] = at
    add_back(stash, part, gradients)
