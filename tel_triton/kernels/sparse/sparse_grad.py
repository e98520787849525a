"""Row-sparse gradients of the weights, for `sparse_grad=True`.

A node's gradient is a sum of *terms*, and each term is a factor times a row of a *source*:

    weight          factor                            source
    leaf_weight     the leaf's probability            grad_y
    split_weight    the gradient of a fork's logit    x
    split_bias      the gradient of a fork's logit    ones

`list_terms` walks again and lists the terms, PyTorch sorts them, and `sum_terms` adds them up node
by node. A term's key is node · (rows of the source) + row, with nodes counted over all trees, so
each sum has a fixed order. Unlike the other passes, this one makes the host wait, for the sizes.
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
from .backward import differentiate_leaves
from .fold import fold
from .plan import SparsePlan
from .subwarp import WARP_SIZE
from .tracks import RECORD_WORDS, read_counts, read_fork_gradient, read_leaf, tracks_of_program
from .walk import walk

# The most terms of leaves, and of forks. With the sorting and the tracks, they fit the workspace.
MAX_TERMS = 2**21
# The slots that a track has beyond the least, so that a leg has about 12 leaves.
SPARE_SLOTS = 24
# The sums that a program of `sum_terms` holds. It has not been tuned.
TILE_ELEMENTS = 512


class TermList(NamedTuple):
    """Terms as `list_terms` writes them, in no particular order. Both tensors are [terms]."""

    keys: Tensor
    factors: Tensor


class SortedTerms(NamedTuple):
    """Terms in the order of their keys.

    Attributes:
        nodes: [nodes], each node that has a term, once.
        starts: [nodes + 1], where each node's terms start, and then where the last node's end.
        rows: [terms], each term's row of the source.
        factors: [terms].
    """

    nodes: Tensor
    starts: Tensor
    rows: Tensor
    factors: Tensor


def weight_gradients(
    plan: SparsePlan, problem: Problem, grad_y: Tensor, needs_grad: NeedsGrad
) -> Gradients | None:
    """Compute the weights' gradients as coalesced COO tensors of their nonzero (tree, node) rows.

    Args:
        plan: The sparse algorithm's plan for this problem.
        problem: The inputs.
        grad_y: The gradient of y.
        needs_grad: Which gradients to compute. That of x is never computed here.

    Returns:
        The gradients, or None if there are more than MAX_TERMS terms of leaves or of forks.
    """
    lists_forks = needs_grad.split_weight or needs_grad.split_bias
    lists = _list_terms(plan, problem, grad_y, lists_forks)
    if lists is None:
        return None
    leaf_list, fork_list = lists

    grad_split = None
    grad_leaf = None
    grad_bias = None
    if needs_grad.leaf_weight:
        terms = _sort(leaf_list, source_rows=grad_y.numel() // problem.shape.outputs)
        grad_leaf = _sum_by_node(problem.leaf_weight, terms, grad_y)
    if lists_forks:
        terms = _sort(fork_list, source_rows=len(problem.x))
        if needs_grad.split_weight:
            grad_split = _sum_by_node(problem.split_weight, terms, problem.x)
        if needs_grad.split_bias and problem.split_bias is not None:
            grad_bias = _sum_by_node(problem.split_bias, terms, None)
    return Gradients(None, grad_split, grad_leaf, grad_bias)


def _list_terms(
    plan: SparsePlan, problem: Problem, grad_y: Tensor, lists_forks: bool
) -> tuple[TermList, TermList] | None:
    """Return the leaves' terms and the forks', or None if there are too many."""
    rows, features, outputs, trees, depth = problem.shape
    x = problem.x
    capacity = plan.min_capacity + SPARE_SLOTS
    tiles = cdiv(rows, plan.warp_rows) * trees
    programs = min(tiles, plan.max_records // (plan.warp_rows * capacity))

    keys = x.new_empty(2, MAX_TERMS, dtype=torch.int64)
    factors = x.new_empty(2, MAX_TERMS, dtype=plan.sum_dtype)
    tracks = x.new_empty(
        programs, capacity, plan.warp_rows, RECORD_WORDS.value, dtype=plan.word_dtype
    )
    masses = x.new_empty(programs, capacity, plan.warp_rows, dtype=plan.sum_dtype)
    counts = x.new_zeros(2, dtype=torch.int64)
    launch(
        list_terms,
        programs,
        x_ptr=x,
        split_ptr=problem.split_weight,
        leaf_ptr=problem.leaf_weight,
        bias_ptr=problem.split_bias,
        grad_y_ptr=grad_y,
        tracks_ptr=tracks,
        mass_ptr=masses,
        key_ptr=keys,
        factor_ptr=factors,
        count_ptr=counts,
        **gamma_arguments(problem.gamma, None),
        rows=rows,
        trees=trees,
        capacity=capacity,
        max_terms=MAX_TERMS,
        FEATURES=features,
        OUTPUTS=outputs,
        DEPTH=depth,
        LAYOUT=plan.layout,
        SUM_TREES=problem.sum_trees,
        BRANCHES=formula.text(problem.routing, "branches"),
        GRADIENT=formula.text(problem.routing, "gradient") if lists_forks else None,
        num_warps=1,
        num_stages=1,
    )
    leaves, forks = counts.tolist()
    if max(leaves, forks) > MAX_TERMS:
        return None
    leaf_list = TermList(keys[0, :leaves], factors[0, :leaves])
    fork_list = TermList(keys[1, :forks], factors[1, :forks])
    return leaf_list, fork_list


def _sort(terms: TermList, source_rows: int) -> SortedTerms:
    # Equal keys are from the legs of one program, which lists them in a fixed order.
    keys, order = terms.keys.sort(stable=True)
    nodes, counts = (keys // source_rows).unique_consecutive(return_counts=True)
    starts = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
    return SortedTerms(nodes, starts, keys % source_rows, terms.factors[order])


def _sum_by_node(weight: Tensor, terms: SortedTerms, source: Tensor | None) -> Tensor:
    """Return a weight's row-sparse gradient. A bias has no source."""
    nodes = terms.nodes
    sums = weight.new_empty(len(nodes), *weight.shape[2:])
    width = 1 if source is None else weight.shape[2]
    tile_columns = min(TILE_ELEMENTS, power_of_2(width))
    tile_nodes = TILE_ELEMENTS // tile_columns
    if len(nodes) > 0:
        launch(
            sum_terms,
            cdiv(len(nodes), tile_nodes) * cdiv(width, tile_columns),
            start_ptr=terms.starts,
            row_ptr=terms.rows,
            factor_ptr=terms.factors,
            source_ptr=source,
            sum_ptr=sums,
            nodes=len(nodes),
            WIDTH=width,
            NODES=tile_nodes,
            COLUMNS=tile_columns,
        )

    is_nonzero = sums.view(len(nodes), width).any(1)
    if not is_nonzero.all():
        nodes = nodes[is_nonzero]
        sums = sums[is_nonzero]
    tree_nodes = weight.shape[1]
    return coo(weight, torch.stack([nodes // tree_nodes, nodes % tree_nodes]), sums)


@jit_kernel
def list_terms(
    # The inputs and grad_y, as in `sparse_backward_kernel`.
    x_ptr: tl.tensor,
    split_ptr: tl.tensor,
    leaf_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    grad_y_ptr: tl.tensor,
    # Scratch: each program's tracks, and their masses.
    tracks_ptr: tl.tensor,
    mass_ptr: tl.tensor,
    # The outputs, first for leaves and then for forks: keys and factors, [2, max_terms], and
    # counts, [2]. The counts must start at zero, and include the terms that there was no room for.
    key_ptr: tl.tensor,
    factor_ptr: tl.tensor,
    count_ptr: tl.tensor,
    # Gamma, from `gamma_arguments`.
    gamma_ptr: tl.tensor,
    copy_ptr: tl.tensor,
    gamma: tl.float64,
    # The sizes that vary without a new compilation. A track has `capacity` slots.
    rows: tl.tensor,
    trees: tl.tensor,
    capacity: tl.tensor,
    max_terms: tl.tensor,
    # As in `sparse_backward_kernel`. If GRADIENT is None, the forks are not listed.
    FEATURES: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    LAYOUT: tl.constexpr,
    SUM_TREES: tl.constexpr,
    BRANCHES: tl.constexpr,
    GRADIENT: tl.constexpr,
) -> None:
    """List a term for each leaf and each fork that a row reaches.

    A program is one warp. It loops over tiles, each of LAYOUT.rows rows in one tree.
    """
    ROWS: tl.constexpr = LAYOUT.rows
    LEAVES: tl.constexpr = 2**DEPTH
    SUM: tl.constexpr = mass_ptr.dtype.element_ty
    band_width = take_gamma(gamma_ptr, copy_ptr, gamma, SUM)
    tracks_ptr = tracks_of_program(tracks_ptr, capacity, ROWS)
    mass_ptr += tl.program_id(0) * capacity * ROWS

    tile = tl.program_id(0).to(tl.int64)
    row_tiles = tl.cdiv(rows, ROWS)
    while tile // row_tiles < trees:
        tree = tile // row_tiles
        first_row = tile % row_tiles * ROWS
        first_split = tree * (LEAVES - 1)
        row = first_row + tl.arange(0, ROWS)
        tile_rows = tl.minimum(rows - first_row, ROWS).to(tl.int32)
        # The source of the leaves' terms is grad_y, with all but its last axis flattened.
        if SUM_TREES:
            y_row = row
            y_rows = rows
        else:
            y_row = row * trees + tree
            y_rows = rows.to(tl.int64) * trees

        next_leaf = tl.zeros([WARP_SIZE], tl.int32)
        legs = 0
        while tl.min(next_leaf) < LEAVES:
            next_leaf = walk(
                x_ptr + first_row * FEATURES,
                split_ptr + first_split * FEATURES,
                None if bias_ptr is None else bias_ptr + first_split,
                band_width,
                tracks_ptr,
                capacity,
                tile_rows,
                next_leaf,
                LEAVES,
                FEATURES,
                DEPTH,
                LAYOUT,
                BRANCHES,
            )
            leaves, forks = read_counts(tracks_ptr, ROWS)

            # List the leaves.
            first_term = _reserve(count_ptr, leaves)
            for i in range(tl.max(leaves)):
                leaf, probability = read_leaf(tracks_ptr, i, i < leaves, SUM)
                node = (tree << DEPTH) + leaf
                fits = (i < leaves) & (first_term + i < max_terms)
                tl.store(key_ptr + first_term + i, node * y_rows + y_row, fits)
                tl.store(factor_ptr + first_term + i, probability, fits)

            # Find the gradients of the forks' logits as backward does, and list them.
            if GRADIENT is not None:
                differentiate_leaves(
                    tracks_ptr,
                    leaves,
                    leaf_ptr,
                    grad_y_ptr,
                    mass_ptr,
                    grad_leaf_ptr=None,
                    max_grad_y_ptr=None,
                    total_rows=0,
                    first_row=first_row,
                    rows_left=tile_rows,
                    first_tree=tree,
                    grad_y_trees=trees,
                    OUTPUTS=OUTPUTS,
                    DEPTH=DEPTH,
                    LAYOUT=LAYOUT,
                    SUM_TREES=SUM_TREES,
                    SUM=SUM,
                )
                fold(tracks_ptr, mass_ptr, band_width, capacity, legs, DEPTH, ROWS, GRADIENT)
                first_term = _reserve(count_ptr + 1, forks)
                for j in range(tl.max(forks)):
                    fits = (j < forks) & (first_term + j < max_terms)
                    split, grad_logit = read_fork_gradient(tracks_ptr, mass_ptr, capacity, j, fits)
                    fork_key_ptr = key_ptr + max_terms + first_term + j
                    tl.store(fork_key_ptr, (first_split + split) * rows + row, fits)
                    tl.store(factor_ptr + max_terms + first_term + j, grad_logit, fits)
            legs += 1
            # The next leg writes over the tracks.
            tl.debug_barrier()
        tile += tl.num_programs(0)


@triton.jit
def _reserve(count_ptr: tl.tensor, terms: tl.tensor) -> tl.tensor:
    """Take room at the end of a list for each row's terms, and return where each row's start."""
    warp_start = tl.atomic_add(count_ptr, tl.sum(terms).to(tl.int64), sem="relaxed")
    return warp_start + tl.cumsum(terms) - terms


@jit_kernel
def sum_terms(
    # The fields of a `SortedTerms`.
    start_ptr: tl.tensor,
    row_ptr: tl.tensor,
    factor_ptr: tl.tensor,
    # The source, [any, WIDTH], or None for ones.
    source_ptr: tl.tensor,
    # The output, [nodes, WIDTH].
    sum_ptr: tl.tensor,
    nodes: tl.tensor,
    WIDTH: tl.constexpr,
    # The shape of a tile.
    NODES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Compute each node's sum of factor · source[row] over its terms.

    A program owns one tile of the output. It sums in float64, since any number of rows may reach
    one node.
    """
    FACTOR: tl.constexpr = factor_ptr.dtype.element_ty
    COLUMN_TILES: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    node = (tl.program_id(0) // COLUMN_TILES).to(tl.int64) * NODES + tl.arange(0, NODES)[:, None]
    column = tl.program_id(0) % COLUMN_TILES * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    start = tl.load(start_ptr + node, node < nodes, 0)
    stop = tl.load(start_ptr + node + 1, node < nodes, 0)

    total = tl.zeros([NODES, COLUMNS], tl.float64)
    for i in range(tl.max(stop - start).to(tl.int32)):
        factor = tl.load(factor_ptr + start + i, start + i < stop, 0)
        if source_ptr is None:
            total += factor.to(tl.float64)
        else:
            # A placeholder leaf has the factor 0, and must not turn an infinite source into NaN.
            is_term = ~(factor == 0)
            row = tl.load(row_ptr + start + i, is_term, 0)
            source = tl.load(source_ptr + row * WIDTH + column, is_term & (column < WIDTH), 0)
            total += (factor * source.to(FACTOR)).to(tl.float64)
    result = rounded(total.to(FACTOR), sum_ptr.dtype.element_ty)
    tl.store(sum_ptr + node * WIDTH + column, result, (node < nodes) & (column < WIDTH))
