"""The training rows in a canonical order, with copies of a row merged.

The order makes a model independent of the order of the user's rows. Merging keeps a row's copies
from landing in both the fitted and the validation rows, where they would hide overfitting.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy import ndarray

from .weights import limit_weights

# Equal rows are taken to be copies if the columns' values allow this many times more distinct rows
# than the table has, since chance would then rarely repeat one.
MAX_POSSIBLE_ROWS_RATIO = 100
# Otherwise, they are observations if there are fewer distinct rows than this for each distinct
# value of a column, or if more than this share of the repeated inputs have several targets.
COARSE_ROWS_PER_VALUE = 5
MIN_DISAGREEING_SHARE = 1 / 3
# The rows of a group with more than this share of the weight count as having no group. It cannot be
# held out, and the few other rows must not alone decide when the training stops.
MAX_GROUP_SHARE = 0.75


class Dataset(NamedTuple):
    """Rows with their targets and weights.

    Attributes:
        matrix: [rows, columns], from `columns.to_matrix`.
        y: [rows, targets]. For classes it is one column of codes.
        weight: [rows], all positive.
        group: [rows], integers from 0. The rows of a group are not independent, so they are held
            out together.
    """

    matrix: ndarray
    y: ndarray
    weight: ndarray
    group: ndarray


def canonical_dataset(
    matrix: ndarray, y: ndarray, weight: ndarray, groups: ndarray | None
) -> Dataset:
    """Drops the rows without weight, sorts the others, and merges copies by adding their weights.

    A weight says how much a row matters, and never that it was observed more than once.

    Args:
        matrix: [rows, columns].
        y: [rows, targets].
        weight: [rows].
        groups: [rows], the codes of the user's groups, if there are any.

    Returns:
        The dataset. Its matrix is in column-major order, since it is read column by column.
    """
    has_weight = weight > 0
    matrix = matrix[has_weight]
    y = y[has_weight]
    weight = weight[has_weight]
    groups = np.zeros(len(y), int) if groups is None else groups[has_weight]
    has_group = np.bincount(groups, weight)[groups] <= MAX_GROUP_SHARE * weight.sum()
    first_free_group = groups[has_group].max(initial=-1) + 1

    # Rows share an `input_id` if their inputs are equal, a `pair_id` if their targets are too, and
    # a `row_id` if their groups are too.
    target_id = _rank_rows(y)
    _unify_serial_numbers(matrix, target_id)
    input_id = _rank_rows(matrix)
    pair_id = _rank_rows(np.column_stack([input_id, target_id]))
    row_id = _rank_rows(np.column_stack([pair_id, groups])) if has_group.any() else pair_id
    order = np.lexsort([weight, row_id])

    if not has_group.all() and _repeats_are_observations(matrix, input_id, pair_id):
        group = np.where(has_group[order], groups[order], first_free_group + np.arange(len(y)))
        return Dataset(np.asfortranarray(matrix[order]), y[order], weight[order], group)

    run_starts = np.flatnonzero(np.diff(row_id[order], prepend=-1))
    kept = order[run_starts]
    merged_weight = np.add.reduceat(weight[order], run_starts)
    group = np.where(has_group, groups, first_free_group + input_id)
    return Dataset(np.asfortranarray(matrix[kept]), y[kept], merged_weight, group[kept])


def with_limited_weights(dataset: Dataset) -> Dataset:
    """Returns the dataset with the weights that training uses. See `weights.limit_weights`."""
    return dataset._replace(weight=limit_weights(dataset.weight, _rank_rows(dataset.matrix)))


def _rank_rows(rows: ndarray) -> ndarray:
    """Each row's position among the distinct rows, in lexicographic order."""
    rank = np.zeros(len(rows), int)
    for column in rows.T:
        _, value_rank = np.unique(column, return_inverse=True)
        _, rank = np.unique(rank * len(rows) + value_rank, return_inverse=True)
        # In most tables, the first few columns tell all rows apart.
        if rank.max() == len(rows) - 1:
            break
    return rank


def _first_occurrences(ids: ndarray) -> ndarray:
    _, first = np.unique(ids, return_index=True)
    return first


def _is_serial_number(values: ndarray) -> bool:
    return bool((values == values.round()).all() and pd.Index(values).is_unique)


def _unify_serial_numbers(matrix: ndarray, target_id: ndarray) -> None:
    """In place, makes copies equal if only a serial number, such as a saved index, differs."""
    is_serial = np.array([_is_serial_number(values) for values in matrix.T])
    if not is_serial.any() or is_serial.all():
        return
    other_columns = matrix[:, ~is_serial]
    input_id = _rank_rows(other_columns)
    has_repeats = input_id.max() < len(input_id) - 1
    if not has_repeats:
        return
    targets_agree = input_id.max() == _rank_rows(np.column_stack([input_id, target_id])).max()
    if not targets_agree or _repeats_are_observations(other_columns, input_id, input_id):
        return
    # Every row is replaced by its copy with the lowest serial number.
    by_serial_number = matrix[:, is_serial.argmax()].argsort()
    originals = by_serial_number[_first_occurrences(input_id[by_serial_number])]
    matrix[:] = matrix[originals[input_id]]


def _repeats_are_observations(matrix: ndarray, input_id: ndarray, row_id: ndarray) -> bool:
    """Whether rows with equal inputs arose by chance, and not by resampling or a join.

    Copies must be held out together. But in a table with few possible rows, holding out all equal
    rows together can hide a whole category from training.
    """
    rows_per_input = np.bincount(input_id)
    distinct_inputs = len(rows_per_input)
    if distinct_inputs == len(input_id):
        return False
    values_per_column = np.array([len(np.unique(column)) for column in matrix.T])
    log_possible_rows = np.log(values_per_column).sum()
    if log_possible_rows > np.log(MAX_POSSIBLE_ROWS_RATIO * distinct_inputs):
        return False
    if distinct_inputs < COARSE_ROWS_PER_VALUE * values_per_column.sum():
        return True
    # Copies agree on the target, and observations often do not.
    targets_per_input = np.bincount(input_id[_first_occurrences(row_id)])
    disagrees = targets_per_input[rows_per_input > 1] > 1
    return bool(np.mean(disagrees) > MIN_DISAGREEING_SHARE)
