"""Why one row got its prediction."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Unpack

import torch
from torch import Tensor

from .attribution import attribute
from .census import by_column
from .leaves import describe_leaf, describe_prediction
from .reading import Model, Names, Reading, check_limit, read
from .rules import describe_split, percent
from .structure import Leaf, Node, left_share, unpack

Output = Any  # a float where the layer has one output, and otherwise an array of them
PRINTED = 5  # the leaves and the columns that an explanation prints


@dataclass(frozen=True)
class Condition:
    rule: str  # worded for the branch taken
    degree: float  # how much of the row took it
    values: dict[str, Any]  # the row's values in the columns that the rule names

    def __str__(self) -> str:
        values = ", ".join(f"{name} = {_value(value)}" for name, value in self.values.items())
        return f"{percent(self.degree):>4}  {self.rule}" + (f"\n      with {values}" if values else "")


@dataclass(frozen=True)
class Membership:
    tree: int
    leaf: int
    degree: float  # the product of the conditions' degrees; a tree's add up to 1
    contribution: Output  # degree × the leaf's value
    conditions: tuple[Condition, ...]
    summary: str


@dataclass(frozen=True, repr=False)
class Explanation:
    """Two exact accounts of `output`, which is a classifier's `decision_function` or a regressor's `predict`.

    By leaf, it is the sum of the leaves' contributions. By column, it is `baseline`, the output for the mean
    of the inputs, plus the sum of `contributions`. Both are in order of size.
    """

    output: Output
    probabilities: dict[str, float]  # empty unless the outputs are logits
    leaves: list[Membership]
    baseline: Output
    contributions: dict[str, Output]
    text: str = field(compare=False)

    def __repr__(self) -> str:
        return self.text


def explain(
    model: Model, row: Any, x: Any = None, y: Any = None, *, max_terms: int | None = 3, **names: Unpack[Names]
) -> Explanation:
    """The leaves that a row belongs to, the conditions on the way, and what leaves and columns contribute.

    x and y are as in `export_text`. Without x, a bare layer's baseline is its output at zero. Its trees are
    added up, whatever its `sum_trees`.
    """
    check_limit("max_terms", max_terms)
    reading = read(model, x, y, **names)
    inputs, values = reading.read_row(row)
    leaves = [
        membership
        for tree in range(reading.layer.num_trees)
        for membership in _memberships(reading, tree, inputs, values, max_terms)
    ]
    # In one tree the reader asks where the row belongs; among many, which leaves matter.
    leaves.sort(key=lambda m: -m.degree if reading.layer.num_trees == 1 else -_size(m.contribution))
    output, baseline = (_forward(reading, point) for point in (inputs, reading.mean))
    parts = attribute(reading.layer, inputs[None], reading.mean)
    parts = by_column(parts, reading.term_columns, len(reading.columns))[0]
    order = parts.abs().sum(1).argsort(descending=True, stable=True).tolist()

    # With several outputs, the printed account follows the largest.
    focus = int(output.argmax())
    lines = [describe_prediction(reading, output), "", f"By leaf, {_subject(reading, output, focus)}:"]
    lines += _leaf_lines(reading, leaves, focus)
    lines += ["", "By column:", f"  {baseline[focus]:+10.4g}  baseline"]
    used = [i for i in order if parts[i, focus]]
    used.sort(key=lambda i: -abs(parts[i, focus].item()))
    lines += [
        f"  {parts[i, focus]:+10.4g}  {reading.columns[i]} = {_value(values[i])}" for i in used[:PRINTED]
    ]
    if rest := used[PRINTED:]:
        lines.append(f"  {parts[rest, focus].sum():+10.4g}  {len(rest)} more")
    probabilities = reading.probabilities(output).tolist() if reading.logits else []
    return Explanation(
        _as_output(output),
        dict(zip(reading.classes, probabilities, strict=False)),
        leaves,
        _as_output(baseline),
        {reading.columns[i]: _as_output(parts[i]) for i in order},
        "\n".join(lines),
    )


def _memberships(
    reading: Reading, tree: int, inputs: Tensor, values: Any, max_terms: int | None
) -> Iterator[Membership]:
    def descend(node: Node, degree: float, path: tuple[Condition, ...]) -> Iterator[Membership]:
        if isinstance(node, Leaf):
            summary = "; ".join(describe_leaf(reading, tree, node))
            yield Membership(tree, node.index, degree, _as_output(degree * node.value), path, summary)
            return
        to_left = left_share(reading.layer, node.weight @ inputs + node.bias).item()
        for child, is_left, share in ((node.left, True, to_left), (node.right, False, 1 - to_left)):
            if share > 0:
                rule = describe_split(reading, node, max_terms, is_left)
                named = {reading.columns[column]: values[column] for column in rule.columns}
                condition = Condition(rule.sentence(is_left), share, named)
                yield from descend(child, degree * share, (*path, condition))

    return descend(unpack(reading.layer, tree), 1.0, ())


def _leaf_lines(reading: Reading, leaves: list[Membership], focus: int) -> Iterator[str]:
    amounts = [torch.tensor(m.contribution, dtype=torch.float64).flatten()[focus].item() for m in leaves]
    for membership, amount in zip(leaves[:PRINTED], amounts, strict=False):
        tree = f" of tree {membership.tree}" * (reading.layer.num_trees > 1)
        place = f"{percent(membership.degree)} in leaf {membership.leaf}{tree}"
        yield f"  {amount:+10.4g}  {place}: {membership.summary}"
        for condition in membership.conditions:
            yield from (f"{'':14}{line}" for line in str(condition).splitlines())
    if rest := amounts[PRINTED:]:
        yield f"  {sum(rest):+10.4g}  {len(rest)} more"


def _subject(reading: Reading, output: Tensor, focus: int) -> str:
    if len(output) == 1:
        name = f"log-odds of {reading.classes[1]}" if reading.logits else "output"
    elif len(output) == len(reading.classes):
        name = f"{'logit of' if reading.logits else 'output for'} {reading.classes[focus]}"
    else:
        name = f"output y{focus}"
    return f"the {name}, {output[focus]:+.4g}"


@torch.no_grad()
def _forward(reading: Reading, inputs: Tensor) -> Tensor:
    return reading.layer(inputs).reshape(-1, reading.layer.out_features).sum(0)


def _as_output(values: Tensor) -> Output:
    return values.item() if len(values) == 1 else values.numpy()


def _size(output: Output) -> float:
    return torch.tensor(output).abs().sum().item()


def _value(value: Any) -> str:
    return "missing" if value is None else f"{value:.7g}" if isinstance(value, float) else str(value)
