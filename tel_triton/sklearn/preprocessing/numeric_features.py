"""The encoded features of a column of numbers, before they are centred and scaled."""

from itertools import pairwise
from math import inf

import numpy as np
from numpy import ndarray

from ...interpret.terms import Term

# FEW_VALUES and CODE_SIGNIFICANCE were compared on splits of PMLB and of experiments/synthetic.py
# that no published figure uses. The other constants have not been measured.

# Up to this many values, a ramp between each pair lets integer codes act as categories.
FEW_VALUES = 8
# The most distinct whole numbers that are tested for being codes.
MAX_CODES = 64
# A level is out of line with its neighbours if it deviates this many times more than noise would.
# Noise alone does that to under a tenth of the levels, and codes must do it to half.
CODE_SIGNIFICANCE = 3
# A value is an outlier this many interquartile ranges out, where it would flatten the others.
OUTLIER_FENCE = 10
# A range of outliers needs this many rows to get a feature of its own.
MIN_OUTLIER_ROWS = 5
# How often a column's values may be cut into ranges, and those ranges again.
MAX_CUT_DEPTH = 3


def number_features(column: int, values: ndarray, weight: ndarray, num_ramps: int) -> list[Term]:
    """Chooses the features that follow a column's value.

    An ordinary column gets one that is the value itself. Where values of another scale, such as a
    code of -9999, would flatten the rest, each range of values gets a clipped feature of its own,
    with a jump between each two. Ramps then subdivide the range that holds most rows.

    Args:
        column: the column's index.
        values: [rows], without missing values.
        weight: [rows].
        num_ramps: how many ramps to aim for. It may be 0.

    Returns:
        The features of the ranges, then the jumps, then the ramps.
    """
    distinct, counts = np.unique(values, return_counts=True)
    ranges = _ranges_of_one_scale(distinct, 0, len(distinct), MAX_CUT_DEPTH)
    main = max(ranges, key=lambda span: counts[span].sum())
    ranges = [span for span in ranges if span == main or counts[span].sum() >= MIN_OUTLIER_ROWS]

    features = []
    for span in ranges:
        low = float(distinct[span.start]) if span.start > 0 else -inf
        high = float(distinct[span.stop - 1]) if span.stop < len(distinct) else inf
        features.append(Term(column, "number", low, high))
    for span in ranges[1:]:
        threshold = midpoint(distinct[span.start - 1], distinct[span.start])
        features.append(Term(column, "jump", threshold))
    if num_ramps:
        knots = _ramp_knots(distinct[main].tolist(), values, weight, num_ramps)
        features += [Term(column, "number", low, high) for low, high in pairwise(knots)]
    return features


def code_indicators(column: int, values: ndarray, targets: ndarray) -> list[Term]:
    """Gives an indicator to each value, if they are whole numbers whose order says nothing.

    Args:
        column: the column's index.
        values: [rows], without missing values.
        targets: [rows, targets].

    Returns:
        The indicators, or none if the column does not look like codes.
    """
    levels, level_of_row = np.unique(values, return_inverse=True)
    if not FEW_VALUES < len(levels) <= MAX_CODES or levels[0] < 0 or (levels % 1).any():
        return []
    rows = np.bincount(level_of_row)
    means = np.stack([np.bincount(level_of_row, target) / rows for target in targets.T], axis=1)
    noise = ((targets - means[level_of_row]) ** 2).sum(1).mean()

    # Under a smooth trend, the second difference of the levels' means is only noise. Its
    # coefficients are 1, -2 and 1, so its variance is that of the means weighted by 1, 4 and 1.
    deviation = (np.diff(means, 2, axis=0) ** 2).sum(1)
    expected = np.convolve(noise / rows, [1, 4, 1], "valid")
    if np.mean(deviation > CODE_SIGNIFICANCE * expected) < 0.5:
        return []
    return [Term(column, "category", code, category=int(code)) for code in levels.tolist()]


def midpoint(low: float, high: float) -> float:
    """Returns the mean of two numbers, without overflow."""
    return float(low / 2 + high / 2)


def _ramp_knots(
    distinct: list[float], values: ndarray, weight: ndarray, num_ramps: int
) -> list[float]:
    """The ends of the ramps over a range: all its `distinct` values if few, or else quantiles."""
    if len(distinct) <= 2:
        return []
    if len(distinct) <= FEW_VALUES:
        return distinct
    is_inside = (values >= distinct[0]) & (values <= distinct[-1])
    quantiles = np.quantile(
        values[is_inside],
        np.linspace(0, 1, num_ramps + 1),
        method="inverted_cdf",
        weights=weight[is_inside],
    )
    knots = sorted(set(quantiles.tolist()))
    # If most rows share one value, the quantiles are only the two ends.
    if len(knots) == 2:
        knots.insert(1, distinct[len(distinct) // 2])
    return knots


def _ranges_of_one_scale(distinct: ndarray, start: int, stop: int, depth: int) -> list[slice]:
    """Cuts `distinct[start:stop]`, which is sorted, into ranges without outliers.

    Each value counts once, however many rows have it, since a code such as -9999 may fill most.
    """
    if stop - start < 3 or depth == 0:
        return [slice(start, stop)]
    cuts = _find_cuts(distinct[start:stop])
    edges = sorted({start, stop, *(start + cut for cut in cuts)})
    if len(edges) == 2:
        return [slice(start, stop)]
    ranges = []
    for low, high in pairwise(edges):
        ranges += _ranges_of_one_scale(distinct, low, high, depth - 1)
    return ranges


def _find_cuts(distinct: ndarray) -> list[int]:
    """Where to cut sorted values: at their widest spacing if it is huge, or else at the fences."""
    # The difference of two halves cannot overflow.
    values = distinct / 2
    widest = int(np.diff(values).argmax()) + 1
    extents = [np.ptp(values[:widest]), np.ptp(values[widest:])]
    # A side with few values may be narrow by chance, so it sets the scale only if it has many.
    both_have_many = FEW_VALUES < widest < len(values) - FEW_VALUES
    scale = min(extents) if both_have_many else sum(extents)
    if values[widest] - values[widest - 1] > OUTLIER_FENCE * scale:
        return [widest]

    quarter = len(values) // 4
    lower_quartile = float(values[quarter])
    upper_quartile = float(values[-1 - quarter])
    margin = OUTLIER_FENCE * (upper_quartile - lower_quartile)
    return values.searchsorted([lower_quartile - margin, upper_quartile + margin]).tolist()
