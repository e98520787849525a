"""The choice of the layer's inputs. Each is a function of one column, so a split can be read back."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from math import inf

import numpy as np
import torch
from numpy import ndarray
from sklearn.tree import DecisionTreeRegressor
from torch import Tensor

from ..interpret.terms import Term
from .sample import Sample
from .table import Column

# RAMPS, FEW_VALUES, CODE_SIGNIFICANCE and LINE_SPREAD were compared on PMLB splits that no benchmark uses.
# The others have no measurement yet.
RAMPS = 4  # eight did better on large tables and worse on small ones
FEW_VALUES = 8  # up to here, a ramp between each pair of values lets integer codes act as categories
MOST_CODES = 64
CODE_SIGNIFICANCE = 3  # noise alone bends under a tenth of the levels this much; half of them must be
WIDE = 128  # columns; a wider table gets no ramps, which would make it five times as large
JUMPS = 32
JUMP_SIGNIFICANCE = 20  # a chi-squared that the best of many useless thresholds seldom reaches
JUMP_ROWS = 20_000
LINE_SPREAD = 0.6  # a whole column's standard deviation where ramps describe it too
FENCE = 5  # ranges of the middle 90%: a value farther out would flatten the rest of its column
LARGEST_INPUT = 1e6  # every split has long saturated there, and no logit overflows


def choose_terms(sample: Sample, columns: Sequence[Column], targets: ndarray, piecewise: bool) -> list[Term]:
    terms: list[Term] = []
    for index, (column, values) in enumerate(zip(columns, sample.matrix.T, strict=True)):
        is_present = ~np.isnan(values)
        if column.categories is not None:
            indicators = [Term(index, "category", code, category=c) for code, c in enumerate(column.categories)]
            terms += indicators[1:] if len(indicators) == 2 else indicators  # one of two says it all
        elif is_present.any():
            has_ramps = piecewise and len(columns) <= WIDE
            terms += _number_terms(index, values[is_present], sample.weight[is_present], has_ramps)
            if piecewise:
                terms += _codes(index, values[is_present], targets[is_present], sample.copies[is_present])
        terms.append(Term(index, "missing"))
    if piecewise:
        terms += _jumps(sample, columns, targets)
    scaled = [term for unscaled in terms if (term := _scaled(unscaled, sample, piecewise))]
    return scaled or [Term(0, "jump", inf)]  # a layer needs an input, though no column may vary


def encode(matrix: ndarray, terms: Sequence[Term], dtype: torch.dtype) -> Tensor:
    inputs = torch.empty(len(terms), len(matrix), dtype=dtype, device="cpu")
    with np.errstate(over="ignore"):
        for row, term in zip(inputs.numpy(), terms, strict=True):
            row[:] = (term.of(matrix[:, term.column]) - term.center) / term.scale
    return inputs.nan_to_num_(0).clamp_(-LARGEST_INPUT, LARGEST_INPUT).T.contiguous()


def moments(values: ndarray, weight: ndarray) -> tuple[ndarray, ndarray]:
    """The weighted mean and standard deviation, at any magnitude. A constant's are itself and zero."""
    low, extent = values.min(0), np.ptp(values, axis=0)
    unit = (values - low) / np.where(extent > 0, extent, 1)
    mean = np.average(unit, 0, weight)
    return low + extent * mean, extent * np.sqrt(np.average((unit - mean) ** 2, 0, weight))


def _number_terms(column: int, values: ndarray, weight: ndarray, has_ramps: bool) -> Iterator[Term]:
    levels = [0.05, 0.95, *np.linspace(0, 1, RAMPS + 1)]
    low, high, *knots = np.quantile(values, levels, method="inverted_cdf", weights=weight).tolist()
    distinct = np.unique(values).tolist()
    low, high = (low - FENCE * (high - low), high + FENCE * (high - low)) if high > low else (-inf, inf)
    yield Term(column, "number", low if distinct[0] < low else -inf, high if distinct[-1] > high else inf)
    if has_ramps and len(distinct) > 2:
        knots = distinct if len(distinct) <= FEW_VALUES else sorted(set(knots))
        if len(knots) == 2:  # most rows share one value
            knots.insert(1, distinct[len(distinct) // 2])
        yield from (Term(column, "number", start, end) for start, end in pairwise(knots))


def _codes(column: int, values: ndarray, targets: ndarray, copies: ndarray) -> list[Term]:
    """An indicator for each value, if the column is whole numbers whose order says nothing of the target."""
    levels, level = np.unique(values, return_inverse=True)
    if not FEW_VALUES < len(levels) <= MOST_CODES or levels[0] < 0 or (levels % 1).any():
        return []
    rows = np.bincount(level, copies)
    means = np.stack([np.bincount(level, copies * target) / rows for target in targets.T], axis=1)
    noise = np.average(((targets - means[level]) ** 2).sum(1), weights=copies)
    # Under a smooth trend, each level lies between its neighbours to within noise.
    bends, expected = (np.diff(means, 2, axis=0) ** 2).sum(1), np.convolve(noise / rows, [1, 4, 1], "valid")
    is_jagged = np.mean(bends > CODE_SIGNIFICANCE * expected) >= 0.5
    return [Term(column, "category", code, category=int(code)) for code in levels.tolist()] * bool(is_jagged)


def _jumps(sample: Sample, columns: Sequence[Column], targets: ndarray) -> list[Term]:
    """The significant thresholds of a greedy tree. Gradient descent is slow to find a sharp one."""
    rows = slice(None, None, -(-len(targets) // JUMP_ROWS))
    levels, ranks = zip(*(np.unique(v, return_inverse=True) for v in sample.matrix[rows].T), strict=True)
    # The tree works in float32, which holds any rank but not any value.
    ranked = np.where(np.isnan(sample.matrix[rows]), np.nan, np.stack(ranks, axis=1))
    weight = sample.weight[rows] * sample.copies[rows].sum() / sample.weight[rows].sum()
    greedy = DecisionTreeRegressor(max_leaf_nodes=JUMPS + 1, min_samples_leaf=5, random_state=0)
    tree = greedy.fit(ranked, targets[rows], weight).tree_
    error, jumps = tree.weighted_n_node_samples * tree.impurity, set()
    for node in np.flatnonzero(tree.children_left >= 0):
        column, rank = int(tree.feature[node]), tree.threshold[node]
        gain = error[node] - error[tree.children_left[node]] - error[tree.children_right[node]]
        values = levels[column][~np.isnan(levels[column])]
        is_fine = columns[column].categories is None and len(values) > FEW_VALUES
        if is_fine and rank < len(values) - 1 and gain > JUMP_SIGNIFICANCE * tree.impurity[node]:
            jumps.add((column, float(values[int(rank)] / 2 + values[int(rank) + 1] / 2)))
    return [Term(column, "jump", threshold) for column, threshold in sorted(jumps)]


def _scaled(term: Term, sample: Sample, piecewise: bool) -> Term | None:
    """The term centred and scaled, or None if it is constant."""
    values = term.of(sample.matrix[:, term.column])
    weight, values = sample.weight[~np.isnan(values)], values[~np.isnan(values)]
    if not len(values) or values.min() == values.max():
        return None
    center, spread = moments(values, weight)
    # Dividing by its standard deviation would let a rare indicator, or a ramp's few rows, outweigh the rest.
    is_ramp = piecewise and term.high < inf and term.low > -inf
    is_binary = ((values == values.min()) | (values == values.max())).all()
    scale = np.ptp(values) / 2 if is_ramp or is_binary else spread / (LINE_SPREAD if piecewise else 1)
    return replace(term, center=float(center), scale=float(scale))
