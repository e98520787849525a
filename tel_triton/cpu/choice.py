"""The choice between the sparse, dense and wide algorithms, by an estimate of each one's time.

The backend "cpu" always takes the sparse algorithm, "cpu_dense" never does, and "auto" takes the
faster. Between dense and wide, the shape alone decides.

The costs are fitted to an AMD EPYC (Zen 3). The kernel suite's map shows how well they choose.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from ..problem import Shape
from ..routing import Routing
from . import dense, wide
from .arrays import ZERO, Packed, unpack_operands
from .codegen.memory import CACHE_LINE_BYTES, as_float
from .groups import MIN_LINES_WITH_EXTRAS
from .jit import kernel, summing_kernel

SPARSE = 0
DENSE = 1
WIDE = 2

# The fixed cost of the wide algorithm's PyTorch operators.
WIDE_SETUP_NANOSECONDS = 2e5

# The cost of adding rows group by group, relative to one by one. This is from a Zen 5.
GROUPED_COST = 0.6

# The number of paths that the probe follows.
PROBE_PATHS = 32
# A prime, with which those paths step through the trees.
PROBE_TREE_STEP = 7919
# The probe's random bits come from a multiplicative generator with 32 bits of state.
RANDOM_MULTIPLIER = 48271
RANDOM_BITS = 32
RANDOM_MASK = 2**RANDOM_BITS - 1


class Choice(NamedTuple):
    """An algorithm, and the estimates that size its launches.

    Attributes:
        algorithm: SPARSE, DENSE or WIDE.
        nanoseconds: One thread's time for forward and backward together.
        paths: For SPARSE, the number of leaves reached, over all rows and trees. Otherwise 0.
    """

    algorithm: int
    nanoseconds: int
    paths: int


def choose(name: str, shape: Shape, item_size: int, routing: Routing, packed: Packed) -> Choice:
    """Choose the algorithm for one call.

    Args:
        name: "auto", "cpu" or "cpu_dense".
        shape: The problem's shape.
        item_size: The bytes of one number in the dtype of sums.
        routing: The problem's routing.
        packed: The problem, from `pack_operands`.

    Raises:
        ValueError: If "cpu_dense" is asked for a tree that does not fit the workspace.
    """
    dense_time = math.inf
    is_wide = False
    if name != "cpu" and dense.max_parts(shape, item_size) > 0:
        is_wide = wide.suits(shape, item_size)
        dense_time = _dense_nanoseconds(shape, is_wide)
    elif name == "cpu_dense":
        raise ValueError(
            f"backend 'cpu_dense' has no room for depth {shape.depth} with "
            f"{shape.features} features; use 'auto'"
        )

    if name != "cpu_dense":
        rows, features, outputs, trees, depth = shape
        # The splits and leaves that one row reaches in one tree.
        if routing.reaches_everything:
            splits = leaves = 2**depth
        elif routing.is_probability and not routing.has_gradient:
            # Its factors are 0 and 1, so a row has one path.
            splits = depth
            leaves = 1
        else:
            splits, leaves = probe(packed)
        time_per_split, time_per_leaf = _sparse_nanoseconds(features, outputs, item_size)
        sparse_time = rows * trees * (splits * time_per_split + leaves * time_per_leaf)
        if sparse_time <= dense_time:
            return Choice(SPARSE, int(sparse_time), int(rows * trees * leaves))

    return Choice(WIDE if is_wide else DENSE, int(dense_time), 0)


@lru_cache
def _sparse_nanoseconds(features: int, outputs: int, item_size: int) -> tuple[float, float]:
    """The sparse algorithm's time for each split that a row reaches, and for each leaf."""
    time_per_split = 2.5 + 0.06 * features
    time_per_leaf = 10 + 0.12 * _adding_cost(features, item_size)
    time_per_leaf += 0.2 * _adding_cost(outputs, item_size)
    return time_per_split, time_per_leaf


def _adding_cost(width: int, item_size: int) -> float:
    """The cost of adding a row, in numbers. It is less for rows that `groups` can take."""
    lines, spare_bytes = divmod(width * item_size, CACHE_LINE_BYTES)
    if lines >= MIN_LINES_WITH_EXTRAS and spare_bytes == 0:
        return GROUPED_COST * width
    return width


def _dense_nanoseconds(shape: Shape, is_wide: bool) -> float:
    """The time to visit every node, by the wide algorithm or else by the dense one."""
    rows, features, outputs, trees, depth = shape
    leaves = trees * 2**depth
    if is_wide:
        time_per_leaf = 6 + 0.06 * (features + outputs)
        return WIDE_SETUP_NANOSECONDS + rows * (leaves * time_per_leaf + features)
    time_per_leaf = 2 + 0.08 * (features + outputs)
    return dense.padded_rows(rows) * (leaves * time_per_leaf + 10 * features)


@kernel
def probe(packed: Packed) -> tuple[float, float]:
    """Estimate how much of a tree a row reaches, under a routing with a band.

    This is Knuth's estimate of a tree's size. Follow one path, and at each fractional node take a
    random child and double the number of paths that this one stands for. It runs on one thread.

    Args:
        packed: The problem, from `pack_operands`.

    Returns:
        The mean numbers of splits and of leaves that one row reaches in one tree.
    """
    operands = unpack_operands(packed)
    x = operands.x
    weight = operands.split_weight
    bias = operands.split_bias
    trees, splits, _ = weight.shape

    splits_reached = 0.0
    leaves_reached = 0.0
    random = 1
    for path in range(PROBE_PATHS):
        row = path * len(x) // PROBE_PATHS
        tree = path * PROBE_TREE_STEP % trees
        node = 0
        paths_represented = 1.0
        while node < splits:
            product = _dot(x[row], weight[tree, node])
            logit = product + (as_float(bias[tree, node]) if len(bias) else ZERO)
            random = (random * RANDOM_MULTIPLIER) & RANDOM_MASK
            splits_reached += paths_represented
            if abs(logit) < operands.gamma / 2:
                paths_represented *= 2
                side = random >> (RANDOM_BITS - 1)
            else:
                side = 1 if logit < 0 else 0
            node = 2 * node + 1 + side
        leaves_reached += paths_represented
    return splits_reached / PROBE_PATHS, leaves_reached / PROBE_PATHS


@summing_kernel
def _dot(row: ndarray, weight: ndarray) -> np.floating:
    total = ZERO
    for i in range(len(row)):
        total += row[i] * as_float(weight[i])
    return total
