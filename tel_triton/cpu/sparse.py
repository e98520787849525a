"""The sparse algorithm: forward visits the nodes reached, and backward only the fractional ones.

For each tree, a part takes its rows a tile at a time, and lists their paths as `tape.py` describes.
Forward adds each path's leaf to its row of the output, and leaves the lists on the tape if they
fit. Backward then replays the tape. If they did not fit, it walks the trees again instead.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ..problem import Shape
from . import blocked_sums, threads
from .arrays import (
    GradientArrays,
    Operands,
    Packed,
    needs_logit_gradients,
    output_rows,
    pack_output,
    unpack_operands,
    unpack_results,
    work_of_part,
)
from .blocked_sums import CHUNK_ROWS, add_back, set_aside
from .codegen.memory import prefetch
from .groups import add_entries
from .jit import kernel
from .tape import (
    FRACTIONAL_NODE,
    GRADIENT,
    GROUPS,
    MASS,
    MAX_PATHS,
    NODE,
    PROBABILITY,
    ROOT_PATHS,
    ROW,
    SIZE,
    SPAWNERS,
    SUBTREE_DEPTH,
    TREE,
    WHOLE_TREE,
    add_to_grad_x,
    add_to_rows,
    allocate_scratch,
    allocate_tape,
    evaluate_leaves,
    fold,
    trace,
)

# The rows of a part's first tile. Each later tile is sized from the list before it.
FIRST_TILE_ROWS = 128
# The size of list that tiles aim at. A longer one has larger groups, but leaves the cache sooner.
TILE_PATHS = 2560
# The largest tree that is prefetched whole: the size of a second-level cache.
PREFETCH_BYTES = 2**19
# `replay` traces nothing, so it can keep its places in the tape in this row of scratch.
CURSORS = SPAWNERS


def forward(
    shape: Shape, parts: int, packed: Packed, y: Tensor, paths: float, workspace_bytes: int
) -> tuple[Tensor, ...]:
    """Add the output to y.

    Args:
        shape: The problem's shape.
        parts: The number of parts, which divide the rows.
        packed: The problem, from `pack_operands`.
        y: The output, zeroed.
        paths: About how many paths each part will find, or 0 if no tape is needed.
        workspace_bytes: The tape may take half of this.

    Returns:
        The tape, (links, values). It is empty if it is not needed, or if any part's did not fit.
    """
    links, values = allocate_tape(shape, parts, y.dtype, paths, workspace_bytes // 2)
    scratch = allocate_scratch(shape, parts, y.dtype)
    threads.run(walk, parts, packed, pack_output(y), links, values, scratch, None, None)
    # A part that ran out of room leaves a first header of size 0.
    if paths and all(links[:, SIZE, 0].tolist()):
        return torch.from_numpy(links), torch.from_numpy(values)
    return ()


def backward(
    shape: Shape,
    dtype: torch.dtype,
    parts: int,
    packed: Packed,
    results: Packed,
    tape: Sequence[Tensor],
    workspace_bytes: int,
) -> None:
    """Add to the gradients.

    Args:
        shape: The problem's shape.
        dtype: The dtype of sums.
        parts: The number of parts, which divide the trees. It need not be forward's.
        packed: The problem, from `pack_operands`.
        results: grad_y and the gradients, from `pack_gradients`.
        tape: What `forward` returned.
        workspace_bytes: The blocked sums may take an eighth of this.
    """
    sums = None
    if shape.rows > blocked_sums.MAX_PLAIN_ROWS:
        sums = blocked_sums.allocate(shape, parts, dtype, workspace_bytes // 8)
    scratch = allocate_scratch(shape, parts, dtype)
    if tape:
        links, values = map(Tensor.numpy, tape)
        threads.run(replay, parts, packed, results, links, values, scratch, sums)
    else:
        links, values = allocate_tape(shape, parts, dtype, paths=0, max_bytes=0)
        threads.run(walk, parts, packed, results, links, values, scratch, sums, True)


@kernel
def walk(
    part: int,
    parts: int,
    packed: Packed,
    results: Packed,
    all_links: ndarray,
    all_values: ndarray,
    all_scratch: ndarray,
    sums: Packed | None,
    is_backward: bool | None,
) -> None:
    """Walk rows down trees, and add either their outputs or their gradients.

    In forward, a part owns some rows in every tree, and keeps its lists on its slice of the tape if
    they all fit. In backward, it owns some trees for every row, and keeps nothing.

    Args:
        part: This part's number.
        parts: The number of parts.
        packed: The problem, from `pack_operands`.
        results: From `pack_output` in forward, and from `pack_gradients` in backward.
        all_links: From `allocate_tape`, written.
        all_values: Likewise.
        all_scratch: From `allocate_scratch`.
        sums: From `blocked_sums.allocate`, or None.
        is_backward: True, or else None. Unlike False, None is a type of its own, so Numba compiles
            only the branch that runs.
    """
    operands = unpack_operands(packed)
    # In backward, this is grad_y.
    y, gradients = unpack_results(results, operands, part)
    is_forward, first_row, stop_row, first_tree, stop_tree = work_of_part(
        part, parts, operands, gradients
    )
    links = all_links[part]
    values = all_values[part]
    scratch = all_scratch[part]
    leaves = operands.leaf_weight.shape[1]
    longest_list = min(MAX_PATHS, len(operands.x) * leaves)

    keeps_lists = is_forward
    header = 0
    tile_rows = FIRST_TILE_ROWS
    paths_in_tree = 0
    for tree in range(first_tree, stop_tree):
        stride, offset = output_rows(y, operands.x, tree)
        _prefetch_tree(operands, gradients, tree, paths_in_tree)
        paths_in_tree = 0
        row = first_row
        subtree = WHOLE_TREE
        while row < stop_row:
            # List the tile's paths. If they are too many, try again with less.
            root_paths = _even_tile(stop_row - row, tile_rows)
            start = header + 1
            size = trace(operands, tree, row, root_paths, subtree, links, values, start, scratch)
            if size == 0:
                tile_rows = max(1, root_paths // 2)
                subtree = WHOLE_TREE if root_paths > 1 else 0
                continue
            links[TREE, header] = tree
            links[ROOT_PATHS, header] = root_paths
            links[SIZE, header] = size
            paths_in_tree += size

            # Use the list.
            if is_backward is None:
                # Only subtrees are summed apart. Whether any other row has a list to itself depends
                # on how the rows are divided among the parts, and the output must not.
                is_subtree = subtree >= 0
                add_to_rows(
                    y[offset::stride],
                    (row, root_paths),
                    links[ROW][start:][:size],
                    values[PROBABILITY][start:],
                    operands.leaf_weight[tree],
                    links[NODE][start:],
                    is_subtree,
                    scratch,
                )
            else:
                _add_gradients(operands, y, gradients, part, links, values, header, scratch, sums)

            # Keep it, if the next list is sure to fit too. Otherwise give up the whole tape, and
            # write each further list at its start.
            next_header = start + size
            keeps_lists = keeps_lists and next_header + 1 + longest_list <= links.shape[1]
            header = next_header if keeps_lists else 0

            # Go on to this row's next subtree, or else to the next tile.
            if subtree >= 0 and subtree + 1 < leaves >> SUBTREE_DEPTH:
                subtree += 1
            else:
                row += root_paths
                subtree = WHOLE_TREE
                tile_rows = max(1, TILE_PATHS * root_paths // size)

    links[SIZE, header] = 0
    add_back(sums, part, gradients)


@kernel
def replay(
    part: int,
    parts: int,
    packed: Packed,
    results: Packed,
    all_links: ndarray,
    all_values: ndarray,
    all_scratch: ndarray,
    sums: Packed | None,
) -> None:
    """Add the gradients of the lists that forward kept.

    A part owns some trees. Forward divided the rows, so a tree's lists are spread over the slices
    of the tape that each of forward's parts wrote. Within a slice they are in order of tree, and
    this part skips over those before its own.

    Args:
        part: This part's number.
        parts: The number of parts, which need not be forward's.
        packed: The problem, from `pack_operands`.
        results: grad_y and the gradients, from `pack_gradients`.
        all_links: Forward's tape.
        all_values: Likewise.
        all_scratch: From `allocate_scratch`.
        sums: From `blocked_sums.allocate`, or None.
    """
    operands = unpack_operands(packed)
    grad_y, gradients = unpack_results(results, operands, part)
    _, _, _, first_tree, stop_tree = work_of_part(part, parts, operands, gradients)
    scratch = all_scratch[part]

    # The next header to read in each slice of the tape.
    writers = len(all_links)
    cursors = scratch[CURSORS].view(np.uint32)[:writers]
    cursors[:] = 0

    paths_in_tree = 0
    for tree in range(stop_tree):
        is_own_tree = tree >= first_tree
        if is_own_tree:
            _prefetch_tree(operands, gradients, tree, paths_in_tree)
        paths_in_tree = 0
        for writer in range(writers):
            links = all_links[writer]
            values = all_values[writer]
            header = np.intp(cursors[writer])
            while links[SIZE, header] != 0 and links[TREE, header] == tree:
                if is_own_tree:
                    _add_gradients(
                        operands, grad_y, gradients, part, links, values, header, scratch, sums
                    )
                size = links[SIZE, header]
                paths_in_tree += size
                header += 1 + size
            cursors[writer] = header

    add_back(sums, part, gradients)


@kernel
def _add_gradients(
    operands: Operands,
    grad_y: ndarray,
    gradients: GradientArrays,
    part: int,
    links: ndarray,
    values: ndarray,
    header: int,
    scratch: ndarray,
    sums: Packed | None,
) -> None:
    """Add the gradients of the list that follows entry `header` of `links` and `values`."""
    x = operands.x
    grad_x, grad_split, grad_leaf, grad_bias = gradients
    tree = links[TREE, header]
    root_paths = links[ROOT_PATHS, header]
    start = header + 1
    stop = start + links[SIZE, header]
    paths = slice(start, stop)
    spawned = slice(start + root_paths, stop)

    leaves = links[NODE][paths]
    fractional_nodes = links[FRACTIONAL_NODE][spawned]
    set_aside(sums, part, gradients, tree, root_paths, fractional_nodes, leaves)

    # A leaf's gradient is its probability times the row of grad_y. The same pass over grad_y may do
    # the work of `evaluate_leaves`.
    room = scratch[GROUPS:]
    has_leaf_values = False
    if len(grad_leaf):
        stride, offset = output_rows(grad_y, x, tree)
        probability = values[PROBABILITY][paths]
        rows = links[ROW][paths]
        # Groups read these out of order, which the processor cannot foresee.
        prefetch(probability)
        prefetch(rows)
        if stride == 1:
            prefetch(grad_y[rows[0] : rows[0] + root_paths])
        addends = (probability, grad_y[offset::stride], rows)
        products = (scratch[MASS], operands.leaf_weight[tree])
        span = (0, grad_leaf.shape[1])
        has_leaf_values = add_entries(grad_leaf[tree], span, leaves, addends, room, products, None)
    if not needs_logit_gradients(gradients):
        return

    # The other three follow from the gradients of the fractional nodes' logits.
    if not has_leaf_values:
        evaluate_leaves(operands, grad_y, links, header, scratch)
    fold(operands, links, values, header, scratch)
    grad_logit = scratch[GRADIENT]
    if len(grad_x):
        add_to_grad_x(grad_x, operands.split_weight[tree], links, header, scratch)

    # Likewise, the pass for the splits' weights may add their biases' gradients.
    bias = grad_bias[tree] if len(grad_bias) else grad_logit[:0]
    has_added_bias = False
    if len(grad_split):
        terms = (grad_logit, x, links[ROW][spawned])
        span = (0, grad_split.shape[1])
        has_added_bias = add_entries(
            grad_split[tree], span, fractional_nodes, terms, room, None, bias
        )
    if len(bias) and not has_added_bias:
        for i in range(len(fractional_nodes)):
            bias[fractional_nodes[i]] += grad_logit[i]


@kernel
def _even_tile(rows: int, tile_rows: int) -> int:
    """The first of the equal tiles of about `tile_rows` that make up these rows.

    A short last tile would be too small to group. None is longer than a chunk of blocked sums.
    """
    tiles = max(1, (rows + tile_rows // 2) // tile_rows)
    return min((rows + tiles - 1) // tiles, CHUNK_ROWS)


@kernel
def _prefetch_tree(
    operands: Operands, gradients: GradientArrays, tree: int, paths_in_last_tree: int
) -> None:
    """Stream a tree into the cache, if most of it would otherwise be fetched line by line."""
    split_weight = operands.split_weight[tree]
    leaf_weight = operands.leaf_weight[tree]
    is_mostly_reached = paths_in_last_tree > len(split_weight)
    if is_mostly_reached and split_weight.nbytes + leaf_weight.nbytes <= PREFETCH_BYTES:
        prefetch(split_weight)
        prefetch(leaf_weight)
        for gradient in (gradients.split_weight, gradients.leaf_weight):
            # Unlike an index, a slice is safe where the gradient is empty.
            prefetch(gradient[tree : tree + 1])
