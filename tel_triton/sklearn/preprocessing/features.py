"""Choosing the encoded features. Each is a function of one column, so a split can be read back.

The linear encoding has each number as it is, indicators and target encodings for categories, and
an indicator for missing values. The piecewise encoding adds, for numbers, ramps between quantiles,
jumps at the thresholds that screening finds, and indicators for integer codes.

Each feature also gets a *step scale*: a factor on the optimiser's steps for its weights.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cache
from math import inf
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from ...interpret.terms import Term
from .columns import Column
from .dataset import Dataset
from .encoding import mean_and_std, standardise
from .numeric_features import FEW_VALUES, code_indicators, midpoint, number_features
from .screening import Jump, screen
from .target_encoding import assign_folds, out_of_fold_means, target_means

# RAMPS_BY_RANK, PIECEWISE_NUMBER_STD and the step scales were compared on splits of PMLB and of
# experiments/synthetic.py that no published figure uses. The others have not been measured.

# The ramps for each numeric column, from the one that matters most. Later columns get none.
RAMPS_BY_RANK = [8] * 16 + [4] * 32
MAX_JUMPS = 40
# The most targets, or classes, that guide the choice of features, and that are target-encoded.
MAX_GUIDING_TARGETS = 16
MAX_ENCODED_TARGETS = 8
# The standard deviation of an unclipped number in the piecewise encoding, where it has ramps too.
PIECEWISE_NUMBER_STD = 0.6

SHARP_JUMP_STEP_SCALE = 2.0
GRADUAL_JUMP_STEP_SCALE = 0.3
TARGET_ENCODING_STEP_SCALE = 2.0
# Added to every column's relative gain, since one that acts only with another may show none.
MIN_RELATIVE_GAIN = 0.03


class _CategoryLimits(NamedTuple):
    indicators: int  # this many of a column's commonest categories get an indicator
    without_target_encoding: int  # a column of more categories is target-encoded too


LINEAR_LIMITS = _CategoryLimits(indicators=256, without_target_encoding=256)
PIECEWISE_LIMITS = _CategoryLimits(indicators=64, without_target_encoding=32)


class Encoding(NamedTuple):
    """The chosen features, and what training needs to know about them.

    Attributes:
        features: one for each of the layer's inputs.
        step_scale: [features].
        out_of_fold: by the index of each target encoding, the values [rows] that training uses in
            place of its own. See `target_encoding.out_of_fold_means`.
    """

    features: list[Term]
    step_scale: ndarray
    out_of_fold: dict[int, ndarray]


class _Screened(NamedTuple):
    """What screening adds to the choice of features."""

    column_step_scale: ndarray  # [columns]
    num_ramps: dict[int, int]  # by column
    jumps: dict[Term, float]  # with their step scales


def choose_features(
    dataset: Dataset,
    columns: Sequence[Column],
    guiding_targets: dict[str, ndarray],
    piecewise: bool,
    rng: np.random.Generator,
) -> Encoding:
    """Chooses, centres and scales the encoded features of a table.

    Args:
        dataset: the training rows.
        columns: how each column was read.
        guiding_targets: real targets or class indicators, each [rows], the most important first.
            The keys are what a rule calls their means, such as "share of ill".
        piecewise: whether to use the piecewise encoding, or the linear one.
        rng: draws the folds of the target encodings.

    Returns:
        At least one feature. Constant ones are left out, unless there is no other.
    """
    limits = PIECEWISE_LIMITS if piecewise else LINEAR_LIMITS
    targets = _stack_targets(guiding_targets, dataset.weight)
    target_encodings = _target_encodings(dataset, columns, guiding_targets, limits, rng)
    if piecewise:
        screened = _screen_columns(dataset, columns, targets, target_encodings)
    else:
        screened = _Screened(np.ones(len(columns)), num_ramps={}, jumps={})

    # The candidates, each with its step scale.
    candidates = dict(screened.jumps)
    for index, column in enumerate(columns):
        if column.categories is not None:
            codes = dataset.matrix[:, index]
            own = _category_indicators(index, column.categories, codes, limits.indicators)
        else:
            num_ramps = screened.num_ramps.get(index, 0)
            own = _numeric_candidates(index, dataset, targets, num_ramps, piecewise)
        candidates |= _step_scales([*own, Term(index, "missing")], piecewise)
    candidates |= dict.fromkeys(target_encodings, TARGET_ENCODING_STEP_SCALE)

    features: list[Term] = []
    step_scales = []
    out_of_fold = {}
    for candidate, step_scale in candidates.items():
        feature = _centred_and_scaled(candidate, dataset, piecewise)
        if feature is None:
            continue
        if candidate in target_encodings:
            values = (target_encodings[candidate] - feature.center) / feature.scale
            out_of_fold[len(features)] = np.nan_to_num(values)
        features.append(feature)
        step_scales.append(step_scale * screened.column_step_scale[feature.column])

    if not features:
        # A layer needs an input even if no column varies. This one is always 0.
        return Encoding([Term(0, "jump", inf)], np.ones(1), {})
    return Encoding(features, np.array(step_scales), out_of_fold)


def _stack_targets(guiding_targets: dict[str, ndarray], weight: ndarray) -> ndarray:
    """[rows, targets], with real targets standardised."""
    targets = np.column_stack(list(guiding_targets.values()))
    # Class indicators stay as they are. Standardised, a rare class would outweigh the rest.
    if targets.dtype != bool:
        mean, std = mean_and_std(targets, weight)
        targets = standardise(targets, mean, std)
    return targets.astype(float)


def _target_encodings(
    dataset: Dataset,
    columns: Sequence[Column],
    guiding_targets: dict[str, ndarray],
    limits: _CategoryLimits,
    rng: np.random.Generator,
) -> dict[Term, ndarray]:
    """The target encodings of the columns of many categories, each with its out-of-fold values."""
    encodings = {}
    for index, column in enumerate(columns):
        num_categories = len(column.categories or ())
        if num_categories <= limits.without_target_encoding:
            continue
        codes = dataset.matrix[:, index]
        fold = assign_folds(dataset.group, rng)
        for name in list(guiding_targets)[:MAX_ENCODED_TARGETS]:
            target = guiding_targets[name].astype(float)
            means = target_means(codes, target, dataset.weight, num_categories)
            values = out_of_fold_means(codes, target, dataset.weight, num_categories, fold)
            encodings[Term(index, "effect", category=name, effects=means)] = values
    return encodings


def _screen_columns(
    dataset: Dataset,
    columns: Sequence[Column],
    targets: ndarray,
    target_encodings: dict[Term, ndarray],
) -> _Screened:
    gain, jumps = screen(_matrix_for_screening(dataset, target_encodings), targets, dataset.weight)
    by_gain = (-gain).argsort(stable=True).tolist()
    numeric_columns = [index for index in by_gain if columns[index].categories is None]

    # A column of few values needs no jump, since it gets a ramp between each two of them.
    @cache
    def can_jump(index: int) -> bool:
        is_numeric = columns[index].categories is None
        return is_numeric and len(np.unique(dataset.matrix[:, index])) > FEW_VALUES

    usable_jumps = [jump for jump in jumps if can_jump(jump.column)]
    jump_features: dict[Term, float] = {}
    for jump in usable_jumps[:MAX_JUMPS]:
        feature = _jump_feature(jump, dataset.matrix[:, jump.column])
        step_scale = SHARP_JUMP_STEP_SCALE if jump.is_sharp else GRADUAL_JUMP_STEP_SCALE
        jump_features.setdefault(feature, step_scale)

    num_ramps = dict(zip(numeric_columns, RAMPS_BY_RANK, strict=False))
    return _Screened(_column_step_scales(gain), num_ramps, jump_features)


def _matrix_for_screening(dataset: Dataset, target_encodings: dict[Term, ndarray]) -> ndarray:
    """Replaces codes by their target encoding. Their arbitrary order would hide them from CART."""
    if not target_encodings:
        return dataset.matrix
    matrix = dataset.matrix.copy(order="F")
    # Going backwards leaves each column with the encoding of its most important target.
    for feature, values in reversed(target_encodings.items()):
        matrix[:, feature.column] = values
    return matrix


def _column_step_scales(gain: ndarray) -> ndarray:
    """A column's weights move in proportion to the root of its gain, so noise is fitted slowly."""
    if not gain.any():
        return np.ones(len(gain))
    # This divides by the gain-weighted mean of the gains, which is that of the leading columns.
    relative_gain = gain * gain.sum() / (gain @ gain)
    return np.sqrt(np.minimum(relative_gain + MIN_RELATIVE_GAIN, 1)) / 2


def _jump_feature(jump: Jump, values: ndarray) -> Term:
    """A jump at the threshold, or a steep ramp if some rows lie where it is uncertain.

    A jump would be sure of those rows, and often wrong.
    """
    if ((values > jump.low) & (values < jump.high)).any():
        return Term(jump.column, "number", jump.low, jump.high)
    return Term(jump.column, "jump", midpoint(jump.low, jump.high))


def _category_indicators(
    column: int, categories: Sequence[Hashable], codes: ndarray, max_indicators: int
) -> list[Term]:
    rows = np.bincount(codes[codes >= 0].astype(int), minlength=len(categories))
    commonest = (-rows).argsort(stable=True)[:max_indicators]
    kept = sorted(commonest.tolist())
    # One indicator tells two categories apart.
    if len(categories) == 2:
        kept = kept[1:]
    return [Term(column, "category", code, category=categories[code]) for code in kept]


def _numeric_candidates(
    column: int, dataset: Dataset, targets: ndarray, num_ramps: int, piecewise: bool
) -> list[Term]:
    is_present = ~np.isnan(dataset.matrix[:, column])
    if not is_present.any():
        return []
    values = dataset.matrix[is_present, column]
    features = number_features(column, values, dataset.weight[is_present], num_ramps)
    if piecewise:
        features += code_indicators(column, values, targets[is_present])
    return features


def _step_scales(features: list[Term], piecewise: bool) -> dict[Term, float]:
    """The step scales of one column's features. Many ramps must move a split no faster than few."""
    step_scales = dict.fromkeys(features, 1.0)
    ramps = [feature for feature in features if _is_ramp(feature, piecewise)]
    for ramp in ramps:
        step_scales[ramp] = (2 / max(4, len(ramps))) ** 0.5
    return step_scales


def _is_ramp(feature: Term, piecewise: bool) -> bool:
    return piecewise and feature.low > -inf and feature.high < inf


def _centred_and_scaled(feature: Term, dataset: Dataset, piecewise: bool) -> Term | None:
    """Returns the feature with its `center` and `scale` set, or None if it is constant."""
    values = feature.unscaled(dataset.matrix[:, feature.column])
    is_present = ~np.isnan(values)
    values = values[is_present]
    if not len(values) or values.min() == values.max():
        return None
    mean, std = mean_and_std(values, dataset.weight[is_present])

    is_binary = ((values == values.min()) | (values == values.max())).all()
    if is_binary or _is_ramp(feature, piecewise):
        # Dividing by the standard deviation would let a rare indicator, or the few rows on a ramp,
        # outweigh the other features.
        scale = np.ptp(values) / 2
    elif piecewise:
        scale = std / PIECEWISE_NUMBER_STD
    else:
        scale = std
    return replace(feature, center=float(mean), scale=float(scale))
