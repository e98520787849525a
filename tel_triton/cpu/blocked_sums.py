"""Long sums for the walk, at any size of tree.

Added one by one in float32, four million rows left a weight's gradient wrong by 1e-3. So the first time that a node
is met in a slab of rows, its sum so far is set aside, and the slab's own sum starts from zero. When the slab ends,
or the stash is full, all is added back. The cost follows the nodes reached, where a second copy of the gradients
would cost the whole tree's size for each slab.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from .arrays import ZERO, GradientArrays, Packed
from .jit import kernel

SUM_CHUNK_ROWS = (
    2**11
)  # a slab can run over by a list; 8,192 equal terms, added one by one, can be wrong by 1e-4
MOST_SLOTS = 2**14
LEAF_WEIGHT = 1  # its place among `_tables`


class Stash(NamedTuple):
    """Each array is [parts, the three gradients above, ...]. A place is a row of a gradient, across its trees."""

    rows: ndarray  # [parts] alone: how many this slab has had
    used: ndarray  # the number of slots
    places: ndarray  # [slots]: whose sum each slot holds
    sums: ndarray  # [slots, width]
    seen: ndarray  # [slots]: 1 + the latest place set aside, by its low bits; one that is forgotten takes a new slot


def allocate(parts: int, width: int, dtype: type, room: int) -> Packed:
    """A `Stash` as a plain tuple, which Numba takes in far less time."""
    slots = min(
        MOST_SLOTS,
        1 << max(0, (room // (3 * parts * width * np.dtype(dtype).itemsize)).bit_length() - 1),
    )
    used, places, seen = (
        np.zeros((parts, 3, *shape), np.intp) for shape in ((), (slots,), (slots,))
    )
    return np.zeros(parts, np.intp), used, places, np.empty((parts, 3, slots, width), dtype), seen


@kernel
def set_aside(
    packed: Packed | None,
    part: int,
    gradients: GradientArrays,
    tree: int,
    rows: int,
    splits: ndarray,
    leaves: ndarray,
) -> None:
    """Get ready for some rows to add to these nodes. With no stash, Numba compiles none of this file."""
    if packed is None:
        return
    stash = Stash(*packed)
    if stash.rows[part] >= SUM_CHUNK_ROWS:
        add_back(packed, part, gradients)
    stash.rows[part] += rows
    for which, gradient in enumerate(_tables(gradients)):
        nodes, seen = leaves if which == LEAF_WEIGHT else splits, stash.seen[part, which]
        for i in range(len(nodes) if len(gradient) else 0):
            place = tree * gradient.shape[1] + np.intp(nodes[i])
            if seen[place & (len(seen) - 1)] != place + 1:
                if stash.used[part, which] == len(seen):
                    _add_back(stash, part, which, gradient)
                slot, total = stash.used[part, which], gradient[tree, nodes[i]]
                for column in range(len(total)):
                    stash.sums[part, which, slot, column], total[column] = total[column], ZERO
                stash.places[part, which, slot], seen[place & (len(seen) - 1)] = place, place + 1
                stash.used[part, which] = slot + 1


@kernel
def add_back(packed: Packed | None, part: int, gradients: GradientArrays) -> None:
    if packed is not None:
        stash = Stash(*packed)
        stash.rows[part] = 0
        for which, gradient in enumerate(_tables(gradients)):
            _add_back(stash, part, which, gradient)


@kernel
def _add_back(stash: Stash, part: int, which: int, gradient: ndarray) -> None:
    for slot in range(
        stash.used[part, which] - 1, -1, -1
    ):  # a place's first slot has its largest sum, so it is last
        place = stash.places[part, which, slot]
        total = gradient[divmod(place, gradient.shape[1])]
        for column in range(len(total)):
            total[column] += stash.sums[part, which, slot, column]
        stash.seen[part, which, place & (stash.seen.shape[2] - 1)] = 0
    stash.used[part, which] = 0


@kernel
def _tables(gradients: GradientArrays) -> tuple[ndarray, ndarray, ndarray]:
    bias = gradients.split_bias
    return gradients.split_weight, gradients.leaf_weight, bias.reshape(len(bias), bias.shape[1], 1)
