"""A column of many categories as a number: each category's mean target, drawn towards the mean of all."""

import numpy as np
from numpy import ndarray

FOLDS = 5
PRIOR_ROWS = 1, 100  # the least and the most that the mean of all counts for


def effects(codes: ndarray, target: ndarray, weight: ndarray, categories: int) -> ndarray:
    """By code. The less the categories differ beyond chance, the more rows it takes to move one from the mean."""
    is_known = codes >= 0
    if not is_known.any():
        return np.full(categories, np.average(target, weights=weight))
    codes, target, weight = (
        codes[is_known].astype(int),
        target[is_known],
        weight[is_known] / weight[is_known].mean(),
    )
    mean, unit = np.average(target, weights=weight), np.ptp(target) or 1.0
    residual = (target - mean) / unit
    rows, sums = (
        np.bincount(codes, weight, categories),
        np.bincount(codes, weight * residual, categories),
    )
    variance = np.average(residual**2, weights=weight)
    between = (
        np.sum(sums[rows > 0] ** 2 / rows[rows > 0]) - np.count_nonzero(rows) * variance
    ) / len(codes)
    prior = np.clip(variance / between - 1, *PRIOR_ROWS) if between > 0 else PRIOR_ROWS[1]
    return mean + unit * (sums / (rows + prior))


def unseen_effects(
    codes: ndarray, target: ndarray, weight: ndarray, categories: int, fold: ndarray
) -> ndarray:
    """Each row's effect as the other folds give it. One that held the row's own target would be trusted too far."""
    values = np.full(len(codes), np.nan)
    for own in (fold == index for index in range(FOLDS)):
        if own.any() and not own.all():
            others, rows = (
                effects(codes[~own], target[~own], weight[~own], categories),
                own & (codes >= 0),
            )
            values[rows] = others[codes[rows].astype(int)]
    return values
