"""A leaf in words: what it predicts, and the rows behind it."""

from collections.abc import Callable, Sequence
from math import ceil, log10

from torch import Tensor

from .reading import Reading
from .structure import Leaf

FEWEST_ROWS = 0.05  # fewer print as 0, and nothing is observed in them
MOST_CLASSES = 4  # beyond that, only the largest are named


def describe_leaf(reading: Reading, tree: int, leaf: Leaf) -> list[str]:
    if reading.layer.num_trees > 1 and reading.layer.sum_trees:
        lines = [f"adds {describe_output(reading, leaf.value, f'+.{max(3, reading.digits)}g')}"]
    else:
        lines = [describe_prediction(reading, leaf.value)]
    if reading.census:
        lines.append(describe_rows(reading.census.rows(tree, leaf)))
        if (observed := observed_targets(reading, tree, leaf)) is not None:
            if reading.class_names:
                lines.append(
                    "observed " + _by_class(reading.class_names, observed, _observed_share)
                )
            else:
                lines.append(
                    f"observed mean {', '.join(f'{value:.{max(5, reading.digits)}g}' for value in observed)}"
                )
    return lines


def observed_targets(reading: Reading, tree: int, leaf: Leaf) -> Tensor | None:
    """The mean target of the leaf's rows, each counted by its membership."""
    census = reading.census
    if (
        not census
        or not census.target_sum.numel()
        or census.support[tree, leaf.index] < FEWEST_ROWS
    ):
        return None
    return census.target_sum[tree, leaf.index] / census.support[tree, leaf.index]


def describe_rows(rows: float) -> str:
    count = f"{rows:,.1f}".removesuffix(".0")
    return f"{count} row{'s' * (count != '1')}"


def describe_prediction(reading: Reading, output: Tensor) -> str:
    if reading.logits:
        return _by_class(reading.class_names, reading.probabilities(output), _probability)
    return f"predicts {describe_output(reading, output, f'.{max(5, reading.digits)}g')}"


def describe_output(reading: Reading, output: Tensor, style: str) -> str:
    if len(output) == 1:
        unit = f" to the log-odds of {reading.class_names[1]}" if reading.logits else ""
        return f"{output.item():{style}}{unit}"
    names = (
        reading.class_names
        if len(reading.class_names) == len(output)
        else [f"y{i}" for i in range(len(output))]
    )
    return _largest(names, output, lambda name, value: f"{name} {value:{style}}")


def _probability(name: str, value: float) -> str:
    return f"P({name}) = {value:.{max(3, _decimals(value))}f}"


def _observed_share(name: str, value: float) -> str:
    return f"{value:.{max(0, _decimals(value) - 3)}%} {name}"


def _decimals(share: float) -> int:
    """Those that show two digits of a share's distance from 0 or 1: where a class is rare, all leaves lie there."""
    distance = min(share, 1 - share)
    return 1 + ceil(-log10(distance)) if distance > 1e-7 else 0


def _by_class(classes: Sequence[str], shares: Tensor, describe: Callable[[str, float], str]) -> str:
    if len(classes) == 2:
        return describe(classes[1], shares[-1].item())
    return _largest(classes, shares, describe)


def _largest(names: Sequence[str], values: Tensor, describe: Callable[[str, float], str]) -> str:
    order = (
        range(len(values))
        if len(values) <= MOST_CLASSES
        else values.topk(MOST_CLASSES - 1).indices.tolist()
    )
    parts = [describe(names[i], values[i].item()) for i in order]
    return ", ".join(parts + [f"{len(values) - len(order)} smaller"] * (len(order) < len(values)))
