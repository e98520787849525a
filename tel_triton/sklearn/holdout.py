"""Choosing the validation rows of each member of the ensemble. `objective.py` defines a member."""

import numpy as np
from numpy import ndarray

# A smaller table gets no validation rows, since their loss would be noise.
MIN_ROWS = 20
# More validation rows would stop the training no better, and are of more use in it.
MAX_VALIDATION_ROWS = 4096


def hold_out(
    group: ndarray, stratum: ndarray, num_members: int, fraction: float, rng: np.random.Generator
) -> ndarray:
    """Draws stratified folds of whole groups, one fold for each member.

    The groups of each stratum get evenly spaced positions in [0, 1), in a random order. Member m
    holds out those in an interval that starts at m / num_members, and wraps around at 1.

    Args:
        group: [rows], integers. The rows of a group are held out together.
        stratum: [rows], the class codes, or all zeros.
        num_members: the number of folds.
        fraction: the share of the groups in each fold. It may be 0.
        rng: draws the order.

    Returns:
        [rows, members], true where the member validates on the row, and so does not fit it.
    """
    num_rows = len(stratum)
    if num_rows < MIN_ROWS or not fraction:
        return np.zeros((num_rows, num_members), bool)

    # A group belongs to the rarest class among its rows, which is the one that a fold could lack.
    rarest_first = np.lexsort([stratum, np.bincount(stratum)[stratum]])
    group_ids, first_row = np.unique(group[rarest_first], return_index=True)
    group_stratum = stratum[rarest_first][first_row]
    stratum_sizes = np.bincount(group_stratum)
    position = _spread_evenly(group_stratum, stratum_sizes, rng)

    # The interval is at least wide enough to hold one group of the largest stratum.
    width = max(min(fraction, MAX_VALIDATION_ROWS / num_rows), 1 / stratum_sizes.max())
    starts = np.arange(num_members) / num_members
    is_held_out = (position[:, None] - starts) % 1 < width
    # A class's only group is always fitted. In validation, it could only cut the training short.
    is_held_out[stratum_sizes[group_stratum] == 1] = False
    return is_held_out[group_ids.searchsorted(group)]


def _spread_evenly(stratum: ndarray, sizes: ndarray, rng: np.random.Generator) -> ndarray:
    """Positions in [0, 1) that are evenly spaced within each stratum, from a random offset."""
    shuffled = np.lexsort([rng.random(len(stratum)), stratum])
    stratum_starts = sizes.cumsum() - sizes
    rank_in_stratum = np.empty(len(stratum))
    rank_in_stratum[shuffled] = np.arange(len(stratum)) - np.repeat(stratum_starts, sizes)
    offsets = rng.random(len(sizes))
    return (rank_in_stratum + offsets[stratum]) / sizes[stratum]
