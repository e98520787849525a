"""The two kernels of the sparse algorithm. A program is one warp, with a few rows and a group of `step` trees.

Programs are counted group by group, and each has a tape. `part` has a row for each row of each program: sums wait
there between tapefuls, and stay there for `add_parts` if there are several groups. Otherwise they go straight to
the result, so that half precision is rounded once.
"""

import triton
import triton.language as tl

from .launch import checked, is_shut, launchable, rounded, take_gamma
from .tape import counts, fold, is_whole, read_fork, read_leaf, walk, write_mass


@triton.jit
def _own(rows: tl.tensor, trees: tl.tensor, step: tl.tensor, DEPTH: tl.constexpr, ROWS: tl.constexpr) -> tl.tuple:
    """The program's first row, its first tree, and the number of its leaves."""
    first_tree = tl.program_id(0) // tl.cdiv(rows, ROWS) * step
    first_row = tl.program_id(0) % tl.cdiv(rows, ROWS) * ROWS
    return first_row, first_tree.to(tl.int64), tl.minimum(step, trees - first_tree) << DEPTH


@triton.jit
def _columns(start: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr) -> tl.tuple:
    column = start + tl.arange(0, min(1024 // ROWS, triton.next_power_of_2(WIDTH)))[None, :]
    return column, column < WIDTH


@triton.jit
def _put(
    result: tl.tensor, part: tl.tensor, values: tl.tensor, mask: tl.tensor, is_first: tl.tensor, is_final: tl.tensor
) -> None:
    if not is_first:
        values += tl.load(part, mask, 0)
        tl.debug_barrier()  # threads that hold copies of an element must all read it before one writes it
    if is_final:
        tl.store(result, rounded(values, result.dtype.element_ty), mask)
    else:
        tl.store(part, values, mask)


@launchable
def walk_forward(
    gate_ptr: tl.tensor, x_ptr: tl.tensor, split_ptr: tl.tensor, leaf_ptr: tl.tensor, bias_ptr: tl.tensor,
    tape_ptr: tl.tensor, part_ptr: tl.tensor, y_ptr: tl.tensor, gamma_ptr: tl.tensor, copy_ptr: tl.tensor,
    gamma: tl.float64, rows: tl.tensor, trees: tl.tensor, step: tl.tensor, room: tl.tensor,
    FEATURES: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, TEAM: tl.constexpr, BRANCHES: tl.constexpr,
    SUM_TREES: tl.constexpr,
) -> None:  # fmt: skip
    """Stores y, or adds each tree's outputs to a zeroed y."""
    if is_shut(gate_ptr):
        return
    ROWS: tl.constexpr = TEAM[0]
    SUM: tl.constexpr = part_ptr.dtype.element_ty
    band = take_gamma(gamma_ptr, copy_ptr, gamma, SUM)
    first_row, first_tree, stop = _own(rows, trees, step, DEPTH, ROWS)
    x_ptr, leaf_ptr = x_ptr + first_row.to(tl.int64) * FEATURES, leaf_ptr + (first_tree << DEPTH) * OUTPUTS
    split_ptr += first_tree * (2**DEPTH - 1) * FEATURES
    if bias_ptr is not None:
        bias_ptr += first_tree * (2**DEPTH - 1)
    tape, lane = tape_ptr + tl.program_id(0) * room * (2 * ROWS), tl.arange(0, ROWS)[:, None]
    row, part = (first_row + lane).to(tl.int64), part_ptr + (tl.program_id(0) * ROWS + lane) * OUTPUTS
    done, tapefuls = tl.zeros([32], tl.int32), 0
    while tl.min(done) < stop:
        done = walk(
            x_ptr, split_ptr, bias_ptr, band, tape, room, rows - first_row, done, stop,
            FEATURES, DEPTH, TEAM, BRANCHES,
        )  # fmt: skip
        leaves, is_final = counts(tape, ROWS)[0], (tl.min(done) >= stop) & (step >= trees)
        for start in range(0, OUTPUTS, 1024 // ROWS):
            column, is_column = _columns(start, OUTPUTS, ROWS)
            y, tree = tl.zeros([ROWS, column.shape[1]], SUM), tl.full([ROWS, 1], -1, tl.int64)
            of_tree = y_ptr + (row * trees + first_tree) * OUTPUTS + column
            for i in tl.range(tl.max(leaves), num_stages=3):
                leaf, reach = read_leaf(tape, i, i < leaves, SUM)
                is_live = ~(reach == 0)[:, None]
                if not SUM_TREES:  # only this thread adds here, so the order is fixed
                    moves_on = is_live & (leaf[:, None] >> DEPTH != tree)
                    tl.atomic_add(of_tree + tree * OUTPUTS, y, moves_on & (tree >= 0) & is_column, sem="relaxed")
                    y, tree = tl.where(moves_on, 0, y), tl.where(moves_on, leaf[:, None] >> DEPTH, tree)
                place = leaf.to(tl.int64)[:, None] * OUTPUTS + column
                y += reach[:, None] * tl.load(leaf_ptr + place, is_live & is_column, 0).to(SUM)
            if SUM_TREES:
                mask = (row < rows) & is_column
                _put(y_ptr + row * OUTPUTS + column, part + column, y, mask, tapefuls == 0, is_final)
            else:
                tl.atomic_add(of_tree + tree * OUTPUTS, y, (tree >= 0) & is_column, sem="relaxed")
        tapefuls += 1
        tl.debug_barrier()


@triton.jit
def _add(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor, bound_ptr: tl.tensor, column: tl.tensor) -> None:
    """With a bound on each column's sums, first round to a grid so coarse that they are exact, and so have no order."""
    values = values.to(pointers.dtype.element_ty)
    if bound_ptr is not None:
        large = 4 * tl.load(bound_ptr + column + tl.zeros(values.shape, tl.int32), mask, 0)
        values = (values + large) - large
    tl.atomic_add(pointers, values, mask, sem="relaxed")


@triton.jit
def weigh_leaves(
    tape: tl.tensor, leaves: tl.tensor, masses: tl.tensor, leaf_ptr: tl.tensor, grad_y_ptr: tl.tensor,
    grad_leaf_ptr: tl.tensor, bound_ptr: tl.tensor, row: tl.tensor, rows: tl.tensor, first_tree: tl.tensor,
    trees: tl.tensor, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, SUM_TREES: tl.constexpr, SUM: tl.constexpr,
) -> None:  # fmt: skip
    """Write the masses of a tape's leaves, and add to their gradient. Either may be None."""
    ROWS: tl.constexpr = row.shape[0]
    for i in tl.range(tl.max(leaves), num_stages=3):
        leaf, reach = read_leaf(tape, i, i < leaves, SUM)
        leaf = (first_tree << DEPTH) + leaf[:, None]
        outputs, value = row if SUM_TREES else row * trees + (leaf >> DEPTH), tl.zeros([ROWS], SUM)
        for start in range(0, OUTPUTS, 1024 // ROWS):
            column, is_column = _columns(start, OUTPUTS, ROWS)
            place, is_live = leaf * OUTPUTS + column, ~(reach == 0)[:, None] & is_column
            grad_y = tl.load(grad_y_ptr + outputs * OUTPUTS + column, (row < rows) & is_column, 0).to(SUM)
            value += tl.sum(grad_y * tl.load(leaf_ptr + place, is_live, 0).to(SUM), 1)
            if grad_leaf_ptr is not None:
                _add(grad_leaf_ptr + place, reach[:, None] * grad_y, is_live, bound_ptr, column)
        if masses is not None:
            write_mass(masses, i, reach * value, i < leaves, DEPTH)
    tl.debug_barrier()


@launchable
def walk_backward(
    gate_ptr: tl.tensor, gamma_ptr: tl.tensor, x_ptr: tl.tensor, split_ptr: tl.tensor, leaf_ptr: tl.tensor,
    bias_ptr: tl.tensor, kept_ptr: tl.tensor, tape_ptr: tl.tensor, mass_ptr: tl.tensor, part_ptr: tl.tensor,
    grad_y_ptr: tl.tensor, peak_ptr: tl.tensor, bound_ptr: tl.tensor,
    grad_x_ptr: tl.tensor, grad_split_ptr: tl.tensor, grad_leaf_ptr: tl.tensor, grad_bias_ptr: tl.tensor,
    rows: tl.tensor, trees: tl.tensor, step: tl.tensor, room: tl.tensor, is_kept: tl.tensor,
    adds: tl.tensor, y_trees: tl.tensor, FEATURES: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr,
    TEAM: tl.constexpr, BRANCHES: tl.constexpr, GRADIENT: tl.constexpr, SUM_TREES: tl.constexpr,
) -> None:  # fmt: skip
    """Replays forward's tape if that was kept and is whole, and otherwise walks again. It adds to zeroed gradients.

    grad_x is stored as y is, unless `adds`: then `part` is a zeroed grad_x. Deterministic mode launches this twice
    (see `Walk.bound`). The first stores peaks, each the most that a row gives to any one bias. The second gets bounds
    on the sums for each feature, the bias, and each output.
    """
    if is_shut(gate_ptr):
        return
    ROWS: tl.constexpr = TEAM[0]
    SUM: tl.constexpr = mass_ptr.dtype.element_ty
    THROUGH_SPLITS: tl.constexpr = GRADIENT is not None
    first_row, first_tree, stop = _own(rows, trees, step, DEPTH, ROWS)
    first_split, gamma = first_tree * (2**DEPTH - 1), checked(tl.load(gamma_ptr))
    own, lane = tl.program_id(0) * room * ROWS, tl.arange(0, ROWS)
    row, masses = (first_row + lane).to(tl.int64)[:, None], mass_ptr + own
    replays = is_kept != 0
    if replays:
        replays = is_whole(kept_ptr + 2 * own, ROWS)
    tape = tl.where(replays, kept_ptr, tape_ptr) + 2 * own
    done, tapefuls, peak = tl.zeros([32], tl.int32), 0, tl.zeros([ROWS], SUM)
    while tl.min(done) < stop:
        if replays:
            done += stop
        else:
            done = walk(
                x_ptr + first_row.to(tl.int64) * FEATURES, split_ptr + first_split * FEATURES,
                None if bias_ptr is None else bias_ptr + first_split, gamma, tape, room, rows - first_row, done, stop,
                FEATURES, DEPTH, TEAM, BRANCHES,
            )  # fmt: skip
        leaves, forks = counts(tape, ROWS)
        weigh_leaves(
            tape, leaves, masses if THROUGH_SPLITS else None, leaf_ptr, grad_y_ptr, grad_leaf_ptr,
            None if bound_ptr is None else bound_ptr + FEATURES + 1, row, rows, first_tree, y_trees,
            OUTPUTS, DEPTH, SUM_TREES, SUM,
        )  # fmt: skip
        if THROUGH_SPLITS:
            peak = tl.maximum(peak, fold(tape, masses, gamma, room, tapefuls, DEPTH, ROWS, GRADIENT))
            is_final = (tl.min(done) >= stop) & (step >= trees)
            for start in range(0, FEATURES, 1024 // ROWS):
                feature, is_feature = _columns(start, FEATURES, ROWS)
                x = tl.load(x_ptr + row * FEATURES + feature, (forks > 0)[:, None] & is_feature, 0).to(SUM)
                grad_x = tl.zeros(x.shape, SUM)
                for j in tl.range(tl.max(forks), num_stages=3):
                    split, grad_logit = read_fork(tape, masses, room, j, j < forks)
                    split += first_split
                    at, is_fork = split[:, None] * FEATURES + feature, (j < forks)[:, None] & is_feature
                    grad_x += grad_logit[:, None] * tl.load(split_ptr + at, is_fork, 0).to(SUM)
                    if grad_split_ptr is not None:
                        _add(grad_split_ptr + at, grad_logit[:, None] * x, is_fork, bound_ptr, feature)
                    if grad_bias_ptr is not None:
                        _add(grad_bias_ptr + split, grad_logit, (j < forks) & (start == 0), bound_ptr, FEATURES)
                if grad_x_ptr is not None:
                    if adds != 0:
                        has_forks = (forks > 0)[:, None] & is_feature
                        tl.atomic_add(part_ptr + row * FEATURES + feature, grad_x, has_forks, sem="relaxed")
                    else:
                        part = part_ptr + (tl.program_id(0) * ROWS + lane[:, None]) * FEATURES + feature
                        mask = (row < rows) & is_feature
                        _put(grad_x_ptr + row * FEATURES + feature, part, grad_x, mask, tapefuls == 0, is_final)
        tapefuls += 1
        tl.debug_barrier()
    if peak_ptr is not None:
        tl.store(peak_ptr + tl.program_id(0) * ROWS + lane, peak)
