"""Row-sparse gradients of the weights, by the walk. Unlike the other kernels, these make the host wait for sizes.

A weight's gradient is a sum of terms, each a factor times a row of some source: a leaf's probability times a row of
grad_y, or the gradient of a fork's logit times a row of x. The terms are listed, sorted and summed node by node. A
term's key is node · the source's rows + row, with nodes counted over all trees, so the sums have one order.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...problem import Gradients, NeedsGrad, Problem, coo
from ..common import formula
from ..runtime.jit import cdiv, gamma_arguments, jit_kernel, power_of_2, rounded, take_gamma
from ..runtime.replay import launch
from .kernels import weigh_leaves
from .launcher import SparseLauncher
from .tape import counts, fold, read_fork, read_leaf, walk

MOST_TERMS = 2**21  # of each kind; with their sorting and the tapes, these fit the workspace
SPARE_RECORDS = 24  # of a row's tape, so that it holds about 12 leaves before it has to be used
TILE = 512  # sums that a program holds; not tuned


class Terms(NamedTuple):
    """In the order of their keys."""

    nodes: Tensor  # each once
    starts: Tensor  # of each node's terms, and the end of the last's
    rows: Tensor
    factors: Tensor


def weight_gradients(
    plan: SparseLauncher, problem: Problem, grad_y: Tensor, needs_grad: NeedsGrad
) -> Gradients | None:
    """None if the terms are too many."""
    (rows, features, outputs, trees, depth), (x, split_weight, leaf_weight, split_bias) = (
        problem.shape,
        problem.inputs,
    )
    tiles, room, most = cdiv(rows, plan.lanes) * trees, plan.least_room + SPARE_RECORDS, MOST_TERMS
    programs = min(tiles, plan.records // (plan.lanes * room))
    keys, factors = (
        x.new_empty(2, most, dtype=torch.int64),
        x.new_empty(2, most, dtype=plan.sum_dtype),
    )
    tape, masses = (
        x.new_empty(programs, room, plan.lanes, width, dtype=dtype)
        for width, dtype in ((2, plan.word), (1, plan.sum_dtype))
    )
    sizes, lists_forks = (
        x.new_zeros(2, dtype=torch.int64),
        needs_grad.split_weight or needs_grad.split_bias,
    )
    launch(
        list_terms, programs, x, split_weight, leaf_weight, split_bias, grad_y, tape, masses, keys, factors, sizes,
        **gamma_arguments(problem.gamma, None), rows=rows, trees=trees, room=room, most=most,
        FEATURES=features, OUTPUTS=outputs, DEPTH=depth, TEAM=plan.team, SUM_TREES=problem.sum_trees,
        BRANCHES=formula.text(problem.routing, "branches"),
        GRADIENT=formula.text(problem.routing, "gradient") if lists_forks else None,
        num_warps=1, num_stages=1,
    )  # fmt: skip
    leaves, forks = sizes.tolist()
    del tape, masses  # before the sort
    if max(leaves, forks) > most:
        return None
    found: dict[str, Tensor | None] = dict.fromkeys(Gradients._fields)
    if needs_grad.leaf_weight:
        terms = _sorted(keys[0, :leaves], factors[0], grad_y.numel() // outputs)
        found["leaf_weight"] = _gradient(leaf_weight, terms, grad_y)
    if lists_forks:
        terms = _sorted(keys[1, :forks], factors[1], rows)
        if needs_grad.split_weight:
            found["split_weight"] = _gradient(split_weight, terms, x)
        if needs_grad.split_bias and split_bias is not None:
            found["split_bias"] = _gradient(split_bias, terms, None)
    return Gradients(**found)


def _sorted(keys: Tensor, factors: Tensor, source_rows: int) -> Terms:
    keys, order = keys.sort(
        stable=True
    )  # equal keys are from one program's tapefuls, which it lists in turn
    nodes, sizes = (keys // source_rows).unique_consecutive(return_counts=True)
    return Terms(
        nodes, torch.nn.functional.pad(sizes.cumsum(0), (1, 0)), keys % source_rows, factors[order]
    )


def _gradient(weight: Tensor, terms: Terms, source: Tensor | None) -> Tensor:
    (_, per_tree, *widths), nodes = weight.shape, terms.nodes
    sums, width = weight.new_empty(len(nodes), *widths), max([1, *widths])
    columns = min(TILE, power_of_2(width))
    if len(nodes):
        programs = cdiv(len(nodes), TILE // columns) * cdiv(width, columns)
        launch(
            sum_terms,
            programs,
            *terms[1:],
            source,
            sums,
            len(nodes),
            width,
            TILE // columns,
            columns,
        )
    if not (is_nonzero := sums.view(len(nodes), width).any(1)).all():
        nodes, sums = nodes[is_nonzero], sums[is_nonzero]
    return coo(weight, torch.stack([nodes // per_tree, nodes % per_tree]), sums)


@triton.jit
def _reserve(size_ptr: tl.tensor, needs_grad: tl.tensor) -> tl.tensor:
    """Each row's first place in a list, to which it will add this many terms."""
    return (
        tl.atomic_add(size_ptr, tl.sum(needs_grad).to(tl.int64), sem="relaxed")
        + tl.cumsum(needs_grad)
        - needs_grad
    )


@jit_kernel
def list_terms(
    x_ptr: tl.tensor, split_ptr: tl.tensor, leaf_ptr: tl.tensor, bias_ptr: tl.tensor, grad_y_ptr: tl.tensor,
    tape_ptr: tl.tensor, mass_ptr: tl.tensor, key_ptr: tl.tensor, factor_ptr: tl.tensor, size_ptr: tl.tensor,
    gamma_ptr: tl.tensor, copy_ptr: tl.tensor, gamma: tl.float64,
    rows: tl.tensor, trees: tl.tensor, room: tl.tensor, most: tl.tensor,
    FEATURES: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, TEAM: tl.constexpr, SUM_TREES: tl.constexpr,
    BRANCHES: tl.constexpr, GRADIENT: tl.constexpr,
) -> None:  # fmt: skip
    """A program is one warp with one tape, and takes tiles of a few rows in one tree, in turn.

    Keys and factors are [2, most]: the leaves' terms, and the forks' if there is a GRADIENT. Sizes must start at zero.
    They count every term, though those past `most` are not written.
    """
    ROWS: tl.constexpr = TEAM.rows
    SUM: tl.constexpr = mass_ptr.dtype.element_ty
    band, lane = take_gamma(gamma_ptr, copy_ptr, gamma, SUM), tl.arange(0, ROWS)
    tape, masses = (
        tape_ptr + tl.program_id(0) * room * ROWS * 2,
        mass_ptr + tl.program_id(0) * room * ROWS,
    )
    tile, across = tl.program_id(0).to(tl.int64), tl.cdiv(rows, ROWS)
    while tile // across < trees:
        tree, first_row = tile // across, tile % across * ROWS
        first_split, row, done, tapefuls = (
            tree * (2**DEPTH - 1),
            first_row + lane,
            tl.zeros([32], tl.int32),
            0,
        )
        own_rows = tl.minimum(rows - first_row, ROWS).to(tl.int32)
        y_row, y_rows = (
            (row, rows) if SUM_TREES else (row * trees + tree, rows.to(tl.int64) * trees)
        )
        while tl.min(done) < 2**DEPTH:
            done = walk(
                x_ptr + first_row * FEATURES, split_ptr + first_split * FEATURES,
                None if bias_ptr is None else bias_ptr + first_split, band, tape, room,
                own_rows, done, 2**DEPTH, FEATURES, DEPTH, TEAM, BRANCHES,
            )  # fmt: skip
            leaves, forks = counts(tape, ROWS)
            first = _reserve(size_ptr, leaves)
            for i in range(tl.max(leaves)):
                leaf, reach = read_leaf(tape, i, i < leaves, SUM)
                node, fits = (tree << DEPTH) + leaf, (i < leaves) & (first + i < most)
                tl.store(key_ptr + first + i, node * y_rows + y_row, fits)
                tl.store(factor_ptr + first + i, reach, fits)
            if GRADIENT is not None:
                weigh_leaves(
                    tape, leaves, masses, leaf_ptr, grad_y_ptr, None, None, 0, first_row, own_rows, tree, trees,
                    OUTPUTS, DEPTH, TEAM, SUM_TREES, SUM,
                )  # fmt: skip
                fold(tape, masses, band, room, tapefuls, DEPTH, ROWS, GRADIENT)
                first = _reserve(size_ptr + 1, forks)
                for j in range(tl.max(forks)):
                    fits = (j < forks) & (first + j < most)
                    split, grad_logit = read_fork(tape, masses, room, j, fits)
                    tl.store(key_ptr + most + first + j, (first_split + split) * rows + row, fits)
                    tl.store(factor_ptr + most + first + j, grad_logit, fits)
            tapefuls += 1
            tl.debug_barrier()
        tile += tl.num_programs(0)


@jit_kernel
def sum_terms(
    start_ptr: tl.tensor, row_ptr: tl.tensor, factor_ptr: tl.tensor, source_ptr: tl.tensor, sum_ptr: tl.tensor,
    nodes: tl.tensor, WIDTH: tl.constexpr, NODES: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns a tile of the sums, in float64 so that any number of rows may reach one node.

    With no source, each of its rows is 1.
    """
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    node = (tl.program_id(0) // ACROSS).to(tl.int64) * NODES + tl.arange(0, NODES)[:, None]
    column = tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    start, stop = (
        tl.load(start_ptr + node, node < nodes, 0),
        tl.load(start_ptr + node + 1, node < nodes, 0),
    )
    total = tl.zeros([NODES, COLUMNS], tl.float64)
    for i in range(tl.max(stop - start).to(tl.int32)):
        term = tl.load(factor_ptr + start + i, start + i < stop, 0)
        is_term = ~(term == 0)  # a leaf that stands for a finished subtree must not take 0 · inf
        if source_ptr is None:
            total += term.to(tl.float64)
        else:
            row = tl.load(row_ptr + start + i, is_term, 0)
            total += (
                term
                * tl.load(source_ptr + row * WIDTH + column, is_term & (column < WIDTH), 0).to(
                    term.dtype
                )
            ).to(tl.float64)
    result = rounded(total.to(factor_ptr.dtype.element_ty), sum_ptr.dtype.element_ty)
    tl.store(sum_ptr + node * WIDTH + column, result, (node < nodes) & (column < WIDTH))
