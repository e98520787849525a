"""Trees as indented rules."""

from collections.abc import Iterator
from typing import Any, Unpack

from .leaves import describe_leaf, describe_rows
from .rules import check_max_terms, describe_routing, describe_split
from .structure import Leaf, Node, unpack
from .view import Model, ModelView, Names, view_of


def export_text(
    model: Model,
    x: Any = None,
    y: Any = None,
    *,
    tree: int | None = None,
    max_terms: int | None = 3,
    **names: Unpack[Names],
) -> str:
    """Writes the rules of a model's trees, with each leaf's prediction and the rows behind it.

    Args:
        model: a fitted estimator or a `TreeEnsemble`.
        x, y: the rows to count, and their targets. Without them, an estimator reports the rows
            that it last counted.
        tree: the index of one tree, or None for all.
        max_terms: a split with more terms is shown by its largest, with the others at their
            means, and says so. None shows them all.
        **names: `feature_names`, `class_names`, and `logits=True` if a bare layer gives logits.

    Returns:
        One line for each node, and a last line that explains the ± in the rules.

    Example:
        >>> print(export_text(layer, feature_names=["age", "dose"], logits=True))
        age + 0.5 × dose ≥ 2 ± 0.12
        ├─ yes: leaf 0: P(class 1) = 0.731
        └─ no: leaf 1: P(class 1) = 0.269
        <BLANKLINE>
        Within ± of a threshold, a row goes partly both ways.
    """
    check_max_terms(max_terms)
    view = view_of(model, x, y, **names)
    num_trees = view.layer.num_trees
    if tree is None:
        trees = list(range(num_trees))
    else:
        view.check_tree(tree)
        trees = [tree]

    lines = []
    for index in trees:
        if num_trees > 1:
            lines.append(f"Tree {index} of {num_trees}")
        lines.extend(_tree_lines(view, index, max_terms))
        lines.append("")
    lines.append(describe_routing(view))
    return "\n".join(lines)


def _tree_lines(view: ModelView, tree: int, max_terms: int | None) -> Iterator[str]:
    def lines(node: Node, prefix: str, indent: str) -> Iterator[str]:
        """The node's own line starts with `prefix`, and those below it with `indent`."""
        if isinstance(node, Leaf):
            summary = "; ".join(describe_leaf(view, tree, node))
            yield f"{prefix}leaf {node.index}: {summary}"
            return
        line = prefix + describe_split(view, node, max_terms).sentence()
        if view.census:
            line += f"; {describe_rows(view.census.rows(tree, node))}"
        yield line
        yield from lines(node.left, f"{indent}├─ yes: ", f"{indent}│  ")
        yield from lines(node.right, f"{indent}└─ no: ", f"{indent}   ")

    return lines(unpack(view.layer, tree), "", "")
