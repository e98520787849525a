"""Screening a table with a few boosted CART trees: which columns matter, and where targets jump.

Gradient descent on oblique splits is slow to find a sharp threshold, and quick to fit columns of
noise. These trees supply the thresholds and a ranking of the columns, and are then discarded.
"""

from collections.abc import Iterator
from math import ceil
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray
from sklearn.tree import DecisionTreeRegressor

from .weights import counts_for_cart

NUM_TREES = 12
LEAVES_PER_TREE = 12
MIN_LEAF_ROWS = 5
LEARNING_RATE = 0.5
# Each split of every tree but the first chooses among this fraction of the columns.
COLUMN_FRACTION = 0.5

# The trees see a sample of about this many cells, within these limits on its rows.
SAMPLE_CELLS = 500_000
MIN_SAMPLE_ROWS = 2000
MAX_SAMPLE_ROWS = 20_000

# A split is a jump above this chi-squared, which the best of many useless ones seldom reaches.
SIGNIFICANCE = 20
# A jump is sharp only if the rows next to its threshold alone give this chi-squared.
SHARP_SIGNIFICANCE = 15
# A threshold whose chi-squared is within this of the chosen one's could as well be the true one.
PLAUSIBLE_DIFFERENCE = 3


class Jump(NamedTuple):
    """A threshold at which the targets change. Jumps sort by their fields, in this order.

    Attributes:
        is_sharp: whether they change at the threshold itself, and not along a slope through it.
        gain: the squared error that the splits at this threshold removed.
        column: the column's index.
        low, high: the values of the column between which the threshold lies.
    """

    is_sharp: bool
    gain: float
    column: int
    low: float
    high: float


class Screening(NamedTuple):
    """The result of `screen`.

    Attributes:
        gain: [columns], the squared error that each column's splits removed.
        jumps: the sharp ones first, and then by falling gain.
    """

    gain: ndarray
    jumps: list[Jump]


class _Split(NamedTuple):
    """One split of a fitted tree, with the rows that reach it."""

    column: int
    threshold: float  # a rank
    rows: ndarray
    ranks: ndarray  # of those rows in the column, with NaN for missing values
    goes_left: ndarray
    gain: float
    variance_before: float
    variance_after: float

    @property
    def is_jump(self) -> bool:
        """Whether it is significant, and does more than separate the missing values."""
        if not self.gain > SIGNIFICANCE * self.variance_before:
            return False
        return bool(np.nanmin(self.ranks) <= self.threshold < np.nanmax(self.ranks))


def screen(matrix: ndarray, targets: ndarray, weight: ndarray) -> Screening:
    """Boosts small trees on a sample of the rows, and reports what their splits found.

    Args:
        matrix: [rows, columns], with NaN for missing values.
        targets: [rows, targets].
        weight: [rows].

    Returns:
        The columns' gains and the jumps. They depend on no random state.
    """
    sample_rows = np.clip(SAMPLE_CELLS // matrix.shape[1], MIN_SAMPLE_ROWS, MAX_SAMPLE_ROWS)
    candidates = np.flatnonzero(counts_for_cart(weight))
    sample = candidates[:: ceil(len(candidates) / sample_rows)]
    matrix = matrix[sample]
    targets = targets[sample]
    weight = weight[sample] / weight[sample].mean()
    distinct_values, ranks = _rank_columns(matrix)

    residual = targets - np.average(targets, 0, weight)
    gain = np.zeros(matrix.shape[1])
    jumps: dict[tuple[int, int], Jump] = {}
    for index in range(NUM_TREES):
        cart = DecisionTreeRegressor(
            max_leaf_nodes=LEAVES_PER_TREE,
            min_samples_leaf=MIN_LEAF_ROWS,
            max_features=1.0 if index == 0 else COLUMN_FRACTION,
            random_state=index,
        )
        cart.fit(ranks, residual, weight)
        for split in _splits(cart.tree_, ranks):
            gain[split.column] += split.gain
            if split.is_jump:
                low, high = distinct_values[split.column][_plausible_ranks(split, residual, weight)]
                is_sharp = _is_sharp(split, residual, targets)
                jump = Jump(is_sharp, split.gain, split.column, float(low), float(high))
                key = (split.column, int(split.threshold))
                jumps[key] = _merged(jumps[key], jump) if key in jumps else jump
        residual = residual - LEARNING_RATE * cart.predict(ranks).reshape(residual.shape)
    return Screening(gain, sorted(jumps.values(), reverse=True))


def _rank_columns(matrix: ndarray) -> tuple[list[ndarray], ndarray]:
    """Returns each column's distinct values, and the matrix with ranks among them for values.

    Scikit-learn's trees work in float32, which holds any rank but not any value.
    """
    distinct_values = []
    ranks = np.empty(matrix.shape, np.float32, order="F")
    for column, values in enumerate(matrix.T):
        distinct, rank = np.unique(values, return_inverse=True)
        distinct_values.append(distinct)
        ranks[:, column] = np.where(np.isnan(values), np.nan, rank)
    return distinct_values, ranks


def _splits(tree: Any, ranks: ndarray) -> Iterator[_Split]:
    """Yields the splits of a scikit-learn `tree_`, in which parents precede their children."""
    squared_error = tree.weighted_n_node_samples * tree.impurity
    rows_of_node = {0: np.arange(len(ranks))}
    for node in np.flatnonzero(tree.children_left >= 0).tolist():
        column = int(tree.feature[node])
        threshold = tree.threshold[node]
        left = tree.children_left[node]
        right = tree.children_right[node]

        rows = rows_of_node[node]
        values = ranks[rows, column]
        missing_goes_left = bool(tree.missing_go_to_left[node])
        goes_left = np.where(np.isnan(values), missing_goes_left, values <= threshold)
        rows_of_node[left] = rows[goes_left]
        rows_of_node[right] = rows[~goes_left]

        error_after = squared_error[left] + squared_error[right]
        yield _Split(
            column=column,
            threshold=threshold,
            rows=rows,
            ranks=values,
            goes_left=goes_left,
            gain=max(0.0, squared_error[node] - squared_error[left] - squared_error[right]),
            variance_before=tree.impurity[node],
            variance_after=error_after / tree.weighted_n_node_samples[node],
        )


def _merged(first: Jump, again: Jump) -> Jump:
    """Combines two findings of one threshold. The first one's range stands."""
    return first._replace(is_sharp=first.is_sharp or again.is_sharp, gain=first.gain + again.gain)


def _plausible_ranks(split: _Split, residual: ndarray, weight: ndarray) -> ndarray:
    """The two ranks between which the split's rows leave its threshold uncertain.

    Even without noise, it could be anywhere between two neighbouring rows.
    """
    residual = residual[split.rows]
    weight = weight[split.rows]
    # Missing values are sorted to the end of the side that they go to.
    missing_rank = np.where(split.goes_left, -1, np.inf)
    order = np.where(np.isnan(split.ranks), missing_rank, split.ranks).argsort(stable=True)
    ranks = split.ranks[order]
    centred = residual[order] - np.average(residual, 0, weight)
    weight = weight[order]

    # Compute the gain of a cut after each position where the rank rises.
    cuts = np.flatnonzero(np.diff(ranks) > 0)
    sum_below = (weight[:, None] * centred).cumsum(0)[cuts]
    weight_below = weight.cumsum()[cuts]
    weight_above = weight[::-1].cumsum()[::-1][cuts + 1]
    gain = (sum_below**2).mean(1) * (1 / weight_below + 1 / weight_above)

    chosen = cuts.searchsorted(np.count_nonzero(split.goes_left) - 1)
    tolerance = PLAUSIBLE_DIFFERENCE * max(split.variance_after, 0)
    plausible = cuts[abs(gain - gain[chosen]) <= tolerance]
    return ranks[[plausible[0], plausible[-1] + 1]].astype(int)


def _is_sharp(split: _Split, residual: ndarray, targets: ndarray) -> bool:
    """Whether the rows next to the threshold differ nearly as much as its two whole sides do."""
    distance = split.ranks - split.threshold
    # NaN sorts last, so this leaves out the missing values.
    order = distance.argsort(stable=True)[: np.count_nonzero(~np.isnan(distance))]
    below, above = np.split(split.rows[order], [np.count_nonzero(distance <= 0)])
    num_near = min(len(below), len(above), max(MIN_LEAF_ROWS, len(order) // 8))
    just_below = below[-num_near:]
    just_above = above[:num_near]

    whole_step = residual[below].mean(0) - residual[above].mean(0)
    near_step = residual[just_below].mean(0) - residual[just_above].mean(0)
    target_step = targets[just_below].mean(0) - targets[just_above].mean(0)

    is_concentrated = near_step @ near_step > whole_step @ whole_step / 2
    # An earlier tree's split on a slope leaves a step in the residual that the targets do not have.
    is_in_targets = 2 * near_step @ target_step > near_step @ near_step
    statistic = np.mean(near_step**2) * num_near / 2
    is_significant = statistic > SHARP_SIGNIFICANCE * split.variance_after
    return bool(is_concentrated and is_in_targets and is_significant)
