"""Row-sparse gradients of the weights, for `sparse_grad=True`, by the sparse algorithm.

1. A first launch of the backward kernel puts the forks and leaves that are on the tape in a
   `NodeSet`. The host reads how many there are, and allocates a row of values for each.
2. A second launch does the ordinary backward pass, and adds to those rows.
3. `write_indices` writes each row's index, and counts the rows that are all zero. The host reads
   that count, and drops them. There are usually none.

So this pass makes the host wait twice, where the others never do. It is not called for more rows
than a tree has leaves: see `_ops/sparse_grad.py`.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..problem import Gradients, NeedsGrad, Problem, coo
from . import guard, probe
from .passes import Algorithms
from .runtime.jit import cdiv, jit_kernel, wait_for_previous_kernel
from .runtime.replay import launch
from .sparse.launcher import SparseLauncher
from .sparse.node_set import LEAF, MAX_NODES, SPLIT, NodeSet, find_member

# The values that a program of `write_indices` reads at a time. It has a row for each thread.
TILE_ROWS = tl.constexpr(128)
TILE_COLUMNS = tl.constexpr(8)


def backward(
    algorithms: Algorithms,
    problem: Problem,
    tape: Tensor | None,
    grad_y: Tensor,
    needs_grad: NeedsGrad,
) -> Gradients | None:
    """Compute the gradients, with the weights' as coalesced COO tensors of their nonzero rows.

    Args:
        algorithms: What an ordinary backward would launch.
        problem: The inputs, with forward's copy of gamma.
        tape: What forward saved, or None.
        grad_y: The gradient of y.
        needs_grad: Which gradients to compute.

    Returns:
        The gradients, or None to leave the pass to the ordinary backward, as when the dense
        algorithm was chosen.
    """
    sparse, dense = algorithms
    _, _, _, trees, depth = problem.shape
    if sparse is None or not any(needs_grad[1:]) or trees << depth > MAX_NODES:
        return None
    if tape is not None and not _was_written(tape, algorithms, problem):
        tape = None
    gate = None
    if dense and tape is not None:
        gate, _ = probe.gates(problem, sparse, 0, tape, is_backward=True)

    nodes = sparse.collect_nodes(problem, gate, tape, grad_y)
    splits, leaves = nodes.rank_members()
    # Every row reaches a leaf, so a set with none means that the probe chose the dense algorithm.
    if leaves == 0:
        return None

    sums = _allocate_sums(sparse, problem, needs_grad, splits, leaves)
    sparse.backward_by_rank(problem, tape, grad_y, sums, nodes)
    return Gradients(sums.x, *_as_coo(problem, sums, nodes, splits, leaves))


def _was_written(tape: Tensor, algorithms: Algorithms, problem: Problem) -> bool:
    """Return whether forward wrote its tape. It does not if the dense kernels fail their check."""
    return tape.numel() > 0 and guard.verdict(algorithms, problem, None) is guard.Verdict.PASSED


def _allocate_sums(
    sparse: SparseLauncher, problem: Problem, needs_grad: NeedsGrad, splits: int, leaves: int
) -> Gradients:
    """Allocate grad_x, and a row of zeros for each of this many splits and leaves."""
    x = problem.x
    grad_x = None
    if needs_grad.x and sparse.writes.x:
        grad_x = torch.empty_like(x)
    elif needs_grad.x:
        grad_x = torch.zeros_like(x, dtype=sparse.sum_dtype)

    _, features, outputs, _, _ = sparse.job.shape
    dtype = torch.float64 if sparse.sums_in_float64 else sparse.sum_dtype
    return Gradients(
        grad_x,
        x.new_zeros(splits, features, dtype=dtype) if needs_grad.split_weight else None,
        x.new_zeros(leaves, outputs, dtype=dtype) if needs_grad.leaf_weight else None,
        x.new_zeros(splits, dtype=dtype) if needs_grad.split_bias else None,
    )


def _as_coo(
    problem: Problem, sums: Gradients, nodes: NodeSet, splits: int, leaves: int
) -> list[Tensor | None]:
    """Make the three weights' gradients from their sums, which have a row for each member."""
    _, features, outputs, trees, depth = problem.shape
    weights = problem.inputs[1:]
    values: list[Any] = [None] * len(weights)
    indices: list[Any] = [None] * len(weights)
    for i, (weight, weight_sums) in enumerate(zip(weights, sums[1:], strict=True)):
        if weight is not None and weight_sums is not None:
            # The rounding comes first, since a row may round to zero.
            values[i] = weight_sums.to(weight.dtype)
            indices[i] = weight.new_empty(2, weight_sums.shape[0], dtype=torch.int64)

    zero_rows = nodes.bits.new_zeros(len(weights))
    launch(
        write_indices,
        cdiv(max(splits, leaves), TILE_ROWS.value),
        bits_ptr=nodes.bits,
        ends_ptr=nodes.ends,
        values_ptr=tuple(values),
        indices_ptr=tuple(indices),
        zero_rows_ptr=zero_rows,
        splits=splits,
        leaves=leaves,
        trees=trees,
        FEATURES=features,
        OUTPUTS=outputs,
        DEPTH=depth,
    )
    return [
        None if weight is None or values[i] is None else _coo(weight, indices[i], values[i], zeros)
        for i, (weight, zeros) in enumerate(zip(weights, zero_rows.tolist(), strict=True))
    ]


def _coo(weight: Tensor, indices: Tensor, values: Tensor, zero_rows: int) -> Tensor:
    """Build a gradient without its zero rows. Knowing how many there are saves another wait."""
    if zero_rows == 0:
        return coo(weight, indices, values)
    rows = values.shape[0]
    kept = values.view(rows, -1).any(1).nonzero_static(size=rows - zero_rows).flatten()
    return coo(weight, indices.index_select(1, kept), values.index_select(0, kept))


@jit_kernel
def write_indices(
    # The `NodeSet`, after `rank_members`.
    bits_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    # For split_weight, leaf_weight and split_bias: the gradient's values, [members, width], and
    # where to write their (tree, node) indices, [2, members]. Both are None if it is not needed.
    values_ptr: tl.tuple,
    indices_ptr: tl.tuple,
    # Where to count each gradient's zero rows, [3]. It must start at zero.
    zero_rows_ptr: tl.tensor,
    # The set's members, and the layer's sizes.
    splits: tl.tensor,
    leaves: tl.tensor,
    trees: tl.tensor,
    FEATURES: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    # Whether the launch may overlap the previous kernel.
    OVERLAPS: tl.constexpr,
) -> None:
    """Write the gradients' indices, and count their zero rows. A program owns TILE_ROWS of each."""
    wait_for_previous_kernel(OVERLAPS)
    LEAVES: tl.constexpr = 2**DEPTH
    row = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    split = find_member(bits_ptr, ends_ptr, row, trees * (LEAVES - 1), SPLIT)
    leaf = find_member(bits_ptr, ends_ptr, row, trees * LEAVES, LEAF)
    _list(values_ptr[0], indices_ptr[0], zero_rows_ptr, row, splits, split, LEAVES - 1, FEATURES)
    _list(values_ptr[1], indices_ptr[1], zero_rows_ptr + 1, row, leaves, leaf, LEAVES, OUTPUTS)
    _list(values_ptr[2], indices_ptr[2], zero_rows_ptr + 2, row, splits, split, LEAVES - 1, 1)


@triton.jit
def _list(
    # One gradient's part of the kernel's arguments.
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    zero_rows_ptr: tl.tensor,
    # The program's rows of it, how many it has, and each row's node, numbered over all trees.
    row: tl.tensor,
    rows: tl.tensor,
    node: tl.tensor,
    TREE_NODES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    if values_ptr is not None:
        is_row = row < rows
        tl.store(indices_ptr + row, node // TREE_NODES, is_row)
        tl.store(indices_ptr + rows + row, node % TREE_NODES, is_row)

        # The first few columns usually show that no row is zero. NaN is not.
        row_ptr = values_ptr + row.to(tl.int64)[:, None] * WIDTH
        is_zero = is_row
        zero_rows = tl.sum(is_zero.to(tl.int32))
        start = 0
        while (zero_rows > 0) & (start < WIDTH):
            column = start + tl.arange(0, TILE_COLUMNS)[None, :]
            values = tl.load(row_ptr + column, is_zero[:, None] & (column < WIDTH), 0)
            is_zero &= tl.min((values == 0).to(tl.int32), 1) == 1
            zero_rows = tl.sum(is_zero.to(tl.int32))
            start += TILE_COLUMNS
        tl.atomic_add(zero_rows_ptr, zero_rows, zero_rows > 0, sem="relaxed")
