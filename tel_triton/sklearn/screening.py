"""A quick look at the table with a few boosted greedy trees: which columns matter, and where the target jumps.

Gradient descent on oblique splits is slow to find a sharp threshold, and quick to fit columns of noise.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray
from sklearn.tree import DecisionTreeRegressor

ROUNDS, LEAVES, RATE = 12, 12, 0.5
FEWEST_ROWS, MOST_ROWS, MOST_CELLS = 2000, 20_000, 500_000  # of the sample that the trees see
SIGNIFICANCE = 20  # a chi-squared that the best of many useless thresholds seldom reaches
SHARPNESS = 15  # the same for the rows next to a threshold
DOUBT = 3  # a threshold whose chi-squared is within this of the best one's could as well be the true one


class Jump(NamedTuple):
    is_sharp: (
        bool  # whether the target changes at the threshold itself, and not along a slope through it
    )
    gain: float
    column: int
    low: float  # the threshold lies somewhere between these two values of the column
    high: float


class Screening(NamedTuple):
    gain: ndarray  # [columns]: the squared error that each removed
    jumps: list[Jump]  # the best first


def screen(matrix: ndarray, targets: ndarray, weight: ndarray) -> Screening:
    rows = slice(
        None,
        None,
        -(-len(matrix) // np.clip(MOST_CELLS // matrix.shape[1], FEWEST_ROWS, MOST_ROWS)),
    )
    matrix, targets, weight = matrix[rows], targets[rows], weight[rows] / weight[rows].mean()
    levels, ranks = zip(
        *(np.unique(values, return_inverse=True) for values in matrix.T), strict=True
    )
    # A tree works in float32, which holds any rank but not any value.
    ranked = np.where(np.isnan(matrix), np.nan, np.stack(ranks, axis=1)).astype(
        np.float32, order="F"
    )
    residual, total = targets - np.average(targets, 0, weight), np.zeros(matrix.shape[1])
    jumps: dict[tuple[int, int], Jump] = {}
    for seed in range(ROUNDS):
        greedy = DecisionTreeRegressor(
            max_leaf_nodes=LEAVES,
            min_samples_leaf=5,
            max_features=0.5 if seed else 1.0,
            random_state=seed,
        )
        tree, members = greedy.fit(ranked, residual, weight).tree_, {0: np.arange(len(ranked))}
        error = tree.weighted_n_node_samples * tree.impurity
        for node in np.flatnonzero(tree.children_left >= 0).tolist():
            column, rank, own = int(tree.feature[node]), tree.threshold[node], members[node]
            left, right, values = (
                tree.children_left[node],
                tree.children_right[node],
                ranked[own, column],
            )
            goes_left = np.where(
                np.isnan(values), tree.missing_go_to_left[node], values <= rank
            ).astype(bool)
            members[left], members[right] = own[goes_left], own[~goes_left]
            gain = max(0.0, error[node] - error[left] - error[right])
            total[column] += gain
            if gain > SIGNIFICANCE * tree.impurity[node] and np.nanmin(values) <= rank < np.nanmax(
                values
            ):
                noise = (error[left] + error[right]) / tree.weighted_n_node_samples[node]
                is_sharp = _is_sharp(values - rank, residual[own], targets[own], noise)
                ends = levels[column][
                    _doubt(values, goes_left, residual[own], weight[own], noise)
                ].tolist()
                first = jumps.get((column, int(rank)), Jump(False, 0, column, *ends))
                jumps[column, int(rank)] = first._replace(
                    is_sharp=first.is_sharp or is_sharp, gain=first.gain + gain
                )
        residual = residual - RATE * greedy.predict(ranked).reshape(residual.shape)
    return Screening(total, sorted(jumps.values(), reverse=True))


def _doubt(
    ranks: ndarray, goes_left: ndarray, residual: ndarray, weight: ndarray, noise: float
) -> ndarray:
    """The ranks between which these rows leave a split's threshold open. Even without noise, two rows leave a gap."""
    order = np.where(np.isnan(ranks), np.where(goes_left, -1, np.inf), ranks).argsort(stable=True)
    ranks, weight, residual = (
        ranks[order],
        weight[order],
        residual[order] - np.average(residual, 0, weight),
    )
    cuts = np.flatnonzero(np.diff(ranks) > 0)
    sums, below, above = (
        (weight[:, None] * residual).cumsum(0),
        weight.cumsum(),
        weight[::-1].cumsum()[::-1],
    )
    gain = (sums[cuts] ** 2).mean(1) * (1 / below[cuts] + 1 / above[cuts + 1])
    best = cuts.searchsorted(np.count_nonzero(goes_left) - 1)
    likely = cuts[abs(gain - gain[best]) <= DOUBT * max(noise, 0)]
    return ranks[[likely[0], likely[-1] + 1]].astype(int)


def _is_sharp(distance: ndarray, residual: ndarray, targets: ndarray, noise: float) -> bool:
    """Whether the rows next to a threshold differ nearly as much as its two sides do."""
    order = distance.argsort(stable=True)[: np.count_nonzero(~np.isnan(distance))]
    below, above = np.split(order, [np.count_nonzero(distance <= 0)])
    count = min(len(below), len(above), max(5, len(order) // 8))
    near, raw = (
        values[below[-count:]].mean(0) - values[above[:count]].mean(0)
        for values in (residual, targets)
    )
    far = residual[below].mean(0) - residual[above].mean(0)
    # An earlier tree's step on a slope leaves one in the residual, which the targets themselves do not show.
    return bool(
        2 * near @ raw > near @ near > far @ far / 2
        and np.mean(near**2) * count / 2 > SHARPNESS * noise
    )
