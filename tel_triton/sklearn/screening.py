"""A quick look at the table with a few boosted greedy trees: which columns matter, and where the target jumps.

Gradient descent on oblique splits is slow to find a sharp threshold, and quick to fit columns of noise.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy import ndarray
from sklearn.tree import DecisionTreeRegressor

ROUNDS, LEAVES, RATE = 12, 12, 0.5
FEWEST_ROWS, MOST_ROWS, MOST_CELLS = 2000, 20_000, 500_000  # of the sample that the trees see
SIGNIFICANCE = 20  # a chi-squared that the best of many useless thresholds seldom reaches
SHARPNESS = 15  # the same for the rows next to a threshold


class Jump(NamedTuple):
    is_sharp: bool  # whether the target changes at the threshold itself, and not along a slope through it
    gain: float
    column: int
    threshold: float


class Screening(NamedTuple):
    gain: ndarray  # [columns]: the squared error that each removed
    jumps: list[Jump]  # the best first


def screen(matrix: ndarray, targets: ndarray, weight: ndarray) -> Screening:
    rows = slice(None, None, -(-len(matrix) // np.clip(MOST_CELLS // matrix.shape[1], FEWEST_ROWS, MOST_ROWS)))
    matrix, targets, weight = matrix[rows], targets[rows], weight[rows] / weight[rows].mean()
    levels, ranks = zip(*(np.unique(values, return_inverse=True) for values in matrix.T), strict=True)
    # A tree works in float32, which holds any rank but not any value.
    ranked = np.where(np.isnan(matrix), np.nan, np.stack(ranks, axis=1)).astype(np.float32, order="F")
    residual, total = targets - np.average(targets, 0, weight), np.zeros(matrix.shape[1])
    gains: dict[tuple[int, float], float] = defaultdict(float)
    sharp = set()
    for seed in range(ROUNDS):
        greedy = DecisionTreeRegressor(
            max_leaf_nodes=LEAVES, min_samples_leaf=5, max_features=0.5 if seed else 1.0, random_state=seed
        )
        tree, members = greedy.fit(ranked, residual, weight).tree_, {0: np.arange(len(ranked))}
        error = tree.weighted_n_node_samples * tree.impurity
        for node in np.flatnonzero(tree.children_left >= 0).tolist():
            column, rank, own = int(tree.feature[node]), tree.threshold[node], members[node]
            left, right, values = tree.children_left[node], tree.children_right[node], ranked[own, column]
            goes_left = np.where(np.isnan(values), tree.missing_go_to_left[node], values <= rank).astype(bool)
            members[left], members[right] = own[goes_left], own[~goes_left]
            gain = max(0.0, error[node] - error[left] - error[right])
            total[column] += gain
            if gain > SIGNIFICANCE * tree.impurity[node] and np.nanmin(values) <= rank < np.nanmax(values):
                jump = column, float(levels[column][int(rank)] / 2 + levels[column][int(rank) + 1] / 2)
                gains[jump] += gain
                noise = (error[left] + error[right]) / tree.weighted_n_node_samples[node]
                if _is_sharp(values - rank, residual[own], targets[own], noise):
                    sharp.add(jump)
        residual = residual - RATE * greedy.predict(ranked).reshape(residual.shape)
    return Screening(total, sorted((Jump(jump in sharp, gain, *jump) for jump, gain in gains.items()), reverse=True))


def _is_sharp(distance: ndarray, residual: ndarray, targets: ndarray, noise: float) -> bool:
    """Whether the rows next to a threshold differ nearly as much as its two sides do."""
    order = distance.argsort(stable=True)[: np.count_nonzero(~np.isnan(distance))]
    below, above = np.split(order, [np.count_nonzero(distance <= 0)])
    count = min(len(below), len(above), max(5, len(order) // 8))
    near, raw = (values[below[-count:]].mean(0) - values[above[:count]].mean(0) for values in (residual, targets))
    far = residual[below].mean(0) - residual[above].mean(0)
    # An earlier tree's step on a slope leaves one in the residual, which the targets themselves do not show.
    return bool(2 * near @ raw > near @ near > far @ far / 2 and np.mean(near**2) * count / 2 > SHARPNESS * noise)
