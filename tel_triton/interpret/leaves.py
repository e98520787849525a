"""A leaf in words: what it predicts, and the rows behind it."""

from collections.abc import Callable, Sequence
from math import ceil, log10

from torch import Tensor

from .structure import Leaf
from .view import ModelView, probabilities

# A smaller support prints as 0 rows, so no target is reported for it.
MIN_SUPPORT = 0.05
# With more outputs or classes than this, only the largest are named.
MAX_NAMED_OUTPUTS = 4
# A probability this close to 0 or 1 gets no extra decimals.
NEGLIGIBLE_PROBABILITY = 1e-7

# Writes one output or class, given its name and value.
Formatter = Callable[[str, float], str]


def describe_leaf(view: ModelView, tree: int, leaf: Leaf) -> list[str]:
    """Returns phrases for a leaf's prediction and, where known, its rows and their mean target.

    For example: ["P(ill) = 0.305", "12.1 rows", "observed 26% ill"].
    """
    if view.layer.num_trees > 1 and view.layer.sum_trees:
        number_format = f"+.{max(3, view.leaf_digits)}g"
        phrases = [f"adds {_describe_output(view, leaf.value, number_format)}"]
    else:
        phrases = [describe_prediction(view, leaf.value)]
    if view.census:
        phrases.append(describe_rows(view.census.rows(tree, leaf)))
    observed = observed_targets(view, tree, leaf)
    if observed is not None:
        phrases.append(_describe_observed(view, observed))
    return phrases


def observed_targets(view: ModelView, tree: int, leaf: Leaf) -> Tensor | None:
    """Returns the mean target of the leaf's rows, weighted by membership, or None if unknown."""
    census = view.census
    if not census or not census.target_sum.numel():
        return None
    support = census.support[tree, leaf.index]
    if support < MIN_SUPPORT:
        return None
    return census.target_sum[tree, leaf.index] / support


def describe_rows(rows: float) -> str:
    """Writes a soft count of rows, such as "1 row" or "1,204.5 rows"."""
    count = f"{rows:,.1f}".removesuffix(".0")
    return "1 row" if count == "1" else f"{count} rows"


def describe_prediction(view: ModelView, output: Tensor) -> str:
    """Writes a whole output, [outputs], as probabilities if it holds logits."""
    if view.has_logits:
        return _describe_classes(view.class_names, probabilities(output), _format_probability)
    return f"predicts {_describe_output(view, output, _target_format(view))}"


def _describe_observed(view: ModelView, observed: Tensor) -> str:
    if view.class_names:
        return "observed " + _describe_classes(view.class_names, observed, _format_class_share)
    number_format = _target_format(view)
    return "observed mean " + ", ".join(f"{value:{number_format}}" for value in observed)


def _describe_output(view: ModelView, output: Tensor, number_format: str) -> str:
    if len(output) == 1:
        unit = f" to the log-odds of {view.class_names[1]}" if view.has_logits else ""
        return f"{output.item():{number_format}}{unit}"
    if len(view.class_names) == len(output):
        names = view.class_names
    else:
        names = [f"y{index}" for index in range(len(output))]
    return _describe_largest(names, output, lambda name, value: f"{name} {value:{number_format}}")


def _describe_classes(names: Sequence[str], shares: Tensor, formatter: Formatter) -> str:
    """Of two classes, only the second is named."""
    if len(names) == 2:
        return formatter(names[1], shares[-1].item())
    return _describe_largest(names, shares, formatter)


def _describe_largest(names: Sequence[str], values: Tensor, formatter: Formatter) -> str:
    if len(values) <= MAX_NAMED_OUTPUTS:
        named = list(range(len(values)))
    else:
        named = values.topk(MAX_NAMED_OUTPUTS - 1).indices.tolist()
    phrases = [formatter(names[index], values[index].item()) for index in named]
    if len(named) < len(values):
        phrases.append(f"{len(values) - len(named)} smaller")
    return ", ".join(phrases)


def _target_format(view: ModelView) -> str:
    return f".{max(5, view.leaf_digits)}g"


def _format_probability(name: str, value: float) -> str:
    return f"P({name}) = {value:.{max(3, _decimals(value))}f}"


def _format_class_share(name: str, value: float) -> str:
    return f"{value:.{max(0, _decimals(value) - 3)}%} {name}"


def _decimals(probability: float) -> int:
    """The decimals that show two digits of the distance from 0 or 1.

    If a class is rare, all leaves are close to 0 or 1, and would otherwise print alike.
    """
    distance = min(probability, 1 - probability)
    if distance > NEGLIGIBLE_PROBABILITY:
        return 1 + ceil(-log10(distance))
    return 0
