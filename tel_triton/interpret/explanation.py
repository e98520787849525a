"""Why one row got its prediction."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Unpack

import numpy as np
from torch import Tensor

from .attribution import attribute
from .inputs import Row
from .leaves import describe_leaf, describe_prediction
from .rules import check_max_terms, describe_split, format_number, format_percent
from .structure import Leaf, Node, Split, left_share, unpack
from .view import Model, ModelView, Names, probabilities, view_of

# A float if the layer has one output, and otherwise an array of them.
Output = Any

# The printed text lists at most this many leaves and columns, and sums up the rest.
PRINTED_LEAVES = 3
PRINTED_COLUMNS = 5
# A leaf needs this membership to count towards the number of leaves listed.
MIN_PRINTED_DEGREE = 0.01
# A column's contribution below this fraction of the largest is rounding error.
ROUNDING_ERROR = 1e-6


@dataclass(frozen=True)
class Condition:
    """One split on the path from the root to a leaf.

    Attributes:
        rule: the split in words, for the branch taken.
        degree: the fraction of the row that took this branch.
        values: the row's values in the columns that the rule names.
        printed_values: the same as text.
    """

    rule: str
    degree: float
    values: dict[str, Any]
    printed_values: str = field(default="", repr=False, compare=False)

    def __str__(self) -> str:
        values = f"\n      with {self.printed_values}" if self.printed_values else ""
        return f"{format_percent(self.degree):>4}  {self.rule}{values}"


@dataclass(frozen=True)
class Membership:
    """A leaf that the row reaches.

    Attributes:
        tree: the index of the tree.
        leaf: the index of the leaf in it.
        degree: the product of the conditions' degrees. Those of one tree add up to 1.
        contribution: `degree` times the leaf's value.
        conditions: the splits from the root down.
        summary: the leaf's prediction and rows, in words.
    """

    tree: int
    leaf: int
    degree: float
    contribution: Output
    conditions: tuple[Condition, ...]
    summary: str


@dataclass(frozen=True, repr=False)
class Explanation:
    """Two exact breakdowns of one row's output: by leaf, and by column.

    Outputs and contributions are floats if the layer has one output, and otherwise arrays.

    Attributes:
        output: a classifier's `decision_function`, or a regressor's `predict`.
        probabilities: by class label. It is empty unless the outputs are logits.
        leaves: the leaves reached, the largest first. Their contributions add up to `output`.
        baseline: the output for the mean of the inputs.
        contributions: by column name, the largest first. They add up to `output - baseline`.
        text: both breakdowns in words, which is what `print` shows.
    """

    output: Output
    probabilities: dict[Any, float]
    leaves: list[Membership]
    baseline: Output
    contributions: dict[str, Output]
    text: str = field(compare=False)

    def __repr__(self) -> str:
        return self.text


class _Entry(NamedTuple):
    """One line of a printed breakdown."""

    amount: float
    text: str


def explain(
    model: Model,
    row: Any,
    x: Any = None,
    y: Any = None,
    *,
    max_terms: int | None = 3,
    **names: Unpack[Names],
) -> Explanation:
    """Finds the leaves that a row reaches, and what each leaf and column adds to its output.

    A bare layer's trees are added up, whatever its `sum_trees`.

    Args:
        model: a fitted estimator or a `TreeEnsemble`.
        row: one row, as a Series, dict, named tuple, array or table.
        x, y: as in `export_text`. Without `x`, a bare layer's baseline is its output at zero.
        max_terms, **names: as in `export_text`.

    Returns:
        The explanation, which prints as text.

    Example:
        why = explain(model, X.iloc[0])
        print(why)
        most_influential_column = next(iter(why.contributions))
    """
    check_max_terms(max_terms)
    view = view_of(model, x, y, **names)
    row = view.read_row(row)

    attribution = attribute(view.layer, row.inputs[None], view.mean)
    output = attribution.output[0]
    contributions = view.sum_by_column(attribution.contributions)[0]
    # Of several outputs, the largest decides the order of the entries, and is the one printed.
    top = int(output.argmax())
    leaves = _sorted_memberships(view, row, max_terms, top)
    columns = contributions[:, top].abs().argsort(descending=True, stable=True).tolist()

    by_column = [_Entry(attribution.baseline[top].item(), "baseline")]
    by_column += _column_entries(view, row, columns, contributions[:, top].tolist())
    lines = [describe_prediction(view, output)]
    lines += _unknown_category_notes(view, row)
    lines.append(f"\n{_describe_output(view, output, top)}, by leaf:")
    lines += _leaf_breakdown(view, leaves, top)
    lines.append("\nThe same by column:")
    lines += _breakdown(view, by_column, max_entries=1 + PRINTED_COLUMNS)

    by_class = {}
    if view.has_logits:
        by_class = dict(zip(view.classes, probabilities(output).tolist(), strict=True))
    return Explanation(
        output=_as_output(output),
        probabilities=by_class,
        leaves=leaves,
        baseline=_as_output(attribution.baseline),
        contributions={view.column_names[i]: _as_output(contributions[i]) for i in columns},
        text="\n".join(lines),
    )


def _sorted_memberships(
    view: ModelView, row: Row, max_terms: int | None, top: int
) -> list[Membership]:
    leaves: list[Membership] = []
    for tree in range(view.layer.num_trees):
        leaves.extend(_memberships(view, tree, row, max_terms))
    # For one tree the question is where the row belongs. For many, it is which leaves matter.
    if view.layer.num_trees == 1:
        return sorted(leaves, key=lambda leaf: -leaf.degree)
    return sorted(leaves, key=lambda leaf: -abs(_contribution_to(leaf, top)))


def _memberships(
    view: ModelView, tree: int, row: Row, max_terms: int | None
) -> Iterator[Membership]:
    def condition(split: Split, share: float, left: bool) -> Condition:
        rule = describe_split(view, split, max_terms, left=left, row=row)
        values = {view.column_names[column]: row.values[column] for column in rule.columns}
        printed = ", ".join(_describe_value(view, row, column) for column in rule.columns)
        return Condition(rule.sentence(holds=left), share, values, printed)

    def descend(node: Node, degree: float, path: tuple[Condition, ...]) -> Iterator[Membership]:
        if isinstance(node, Leaf):
            contribution = _as_output(degree * node.value)
            summary = "; ".join(describe_leaf(view, tree, node))
            yield Membership(tree, node.index, degree, contribution, path, summary)
            return
        to_left = left_share(view.layer, node.weight @ row.inputs + node.bias).item()
        to_right = 1 - to_left
        if to_left > 0:
            left_path = (*path, condition(node, to_left, left=True))
            yield from descend(node.left, degree * to_left, left_path)
        if to_right > 0:
            right_path = (*path, condition(node, to_right, left=False))
            yield from descend(node.right, degree * to_right, right_path)

    return descend(unpack(view.layer, tree), 1.0, ())


def _unknown_category_notes(view: ModelView, row: Row) -> Iterator[str]:
    for column in row.unknown_columns:
        yield (
            f"{view.column_names[column]} = {row.values[column]} is a new or rare category, "
            "and counts as average."
        )


def _leaf_breakdown(view: ModelView, leaves: list[Membership], top: int) -> Iterator[str]:
    entries = []
    for leaf in leaves:
        place = f"leaf {leaf.leaf}"
        if view.layer.num_trees > 1:
            place += f" of tree {leaf.tree}"
        heading = f"{format_percent(leaf.degree)} in {place}: {leaf.summary}"
        text = "\n".join([heading, *map(str, leaf.conditions)])
        entries.append(_Entry(_contribution_to(leaf, top), text))
    num_notable = sum(1 for leaf in leaves if leaf.degree >= MIN_PRINTED_DEGREE)
    return _breakdown(view, entries, max_entries=max(1, min(num_notable, PRINTED_LEAVES)))


def _column_entries(
    view: ModelView, row: Row, columns: list[int], amounts: list[float]
) -> Iterator[_Entry]:
    """Yields the `columns`, which come largest first, without those that add nothing."""
    negligible = ROUNDING_ERROR * abs(amounts[columns[0]])
    for column in columns:
        if abs(amounts[column]) > negligible:
            yield _Entry(amounts[column], _describe_value(view, row, column))


def _breakdown(view: ModelView, entries: list[_Entry], max_entries: int) -> Iterator[str]:
    """Yields the first entries and the sum of the rest, so that what is printed adds up too."""
    rest = entries[max_entries:]
    if len(rest) > 1:
        remainder = _Entry(sum(entry.amount for entry in rest), f"{len(rest)} more")
        entries = [*entries[:max_entries], remainder]
    digits = _printed_digits(view)
    # The extra width is for the sign, the point and an exponent.
    width = digits + 6
    indent = " " * (width + 2)
    for amount, text in entries:
        yield f"{amount:+{width}.{digits}g}  {text}".replace("\n", "\n" + indent)


def _describe_output(view: ModelView, output: Tensor, top: int) -> str:
    if len(output) == 1:
        name = f"log-odds of {view.class_names[1]}" if view.has_logits else "output"
    elif len(output) == len(view.classes):
        kind = "logit of" if view.has_logits else "output for"
        name = f"{kind} {view.class_names[top]}"
    else:
        name = f"output y{top}"
    return f"The {name}, {output[top]:+.{_printed_digits(view)}g}"


def _describe_value(view: ModelView, row: Row, column: int) -> str:
    value = row.values[column]
    if value is None:
        value = "missing"
    elif isinstance(value, float):
        value = format_number(value, view.column_scale(column))
    return f"{view.column_names[column]} = {value}"


def _printed_digits(view: ModelView) -> int:
    return max(4, view.leaf_digits)


def _as_output(values: Tensor) -> Output:
    return values.item() if len(values) == 1 else values.numpy()


def _contribution_to(leaf: Membership, output: int) -> float:
    return np.atleast_1d(leaf.contribution)[output].item()
