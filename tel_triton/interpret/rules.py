"""A split in words, in the columns' own names and units."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, inf, log10, nan

import numpy as np
import torch
from torch import Tensor

from .reading import Case, Reading
from .structure import Split, left_share
from .terms import Term

OPPOSITE = {"≥": "<", "≤": ">", "is": "is not", "is not": "is"}
REST = 0.5  # a value that is present, and no category's code


@dataclass(frozen=True)
class Rule:
    """The condition for going left."""

    subject: tuple[str, ...]  # the terms of a sum, or a column's name
    relation: str
    bound: str
    notes: tuple[str, ...]  # where missing values go, and what was left out
    columns: tuple[int, ...]  # those named

    def sentence(self, holds: bool = True) -> str:
        relation = self.relation if holds else OPPOSITE[self.relation]
        notes = f" ({'; '.join(self.notes)})" if self.notes else ""
        return f"{' '.join(self.subject)} {relation} {self.bound}{notes}"


def percent(share: float) -> str:
    """0% and 100% are kept for none and all."""
    return "<1%" if 0 < share < 0.01 else ">99%" if 0.99 < share < 1 else f"{share:.0%}"


def number(value: float, spread: float = inf) -> str:
    """Seven digits, or more to reach the first decimal and a thousandth of the spread.

    Dates, times and positions as numbers differ only in their last digits.
    """
    digits = max(len(f"{abs(value):.0f}") + 1, len(f"{abs(value) / spread:.0f}") + 3)
    return f"{value:.{digits if 7 < digits <= 15 else 7}g}"


def describe_routing(reading: Reading) -> str:
    """What the ± in a rule means."""
    if reading.is_hard:
        return "Each row goes one way."
    at_edge = left_share(reading.layer, reading.mean.new_tensor(reading.layer.gamma / 2)).item()
    if at_edge > 1 - 1e-9:
        return "Within ± of a threshold, a row goes partly both ways."
    return f"Every row goes partly both ways; beyond ± of a threshold, over {int(100 * at_edge)}% goes one way."


def describe_split(
    reading: Reading,
    split: Split,
    max_terms: int | None,
    *,
    left: bool = True,
    row: Case | None = None,
) -> Rule:
    """The split's rule. Its notes speak of the right branch if `left` is false, and only of `row`'s gaps."""
    size = split.weight.abs() * reading.spread
    order = size.argsort(descending=True, stable=True)
    used = order[split.weight[order] != 0].tolist()
    terms = [reading.terms[i] for i in used]
    if not used:
        return Rule(
            ("the share of every row",), "is", _branch_percent(reading, split.bias, True), (), ()
        )
    has_levels = all(
        term.column == terms[0].column and term.kind in ("category", "missing") for term in terms
    )
    rule = _describe_levels(reading, split, terms[0].column, left) if has_levels else None
    return rule or _describe_sum(reading, split, used, max_terms, left, row)


def _describe_levels(reading: Reading, split: Split, column: int, left: bool) -> Rule | None:
    """A split on one column's categories or gaps, as a set of levels. None if all lean the same way."""
    own = {i: term for i, term in enumerate(reading.terms) if term.column == column}
    levels = [(str(term.category), term.low) for term in own.values() if term.kind == "category"]
    # The second of two categories has no term to name it, nor has any number, nor have the rarest of many.
    has_rest = len(levels) < 2 or any(term.kind == "effect" for term in own.values())
    levels += [("missing", nan) for term in own.values() if term.kind == "missing"]
    levels += [("otherwise", REST)] * has_rest
    codes = np.array([code for _, code in levels], float)
    logits = split.bias + sum(
        split.weight[i] * torch.from_numpy((term.of(codes) - term.center) / term.scale).nan_to_num()
        for i, term in own.items()
    )
    leans_left = (logits >= 0).tolist()
    if len(set(leans_left)) == 1:
        return None
    names_left = not leans_left[-1] if has_rest else 2 * sum(leans_left) <= len(levels)
    named = [name for (name, _), side in zip(levels, leans_left, strict=True) if side == names_left]
    by_share = defaultdict(list)
    for (name, _), logit in zip(levels, logits, strict=True):
        by_share[_branch_percent(reading, logit, left)].append(name)
    notes = tuple(
        f"{', '.join(names) if len(names) <= 3 else f'{len(names)} categories'}: {share} yes"
        for share, names in by_share.items()
        if share not in ("0%", "<1%", ">99%", "100%")
    )
    bound = named[0] if len(named) == 1 else f"one of {', '.join(named)}"
    return Rule(
        (reading.columns[column],), "is" if names_left else "is not", bound, notes, (column,)
    )


def _describe_sum(
    reading: Reading,
    split: Split,
    used: list[int],
    max_terms: int | None,
    left: bool,
    row: Case | None,
) -> Rule:
    terms, mean = reading.terms, reading.mean
    shown, gaps = _choose_terms(terms, used, max_terms)
    told = {*shown, *gaps.values()}
    hidden = [i for i in used if i not in told]
    lead = split.weight[shown[0]].item() / terms[shown[0]].scale
    factor = {i: split.weight[i].item() / terms[i].scale / lead for i in (*shown, *gaps.values())}
    factor |= {i: float(f"{factor[i]:.3g}") for i in shown}
    # Solved at the mean row, which makes up for the terms that are hidden and the factors' rounding.
    mean_sum = sum(factor[i] * (terms[i].center + terms[i].scale * mean[i].item()) for i in factor)
    threshold = mean_sum - (split.weight @ mean + split.bias).item() / lead
    band = reading.layer.gamma / 2 / abs(lead)
    resolution = min(band, terms[shown[0]].scale * reading.spread[shown[0]].item() or band) / 20
    bound = f"{_rounded(threshold, resolution)} ± {float(f'{band:.2g}'):.15g}"

    stand_ins = {i: terms[i].center for i in shown if terms[i].kind != "missing"}
    for i, gap in gaps.items():
        stand_ins[i] += factor[gap] / factor[i]
    gappy = {terms[i].column for i in gaps} if row is None else row.gaps
    stand_ins = {i: value for i, value in stand_ins.items() if terms[i].column in gappy}
    notes = []
    if stand_ins and len(shown) == 1 and not hidden:
        logit = mean.new_tensor(lead * (stand_ins[shown[0]] - threshold))
        notes.append(f"if missing, {_branch_percent(reading, logit, left)} yes")
    elif stand_ins:
        values = {i: _rounded(value, resolution / abs(factor[i])) for i, value in stand_ins.items()}
        notes.append(
            "if missing, " + ", ".join(f"{_label(reading, terms[i])} = {values[i]}" for i in values)
        )
    if hidden:
        size = split.weight.abs() * reading.spread
        share = percent(1 - (size[hidden].sum() / size.sum()).nan_to_num().item())
        notes.append(
            f"largest {len(shown)} of {len(shown) + len(hidden)} terms, {share} of the weight"
        )
        if row is not None:
            rest = (split.weight * (row.inputs - mean))[hidden].sum().item() / lead
            notes.append(f"here the others add {_rounded(rest, resolution)}")

    subject = [_label(reading, terms[shown[0]])]
    subject += [
        f"{'−+'[factor[i] > 0]} {abs(factor[i]):g} × {_label(reading, terms[i])}" for i in shown[1:]
    ]
    return Rule(
        tuple(subject),
        "≥" if lead > 0 else "≤",
        number(threshold, reading.column_spread.get(terms[shown[0]].column, inf))
        if reading.is_hard
        else bound,
        tuple(notes),
        tuple(dict.fromkeys(terms[i].column for i in shown)),
    )


def _choose_terms(
    terms: Sequence[Term], used: list[int], most: int | None
) -> tuple[list[int], dict[int, int]]:
    """The terms of the sum, and for each column's first, the missing term that a note will tell instead."""
    missing = {term.column: i for i, term in enumerate(terms) if term.kind == "missing"}
    shown: list[int] = []
    gaps: dict[int, int] = {}
    for i in used:
        if len(shown) == most:
            break
        gap = missing.get(terms[i].column, i)
        if gap != i and gap not in gaps.values():
            gaps[i] = gap
        shown = [j for j in (*shown, i) if j not in gaps.values()]
    return shown, gaps


def _label(reading: Reading, term: Term) -> str:
    name, spread = reading.columns[term.column], reading.column_spread.get(term.column, inf)
    low, high = number(term.low, spread), number(term.high, spread)
    match term.kind:
        case "jump":
            return f"[{name} > {low}]"
        case "category":
            return f"[{name} is {term.category}]"
        case "effect":
            return f"[{term.category} by {name}]"
        case "missing":
            return f"[{name} is missing]"
    if term.low == -inf:
        return name if term.high == inf else f"min({name}, {high})"
    if term.high == inf:
        return f"max({name}, {low})"
    return f"clip({name}, {low}, {high})"


def _branch_percent(reading: Reading, logit: Tensor, left: bool) -> str:
    share = left_share(reading.layer, logit).item()
    return percent(share if left else 1 - share)


def _rounded(value: float, resolution: float) -> str:
    """As many digits as it takes to place the value within the band, however large it is."""
    return f"{round(value, ceil(-log10(resolution))) + 0.0:.15g}"
