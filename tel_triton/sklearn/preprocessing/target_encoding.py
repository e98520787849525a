"""Target encoding: a column of many categories as one number, each category's mean target."""

import numpy as np
from numpy import ndarray

FOLDS = 5
# A category's mean is shrunk towards the overall mean, which counts as this many rows.
MIN_PRIOR_ROWS = 1
MAX_PRIOR_ROWS = 100


def target_means(codes: ndarray, target: ndarray, weight: ndarray, num_categories: int) -> ndarray:
    """Computes each category's mean target, shrunk towards the overall mean.

    The less the categories differ beyond chance, the more rows one needs to move from that mean.

    Args:
        codes: [rows], negative or NaN where the category is unknown or missing.
        target: [rows].
        weight: [rows].
        num_categories: the number of codes.

    Returns:
        [num_categories].
    """
    is_known = codes >= 0
    if not is_known.any():
        return np.full(num_categories, np.average(target, weights=weight))
    codes = codes[is_known].astype(int)
    target = target[is_known]
    weight = weight[is_known] / weight[is_known].mean()

    # Work in units of the target's range, so that the squares cannot overflow.
    mean = np.average(target, weights=weight)
    unit = np.ptp(target) or 1.0
    residual = (target - mean) / unit
    rows = np.bincount(codes, weight, num_categories)
    sums = np.bincount(codes, weight * residual, num_categories)

    # Estimate the variance between the categories' true means, as a one-way analysis of variance
    # does. The prior's strength is the variance within categories over that.
    total_variance = np.average(residual**2, weights=weight)
    explained = np.sum(sums[rows > 0] ** 2 / rows[rows > 0])
    explained_by_chance = np.count_nonzero(rows) * total_variance
    between_variance = (explained - explained_by_chance) / len(codes)
    if between_variance > 0:
        prior_rows = np.clip(total_variance / between_variance - 1, MIN_PRIOR_ROWS, MAX_PRIOR_ROWS)
    else:
        prior_rows = MAX_PRIOR_ROWS
    return mean + unit * (sums / (rows + prior_rows))


def assign_folds(group: ndarray, rng: np.random.Generator) -> ndarray:
    """Returns a random fold for each row, the same for all rows of a group."""
    fold_of_group = rng.permutation(group.max() + 1) % FOLDS
    return fold_of_group[group]


def out_of_fold_means(
    codes: ndarray, target: ndarray, weight: ndarray, num_categories: int, fold: ndarray
) -> ndarray:
    """Encodes each row by the `target_means` of the other folds.

    Training uses these. It would trust too far an encoding that held the row's own target.

    Args:
        codes, target, weight, num_categories: as in `target_means`.
        fold: [rows], from `assign_folds`.

    Returns:
        [rows], with NaN where the category is unknown or missing.
    """
    values = np.full(len(codes), np.nan)
    for index in range(FOLDS):
        inside = fold == index
        outside = ~inside
        if inside.any() and outside.any():
            means = target_means(codes[outside], target[outside], weight[outside], num_categories)
            rows = inside & (codes >= 0)
            values[rows] = means[codes[rows].astype(int)]
    return values
