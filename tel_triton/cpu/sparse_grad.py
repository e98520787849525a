"""Row-sparse gradients, from the sparse algorithm's tape.

A node's gradient is a sum of *contributions*, each a factor times a row of a *source*:

    gradient of    factor                                 source
    leaf_weight    the leaf's probability                 grad_y
    split_weight   the fractional node's logit gradient   x
    split_bias     the same                               1

The contributions are listed, sorted by node, and then summed node by node, all on one thread. Only
their keys are sorted. A key's high bits are the node, numbered over all trees, and its low bits are
the contribution's position in the list, where its factor and its row are found.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ..problem import Gradients, NeedsGrad, Problem, Shape, coo
from .arrays import Packed, output_rows, pack_gradients, unpack_operands, unpack_results
from .codegen.memory import array_at
from .jit import kernel
from .tape import (
    FRACTIONAL_NODE,
    GRADIENT,
    NODE,
    PROBABILITY,
    ROOT_PATHS,
    ROW,
    SIZE,
    TREE,
    add_to_grad_x,
    allocate_scratch,
    evaluate_leaves,
    fold,
)

# A tape that fits the workspace has fewer than 2**23 entries.
POSITION_BITS = 24
POSITION_MASK = 2**POSITION_BITS - 1

# The two lists of contributions.
LEAVES = 0
SPLITS = 1


def backward(
    problem: Problem,
    shape: Shape,
    packed: Packed,
    tape: Sequence[Tensor],
    grad_y: Tensor,
    needs_grad: NeedsGrad,
) -> Gradients:
    """Compute the gradients that are needed.

    Args:
        problem: As it was packed.
        shape: `problem.shape`.
        packed: The problem, from `pack_operands`.
        tape: From `sparse.forward`. It must not be empty.
        grad_y: Contiguous, in the dtype of sums.
        needs_grad: Which gradients to compute.

    Returns:
        A dense gradient for x. For each weight, a coalesced COO tensor of the (tree, node) rows
        that are not all zero.
    """
    x, split_weight, leaf_weight, split_bias = problem.inputs
    links, values = map(Tensor.numpy, tape)
    grad_x = torch.zeros_like(x) if needs_grad.x else None

    # Each entry of the tape makes at most one contribution to each list.
    list_shape = (2, links[:, ROW].size)
    keys = np.empty(list_shape, np.int64)
    rows = np.empty(list_shape, np.int64)
    factors = np.empty(list_shape, values.dtype)
    results = pack_gradients(grad_y, Gradients(grad_x, None, None, None))
    scratch = allocate_scratch(shape, 1, x.dtype)[0]
    needs_splits = needs_grad.x or needs_grad.split_weight or needs_grad.split_bias
    leaf_count, split_count = list_contributions(
        packed, results, links, values, scratch, needs_splits, keys, rows, factors
    )

    split_keys = keys[SPLITS, :split_count]
    split_keys.sort()
    grad_split = None
    if needs_grad.split_weight:
        grad_split = _sum_by_node(split_weight, split_keys, rows[SPLITS], factors[SPLITS], x)

    grad_leaf = None
    if needs_grad.leaf_weight:
        leaf_keys = keys[LEAVES, :leaf_count]
        leaf_keys.sort()
        grad_leaf = _sum_by_node(leaf_weight, leaf_keys, rows[LEAVES], factors[LEAVES], grad_y)

    grad_bias = None
    if needs_grad.split_bias and split_bias is not None:
        grad_bias = _sum_by_node(split_bias, split_keys, rows[SPLITS], factors[SPLITS], None)
    return Gradients(grad_x, grad_split, grad_leaf, grad_bias)


def _sum_by_node(
    weight: Tensor, keys: ndarray, rows: ndarray, factors: ndarray, source: Tensor | None
) -> Tensor:
    """One weight's row-sparse gradient, from sorted keys. The bias has no source."""
    width = 1 if source is None else weight.shape[2]
    source_address = 0 if source is None else source.data_ptr()
    capacity = count_nodes(keys)
    indices = np.empty((2, capacity), np.int64)
    sums = np.empty((capacity, width), factors.dtype)
    total = np.empty(width, np.float64)
    count = sum_contributions(
        keys, rows, factors, source_address, weight.shape[1], total, indices, sums
    )

    indices = np.ascontiguousarray(indices[:, :count])
    sums = sums.reshape(-1)[:count] if source is None else sums[:count]
    return coo(weight, torch.from_numpy(indices), torch.from_numpy(sums))


@kernel
def list_contributions(
    packed: Packed,
    results: Packed,
    all_links: ndarray,
    all_values: ndarray,
    scratch: ndarray,
    needs_splits: bool,
    keys: ndarray,
    rows: ndarray,
    factors: ndarray,
) -> tuple[int, int]:
    """List the contributions of the whole tape, and add to grad_x if it is needed.

    Args:
        packed: The problem, from `pack_operands`.
        results: grad_y and grad_x, from `pack_gradients`.
        all_links: Forward's tape.
        all_values: Likewise.
        scratch: One part's, from `allocate_scratch`.
        needs_splits: Whether to list the splits' contributions. grad_x needs that too.
        keys: [2, the tape's entries], written: the list for LEAVES, and the list for SPLITS.
        rows: Likewise, each contribution's row of its source.
        factors: Likewise, each contribution's factor.

    Returns:
        The lengths of the two lists.
    """
    operands = unpack_operands(packed)
    grad_y, gradients = unpack_results(results, operands, 0)
    splits = operands.split_weight.shape[1]
    leaves = splits + 1

    leaf_count = 0
    split_count = 0
    for writer in range(len(all_links)):
        links = all_links[writer]
        values = all_values[writer]
        header = 0
        while links[SIZE, header] != 0:
            tree = np.intp(links[TREE, header])
            root_paths = links[ROOT_PATHS, header]
            start = header + 1
            stop = start + links[SIZE, header]

            stride, offset = output_rows(grad_y, operands.x, tree)
            for i in range(start, stop):
                probability = values[PROBABILITY, i]
                # In the list of one subtree, the paths into the others have no probability.
                if probability != 0:
                    leaf = tree * leaves + links[NODE, i]
                    keys[LEAVES, leaf_count] = (leaf << POSITION_BITS) | leaf_count
                    rows[LEAVES, leaf_count] = links[ROW, i] * stride + offset
                    factors[LEAVES, leaf_count] = probability
                    leaf_count += 1

            if needs_splits:
                evaluate_leaves(operands, grad_y, links, header, scratch)
                fold(operands, links, values, header, scratch)
                grad_logit = scratch[GRADIENT]
                row = links[ROW][start + root_paths : stop]
                node = links[FRACTIONAL_NODE][start + root_paths : stop]
                if len(gradients.x):
                    weight = operands.split_weight[tree]
                    add_to_grad_x(gradients.x, weight, links, header, scratch)
                for i in range(len(row)):
                    split = tree * splits + node[i]
                    keys[SPLITS, split_count] = (split << POSITION_BITS) | split_count
                    rows[SPLITS, split_count] = row[i]
                    factors[SPLITS, split_count] = grad_logit[i]
                    split_count += 1
            header = stop
    return leaf_count, split_count


@kernel
def count_nodes(keys: ndarray) -> int:
    """The number of distinct nodes among sorted keys."""
    count = min(1, len(keys))
    for i in range(1, len(keys)):
        is_new_node = keys[i] >> POSITION_BITS != keys[i - 1] >> POSITION_BITS
        count += int(is_new_node)
    return count


@kernel
def sum_contributions(
    keys: ndarray,
    rows: ndarray,
    factors: ndarray,
    source_address: int,
    nodes_per_tree: int,
    total: ndarray,
    indices: ndarray,
    sums: ndarray,
) -> int:
    """Sum each node's contributions, and write the sums that are not all zero.

    Args:
        keys: [contributions], sorted.
        rows: By position in the list, each contribution's row of the source.
        factors: By position in the list, each contribution's factor.
        source_address: Of a contiguous [any, width] in the dtype of sums. With 0, every row is 1.
        nodes_per_tree: The number of splits or of leaves.
        total: [width], scratch. It is float64, so that any number of rows may reach one node.
        indices: [2, `count_nodes(keys)`], written: each sum's tree and node.
        sums: [`count_nodes(keys)`, width], written.

    Returns:
        The number of sums written.
    """
    width = len(total)
    row_bytes = width * sums.itemsize
    count = 0
    total[:] = 0
    for i in range(len(keys)):
        node = keys[i] >> POSITION_BITS
        position = keys[i] & POSITION_MASK
        factor = np.float64(factors[position])
        if source_address:
            address = source_address + rows[position] * row_bytes
            row = array_at(address, (width,), factors[position])
            for column in range(width):
                total[column] += factor * row[column]
        else:
            total[0] += factor

        is_last_of_node = i + 1 == len(keys) or keys[i + 1] >> POSITION_BITS != node
        if is_last_of_node:
            # Every sum is written, and one that is all zero is overwritten by the next.
            target = sums[count]
            is_nonzero = False
            for column in range(width):
                target[column] = total[column]
                total[column] = 0
                is_nonzero |= target[column] != 0
            tree, node_in_tree = divmod(node, nodes_per_tree)
            indices[0, count] = tree
            indices[1, count] = node_in_tree
            count += int(is_nonzero)
    return count
