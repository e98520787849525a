"""Choosing the validation rows of each member of the ensemble. `objective.py` defines a member."""

import numpy as np
from numpy import ndarray
from scipy.sparse import csr_array

# A smaller table gets no validation rows, since their loss would be noise.
MIN_ROWS = 20
# More validation rows would stop the training no better, and are of more use in it.
MAX_VALIDATION_ROWS = 4096
# A member fits at least half of the table's weight.
MAX_HELD_OUT_SHARE = 0.5
# The most of one class that a member holds out. The second applies if the first leaves too few
# validation rows, and only keeps some of each class.
MAX_HELD_OUT_CLASS_SHARES = (0.75, 1 - 1e-9)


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


def hold_out_groups(
    group: ndarray,
    stratum: ndarray,
    weight: ndarray,
    num_members: int,
    fraction: float,
    rng: np.random.Generator,
) -> ndarray:
    """As `hold_out`, for the user's groups, which may be of any sizes.

    `hold_out` counts groups, so a fold may have nearly all of the table or of a class, or next to
    none of it. This corrects such folds.

    Args:
        group, stratum, num_members, fraction, rng: as in `hold_out`.
        weight: [rows].

    Returns:
        [rows, members], as in `hold_out`.
    """
    drawn = hold_out(group, stratum, num_members, fraction, rng)
    num_rows = len(group)
    if num_rows < MIN_ROWS or not fraction:
        return drawn

    # Beside one large group, the others are so few that several members would draw each.
    if np.bincount(group, weight).max() > MAX_HELD_OUT_SHARE * weight.sum():
        drawn &= drawn.cumsum(1) == 1

    # Half of an even fold is enough to stop the training.
    enough_weight = weight.sum() * min(fraction, MAX_VALIDATION_ROWS / num_rows) / 2
    for max_class_share in MAX_HELD_OUT_CLASS_SHARES:
        folds = _Folds(drawn, group, stratum, weight, max_class_share)
        for member in range(num_members):
            folds.shrink(member)
        folds.grow_first(enough_weight, rng)
        if folds.held_out_weight() >= enough_weight:
            break
    return folds.is_held_out[group]


class _Folds:
    """Folds that give up and take on whole groups, to stay within the limits on their shares.

    Attributes:
        is_held_out: [groups, members].
        weight: [groups, strata].
    """

    def __init__(
        self,
        drawn: ndarray,
        group: ndarray,
        stratum: ndarray,
        weight: ndarray,
        max_class_share: float,
    ) -> None:
        self.is_held_out = np.zeros((group.max() + 1, drawn.shape[1]), bool)
        self.is_held_out[group] = drawn
        self.weight = csr_array((weight, (group, stratum)))
        self.group_weight = self.weight.sum(1)
        self.max_weight = MAX_HELD_OUT_SHARE * self.group_weight.sum()
        self.max_class_weight = max_class_share * self.weight.sum(0)

    def shrink(self, member: int) -> None:
        """Removes the groups that add most to a fold's excess, until it has none."""
        fold = self.is_held_out[:, member]
        while (strata := self._over_limit(fold @ self.weight)).any():
            fold[np.where(fold, self.weight @ strata, 0).argmax()] = False

    def held_out_weight(self) -> float:
        """Returns the weight of the groups that are in any fold."""
        return self.group_weight[self.is_held_out.any(1)].sum()

    def grow_first(self, goal: float, rng: np.random.Generator) -> None:
        """Adds groups to the first fold, where it has room, until the folds hold this weight."""
        missing = goal - self.held_out_weight()
        if missing <= 0:
            return
        class_weight = self.is_held_out[:, 0] @ self.weight
        for group in rng.permutation(np.flatnonzero(~self.is_held_out.any(1))):
            with_group = class_weight + self.weight[[group]].toarray()[0]
            if self._over_limit(with_group).any():
                continue
            self.is_held_out[group, 0] = True
            class_weight = with_group
            missing -= self.group_weight[group]
            if missing <= 0:
                return

    def _over_limit(self, class_weight: ndarray) -> ndarray:
        """[strata]: those that a fold has too much of. That is all, if it is too heavy in sum."""
        return (class_weight > self.max_class_weight) | (class_weight.sum() > self.max_weight)


def _spread_evenly(stratum: ndarray, sizes: ndarray, rng: np.random.Generator) -> ndarray:
    """Positions in [0, 1) that are evenly spaced within each stratum, from a random offset."""
    shuffled = np.lexsort([rng.random(len(stratum)), stratum])
    stratum_starts = sizes.cumsum() - sizes
    rank_in_stratum = np.empty(len(stratum))
    rank_in_stratum[shuffled] = np.arange(len(stratum)) - np.repeat(stratum_starts, sizes)
    offsets = rng.random(len(sizes))
    return (rank_in_stratum + offsets[stratum]) / sizes[stratum]
