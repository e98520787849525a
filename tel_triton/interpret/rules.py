"""A split in words, in the columns' own names and units."""

from dataclasses import dataclass
from math import ceil, inf, log10

import torch
from torch import Tensor

from .reading import Reading
from .structure import Split, left_share
from .terms import Term

OPPOSITE = {"≥": "<", "≤": ">", "is": "is not", "is not": "is"}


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


def describe_split(reading: Reading, split: Split, max_terms: int | None, left: bool = True) -> Rule:
    """The split's rule. Its notes speak of the left branch, or of the right one if `left` is false."""
    size = split.weight.abs() * reading.spread
    used = [i for i in size.argsort(descending=True, stable=True).tolist() if split.weight[i].item()]
    terms = [reading.terms[i] for i in used]
    if not used:
        return Rule(("the share of every row",), "is", _branch_percent(reading, split.bias, True), (), ())
    if all(term.column == terms[0].column and term.kind in ("category", "missing") for term in terms):
        return _describe_levels(reading, split, terms[0].column, left)
    return _describe_sum(reading, split, used, max_terms, left)


def _describe_levels(reading: Reading, split: Split, column: int, left: bool) -> Rule:
    """A split on one column's categories, or only on whether it is missing."""
    own = {i: term for i, term in enumerate(reading.terms) if term.column == column}
    levels = {str(term.category): term.low for term in own.values() if term.kind == "category"}
    levels = levels or {"present": 0.0}
    if any(term.kind == "missing" for term in own.values()):
        levels["missing"] = torch.nan
    codes = torch.tensor(list(levels.values()), dtype=torch.float64).numpy()
    logits = split.bias + sum(
        split.weight[i] * torch.from_numpy((term.of(codes) - term.center) / term.scale).nan_to_num()
        for i, term in own.items()
    )
    yes = [level for level, logit in zip(levels, logits, strict=True) if logit >= 0]
    no = [level for level in levels if level not in yes]
    is_positive = 0 < len(yes) <= len(no) or not no
    by_share: dict[str, list[str]] = {}
    for level, logit in zip(levels, logits, strict=True):
        by_share.setdefault(_branch_percent(reading, logit, left), []).append(level)
    notes = [
        f"{', '.join(names) if len(names) <= 3 else f'{len(names)} categories'}: {share} yes"
        for share, names in by_share.items()
        if share not in ("0%", "100%")
    ]
    relation, named = ("is", yes) if is_positive else ("is not", no)
    bound = named[0] if len(named) == 1 else f"one of {', '.join(named)}"
    return Rule((reading.columns[column],), relation, bound, tuple(notes), (column,))


def _describe_sum(reading: Reading, split: Split, used: list[int], max_terms: int | None, left: bool) -> Rule:
    terms, layer = reading.terms, reading.layer
    shown = used[:max_terms]
    # A column's missing term is told in a note on its first term, and needs no place in the sum.
    first = {terms[i].column: i for i in reversed(shown) if terms[i].kind != "missing"}
    gaps = {t.column: i for i, t in enumerate(terms) if t.kind == "missing" and t.column in first}
    shown = [i for i in shown if i not in gaps.values()]
    hidden = [i for i in used if i not in shown and i not in gaps.values()]

    lead = split.weight[shown[0]].item() / terms[shown[0]].scale
    factor = {i: split.weight[i].item() / terms[i].scale / lead for i in (*shown, *gaps.values())}
    factor |= {i: float(f"{factor[i]:.3g}") for i in shown}
    # Solved at the mean row, which makes up for the terms that are hidden and the factors' rounding.
    mean_sum = sum(factor[i] * (terms[i].center + terms[i].scale * reading.mean[i].item()) for i in factor)
    threshold = mean_sum - (split.weight @ reading.mean + split.bias).item() / lead
    band = layer.gamma / 2 / abs(lead)
    if layer.routing == "hard":
        bound = f"{threshold:.7g}"
    else:
        resolution = min(band, terms[shown[0]].scale * reading.spread[shown[0]].item() or band) / 20
        bound = f"{_rounded(threshold, resolution)} ± {float(f'{band:.2g}'):g}"

    notes = []
    for column, gap in gaps.items():
        for i in (i for i in shown if terms[i].column == column):
            stand_in = terms[i].center + (factor[gap] / factor[i] if i == first[column] else 0)
            if len(shown) == 1 and not hidden:
                logit = torch.tensor(lead * (stand_in - threshold))
                notes.append(f"if missing, {_branch_percent(reading, logit, left)} yes")
            else:
                value = _rounded(stand_in, band / abs(factor[i]) / 20)
                notes.append(f"{_label(reading, terms[i])} counts as {value} if missing")
    if hidden:
        size = split.weight.abs() * reading.spread
        share = 1 - (size[hidden].sum() / size.sum()).nan_to_num().item()
        count = len(used) - len(hidden)
        notes.append(f"largest {count} of {len(used)} terms, {min(share, 0.99):.0%} of the weight")
    subject = [_label(reading, terms[shown[0]])]
    subject += [f"{'−+'[factor[i] > 0]} {abs(factor[i]):g} × {_label(reading, terms[i])}" for i in shown[1:]]
    columns = tuple(dict.fromkeys(terms[i].column for i in shown))
    return Rule(tuple(subject), "≥" if lead > 0 else "≤", bound, tuple(notes), columns)


def _label(reading: Reading, term: Term) -> str:
    name = reading.columns[term.column]
    match term.kind:
        case "step":
            return f"[{name} > {term.low:.10g}]"
        case "category":
            return f"[{name} is {term.category}]"
        case "missing":
            return f"[{name} is missing]"
    if term.low == -inf:
        return name if term.high == inf else f"min({name}, {term.high:.10g})"
    if term.high == inf:
        return f"max({name}, {term.low:.10g})"
    return f"clip({name}, {term.low:.10g}, {term.high:.10g})"


def _branch_percent(reading: Reading, logit: Tensor, left: bool) -> str:
    share = left_share(reading.layer, logit).item()
    return percent(share if left else 1 - share)


def _rounded(value: float, resolution: float) -> str:
    """As many digits as it takes to place the value within the band, however large it is."""
    return f"{round(value, ceil(-log10(resolution))) + 0.0:.15g}"
