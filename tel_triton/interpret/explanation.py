"""Why one row got its prediction."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import inf
from typing import Any, Unpack

import numpy as np
from torch import Tensor

from .attribution import attribute
from .census import by_column
from .leaves import describe_leaf, describe_prediction
from .reading import Case, Names, Readable, Reading, check_max_terms, read
from .rules import describe_split, number, percent
from .structure import Leaf, Node, left_share, unpack

Output = Any  # a float where the layer has one output, and otherwise an array of them
PRINTED_LEAVES, PRINTED_COLUMNS = 3, 5


@dataclass(frozen=True)
class Condition:
    rule: str  # worded for the branch taken
    degree: float  # how much of the row took it
    values: dict[str, Any]  # the row's values in the columns that the rule names
    printed_values: str = field(default="", repr=False, compare=False)

    def __str__(self) -> str:
        values = f"\n      with {self.printed_values}" if self.printed_values else ""
        return f"{percent(self.degree):>4}  {self.rule}{values}"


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
    probabilities: dict[Any, float]  # by label; empty unless the outputs are logits
    leaves: list[Membership]
    baseline: Output
    contributions: dict[str, Output]
    text: str = field(compare=False)

    def __repr__(self) -> str:
        return self.text


def explain(
    model: Readable,
    row: Any,
    x: Any = None,
    y: Any = None,
    *,
    max_terms: int | None = 3,
    **names: Unpack[Names],
) -> Explanation:
    """The leaves that a row belongs to, the conditions on the way, and what leaves and columns contribute.

    x and y are as in `export_text`. Without x, a bare layer's baseline is its output at zero. Its trees are
    added up, whatever its `sum_trees`.
    """
    check_max_terms(max_terms)
    reading = read(model, x, y, **names)
    row = reading.read_row(row)
    trees = range(reading.layer.num_trees)
    leaves = [
        membership for tree in trees for membership in _memberships(reading, tree, row, max_terms)
    ]
    baseline, (output,), parts = attribute(reading.layer, row.inputs[None], reading.mean)
    parts = by_column(parts, reading.term_columns, len(reading.columns))[0]

    focus = int(
        output.argmax()
    )  # of several outputs, the order and the printed account follow the largest
    # In one tree the reader asks where the row belongs; among many, which leaves matter.
    leaves.sort(key=lambda m: -m.degree if len(trees) == 1 else -abs(_amount(m, focus)))
    columns = parts[:, focus].abs().argsort(descending=True, stable=True).tolist()
    by_leaves = [(_amount(m, focus), _leaf_text(m, len(trees))) for m in leaves]
    amounts = parts[:, focus].tolist()
    by_columns = [(baseline[focus].item(), "baseline")] + [
        (amounts[i], _value(reading, row, i))
        for i in columns
        if abs(amounts[i]) > 1e-6 * abs(amounts[columns[0]])  # the rest is rounding
    ]
    notable = sum(m.degree >= 0.01 for m in leaves)
    lines = [
        describe_prediction(reading, output),
        *(
            f"{reading.columns[i]} = {row.values[i]} is a new or rare category, and counts as average."
            for i in row.unknown
        ),
        f"\n{_subject(reading, output, focus)}, by leaf:",
        *_account(reading, by_leaves, max(1, min(notable, PRINTED_LEAVES))),
        "\nThe same by column:",
        *_account(reading, by_columns, 1 + PRINTED_COLUMNS),
    ]
    return Explanation(
        _as_output(output),
        dict(zip(reading.classes, reading.probabilities(output).tolist(), strict=True))
        if reading.logits
        else {},
        leaves,
        _as_output(baseline),
        {reading.columns[i]: _as_output(parts[i]) for i in columns},
        "\n".join(lines),
    )


def _memberships(
    reading: Reading, tree: int, row: Case, max_terms: int | None
) -> Iterator[Membership]:
    def descend(node: Node, degree: float, path: tuple[Condition, ...]) -> Iterator[Membership]:
        if isinstance(node, Leaf):
            summary = "; ".join(describe_leaf(reading, tree, node))
            yield Membership(
                tree, node.index, degree, _as_output(degree * node.value), path, summary
            )
            return
        to_left = left_share(reading.layer, node.weight @ row.inputs + node.bias).item()
        for child, is_left, share in ((node.left, True, to_left), (node.right, False, 1 - to_left)):
            if share > 0:
                rule = describe_split(reading, node, max_terms, left=is_left, row=row)
                named = {reading.columns[column]: row.values[column] for column in rule.columns}
                printed = ", ".join(_value(reading, row, column) for column in rule.columns)
                condition = Condition(rule.sentence(is_left), share, named, printed)
                yield from descend(child, degree * share, (*path, condition))

    return descend(unpack(reading.layer, tree), 1.0, ())


def _leaf_text(membership: Membership, trees: int) -> str:
    place = f"leaf {membership.leaf}" + f" of tree {membership.tree}" * (trees > 1)
    heading = f"{percent(membership.degree)} in {place}: {membership.summary}"
    return "\n".join([heading, *map(str, membership.conditions)])


def _account(reading: Reading, entries: list[tuple[float, str]], most: int) -> Iterator[str]:
    """The first entries and the sum of the rest, so that what is printed adds up too."""
    if len(rest := entries[most:]) > 1:
        entries = [*entries[:most], (sum(amount for amount, _ in rest), f"{len(rest)} more")]
    digits = max(4, reading.digits)
    for amount, text in entries:
        yield f"{amount:+{digits + 6}.{digits}g}  {text}".replace("\n", "\n" + " " * (digits + 8))


def _subject(reading: Reading, output: Tensor, focus: int) -> str:
    if len(output) == 1:
        name = f"log-odds of {reading.class_names[1]}" if reading.logits else "output"
    elif len(output) == len(reading.classes):
        name = f"{'logit of' if reading.logits else 'output for'} {reading.class_names[focus]}"
    else:
        name = f"output y{focus}"
    return f"The {name}, {output[focus]:+.{max(4, reading.digits)}g}"


def _as_output(values: Tensor) -> Output:
    return values.item() if len(values) == 1 else values.numpy()


def _amount(membership: Membership, focus: int) -> float:
    return np.atleast_1d(membership.contribution)[focus].item()


def _value(reading: Reading, row: Case, column: int) -> str:
    if isinstance(value := row.values[column], float):
        value = number(value, reading.column_spread.get(column, inf))
    return f"{reading.columns[column]} = {'missing' if value is None else value}"
