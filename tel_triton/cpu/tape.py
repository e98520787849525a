"""The sparse algorithm's lists of paths: their format, and how one is made and differentiated.

A *list* holds every path that a tile of rows takes through one tree. `trace` makes it level by
level. It starts with one *root path* for each row. At each level, every path moves in place to its
first reached child. A path at a fractional node goes left, and appends a *spawned path* that goes
right. All of this is in long loops with no branch that depends on the data, so the dot products
overlap and nothing is mispredicted.

The finished list is the paper's fractional tree. It has one entry for each leaf reached, and each
spawned path names the fractional node that made it. Backward needs nothing else.

For example, take rows 0 and 1 in a tree of depth 2. For row 0 the root is fractional, and then it
goes left at both nodes 1 and 2. Row 1 goes right twice. The list is:

    entry  ROW  NODE after each level  NODE as a leaf  PARENT  FRACTIONAL_NODE
    0      0    1, 3                   0
    1      1    2, 6                   3
    2      0    2, 5                   2               0       0

`fold` reads it from the end. At entry 2, the fractional node's right mass is that entry's, and its
left mass is that of the parent, entry 0. That gives node 0 its gradient. Entry 0 then takes the sum
of both masses, for any fractional node above.

The *tape* is where forward keeps its lists for backward. It is two arrays, of which each part of
forward writes its own slice: `links`, [parts, 4, entries] in uint32, and `values`,
[parts, 2, entries] in the dtype of sums. Each list follows a header entry, and a header of size 0
ends the tape:

    header | root paths | spawned paths | header | root paths | spawned paths | header of size 0
"""

import numpy as np
import torch
from numpy import ndarray

from ..problem import Shape
from .arrays import NUMPY_DTYPES, ONE, ZERO, Operands, output_rows
from .codegen.routing import branches, logit_gradients
from .codegen.simd import add_scaled, dots, list_nonzero
from .groups import add_entries
from .jit import kernel

# The fields of `links`, in a path's entry. The last two are set only for a spawned path.
ROW = 0
NODE = 1
PARENT = 2
FRACTIONAL_NODE = 3
LINK_FIELDS = 4
LINK_BYTES = 4 * LINK_FIELDS

# The fields of `links`, in a header.
TREE = 0
ROOT_PATHS = 1
SIZE = 2

# The fields of `values`. The second is set only for a spawned path.
PROBABILITY = 0
FRACTIONAL_LOGIT = 1
VALUE_FIELDS = 2

# The rows of a part's scratch, each as long as the longest list, as `trace` uses them.
LOGIT = 0
LEFT = 1
RIGHT = 2
SPAWNERS = 3
IS_FRACTIONAL = 4
# The other rows are the room for `add_entries`, enough for a whole tile to reach one of 256 nodes.
GROUPS = 5
SCRATCH_ROWS = GROUPS + 6
# The first three rows, under the names of what they hold after `trace`.
MASS = LOGIT
LEFT_MASS = LEFT
SPARE = LEFT
GRADIENT = RIGHT

# The longest list. A tile that needs more is halved, and a single row is walked in subtrees.
MAX_PATHS = 2**13
# The depth of those subtrees. One's leaves, and the roots of all the others in a tree of depth 24,
# just fit a list.
SUBTREE_DEPTH = 12
# In place of a subtree's number.
WHOLE_TREE = -1

# The estimate of the paths is rough, and pages that are never written take no memory. So a tape has
# room for this many times the estimate.
HEADROOM = 3
# Entries of four bytes in a cache line.
LINE_ENTRIES = 16
# Room for two headers and for what `dots` writes past a list's end, even after rounding down.
PADDING_ENTRIES = 32


def allocate_tape(
    shape: Shape, parts: int, dtype: torch.dtype, paths: float, max_bytes: int
) -> tuple[ndarray, ndarray]:
    """Allocate a tape. It always has room for one list in each part, in which `trace` can work.

    Args:
        shape: The problem's shape.
        parts: The number of parts that will write to it.
        dtype: The dtype of sums.
        paths: The paths that each part expects to keep, or 0 to keep none.
        max_bytes: The limit on the room for kept paths, over all parts.

    Returns:
        `links` and `values`, uninitialised.
    """
    capacity = max_bytes // (parts * (LINK_BYTES + VALUE_FIELDS * dtype.itemsize))
    # If the paths are very unlikely to fit, it is not worth writing any.
    kept_paths = int(min(HEADROOM * paths, capacity)) if paths < 2 * capacity else 0
    entries = _row_length(shape, kept_paths)
    links = np.empty((parts, LINK_FIELDS, entries), np.uint32)
    values = np.empty((parts, VALUE_FIELDS, entries), NUMPY_DTYPES[dtype])
    return links, values


def allocate_scratch(shape: Shape, parts: int, dtype: torch.dtype) -> ndarray:
    """The scratch for `trace` and `fold`: [parts, SCRATCH_ROWS, the longest list]."""
    return np.empty((parts, SCRATCH_ROWS, _row_length(shape, 0)), NUMPY_DTYPES[dtype])


def _row_length(shape: Shape, kept_paths: int) -> int:
    """The entries for the longest list, and for `kept_paths` more."""
    longest_list = min(MAX_PATHS, shape.rows << shape.depth)
    lines = (kept_paths + longest_list + PADDING_ENTRIES) // LINE_ENTRIES
    # An odd number of cache lines keeps the rows out of each other's cache sets.
    return (lines | 1) * LINE_ENTRIES


@kernel
def trace(
    operands: Operands,
    tree: int,
    first_row: int,
    root_paths: int,
    subtree: int,
    links: ndarray,
    values: ndarray,
    start: int,
    scratch: ndarray,
) -> int:
    """Make the list of the paths that some consecutive rows take through one tree.

    Args:
        operands: The problem.
        tree: The tree's number.
        first_row: The first row of x.
        root_paths: The number of rows.
        subtree: WHOLE_TREE, or the number of one of the lowest subtrees of depth SUBTREE_DEPTH.
            Only that one then keeps its probability, and paths into the others spawn no more.
            Outputs and gradients are linear in the leaves' probabilities, so the subtrees' results
            add up to the whole tree's.
        links: One part's, [LINK_FIELDS, entries]. The list is written here, without a header.
        values: One part's, [VALUE_FIELDS, entries], written.
        start: The entry at which the list starts.
        scratch: One part's, [SCRATCH_ROWS, the longest list].

    Returns:
        The list's size, or 0 if it would be longer than MAX_PATHS.
    """
    x = operands.x
    weight = operands.split_weight[tree]
    splits = len(weight)

    row = links[ROW][start:]
    node = links[NODE][start:]
    parent = links[PARENT][start:]
    fractional_node = links[FRACTIONAL_NODE][start:]
    probability = values[PROBABILITY][start:]
    fractional_logit = values[FRACTIONAL_LOGIT][start:]

    logit = scratch[LOGIT]
    left = scratch[LEFT]
    right = scratch[RIGHT]
    spawners = scratch[SPAWNERS].view(np.uint32)
    is_fractional = scratch[IS_FRACTIONAL].view(np.uint32)

    for i in range(root_paths):
        row[i] = first_row + i
        node[i] = 0
        probability[i] = ONE

    size = root_paths
    level_width = 1
    while level_width <= splits:
        is_level_of_subtrees = level_width << SUBTREE_DEPTH == splits + 1
        if subtree >= 0 and is_level_of_subtrees:
            subtree_root = level_width - 1 + subtree
            for i in range(size):
                probability[i] = probability[i] if node[i] == subtree_root else ZERO

        # Evaluate the split at which each path stands.
        bias = operands.split_bias[tree] if len(operands.split_bias) else weight[0, :0]
        dots(logit, x, row[:size], weight, node, bias)
        branches(operands, logit[:size], left, right)

        # A NaN logit counts as fractional, so that backward meets it. The paths below it have a
        # NaN probability, and spawn no more.
        for i in range(size):
            is_fractional[i] = (left[i] != ZERO) & (right[i] != ZERO) & (probability[i] > ZERO)

        count = list_nonzero(spawners, is_fractional[:size])
        new_size = size + count
        if new_size > MAX_PATHS:
            return 0

        # Each path at a fractional node spawns one to its right child. An unsigned index skips
        # Numba's test for a negative one.
        for n in range(np.uintp(count)):
            old = spawners[n]
            new = np.uintp(size) + n
            split = node[old]
            row[new] = row[old]
            node[new] = 2 * split + 2
            parent[new] = old
            fractional_node[new] = split
        # One loop for the links and the values would run out of registers.
        for n in range(np.uintp(count)):
            old = spawners[n]
            new = np.uintp(size) + n
            probability[new] = probability[old] * right[old]
            fractional_logit[new] = logit[old]

        # Every old path moves on: left if it can, and otherwise right, with a factor of 1. This is
        # arithmetic, because a conditional would compile to a branch in the loop's scalar tail.
        for i in range(size):
            goes_right = left[i] == ZERO
            child = 2 * node[i] + 1 + np.intp(goes_right)
            child_probability = probability[i] * (left[i] + np.float32(goes_right))
            node[i] = child
            probability[i] = child_probability

        size = new_size
        level_width *= 2

    # From here on, NODE numbers the leaves from 0.
    for i in range(size):
        node[i] -= splits
    return size


@kernel
def evaluate_leaves(
    operands: Operands, grad_y: ndarray, links: ndarray, header: int, scratch: ndarray
) -> None:
    """Write grad_y · leaf_weight for each path of one list to `scratch[MASS]`, as `fold` needs.

    `grad_y` is from `unpack_results`, and the other arguments are as for `fold`.
    """
    tree = links[TREE, header]
    paths = slice(header + 1, header + 1 + links[SIZE, header])
    stride, offset = output_rows(grad_y, operands.x, tree)
    value = scratch[MASS]
    no_bias = value[:0]
    row = links[ROW][paths]
    leaf = links[NODE][paths]
    dots(value, grad_y[offset::stride], row, operands.leaf_weight[tree], leaf, no_bias)


@kernel
def fold(
    operands: Operands, links: ndarray, values: ndarray, header: int, scratch: ndarray
) -> None:
    """Compute the gradient of each fractional node's logit, for one list.

    Args:
        operands: The problem.
        links: One part's, [LINK_FIELDS, entries].
        values: One part's, [VALUE_FIELDS, entries].
        header: The entry of the list's header.
        scratch: One part's, as `evaluate_leaves` leaves it. `scratch[GRADIENT]` gets one gradient
            for each spawned path.
    """
    root_paths = links[ROOT_PATHS, header]
    start = header + 1
    stop = start + links[SIZE, header]
    paths = slice(start, stop)
    spawned = slice(start + root_paths, stop)

    # Each path starts with the mass of its own leaf.
    mass = scratch[MASS]
    probability = values[PROBABILITY][paths]
    for i in range(len(probability)):
        mass[i] *= probability[i]

    # Fold each spawned path into its parent. This goes from the end of the list, so that both
    # subtrees of a fractional node are complete by the time that it is met.
    parent = links[PARENT][spawned]
    left_mass = scratch[LEFT_MASS]
    right_mass = mass[root_paths:]
    for from_end in range(len(parent)):
        n = np.uintp(len(parent) - 1 - from_end)
        left_mass[n] = mass[parent[n]]
        mass[parent[n]] += right_mass[n]

    logit = values[FRACTIONAL_LOGIT][spawned]
    logit_gradients(operands, logit, left_mass, right_mass, scratch[GRADIENT])


@kernel
def add_to_grad_x(
    grad_x: ndarray, weight: ndarray, links: ndarray, header: int, scratch: ndarray
) -> None:
    """After `fold`, add each fractional node's weights, times its gradient, to its row of grad_x.

    Args:
        grad_x: [rows, features], added to.
        weight: The tree's split weights, [splits, features].
        links: One part's, [LINK_FIELDS, entries].
        header: The entry of the list's header.
        scratch: As `fold` left it.
    """
    root_paths = np.intp(links[ROOT_PATHS, header])
    start = header + 1
    spawned = slice(start + root_paths, start + links[SIZE, header])
    span = (np.intp(links[ROW, start]), root_paths)

    # The sum starts from the list's end, where the addends are smallest.
    rows = links[ROW][spawned][::-1]
    nodes = links[FRACTIONAL_NODE][spawned][::-1]
    gradient = scratch[GRADIENT][: len(rows)][::-1]
    is_one_row = root_paths == 1
    add_to_rows(grad_x, span, rows, gradient, weight, nodes, is_one_row, scratch)


@kernel
def add_to_rows(
    target: ndarray,
    span: tuple[int, int],
    rows: ndarray,
    scales: ndarray,
    table: ndarray,
    nodes: ndarray,
    sum_apart: bool,
    scratch: ndarray,
) -> None:
    """target[rows[n]] += scales[n] * table[nodes[n]], for each n.

    Args:
        target: [any, width], added to.
        span: The list's first row, and its number of rows.
        rows: [count].
        scales: [at least count].
        table: [any, width].
        nodes: [at least count].
        sum_apart: Only for a list of one row. Such a row may reach millions of leaves, so for
            accuracy the list is summed from zero, and the row's old value is added last.
        scratch: One part's.
    """
    if not sum_apart or len(rows) == 0:
        add_entries(target, span, rows, (scales, table, nodes), scratch[GROUPS:], None, None)
        return
    spare = scratch[SPARE]
    for start in range(0, target.shape[1], len(spare)):
        columns = slice(start, start + len(spare))
        total = target[rows[0], columns]
        for i in range(len(total)):
            spare[i] = total[i]
            total[i] = ZERO
        add_scaled(target[:, columns], rows, scales, table[:, columns], nodes)
        for i in range(len(total)):
            total[i] += spare[i]
