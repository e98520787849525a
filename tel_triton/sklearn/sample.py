"""The training rows in a canonical order, and their division between fitting and validation."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy import ndarray

FEWEST_ROWS = 20  # a validation split of fewer would be noise
MOST_VALIDATION_ROWS = 4096  # more would stop no better, and are of more use in training


class Sample(NamedTuple):
    matrix: ndarray
    y: ndarray  # [rows, targets]; one column of codes for classes
    weight: ndarray
    block: ndarray  # rows of one block are no news to each other, so they are held out together


def sort_rows(matrix: ndarray, y: ndarray, weight: ndarray, groups: ndarray | None) -> Sample:
    """The rows that have weight, in an order that does not depend on the user's, with copies merged.

    A weight says how much a row matters, and never that it was observed more than once.
    """
    kept = weight > 0
    matrix, y, weight, groups = (
        matrix[kept],
        y[kept],
        weight[kept],
        None if groups is None else groups[kept],
    )
    _renumber_copies(matrix, target := _ranks(y))
    cell = _ranks(matrix)
    case = _ranks(np.column_stack([cell, target] if groups is None else [cell, target, groups]))
    order = np.lexsort([weight, case])
    if groups is None and _repeats_are_observations(matrix, cell, case):
        return Sample(np.asfortranarray(matrix[order]), y[order], weight[order], np.arange(len(y)))
    starts = np.flatnonzero(np.diff(case[order], prepend=-1))
    rows, block = order[starts], cell if groups is None else groups
    return Sample(
        np.asfortranarray(matrix[rows]),
        y[rows],
        np.add.reduceat(weight[order], starts),
        block[rows],
    )


def hold_out(
    sample: Sample, strata: ndarray, members: int, fraction: float, rng: np.random.Generator
) -> ndarray:
    """[rows, members]: whether each member of the ensemble validates on a row, and so does not fit it."""
    rows = len(strata)
    if rows < FEWEST_ROWS or not fraction:
        return np.zeros((rows, members), bool)
    # A block counts for its rarest class, which is the one that a fold could run out of.
    by_rarity = np.lexsort([strata, np.bincount(strata)[strata]])
    _, first, block = np.unique(sample.block[by_rarity], return_index=True, return_inverse=True)
    strata, sizes = strata[by_rarity][first], np.bincount(strata[by_rarity][first])
    # Spread each class evenly round a circle, of which every member takes an arc of its own.
    order = np.lexsort([rng.random(len(strata)), strata])
    place = np.empty(len(strata))
    place[order] = np.arange(len(strata)) - np.repeat(sizes.cumsum() - sizes, sizes)
    place = (place + rng.random(len(sizes))[strata]) / sizes[strata]
    arc = max(min(fraction, MOST_VALIDATION_ROWS / rows), 1 / sizes.max())
    is_held = (place[:, None] - np.arange(members) / members) % 1 < arc
    # A class's only block teaches something; in validation it could only cut the training short.
    is_held &= (sizes > 1)[strata, None]
    return is_held[block][by_rarity.argsort()]


def _ranks(rows: ndarray) -> ndarray:
    """Each row's place among the distinct rows. Most tables' are told apart by their first few columns."""
    rank = np.zeros(len(rows), int)
    for column in rows.T:
        rank = np.unique(
            rank * len(rows) + np.unique(column, return_inverse=True)[1], return_inverse=True
        )[1]
        if rank.max() == len(rows) - 1:
            break
    return rank


def _renumber_copies(matrix: ndarray, target: ndarray) -> None:
    """In place, give one number to rows that repeat in all but a serial number, such as a saved index."""
    is_serial = np.array(
        [(values == values.round()).all() and pd.Index(values).is_unique for values in matrix.T]
    )
    if is_serial.any() and not is_serial.all():
        cell = _ranks(rest := matrix[:, ~is_serial])
        are_copies = len(cell) - 1 > cell.max() == _ranks(np.column_stack([cell, target])).max()
        if are_copies and not _repeats_are_observations(rest, cell, cell):
            order = matrix[:, is_serial.argmax()].argsort()
            matrix[:] = matrix[order[np.unique(cell[order], return_index=True)[1]][cell]]


def _repeats_are_observations(matrix: ndarray, cell: ndarray, case: ndarray) -> bool:
    """Whether rows with equal inputs arose by chance, and not by resampling or a join.

    Copies must not straddle the split. But holding out all of a coarse table's equal rows can hide a whole category.
    """
    rows_in_cell = np.bincount(cell)
    if len(rows_in_cell) == len(cell):
        return False
    levels = np.array([len(np.unique(column)) for column in matrix.T])
    if np.log(levels).sum() > np.log(100 * len(rows_in_cell)):  # too many possible rows for chance
        return False
    cases_in_cell = np.bincount(cell[np.unique(case, return_index=True)[1]])
    # Copies agree on the target, and observations often do not.
    return bool(
        len(rows_in_cell) < 5 * levels.sum() or np.mean(cases_in_cell[rows_in_cell > 1] > 1) > 1 / 3
    )
