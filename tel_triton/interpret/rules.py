"""A split in words, in the columns' own names and units.

A rule has one of two forms:

    smoker is one of current, former      a split on one column's categories or missing values
    age + 7 × lactate ≤ 82 ± 11           any other: a sum of terms, a threshold and half the band
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, inf, log10, nan
from numbers import Integral

import numpy as np
import torch
from torch import Tensor

from .inputs import Row
from .structure import Split, left_share
from .terms import Term
from .view import MAX_DIGITS, ModelView

OPPOSITE_RELATION = {"≥": "<", "≤": ">", "is": "is not", "is not": "is"}
# Stands for a value that is present, but is the code of no category that has an indicator.
OTHER_CODE = 0.5
# A note counts the categories that share a percentage if there are more than this.
MAX_NAMED_CATEGORIES = 3
# Percentages that need no note, because the level goes almost wholly one way.
DECISIVE_PERCENTAGES = ("0%", "<1%", ">99%", "100%")
# A threshold is printed finely enough to place it within this many parts of half the band.
THRESHOLD_STEPS = 20
# The significant digits of a column's value, unless it needs more.
DEFAULT_DIGITS = 7


@dataclass(frozen=True)
class Rule:
    """The condition for going left.

    Attributes:
        subject: the terms of a sum, or a column's name.
        relation: a key of `OPPOSITE_RELATION`.
        bound: the threshold, or the categories.
        notes: where missing values go, and what was left out.
        columns: the columns that the subject names.
    """

    subject: tuple[str, ...]
    relation: str
    bound: str
    notes: tuple[str, ...] = ()
    columns: tuple[int, ...] = ()

    def sentence(self, holds: bool = True) -> str:
        """Writes the rule on one line, or its opposite if `holds` is false."""
        relation = self.relation if holds else OPPOSITE_RELATION[self.relation]
        notes = f" ({'; '.join(self.notes)})" if self.notes else ""
        return f"{' '.join(self.subject)} {relation} {self.bound}{notes}"


def check_max_terms(value: int | None) -> None:
    """Raises ValueError unless this is a valid `max_terms`."""
    if value is not None and not (isinstance(value, Integral) and value >= 1):
        raise ValueError(f"max_terms must be None or an integer of at least 1, got {value!r}")


def format_percent(share: float) -> str:
    """Writes a fraction as a whole percentage. Only exactly 0 and 1 give 0% and 100%."""
    if 0 < share < 0.01:
        return "<1%"
    if 0.99 < share < 1:
        return ">99%"
    return f"{share:.0%}"


def format_number(value: float, scale: float = inf) -> str:
    """Writes seven digits, or more to reach the first decimal and a thousandth of `scale`.

    Dates, times and positions that are given as numbers differ only in their last digits.
    """
    to_first_decimal = len(f"{abs(value):.0f}") + 1
    to_thousandth_of_scale = len(f"{abs(value) / scale:.0f}") + 3
    digits = max(to_first_decimal, to_thousandth_of_scale)
    if not DEFAULT_DIGITS < digits <= MAX_DIGITS:
        digits = DEFAULT_DIGITS
    return f"{value:.{digits}g}"


def describe_routing(view: ModelView) -> str:
    """Returns a sentence that says what the ± in a rule means under the layer's routing."""
    if view.is_hard:
        return "Each row goes one way."
    edge_of_band = view.mean.new_tensor(view.layer.gamma / 2)
    share = left_share(view.layer, edge_of_band).item()
    if share > 1 - 1e-9:
        return "Within ± of a threshold, a row goes partly both ways."
    return (
        "Every row goes partly both ways; "
        f"beyond ± of a threshold, over {int(100 * share)}% goes one way."
    )


def describe_split(
    view: ModelView,
    split: Split,
    max_terms: int | None,
    *,
    left: bool = True,
    row: Row | None = None,
) -> Rule:
    """Puts a split into words.

    Args:
        view: the model.
        split: one of its splits.
        max_terms: the most terms to show of a sum, or None for all.
        left: whether the percentages in the notes are those of the left branch, or the right.
        row: if given, the notes cover only this row's missing values, and say what the hidden
            terms add for it.

    Returns:
        The condition for going left.
    """
    order = _influence(view, split).argsort(descending=True, stable=True)
    used = order[split.weight[order] != 0].tolist()
    if not used:
        share = _branch_percent(view, split.bias, left=True)
        return Rule(("the share of every row",), "is", share)

    features = [view.features[index] for index in used]
    column = features[0].column
    is_on_one_column = all(feature.column == column for feature in features)
    if is_on_one_column and all(feature.kind in ("category", "missing") for feature in features):
        rule = _describe_levels(view, split, column, left)
        if rule is not None:
            return rule
    return _WeightedSum(view, split, used, max_terms).rule(left, row)


def _describe_levels(view: ModelView, split: Split, column: int, left: bool) -> Rule | None:
    """Describes a split by the column's levels: its categories, "missing" and "otherwise".

    Returns None if all levels lean the same way.
    """
    features = {
        index: feature for index, feature in enumerate(view.features) if feature.column == column
    }
    names, codes = _levels(list(features.values()))
    logits = split.bias + sum(
        split.weight[index] * _encode_codes(feature, codes) for index, feature in features.items()
    )
    leans_left = (logits >= 0).tolist()
    if len(set(leans_left)) == 1:
        return None

    # Name the side that does not hold "otherwise". If there is no such level, name the smaller.
    has_otherwise = codes[-1] == OTHER_CODE
    names_left = not leans_left[-1] if has_otherwise else 2 * sum(leans_left) <= len(names)
    named = [name for name, side in zip(names, leans_left, strict=True) if side == names_left]
    return Rule(
        subject=(view.column_names[column],),
        relation="is" if names_left else "is not",
        bound=named[0] if len(named) == 1 else f"one of {', '.join(named)}",
        notes=_divided_level_notes(view, names, logits, left),
        columns=(column,),
    )


def _levels(features: Sequence[Term]) -> tuple[list[str], np.ndarray]:
    """The names and codes of the levels that one column's features tell apart."""
    indicators = [feature for feature in features if feature.kind == "category"]
    kinds = {feature.kind for feature in features}
    names = [str(feature.category) for feature in indicators]
    codes = [feature.low for feature in indicators]
    if "missing" in kinds:
        names.append("missing")
        codes.append(nan)
    # Some values have no indicator: the other of two categories, any number, and the rarest
    # categories of a column that has enough for a target encoding.
    if len(indicators) < 2 or "effect" in kinds:
        names.append("otherwise")
        codes.append(OTHER_CODE)
    return names, np.array(codes, float)


def _encode_codes(feature: Term, codes: np.ndarray) -> Tensor:
    standardised = (feature.unscaled(codes) - feature.center) / feature.scale
    return torch.from_numpy(standardised).nan_to_num()


def _divided_level_notes(
    view: ModelView, names: list[str], logits: Tensor, left: bool
) -> tuple[str, ...]:
    """Notes such as "former: 40% yes", for the levels that go partly both ways."""
    names_by_percent = defaultdict(list)
    for name, logit in zip(names, logits, strict=True):
        names_by_percent[_branch_percent(view, logit, left)].append(name)
    notes = []
    for percent, group in names_by_percent.items():
        if percent in DECISIVE_PERCENTAGES:
            continue
        if len(group) <= MAX_NAMED_CATEGORIES:
            notes.append(f"{', '.join(group)}: {percent} yes")
        else:
            notes.append(f"{len(group)} categories: {percent} yes")
    return tuple(notes)


class _WeightedSum:
    """A split as `term + coefficient × term + ... ≥ threshold ± band`, in the columns' own units.

    The logit is divided by the slope of its leading term, so that this has the coefficient 1.
    Terms are identified by their features' indices.

    Args:
        used: the features whose weight is not zero, the most influential first.
    """

    def __init__(
        self, view: ModelView, split: Split, used: list[int], max_terms: int | None
    ) -> None:
        self.view = view
        self.split = split
        self.shown, self.missing_indicators = _choose_terms(view.features, used, max_terms)
        mentioned = {*self.shown, *self.missing_indicators.values()}
        self.hidden = [index for index in used if index not in mentioned]

        leading = self.shown[0]
        self.slope = self._slope_of(leading)
        self.coefficients = self._printed_coefficients()
        self.threshold = self._threshold()
        self.half_band = view.layer.gamma / 2 / abs(self.slope)
        leading_std = view.features[leading].scale * view.std[leading].item()
        self.resolution = min(self.half_band, leading_std or self.half_band) / THRESHOLD_STEPS

    def rule(self, left: bool, row: Row | None) -> Rule:
        columns = [self.view.features[index].column for index in self.shown]
        return Rule(
            subject=self._subject(),
            relation="≥" if self.slope > 0 else "≤",
            bound=self._bound(),
            notes=(*self._missing_value_notes(left, row), *self._hidden_term_notes(row)),
            columns=tuple(dict.fromkeys(columns)),
        )

    def _slope_of(self, index: int) -> float:
        """The change in the logit for one unit of the unscaled feature."""
        return self.split.weight[index].item() / self.view.features[index].scale

    def _printed_coefficients(self) -> dict[int, float]:
        coefficients = {}
        for index in self.shown:
            coefficients[index] = float(f"{self._slope_of(index) / self.slope:.3g}")
        for index in self.missing_indicators.values():
            coefficients[index] = self._slope_of(index) / self.slope
        return coefficients

    def _threshold(self) -> float:
        """Solved at the mean row, which makes up for the hidden terms and for the rounding."""
        mean = self.view.mean
        terms_at_mean = []
        for index, coefficient in self.coefficients.items():
            feature = self.view.features[index]
            unscaled_mean = feature.center + feature.scale * mean[index].item()
            terms_at_mean.append(coefficient * unscaled_mean)
        logit_at_mean = (self.split.weight @ mean + self.split.bias).item()
        return sum(terms_at_mean) - logit_at_mean / self.slope

    def _subject(self) -> tuple[str, ...]:
        terms = [self._label(self.shown[0])]
        for index in self.shown[1:]:
            coefficient = self.coefficients[index]
            sign = "+" if coefficient > 0 else "−"
            terms.append(f"{sign} {abs(coefficient):g} × {self._label(index)}")
        return tuple(terms)

    def _bound(self) -> str:
        if self.view.is_hard:
            column = self.view.features[self.shown[0]].column
            return format_number(self.threshold, self.view.column_scale(column))
        half_band = float(f"{self.half_band:.2g}")
        return f"{_format_rounded(self.threshold, self.resolution)} ± {half_band:.15g}"

    def _stand_ins(self, row: Row | None) -> dict[int, float]:
        """For each shown term whose column may be missing, the value that it then counts as."""
        features = self.view.features
        if row is None:
            columns = {features[index].column for index in self.missing_indicators}
        else:
            columns = row.missing_columns
        stand_ins = {}
        for index in self.shown:
            feature = features[index]
            if feature.kind == "missing" or feature.column not in columns:
                continue
            stand_ins[index] = feature.center
            if index in self.missing_indicators:
                indicator = self.missing_indicators[index]
                stand_ins[index] += self.coefficients[indicator] / self.coefficients[index]
        return stand_ins

    def _missing_value_notes(self, left: bool, row: Row | None) -> list[str]:
        stand_ins = self._stand_ins(row)
        if not stand_ins:
            return []
        if len(self.shown) == 1 and not self.hidden:
            # With no other term, every row that lacks the value is routed alike.
            logit = self.slope * (stand_ins[self.shown[0]] - self.threshold)
            percent = _branch_percent(self.view, self.view.mean.new_tensor(logit), left)
            return [f"if missing, {percent} yes"]
        equations = []
        for index, value in stand_ins.items():
            resolution = self.resolution / abs(self.coefficients[index])
            equations.append(f"{self._label(index)} = {_format_rounded(value, resolution)}")
        return ["if missing, " + ", ".join(equations)]

    def _hidden_term_notes(self, row: Row | None) -> list[str]:
        if not self.hidden:
            return []
        influence = _influence(self.view, self.split)
        hidden_share = (influence[self.hidden].sum() / influence.sum()).nan_to_num().item()
        percent = format_percent(1 - hidden_share)
        num_terms = len(self.shown) + len(self.hidden)
        notes = [f"largest {len(self.shown)} of {num_terms} terms, {percent} of the weight"]
        if row is not None:
            from_mean = self.split.weight * (row.inputs - self.view.mean)
            hidden_sum = from_mean[self.hidden].sum().item() / self.slope
            notes.append(f"here the others add {_format_rounded(hidden_sum, self.resolution)}")
        return notes

    def _label(self, index: int) -> str:
        return _describe_feature(self.view, self.view.features[index])


def _choose_terms(
    features: Sequence[Term], used: list[int], max_terms: int | None
) -> tuple[list[int], dict[int, int]]:
    """Picks the terms that a sum shows.

    A column's missing-value indicator is not shown beside another of its terms. It is folded into
    the first of them, as a note on the value that this term takes when the column is missing.

    Returns:
        The shown terms, and a map from some of them to the indicator folded into each.
    """
    indicator_of_column = {
        feature.column: index for index, feature in enumerate(features) if feature.kind == "missing"
    }
    shown: list[int] = []
    folded: dict[int, int] = {}
    for index in used:
        if len(shown) == max_terms:
            break
        indicator = indicator_of_column.get(features[index].column)
        if indicator is not None and indicator != index and indicator not in folded.values():
            folded[index] = indicator
        shown.append(index)
        shown = [term for term in shown if term not in folded.values()]
    return shown, folded


def _describe_feature(view: ModelView, feature: Term) -> str:
    name = view.column_names[feature.column]
    scale = view.column_scale(feature.column)
    low = format_number(feature.low, scale)
    high = format_number(feature.high, scale)
    match feature.kind:
        case "jump":
            return f"[{name} > {low}]"
        case "category":
            return f"[{name} is {feature.category}]"
        case "effect":
            return f"[{feature.category} by {name}]"
        case "missing":
            return f"[{name} is missing]"
    if feature.low == -inf:
        return name if feature.high == inf else f"min({name}, {high})"
    if feature.high == inf:
        return f"max({name}, {low})"
    return f"clip({name}, {low}, {high})"


def _influence(view: ModelView, split: Split) -> Tensor:
    """[features]: how far one standard deviation of each feature moves the logit."""
    return split.weight.abs() * view.std


def _branch_percent(view: ModelView, logit: Tensor, left: bool) -> str:
    share = left_share(view.layer, logit).item()
    return format_percent(share if left else 1 - share)


def _format_rounded(value: float, resolution: float) -> str:
    """Writes the digits down to `resolution`, however large the value is."""
    decimals = ceil(-log10(resolution))
    # Adding zero turns -0.0 into 0.0.
    rounded = round(value, decimals) + 0.0
    return f"{rounded:.15g}"
