"""The choice of the layer's inputs. Each is a function of one column, so a split can be read back."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise
from math import inf
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ..interpret.terms import Term
from .effects import FOLDS, effects, unseen_effects
from .sample import Sample
from .screening import Jump, screen
from .table import Column

# RAMPS, FEW_VALUES, CODE_SIGNIFICANCE, LINE_SPREAD and the emphases were compared on splits of PMLB and of
# experiments/synthetic.py that no published figure uses. The others have no measurement yet.
RAMPS = [8] * 16 + [
    4
] * 32  # for the columns of numbers, from the one that matters most; the rest get none
FEW_VALUES = (
    8  # up to here, a ramp between each pair of values lets integer codes act as categories
)
MOST_CODES = 64
CODE_SIGNIFICANCE = (
    3  # noise alone bends under a tenth of the levels this much; half of them must be
)
JUMPS = 40
INDICATORS = {True: 64, False: 256}  # of a column's commonest categories, with ramps and without
FEW_CATEGORIES = {True: 32, False: 256}  # a column of more is also read by its effects
EFFECT_TARGETS = 8
LINE_SPREAD = 0.6  # a whole column's standard deviation where ramps describe it too
LEAST_GAIN = 0.03  # of the leading columns'; a column that acts only with another may show none
JUMP_EMPHASIS = {True: 2.0, False: 0.3}  # by whether it is sharp
FENCE = 10  # interquartile ranges: a value farther out would flatten the rest of its column
FEWEST_WILD = 5  # rows; wild values in fewer get no terms of their own
LARGEST_INPUT = 1e6  # every split has long saturated there, and no logit overflows


class Encoding(NamedTuple):
    terms: list[Term]
    emphasis: ndarray  # [terms]: how fast each term's weights should move
    unseen: dict[
        int, ndarray
    ]  # by term, what training takes in place of an effect: see `unseen_effects`


def choose_terms(
    sample: Sample,
    columns: Sequence[Column],
    observed: dict[str, ndarray],
    piecewise: bool,
    rng: np.random.Generator,
) -> Encoding:
    """`observed` holds the guiding targets by the names of their means, with the one that matters most first."""
    targets = np.column_stack(list(observed.values()))
    if (
        targets.dtype != bool
    ):  # classes stay as they are: standardised, a rare one would outweigh the rest
        mean, spread = moments(targets, sample.weight)
        targets = (targets - mean) / np.where(spread > 0, spread, 1)
    targets = targets.astype(float)
    effect_terms = _effect_terms(sample, columns, observed, piecewise, rng)
    emphases: dict[Term, float] = {}
    relevance, ramps = np.ones(len(columns)), {}
    if piecewise:
        gain, jumps = screen(_ordered(sample, effect_terms), targets, sample.weight)
        if gain.any():
            relevance = np.sqrt(np.minimum(gain * gain.sum() / (gain @ gain) + LEAST_GAIN, 1)) / 2
        numbers = [
            i for i in (-gain).argsort(stable=True).tolist() if columns[i].categories is None
        ]
        ramps = dict(zip(numbers, RAMPS, strict=False))
        is_fine = cache(lambda i: i in numbers and len(np.unique(sample.matrix[:, i])) > FEW_VALUES)
        for jump in [jump for jump in jumps if is_fine(jump.column)][:JUMPS]:
            emphases.setdefault(
                _jump_term(jump, sample.matrix[:, jump.column]), JUMP_EMPHASIS[jump.is_sharp]
            )
    for index, (column, values) in enumerate(zip(columns, sample.matrix.T, strict=True)):
        is_present, terms = ~np.isnan(values), []
        if column.categories is not None:
            terms = _indicators(index, column.categories, values, INDICATORS[piecewise])
        elif is_present.any():
            terms = list(
                _number_terms(
                    index, values[is_present], sample.weight[is_present], ramps.get(index, 0)
                )
            )
            terms += _codes(index, values[is_present], targets[is_present]) if piecewise else []
        # Many ramps of one column should move a split no faster than few.
        own_ramps = [term for term in terms if piecewise and _is_bounded(term)]
        emphases |= dict.fromkeys([*terms, Term(index, "missing")], 1.0)
        emphases |= dict.fromkeys(own_ramps, (2 / max(4, len(own_ramps))) ** 0.5)
    emphases |= dict.fromkeys(effect_terms, 2.0)
    scaled = {term: result for term in emphases if (result := _scaled(term, sample, piecewise))}
    if not scaled:  # a layer needs an input, though no column may vary
        return Encoding([Term(0, "jump", inf)], np.ones(1), {})
    unseen = {
        i: np.nan_to_num((effect_terms[term] - result.center) / result.scale)
        for i, (term, result) in enumerate(scaled.items())
        if term in effect_terms
    }
    return Encoding(
        list(scaled.values()), np.array([emphases[t] * relevance[t.column] for t in scaled]), unseen
    )


def encode(matrix: ndarray, terms: Sequence[Term], dtype: torch.dtype) -> Tensor:
    inputs = torch.empty(len(terms), len(matrix), dtype=dtype, device="cpu")
    with np.errstate(over="ignore"):
        for row, term in zip(inputs.numpy(), terms, strict=True):
            row[:] = (term.of(matrix[:, term.column]) / 2 - term.center / 2) / (
                term.scale / 2
            )  # halves never overflow
    return inputs.nan_to_num_(0).clamp_(-LARGEST_INPUT, LARGEST_INPUT).T.contiguous()


def moments(values: ndarray, weight: ndarray) -> tuple[ndarray, ndarray]:
    """The weighted mean and standard deviation, at any magnitude. A constant's are itself and zero."""
    low, extent = values.min(0), np.ptp(values, axis=0)
    unit = (values - low) / np.where(extent > 0, extent, 1)
    mean = np.average(unit, 0, weight)
    return low + extent * mean, extent * np.sqrt(np.average((unit - mean) ** 2, 0, weight))


def _indicators(
    column: int, categories: Sequence[Hashable], codes: ndarray, most: int
) -> list[Term]:
    rows = np.bincount(codes[codes >= 0].astype(int), minlength=len(categories))
    kept = sorted((-rows).argsort(stable=True)[:most].tolist())[
        len(categories) == 2 :
    ]  # one of two says it all
    return [Term(column, "category", code, category=categories[code]) for code in kept]


def _effect_terms(
    sample: Sample,
    columns: Sequence[Column],
    observed: dict[str, ndarray],
    piecewise: bool,
    rng: np.random.Generator,
) -> dict[Term, ndarray]:
    """The effects of the columns of many categories, each with its values as training must see them."""
    terms = {}
    for index, column in enumerate(columns):
        if (count := len(column.categories or ())) > FEW_CATEGORIES[piecewise]:
            fold = (rng.permutation(sample.block.max() + 1) % FOLDS)[sample.block]
            for name, target in list(observed.items())[:EFFECT_TARGETS]:
                rows = sample.matrix[:, index], target.astype(float), sample.weight, count
                terms[Term(index, "effect", category=name, effects=effects(*rows))] = (
                    unseen_effects(*rows, fold)
                )
    return terms


def _ordered(sample: Sample, effect_terms: dict[Term, ndarray]) -> ndarray:
    """The matrix, with effects in place of codes, whose order would hide a column from the greedy trees."""
    matrix = sample.matrix.copy(order="F") if effect_terms else sample.matrix
    for term, values in reversed(effect_terms.items()):
        matrix[:, term.column] = values
    return matrix


def _jump_term(jump: Jump, values: ndarray) -> Term:
    """A steep ramp where the threshold is in doubt: a step would be sure of the rows there, and often wrong."""
    if ((values > jump.low) & (values < jump.high)).any():
        return Term(jump.column, "number", jump.low, jump.high)
    return Term(jump.column, "jump", jump.low / 2 + jump.high / 2)


def _is_bounded(term: Term) -> bool:
    return term.high < inf and term.low > -inf


def _number_terms(column: int, values: ndarray, weight: ndarray, ramps: int) -> Iterator[Term]:
    distinct, counts = np.unique(values, return_counts=True)
    spans = _spans(distinct, 0, len(distinct))
    main = max(spans, key=lambda span: counts[span].sum())
    spans = [span for span in spans if span == main or counts[span].sum() >= FEWEST_WILD]
    for span in spans:
        low, high = distinct[span][[0, -1]].tolist()
        yield Term(
            column,
            "number",
            low if span.start else -inf,
            high if span.stop < len(distinct) else inf,
        )
    for _, above in pairwise(spans):
        yield Term(column, "jump", float(distinct[above.start - 1] / 2 + distinct[above.start] / 2))
    if ramps and len(knots := distinct[main].tolist()) > 2:
        if len(knots) > FEW_VALUES:
            is_main = (values >= knots[0]) & (values <= knots[-1])
            levels, middle = np.linspace(0, 1, ramps + 1), knots[len(knots) // 2]
            quantiles = np.quantile(
                values[is_main], levels, method="inverted_cdf", weights=weight[is_main]
            )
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
    return [
        span
        for pair in pairwise(edges)
        for span in _spans(distinct, *pair, (cuts_left - 1) * (len(edges) > 2))
    ]


def _codes(column: int, values: ndarray, targets: ndarray) -> list[Term]:
    """An indicator for each value, if the column is whole numbers whose order says nothing of the target."""
    levels, level = np.unique(values, return_inverse=True)
    if not FEW_VALUES < len(levels) <= MOST_CODES or levels[0] < 0 or (levels % 1).any():
        return []
    rows = np.bincount(level)
    means = np.stack([np.bincount(level, target) / rows for target in targets.T], axis=1)
    noise = ((targets - means[level]) ** 2).sum(1).mean()
    # Under a smooth trend, each level lies between its neighbours to within noise.
    bends, expected = (
        (np.diff(means, 2, axis=0) ** 2).sum(1),
        np.convolve(noise / rows, [1, 4, 1], "valid"),
    )
    is_jagged = np.mean(bends > CODE_SIGNIFICANCE * expected) >= 0.5
    return [Term(column, "category", code, category=int(code)) for code in levels.tolist()] * bool(
        is_jagged
    )


def _scaled(term: Term, sample: Sample, piecewise: bool) -> Term | None:
    """The term centred and scaled, or None if it is constant."""
    values = term.of(sample.matrix[:, term.column])
    weight, values = sample.weight[~np.isnan(values)], values[~np.isnan(values)]
    if not len(values) or values.min() == values.max():
        return None
    center, spread = moments(values, weight)
    # Dividing by its standard deviation would let a rare indicator, or a ramp's few rows, outweigh the rest.
    is_ramp = piecewise and _is_bounded(term)
    is_binary = ((values == values.min()) | (values == values.max())).all()
    scale = (
        np.ptp(values) / 2 if is_ramp or is_binary else spread / (LINE_SPREAD if piecewise else 1)
    )
    return replace(term, center=float(center), scale=float(scale))
