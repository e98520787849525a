"""The two kernels of the sparse algorithm. A program is one warp, with a few rows and a group of `step` trees.

Programs are counted group by group, and each has a tape. `part` has a row for each row of each program: sums wait
there between tapefuls, and stay there for `add_parts` if there are several groups. Otherwise they go straight to
the result, so that half precision is rounded once. Pointers move to a program's own rows and trees first, so that a
tile's offsets are 32 bits and mostly constant.
"""

import triton
import triton.language as tl

from ..runtime.jit import (
    jit_kernel,
    nan_unless_positive,
    rounded,
    should_skip,
    take_gamma,
    wait_for_previous_kernel,
)
from .tape import counts, fold, is_whole, leaf_masses, read_fork, read_leaf, walk


@triton.jit
def _own(
    rows: tl.tensor, trees: tl.tensor, step: tl.tensor, DEPTH: tl.constexpr, ROWS: tl.constexpr
) -> tl.tuple:
    """The program's first row, the rows from there on, its first tree, and the number of its leaves."""
    first_tree = tl.program_id(0) // tl.cdiv(rows, ROWS) * step
    first_row = tl.program_id(0) % tl.cdiv(rows, ROWS) * ROWS
    stop = tl.minimum(step, trees - first_tree) << DEPTH
    return first_row.to(tl.int64), rows - first_row, first_tree.to(tl.int64), stop


@triton.jit
def _columns(start: tl.tensor, WIDTH: tl.constexpr, TEAM: tl.constexpr) -> tl.tuple:
    column = start + tl.arange(0, min(TEAM.span, triton.next_power_of_2(WIDTH)))[None, :]
    return column, column < WIDTH


@triton.constexpr_function
def _stages(width: int, rows: int) -> int:
    """Of a loop that gathers rows. Triton stages rows of an odd width by columns, which makes every bank conflict.

    A warp with one row has too few turns to gain by them.
    """
    return 1 if rows == 1 or (width % 2 and width > 8) else 3


@triton.jit
def _rows_of(
    matrix_ptr: tl.tensor, node: tl.tensor, WIDTH: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    """In a group's weights. Only a group of one tree can be too large for 32 bits."""
    return matrix_ptr + node.to(tl.int64 if WIDTH << DEPTH >= 2**31 else tl.int32)[:, None] * WIDTH


@triton.jit
def _put(
    result: tl.tensor,
    part: tl.tensor,
    values: tl.tensor,
    mask: tl.tensor,
    is_first: tl.tensor,
    is_final: tl.tensor,
) -> None:
    if not is_first:
        values += tl.load(part, mask, 0)
        tl.debug_barrier()  # threads that hold copies of an element must all read it before one writes it
    if is_final:
        tl.store(result, rounded(values, result.dtype.element_ty), mask)
    else:
        tl.store(part, values, mask)


@jit_kernel
def sparse_forward_kernel(
    gate_ptr: tl.tensor, x_ptr: tl.tensor, split_ptr: tl.tensor, leaf_ptr: tl.tensor, bias_ptr: tl.tensor,
    tape_ptr: tl.tensor, part_ptr: tl.tensor, y_ptr: tl.tensor, gamma_ptr: tl.tensor, copy_ptr: tl.tensor,
    gamma: tl.float64, rows: tl.tensor, trees: tl.tensor, step: tl.tensor, room: tl.tensor,
    FEATURES: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, TEAM: tl.constexpr, BRANCHES: tl.constexpr,
    SUM_TREES: tl.constexpr, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    """Stores y, or adds each tree's outputs to a zeroed y."""
    wait_for_previous_kernel(OVERLAPS)
    if should_skip(gate_ptr):
        return
    ROWS: tl.constexpr = TEAM.rows
    SUM: tl.constexpr = part_ptr.dtype.element_ty
    band, lane = take_gamma(gamma_ptr, copy_ptr, gamma, SUM), tl.arange(0, ROWS)[:, None]
    first_row, rows, first_tree, stop = _own(rows, trees, step, DEPTH, ROWS)
    x_ptr += first_row * FEATURES
    y_ptr += (first_row if SUM_TREES else first_row * trees + first_tree) * OUTPUTS
    split_ptr += first_tree * (2**DEPTH - 1) * FEATURES
    leaf_ptr += (first_tree << DEPTH) * OUTPUTS
    if bias_ptr is not None:
        bias_ptr += first_tree * (2**DEPTH - 1)
    tape, part_ptr = (
        tape_ptr + tl.program_id(0) * room * (2 * ROWS),
        part_ptr + tl.program_id(0) * ROWS * OUTPUTS,
    )
    done, tapefuls = tl.zeros([32], tl.int32), 0
    while tl.min(done) < stop:
        done = walk(
            x_ptr,
            split_ptr,
            bias_ptr,
            band,
            tape,
            room,
            rows,
            done,
            stop,
            FEATURES,
            DEPTH,
            TEAM,
            BRANCHES,
        )
        leaves, is_final = counts(tape, ROWS)[0], (tl.min(done) >= stop) & (step >= trees)
        for start in range(0, OUTPUTS, TEAM.span):
            column, is_column = _columns(start, OUTPUTS, TEAM)
            y, tree = tl.zeros([ROWS, column.shape[1]], SUM), tl.full([ROWS], -1, tl.int32)
            first_y = lane.to(tl.int64) * trees  # where each tree has its own
            for i in tl.range(tl.max(leaves), num_stages=_stages(OUTPUTS, ROWS)):
                leaf, reach = read_leaf(tape, i, i < leaves, SUM)
                is_live = ~(reach[:, None] == 0)
                if not SUM_TREES:  # only this thread adds here, so the order is fixed
                    # With `tree` as [ROWS, 1], Triton 3.6 fails to compile this for 8 outputs in half precision.
                    moves_on = ~(reach == 0) & (leaf >> DEPTH != tree)
                    is_done = (moves_on & (tree >= 0))[:, None] & is_column
                    _add(y_ptr + (first_y + tree[:, None]) * OUTPUTS, column, y, is_done)
                    y, tree = (
                        tl.where(moves_on[:, None], 0, y),
                        tl.where(moves_on, leaf >> DEPTH, tree),
                    )
                weights = tl.load(
                    _rows_of(leaf_ptr, leaf, OUTPUTS, DEPTH) + column, is_live & is_column, 0
                )
                y += reach[:, None] * weights.to(SUM)
            if SUM_TREES:
                place = lane * OUTPUTS + column
                _put(
                    y_ptr + place,
                    part_ptr + place,
                    y,
                    (lane < rows) & is_column,
                    tapefuls == 0,
                    is_final,
                )
            else:
                _add(
                    y_ptr + (first_y + tree[:, None]) * OUTPUTS,
                    column,
                    y,
                    (tree[:, None] >= 0) & is_column,
                )
        tapefuls += 1
        tl.debug_barrier()


@triton.jit
def _add(
    row_ptr: tl.tensor, column: tl.tensor, values: tl.tensor, mask: tl.tensor, bound: tl.tensor = None
) -> None:  # fmt: skip
    """With a bound on each column's sums, first round to a grid so coarse that they are exact, and so have no order."""
    pointers, values = row_ptr + column, values.to(row_ptr.dtype.element_ty)
    if (
        values.dtype == tl.float64
    ):  # it has no vectors of atomics, so a thread with two would split their sector
        pointers = tl.multiple_of(pointers, [8] * len(pointers.shape))
    if bound is not None:
        values = (values + 4 * bound) - 4 * bound
    tl.atomic_add(pointers, values, mask, sem="relaxed")


@triton.jit
def weigh_leaves(
    tape: tl.tensor, leaves: tl.tensor, masses: tl.tensor, leaf_ptr: tl.tensor, grad_y_ptr: tl.tensor,
    grad_leaf_ptr: tl.tensor, most_y_ptr: tl.tensor, all_rows: tl.tensor, first_row: tl.tensor, rows: tl.tensor,
    first_tree: tl.tensor, trees: tl.tensor,
    OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, TEAM: tl.constexpr, SUM_TREES: tl.constexpr, SUM: tl.constexpr,
) -> None:  # fmt: skip
    """Write the masses of a tape's leaves, and add to their gradient. Either may be None."""
    ROWS: tl.constexpr = TEAM.rows
    lane, first = tl.arange(0, ROWS)[:, None], (first_tree << DEPTH) * OUTPUTS
    grad_y_ptr += (first_row if SUM_TREES else first_row * trees + first_tree) * OUTPUTS
    for start in range(0, OUTPUTS, TEAM.span):
        column, is_column = _columns(start, OUTPUTS, TEAM)
        bound = (
            None
            if most_y_ptr is None
            else tl.load(most_y_ptr + column, is_column).to(tl.float64) * all_rows
        )
        if SUM_TREES:
            grad_y = tl.load(grad_y_ptr + lane * OUTPUTS + column, (lane < rows) & is_column, 0).to(
                SUM
            )
        for i in tl.range(tl.max(leaves), num_stages=_stages(OUTPUTS, ROWS)):
            leaf, reach = read_leaf(tape, i, i < leaves, SUM)
            is_live = ~(reach[:, None] == 0) & is_column
            if not SUM_TREES:
                own_y = lane.to(tl.int64) * trees + (leaf[:, None] >> DEPTH)
                grad_y = tl.load(
                    grad_y_ptr + own_y * OUTPUTS + column, (lane < rows) & is_column, 0
                ).to(SUM)
            weights = tl.load(_rows_of(leaf_ptr + first, leaf, OUTPUTS, DEPTH) + column, is_live, 0)
            if grad_leaf_ptr is not None:
                target = _rows_of(grad_leaf_ptr + first, leaf, OUTPUTS, DEPTH)
                _add(target, column, reach[:, None] * grad_y, is_live, bound)
            if masses is not None:
                place, mass = (
                    leaf_masses(masses, i, DEPTH, ROWS),
                    reach * tl.sum(grad_y * weights.to(SUM), 1),
                )
                tl.store(place, mass, (i < leaves) & (start == 0))
                if TEAM.span < OUTPUTS:  # only this warp adds here, so the order is fixed
                    tl.atomic_add(place, mass, (i < leaves) & (start > 0), sem="relaxed")
        tl.debug_barrier()


@jit_kernel
def sparse_backward_kernel(
    gate_ptr: tl.tensor, gamma_ptr: tl.tensor, x_ptr: tl.tensor, split_ptr: tl.tensor, leaf_ptr: tl.tensor,
    bias_ptr: tl.tensor, kept_ptr: tl.tensor, tape_ptr: tl.tensor, mass_ptr: tl.tensor, part_ptr: tl.tensor,
    grad_y_ptr: tl.tensor, peak_ptr: tl.tensor, most_bias_ptr: tl.tensor, most_x_ptr: tl.tensor, most_y_ptr: tl.tensor,
    grad_x_ptr: tl.tensor, grad_split_ptr: tl.tensor, grad_leaf_ptr: tl.tensor, grad_bias_ptr: tl.tensor,
    rows: tl.tensor, trees: tl.tensor, step: tl.tensor, room: tl.tensor, is_kept: tl.tensor,
    adds: tl.tensor, y_trees: tl.tensor, all_rows: tl.tensor,
    FEATURES: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr,
    TEAM: tl.constexpr, BRANCHES: tl.constexpr, GRADIENT: tl.constexpr, SUM_TREES: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    """Replays forward's tape if that was kept and is whole, and otherwise walks again. It adds to zeroed gradients.

    grad_x is stored as y is, unless `adds`: then `part` is a zeroed grad_x. Deterministic mode launches this twice
    (see `Walk._bound`). The first stores peaks, each the most that a row gives to any one bias. The second bounds its
    sums by the most that any bias gets, and the largest size of each feature and each output's gradient.
    """
    wait_for_previous_kernel(OVERLAPS)
    if should_skip(gate_ptr):
        return
    ROWS: tl.constexpr = TEAM.rows
    SUM: tl.constexpr = mass_ptr.dtype.element_ty
    first_row, rows, first_tree, stop = _own(rows, trees, step, DEPTH, ROWS)
    first_split, gamma = first_tree * (2**DEPTH - 1), nan_unless_positive(tl.load(gamma_ptr))
    x_ptr, split_ptr = x_ptr + first_row * FEATURES, split_ptr + first_split * FEATURES
    own, lane = tl.program_id(0) * room * ROWS, tl.arange(0, ROWS)[:, None]
    masses, replays = mass_ptr + own, is_kept != 0
    if replays:
        replays = is_whole(kept_ptr + 2 * own, ROWS)
    tape = tl.where(replays, kept_ptr, tape_ptr) + 2 * own
    done, tapefuls, peak = tl.zeros([32], tl.int32), 0, tl.zeros([ROWS], SUM)
    while tl.min(done) < stop:
        if replays:
            done += stop
        else:
            done = walk(
                x_ptr, split_ptr, None if bias_ptr is None else bias_ptr + first_split, gamma, tape, room, rows,
                done, stop, FEATURES, DEPTH, TEAM, BRANCHES,
            )  # fmt: skip
        leaves, forks = counts(tape, ROWS)
        weigh_leaves(
            tape, leaves, None if GRADIENT is None else masses, leaf_ptr, grad_y_ptr, grad_leaf_ptr,
            most_y_ptr, all_rows, first_row, rows, first_tree, y_trees,
            OUTPUTS, DEPTH, TEAM, SUM_TREES, SUM,
        )  # fmt: skip
        if GRADIENT is not None:
            peak = tl.maximum(
                peak, fold(tape, masses, gamma, room, tapefuls, DEPTH, ROWS, GRADIENT)
            )
            is_final = (tl.min(done) >= stop) & (step >= trees)
            for start in range(0, FEATURES, TEAM.span):
                feature, is_feature = _columns(start, FEATURES, TEAM)
                place, has_forks = lane * FEATURES + feature, (forks[:, None] > 0) & is_feature
                x = tl.load(x_ptr + place, has_forks, 0).to(SUM)
                grad_x = tl.zeros(x.shape, SUM)
                most = None if most_x_ptr is None else tl.load(most_bias_ptr).to(tl.float64)
                bound = (
                    None
                    if most_x_ptr is None
                    else tl.load(most_x_ptr + feature, is_feature).to(tl.float64) * most
                )
                for j in tl.range(tl.max(forks), num_stages=_stages(FEATURES, ROWS)):
                    split, grad_logit = read_fork(tape, masses, room, j, j < forks)
                    is_fork = (split[:, None] >= 0) & is_feature
                    weights = tl.load(
                        _rows_of(split_ptr, split, FEATURES, DEPTH) + feature, is_fork, 0
                    )
                    grad_x += grad_logit[:, None] * weights.to(SUM)
                    if grad_split_ptr is not None:
                        target = _rows_of(
                            grad_split_ptr + first_split * FEATURES, split, FEATURES, DEPTH
                        )
                        _add(target, feature, grad_logit[:, None] * x, is_fork, bound)
                    if grad_bias_ptr is not None:
                        _add(
                            grad_bias_ptr + first_split,
                            split,
                            grad_logit,
                            (split >= 0) & (start == 0),
                            most,
                        )
                if grad_x_ptr is not None:
                    if adds != 0:
                        _add(part_ptr + first_row * FEATURES, place, grad_x, has_forks)
                    else:
                        result = grad_x_ptr + first_row * FEATURES + place
                        part = part_ptr + tl.program_id(0) * ROWS * FEATURES + place
                        _put(
                            result,
                            part,
                            grad_x,
                            (lane < rows) & is_feature,
                            tapefuls == 0,
                            is_final,
                        )
        tapefuls += 1
        tl.debug_barrier()
    if peak_ptr is not None:
        tl.store(peak_ptr + tl.program_id(0) * ROWS + tl.arange(0, ROWS), peak)
