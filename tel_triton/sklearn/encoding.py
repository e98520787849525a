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
GUIDING_TARGETS = 16  # of many classes, only the commonest guide the choice of terms
LINE_SPREAD = 0.6  # a whole column's standard deviation where ramps describe it too
FENCE = 10  # interquartile ranges: a value farther out would flatten the rest of its column
FEWEST_WILD = 5  # rows; wild values in fewer get no terms of their own
LARGEST_INPUT = 1e6  # every split has long saturated there, and no logit overflows


def choose_terms(sample: Sample, columns: Sequence[Column], targets: ndarray, piecewise: bool) -> list[Term]:
    terms: list[Term] = []
    if targets.shape[1] > GUIDING_TARGETS:
        targets = targets[:, np.abs(targets.sum(0)).argsort(stable=True)[-GUIDING_TARGETS:]]
    targets = targets.astype(float)
    for index, (column, values) in enumerate(zip(columns, sample.matrix.T, strict=True)):
        is_present = ~np.isnan(values)
        if column.categories is not None:
            indicators = [Term(index, "category", code, category=c) for code, c in enumerate(column.categories)]
            terms += indicators[1:] if len(indicators) == 2 else indicators  # one of two says it all
        elif is_present.any():
            has_ramps = piecewise and len(columns) <= WIDE
            terms += _number_terms(index, values[is_present], sample.weight[is_present], has_ramps)
            if piecewise:
                terms += _codes(index, values[is_present], targets[is_present])
        terms.append(Term(index, "missing"))
    if piecewise:
        terms += _jumps(sample, columns, targets)
    scaled = [term for unscaled in dict.fromkeys(terms) if (term := _scaled(unscaled, sample, piecewise))]
    return scaled or [Term(0, "jump", inf)]  # a layer needs an input, though no column may vary


def encode(matrix: ndarray, terms: Sequence[Term], dtype: torch.dtype) -> Tensor:
    inputs = torch.empty(len(terms), len(matrix), dtype=dtype, device="cpu")
    with np.errstate(over="ignore"):
        for row, term in zip(inputs.numpy(), terms, strict=True):
            row[:] = (term.of(matrix[:, term.column]) / 2 - term.center / 2) / (term.scale / 2)  # halves never overflow
    return inputs.nan_to_num_(0).clamp_(-LARGEST_INPUT, LARGEST_INPUT).T.contiguous()


def moments(values: ndarray, weight: ndarray) -> tuple[ndarray, ndarray]:
    """The weighted mean and standard deviation, at any magnitude. A constant's are itself and zero."""
    low, extent = values.min(0), np.ptp(values, axis=0)
    unit = (values - low) / np.where(extent > 0, extent, 1)
    mean = np.average(unit, 0, weight)
    return low + extent * mean, extent * np.sqrt(np.average((unit - mean) ** 2, 0, weight))


def _number_terms(column: int, values: ndarray, weight: ndarray, has_ramps: bool) -> Iterator[Term]:
    distinct, counts = np.unique(values, return_counts=True)
    spans = _spans(distinct, 0, len(distinct))
    main = max(spans, key=lambda span: counts[span].sum())
    spans = [span for span in spans if span == main or counts[span].sum() >= FEWEST_WILD]
    for span in spans:
        low, high = distinct[span][[0, -1]].tolist()
        yield Term(column, "number", low if span.start else -inf, high if span.stop < len(distinct) else inf)
    for _, above in pairwise(spans):
        yield Term(column, "jump", float(distinct[above.start - 1] / 2 + distinct[above.start] / 2))
    if has_ramps and len(knots := distinct[main].tolist()) > 2:
        if len(knots) > FEW_VALUES:
            is_main = (values >= knots[0]) & (values <= knots[-1])
            levels, middle = np.linspace(0, 1, RAMPS + 1), knots[len(knots) // 2]
            quantiles = np.quantile(values[is_main], levels, method="inverted_cdf", weights=weight[is_main])
            knots = sorted(set(quantiles.tolist()))
            if len(knots) == 2:  # most rows share one value
                knots.insert(1, middle)
        yield from (Term(column, "number", start, end) for start, end in pairwise(knots))


def _spans(distinct: ndarray, start: int, stop: int, cuts_left: int = 3) -> list[slice]:
    """Cut the sorted values into spans of one scale each, so that a code such as -9999 flattens nothing.

    Each value counts once, since such a code may fill most of the rows.
    """
    values = distinct[start:stop] / 2  # whose differences cannot overflow
    if len(values) < 3 or not cuts_left:
        return [slice(start, stop)]
    low, high = values[[len(values) // 4, -1 - len(values) // 4]].tolist()
    cuts = values.searchsorted([low - FENCE * (high - low), high + FENCE * (high - low)]).tolist()
    widest = int(np.diff(values).argmax()) + 1
    extents = [np.ptp(side) for side in np.split(values, [widest])]
    # Two lone values are far apart at any distance, so the narrower side counts only if it holds many.
    narrowest = min(extents) if FEW_VALUES < widest < len(values) - FEW_VALUES else sum(extents)
    if values[widest] - values[widest - 1] > FENCE * narrowest:
        cuts = [widest]
    edges = sorted({start, stop, *(start + cut for cut in cuts)})
    return [span for pair in pairwise(edges) for span in _spans(distinct, *pair, (cuts_left - 1) * (len(edges) > 2))]


def _codes(column: int, values: ndarray, targets: ndarray) -> list[Term]:
    """An indicator for each value, if the column is whole numbers whose order says nothing of the target."""
    levels, level = np.unique(values, return_inverse=True)
    if not FEW_VALUES < len(levels) <= MOST_CODES or levels[0] < 0 or (levels % 1).any():
        return []
    rows = np.bincount(level)
    means = np.stack([np.bincount(level, target) / rows for target in targets.T], axis=1)
    noise = ((targets - means[level]) ** 2).sum(1).mean()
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
    weight = sample.weight[rows] / sample.weight[rows].mean()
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
