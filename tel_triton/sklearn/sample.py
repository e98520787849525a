"""The training rows in a canonical form, and their division between fitting and validation.

Copies of a row are merged into its weight, and the rows are sorted. So neither their order nor the choice
between repeating a row and weighting it changes the model, and no copy leaks into validation.
"""

from dataclasses import dataclass

import numpy as np
from numpy import ndarray

FEWEST_ROWS = 20  # a validation split of fewer would be noise
MOST_VALIDATION_ROWS = 4096  # more would stop no better, and are of more use in training


@dataclass(frozen=True)
class Sample:
    matrix: ndarray
    y: ndarray  # [rows, targets]; one column of codes for classes
    weight: ndarray  # adding up to the number of rows
    copies: ndarray  # how many independent observations each row stands for


def row_counts(weight: ndarray) -> ndarray:
    """Whole weights count rows; any others say only how much a row matters."""
    return weight if (weight == weight.round()).all() and weight.max() < 2**31 else (weight > 0) * 1.0


def merge_rows(matrix: ndarray, y: ndarray, weight: ndarray) -> Sample:
    rows = np.hstack([y, matrix])[weight > 0]
    rows[np.isnan(rows)] = np.inf  # NaN does not equal itself, and the table holds no infinity
    rows, origin = np.unique(rows, axis=0, return_inverse=True)
    rows[np.isinf(rows)] = np.nan
    y, matrix = rows[:, : y.shape[1]], np.asfortranarray(rows[:, y.shape[1] :])
    counts, weight = (np.bincount(origin.ravel(), w[weight > 0]) for w in (row_counts(weight), weight))
    copies = counts.astype(int) if _is_coarse(matrix) else np.ones(len(y), int)
    return Sample(matrix, y, weight * (counts.sum() / weight.sum()), copies)


def hold_out(sample: Sample, strata: ndarray, groups: int, fraction: float, rng: np.random.Generator) -> ndarray:
    """[rows, groups]: the share of each row that each group of trees validates on, and does not fit."""
    rows = int(sample.copies.sum())
    if rows < FEWEST_ROWS:
        return np.zeros((len(strata), groups))
    fraction = min(fraction, MOST_VALIDATION_ROWS / rows)
    # Spread each class evenly round a circle, of which every group takes an arc of its own.
    place = np.empty(len(strata))
    for stratum in np.unique(strata):
        members = rng.permutation(np.flatnonzero(strata == stratum))
        place[members] = (np.arange(len(members)) + 0.5) / len(members)
    is_held = (place[:, None] - np.arange(groups) / groups) % 1 < fraction
    # A class's only row teaches something; in validation it could only cut the training short.
    is_held &= (np.bincount(strata) > 1)[strata, None]
    copies = sample.copies[:, None]
    return np.where(copies > 1, rng.binomial(copies, fraction, is_held.shape) / copies, is_held)


def _is_coarse(matrix: ndarray) -> bool:
    """Whether the columns allow so few rows that new ones will repeat these.

    Copies are then independent observations. Holding out all of them would hide whole categories.
    """
    return bool(sum(np.log(len(np.unique(column))) for column in matrix.T) < np.log(100 * len(matrix)))
