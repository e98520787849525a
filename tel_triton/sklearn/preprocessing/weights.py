"""Keeping rows' weights within what training can work with. Ordinary weights are left unchanged."""

import numpy as np
from numpy import ndarray

# Weights are rescaled if the largest is above this or below its inverse. Then the sums, products
# and squares of weights all stay finite.
MAX_WEIGHT = 1e50
# Lighter rows, relative to the heaviest, are raised to this. It bounds a target's distance from the
# weighted mean, in weighted standard deviations, so that its square is finite in float32.
MIN_RELATIVE_WEIGHT = 1e-24
# Scikit-learn's trees find a node's weight by subtraction, and rounding would lose a lighter row.
MIN_RELATIVE_CART_WEIGHT = 1e-8

# No point of the input space keeps more than this share of the weight, or in a small table, more
# than this many times the mean.
MAX_SHARE = 0.1
MAX_TIMES_MEAN = 20


def rescale(weight: ndarray) -> ndarray:
    """Returns weights in the same ratios, whose sums can neither overflow nor underflow."""
    largest = weight.max()
    is_in_range = largest == 0 or 1 / MAX_WEIGHT <= largest <= MAX_WEIGHT
    return weight if is_in_range else weight / largest


def limit_weights(weight: ndarray, input_id: ndarray) -> ndarray:
    """Keeps a few heavy rows from filling every batch, which would leave the others unlearnt.

    All rows with equal inputs are scaled by one factor. So their weighted mean target, which is the
    best prediction for them, does not change.

    Args:
        weight: [rows], all positive.
        input_id: [rows], integers from 0 that are equal where the rows' inputs are.

    Returns:
        [rows], all positive.
    """
    totals = np.bincount(input_id, weight)
    limit = _limit_for_share(totals, max(MAX_SHARE, MAX_TIMES_MEAN / len(totals)))
    total_of_row = totals[input_id]
    weight = rescale(np.where(total_of_row > limit, weight / total_of_row * limit, weight))
    return np.maximum(weight, MIN_RELATIVE_WEIGHT * weight.max())


def counts_for_cart(weight: ndarray) -> ndarray:
    """Returns whether each row is heavy enough to be given to one of scikit-learn's trees."""
    return weight >= MIN_RELATIVE_CART_WEIGHT * weight.max()


def _limit_for_share(totals: ndarray, share: float) -> float:
    """The limit that is this share of the sum of the totals, once they are clipped to it."""
    heaviest_first = np.sort(totals)[::-1]
    num_clipped = 0
    while True:
        unclipped = heaviest_first[num_clipped:]
        limit = unclipped.sum() / (1 / share - num_clipped)
        if unclipped[0] <= limit:
            return limit
        num_clipped += 1
