"""Row-sparse gradients from the walk's tape.

A weight's gradient is a sum of terms, each a factor times a row: a leaf's probability times a row of grad_y, or the
gradient of a fork's logit times a row of x. The terms are listed, sorted by node, and summed node by node. A term's
key is its node, counted over all trees, and below that, its own place in the list.
"""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ..problem import Gradients, NeedsGrad, Problem, coo
from .arrays import Packed, array_at, output_rows, pack_results, unpack_operands, unpack_results
from .jit import kernel
from .sparse import (
    FORK_NODE,
    GRADIENT,
    NODE,
    PROBABILITY,
    ROOTS,
    ROW,
    SIZE,
    TREE,
    add_to_grad_x,
    fold,
)

PLACE_BITS = 24  # a tape within the workspace has fewer than 2**23 entries
LEAVES, FORKS = range(2)


def backward(
    problem: Problem,
    packed: Packed,
    tape: list[Tensor],
    scratch: ndarray,
    grad_y: Tensor,
    needs_grad: NeedsGrad,
) -> Gradients:
    x, split_weight, leaf_weight, split_bias = problem.inputs
    grad_x, (links, values) = torch.zeros_like(x) if needs_grad.x else None, map(Tensor.numpy, tape)
    keys, rows, factors = (
        np.empty((2, links[:, 0].size), dtype) for dtype in (np.int64, np.int64, values.dtype)
    )
    results = pack_results(grad_y, grad_x, None, None, None)
    lists_forks = needs_grad.x or needs_grad.split_weight or needs_grad.split_bias
    counts = list_terms(packed, results, links, values, scratch, lists_forks, keys, rows, factors)
    terms = [(keys[kind, :count], rows[kind], factors[kind]) for kind, count in enumerate(counts)]
    keys[LEAVES, : counts[LEAVES] * needs_grad.leaf_weight].sort()
    keys[FORKS, : counts[FORKS]].sort()

    def gradient(weight: Tensor, kind: int, source: Tensor | None) -> Tensor:
        (_, nodes, *widths), dtype = weight.shape, values.dtype
        most = count_nodes(terms[kind][0])
        indices, sums = np.empty((2, most), np.int64), np.empty((most, *widths), dtype)
        table = sums if widths else sums[:, None]
        address, total = 0 if source is None else source.data_ptr(), np.empty(table.shape[1])
        count = sum_terms(*terms[kind], address, nodes, total, indices, table)
        return coo(
            weight,
            torch.from_numpy(np.ascontiguousarray(indices[:, :count])),
            torch.from_numpy(sums[:count]),
        )

    return Gradients(
        grad_x,
        gradient(split_weight, FORKS, x) if needs_grad.split_weight else None,
        gradient(leaf_weight, LEAVES, grad_y) if needs_grad.leaf_weight else None,
        gradient(split_bias, FORKS, None)
        if needs_grad.split_bias and split_bias is not None
        else None,
    )


@kernel
def list_terms(
    packed: Packed, results: Packed, tape_links: ndarray, tape_values: ndarray, scratch: ndarray, lists_forks: bool,
    keys: ndarray, rows: ndarray, factors: ndarray,
) -> tuple[int, int]:  # fmt: skip
    """Fill in the terms of the leaves and of the forks, and count them. It also adds to grad_x, if there is one."""
    operands = unpack_operands(packed)
    grad_y, gradients = unpack_results(results, operands, 1)
    leaves, forks, splits = 0, 0, operands.split_weight.shape[1]
    for part in range(len(tape_links)):
        links, values, at = tape_links[part], tape_values[part], 0
        while links[SIZE, at]:
            tree, first, stop = (
                np.intp(links[TREE, at]),
                at + 1 + links[ROOTS, at],
                at + 1 + links[SIZE, at],
            )
            stride, offset = output_rows(grad_y, operands.x, tree)
            for i in range(at + 1, stop):
                if values[PROBABILITY, i] != 0:  # outside its piece, a path has none
                    keys[LEAVES, leaves] = (
                        tree * (splits + 1) + links[NODE, i]
                    ) << PLACE_BITS | leaves
                    rows[LEAVES, leaves] = links[ROW, i] * stride + offset
                    factors[LEAVES, leaves] = values[PROBABILITY, i]
                    leaves += 1
            if lists_forks:
                fold(operands, grad_y, links, values, at, scratch)
                row, node, gradient = (
                    links[ROW][first:stop],
                    links[FORK_NODE][first:stop],
                    scratch[GRADIENT],
                )
                if len(gradients.x):
                    add_to_grad_x(
                        gradients.x[0],
                        row,
                        operands.split_weight[tree],
                        node,
                        links[ROOTS, at],
                        scratch,
                    )
                for i in range(len(row)):
                    keys[FORKS, forks] = (tree * splits + node[i]) << PLACE_BITS | forks
                    rows[FORKS, forks], factors[FORKS, forks] = row[i], gradient[i]
                    forks += 1
            at = stop
    return leaves, forks


@kernel
def count_nodes(keys: ndarray) -> int:
    count = min(1, len(keys))
    for i in range(1, len(keys)):
        count += keys[i] >> PLACE_BITS != keys[i - 1] >> PLACE_BITS
    return count


@kernel
def sum_terms(
    keys: ndarray, rows: ndarray, factors: ndarray, address: int, nodes: int,
    total: ndarray, indices: ndarray, sums: ndarray,
) -> int:  # fmt: skip
    """Write each node's sum, unless it is all zero, and count those. With no address for the rows, each is 1.

    The total is in float64, so that any number of rows may reach one node.
    """
    width, count = len(total), 0
    total[:] = 0
    for i in range(len(keys)):
        node, term = keys[i] >> PLACE_BITS, keys[i] & (1 << PLACE_BITS) - 1
        factor = np.float64(factors[term])
        if address:
            row = array_at(address + rows[term] * width * sums.itemsize, (width,), factors[term])
            for column in range(width):
                total[column] += factor * row[column]
        else:
            total[0] += factor
        if i + 1 == len(keys) or keys[i + 1] >> PLACE_BITS != node:
            target, is_nonzero = sums[count], False
            for column in range(width):
                target[column], total[column] = total[column], 0
                is_nonzero |= target[column] != 0
            indices[0, count], indices[1, count] = divmod(node, nodes)
            count += is_nonzero
    return count
