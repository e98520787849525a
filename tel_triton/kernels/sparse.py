"""The sparse kernels: a lock-step, depth-first walk over the nodes that each row reaches.

A lane is a row. It has its own tree, node and path probability, gathers one split's weights a turn, and
starts its next tree as soon as it has finished one. A node of the last level takes both its leaves in the
same turn. Nodes are numbered from 1 here, so that n has the children 2n and 2n + 1.

Only forks, the fractional nodes, are remembered. Bit i of `forks` says that the lane's ancestor i + 1 levels
up is one, which is enough to find that node again; a stack in registers holds one number for each.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..problem import SLAB_ROWS, WORKSPACE_BYTES, Gradients, Problem
from . import chunks, lanes
from .choice import prefers_dense
from .program import cdiv, constants, exclusive_passes, is_deterministic, launchable, own_part
from .routing import branches, is_nonzero, load_band, logit_gradient
from .tiles import WalkTile


def forward(problem: Problem, tile: WalkTile, votes: Tensor | None, y: Tensor, tree_step: int) -> None:
    rows, _, _, trees, _ = problem.shape
    sparse_forward[(cdiv(rows, tile.rows) * cdiv(trees, tree_step),)](
        *problem[:5], votes, y, rows, trees, tree_step, **constants(problem), **_options(tile)
    )


def backward(
    problem: Problem, tile: WalkTile, votes: Tensor | None, grad_y: Tensor, gradients: Gradients, tree_step: int
) -> None:
    rows, _, _, trees, _ = problem.shape
    slab_bits, slabs = _slabs(rows, gradients)

    def launch(gradients: Gradients, tile: WalkTile, row_step: int, tree_step: int, atomic: bool) -> None:
        sparse_backward[(cdiv(rows, row_step) * cdiv(trees, tree_step),)](
            *problem[:5], votes, grad_y, *gradients, rows, row_step, trees, tree_step, slab_bits,
            **constants(problem), **_options(tile), ATOMIC=atomic,
        )  # fmt: skip

    if is_deterministic():
        for own in exclusive_passes(slabs):
            if own.x is not None:
                launch(own, tile, tile.rows, trees, False)
            else:  # a single lane, because two lanes may stand on the same node
                launch(own, WalkTile(rows=1, warps=1, chunk=128, x_held=0, y_held=0), rows, 1, False)
    else:
        launch(slabs, tile, tile.rows, tree_step, True)
    for total, parts in zip(gradients[1:], slabs[1:], strict=True):
        if total is not None and parts is not None and parts is not total:
            total += parts.sum(0)


def _slabs(rows: int, gradients: Gradients) -> tuple[int, Gradients]:
    """log2 of the rows in a slab, and gradients whose weights' have a copy for each slab, as the workspace allows."""
    most = 1 if rows <= SLAB_ROWS else max(1, WORKSPACE_BYTES // 2 // max(1, gradients.weight_bytes))
    bits = (max(SLAB_ROWS, cdiv(rows, most)) - 1).bit_length()
    if (count := cdiv(rows, 1 << bits)) == 1:
        return bits, gradients
    copies = [None if total is None else total.new_zeros(count, *total.shape) for total in gradients[1:]]
    return bits, Gradients(gradients.x, *copies)


def _options(tile: WalkTile) -> dict[str, int]:
    return {
        "ROWS": tile.rows,
        "CHUNK": tile.chunk,
        "X_HELD": tile.x_held,
        "Y_HELD": tile.y_held,
        "num_warps": tile.warps,
    }


@triton.jit
def _logit(
    x: tl.tuple, x_row: tl.tensor, split_ptr: tl.tensor, bias_ptr: tl.tensor, split: tl.tensor,
    FEATURES: tl.constexpr, CHUNK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Idle lanes load too, from a root that is in cache: a mask would cost an instruction per register."""
    logit = lanes.dot(x, x_row, split_ptr + split * FEATURES, tl.full(split.shape, True, tl.int1), FEATURES, CHUNK)
    if bias_ptr is not None:
        logit += tl.load(bias_ptr + split).to(logit.dtype)
    return logit


@triton.jit
def _shift(stack: tl.tuple, push: tl.tensor, value: tl.tensor, pop: tl.tensor) -> tl.tuple:
    """Push or pop by moving every entry, since registers cannot be indexed. The top is stack[0]."""
    padded, shifted = (value,) + stack + (stack[len(stack) - 1],), ()
    for i in tl.static_range(len(stack)):
        shifted = shifted + (tl.where(push, padded[i], tl.where(pop, padded[i + 2], stack[i])),)
    return shifted


@triton.jit
def _climb(node: tl.tensor, forks: tl.tensor) -> tl.tuple:
    """Go up to the child of the nearest fork. With no fork left, the node is meaningless."""
    lowest_bit = (forks & -forks) | (forks == 0).to(tl.int32)
    levels = (lowest_bit.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
    return node >> levels, forks >> levels


@launchable
def sparse_forward(
    x_ptr: tl.tensor, split_ptr: tl.tensor, leaf_ptr: tl.tensor, bias_ptr: tl.tensor, gamma_ptr: tl.tensor,
    votes_ptr: tl.tensor, y_ptr: tl.tensor, rows: tl.tensor, trees: tl.tensor, step: tl.tensor,
    FEATURES: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, ROUTING: tl.constexpr, SUM_TREES: tl.constexpr,
    ROWS: tl.constexpr, CHUNK: tl.constexpr, X_HELD: tl.constexpr, Y_HELD: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns ROWS rows in a group of `step` trees.

    y is [groups, rows, OUTPUTS], a partial sum for each group, or [rows, trees, OUTPUTS]. It must be zeroed
    unless all its columns are held. The stack has the probability of each right child yet to be visited.
    """
    if votes_ptr is not None:  # noqa: SIM102
        if prefers_dense(votes_ptr):
            return
    LEAVES: tl.constexpr = 2**DEPTH
    first_row, stop_row, first_tree, stop_tree, group = own_part(rows, ROWS, trees, step)
    count = (stop_tree - first_tree).to(tl.int32)
    row = first_row + tl.arange(0, ROWS)
    is_row, row = row < stop_row, tl.minimum(row, stop_row - 1)
    band, x_row = load_band(gamma_ptr), x_ptr + row * FEATURES
    x = chunks.hold(x_row, is_row, X_HELD, FEATURES, CHUNK)
    y = chunks.repeat(tl.zeros([ROWS, CHUNK], band[0].dtype), Y_HELD)
    y_row = y_ptr + (group * rows + row) * OUTPUTS

    finished = tl.where(is_row, 0, count)
    node, forks = tl.full([ROWS], 1, tl.int32), tl.zeros([ROWS], tl.int32)
    probability = tl.full([ROWS], 1, band[0].dtype)
    stack = chunks.repeat(probability, DEPTH - 1 if DEPTH > 1 else 1)
    while tl.min(finished) < count:
        active, tree = finished < count, first_tree + tl.minimum(finished, count - 1)
        logit = _logit(x, x_row, split_ptr, bias_ptr, tree * (LEAVES - 1) + (node - 1), FEATURES, CHUNK)
        left, right = branches(logit, band, ROUTING)
        goes_left, goes_right = is_nonzero(left), right > 0  # so NaN goes left only
        left, right = probability * left, probability * right

        at_leaves = active & (node >= LEAVES // 2)
        leaf_row = leaf_ptr + (tree * LEAVES + (2 * node - LEAVES)) * OUTPUTS
        own = y_row if SUM_TREES else y_ptr + (row * trees + tree) * OUTPUTS
        for side in tl.static_range(2):
            reached = at_leaves & (goes_right if side else goes_left)
            share = tl.where(reached, right if side else left, 0)
            y = lanes.gather_add(y, own, share, leaf_row + side * OUTPUTS, reached, OUTPUTS, CHUNK, False)

        descends = active & ~at_leaves
        pushes, pops = descends & goes_left & goes_right, at_leaves & (forks != 0)
        left_child, forks_above = _climb(node, forks)
        finished += (at_leaves & ~pops).to(tl.int32)
        node = tl.where(descends, 2 * node + (~goes_left).to(tl.int32), tl.where(pops, left_child + 1, 1))
        forks = tl.where(descends, 2 * forks + pushes.to(tl.int32), forks_above & -2)
        probability = tl.where(descends, tl.where(goes_left, left, right), tl.where(pops, stack[0], 1))
        stack = _shift(stack, pushes, right, pops)
    chunks.flush(y, y_row, is_row, OUTPUTS, False)


@launchable
def sparse_backward(
    x_ptr: tl.tensor, split_ptr: tl.tensor, leaf_ptr: tl.tensor, bias_ptr: tl.tensor, gamma_ptr: tl.tensor,
    votes_ptr: tl.tensor, grad_y_ptr: tl.tensor,
    grad_x_ptr: tl.tensor, grad_split_ptr: tl.tensor, grad_leaf_ptr: tl.tensor, grad_bias_ptr: tl.tensor,
    rows: tl.tensor, row_step: tl.tensor, trees: tl.tensor, step: tl.tensor, slab_bits: tl.tensor,
    FEATURES: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, ROUTING: tl.constexpr, SUM_TREES: tl.constexpr,
    ROWS: tl.constexpr, CHUNK: tl.constexpr, X_HELD: tl.constexpr, Y_HELD: tl.constexpr, ATOMIC: tl.constexpr,
) -> None:  # fmt: skip
    """A program walks `row_step` rows through `step` trees, and adds to the zeroed gradients that are not None.

    A lane comes back to each fork for one closing turn, when it knows both subtrees' masses. The fork's stack
    entry is the right child's probability while the lane is on the left, and then the left subtree's mass.
    Split gradients are written only where they are not zero, and leaf gradients only at reached leaves. Those
    have a leading axis, with a sum for each slab of 2**slab_bits rows.
    """
    if votes_ptr is not None:  # noqa: SIM102
        if prefers_dense(votes_ptr):
            return
    LEAVES: tl.constexpr = 2**DEPTH
    THROUGH_SPLITS: tl.constexpr = grad_x_ptr is not None or (grad_split_ptr is not None or grad_bias_ptr is not None)
    first_row, stop_row, first_tree, stop_tree, _ = own_part(rows, row_step, trees, step)
    band, count = load_band(gamma_ptr), (stop_tree - first_tree).to(tl.int32)
    while first_row < stop_row:
        row = first_row + tl.arange(0, ROWS)
        is_row, row = row < stop_row, tl.minimum(row, stop_row - 1)
        x_row = x_ptr + row * FEATURES
        x = chunks.hold(x_row, is_row, X_HELD, FEATURES, CHUNK)
        grad_y = chunks.hold(grad_y_ptr + row * OUTPUTS, is_row, Y_HELD, OUTPUTS, CHUNK)
        grad_x = chunks.repeat(tl.zeros([ROWS, CHUNK], band[0].dtype), X_HELD)
        slab_trees = (first_row >> slab_bits) * trees
        slab_splits, slab_leaves = slab_trees * (LEAVES - 1), slab_trees * LEAVES

        finished = tl.where(is_row, 0, count)
        node, forks, is_back = (tl.full([ROWS], 1, tl.int32), tl.zeros([ROWS], tl.int32), tl.zeros([ROWS], tl.int1))
        carried = tl.full([ROWS], 1, band[0].dtype)  # going down, the probability; back at a fork, its right mass
        stack = chunks.repeat(carried, DEPTH - 1 if DEPTH > 1 else 1)
        while tl.min(finished) < count:
            active, tree = finished < count, first_tree + tl.minimum(finished, count - 1)
            split = tree * (LEAVES - 1) + (node - 1)
            logit = _logit(x, x_row, split_ptr, bias_ptr, split, FEATURES, CHUNK)
            left, right = branches(logit, band, ROUTING)
            goes_left, goes_right = is_nonzero(left), right > 0
            left, right = carried * left, carried * right

            at_leaves = active & (node >= LEAVES // 2)
            leaf = (tree * LEAVES + (2 * node - LEAVES)) * OUTPUTS
            own = grad_y_ptr + (row if SUM_TREES else row * trees + tree) * OUTPUTS
            masses = ()
            for side in tl.static_range(2):
                reached, share = at_leaves & (goes_right if side else goes_left), right if side else left
                if grad_leaf_ptr is not None:
                    grad_leaf_row = grad_leaf_ptr + slab_leaves * OUTPUTS + leaf + side * OUTPUTS
                    lanes.scatter_add(grad_leaf_row, share, grad_y, own, reached, OUTPUTS, CHUNK, ATOMIC)
                if THROUGH_SPLITS:
                    share *= lanes.dot(grad_y, own, leaf_ptr + leaf + side * OUTPUTS, reached, OUTPUTS, CHUNK)
                masses = masses + (share,)
            left_mass, right_mass = (tl.where(is_back, stack[0], masses[0]), tl.where(is_back, carried, masses[1]))

            closes = at_leaves | is_back
            gradient = tl.where(closes, logit_gradient(logit, left_mass, right_mass, band, ROUTING), 0)
            moves = is_nonzero(gradient)
            if grad_x_ptr is not None:
                grad_x_row, split_row = grad_x_ptr + row * FEATURES, split_ptr + split * FEATURES
                grad_x = lanes.gather_add(grad_x, grad_x_row, gradient, split_row, moves, FEATURES, CHUNK, ATOMIC)
            if grad_split_ptr is not None:
                grad_split_row = grad_split_ptr + slab_splits * FEATURES + split * FEATURES
                lanes.scatter_add(grad_split_row, gradient, x, x_row, moves, FEATURES, CHUNK, ATOMIC)
            if grad_bias_ptr is not None:
                chunks.add_at(grad_bias_ptr + slab_splits + split, gradient, moves, ATOMIC)

            descends, climbs, mass = active & ~closes, closes & (forks != 0), left_mass + right_mass
            pushes = descends & goes_left & goes_right
            stack = _shift(stack, pushes, right, is_back)
            child, forks_above = _climb(node, forks)
            crosses, is_back = climbs & (child % 2 == 0), climbs & (child % 2 != 0)
            finished += (closes & ~climbs).to(tl.int32)
            node_above = tl.where(crosses, child + 1, tl.where(is_back, child >> 1, 1))
            node = tl.where(descends, 2 * node + (~goes_left).to(tl.int32), node_above)
            forks = tl.where(
                descends, 2 * forks + pushes.to(tl.int32), tl.where(is_back, forks_above >> 1, forks_above)
            )
            carried_above = tl.where(crosses, stack[0], tl.where(is_back, mass, 1))
            carried = tl.where(descends, tl.where(goes_left, left, right), carried_above)
            stack = (tl.where(crosses, mass, stack[0]),) + stack[1:]
        if grad_x_ptr is not None:
            chunks.flush(grad_x, grad_x_ptr + row * FEATURES, is_row, FEATURES, ATOMIC)
        first_row += ROWS
