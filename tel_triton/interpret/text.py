"""Trees as indented rules."""

from collections.abc import Iterator
from typing import Any, Unpack

from .leaves import describe_leaf, describe_rows
from .reading import Names, Readable, Reading, check_max_terms, read
from .rules import describe_routing, describe_split
from .structure import Leaf, Node, unpack


def export_text(
    model: Readable,
    x: Any = None,
    y: Any = None,
    *,
    tree: int | None = None,
    max_terms: int | None = 3,
    **names: Unpack[Names],
) -> str:
    """The rules of one tree, or of all, with each leaf's prediction and the rows behind it.

    Rows are counted in x and y if given, and otherwise as an estimator last counted them. A split with more
    than `max_terms` terms is shown by its largest, with the others at their means, and says so.
    """
    check_max_terms(max_terms)
    reading = read(model, x, y, **names)
    trees = reading.layer.num_trees
    if tree is not None:
        reading.check_tree(tree)
    lines = []
    for index in range(trees) if tree is None else [tree]:
        if trees > 1:
            lines.append(f"Tree {index} of {trees}")
        lines += [*_lines(reading, index, unpack(reading.layer, index), max_terms, "", ""), ""]
    return "\n".join([*lines, describe_routing(reading)])


def _lines(
    reading: Reading, tree: int, node: Node, max_terms: int | None, branch: str, indent: str
) -> Iterator[str]:
    if isinstance(node, Leaf):
        yield f"{branch}leaf {node.index}: {'; '.join(describe_leaf(reading, tree, node))}"
        return
    rows = f"; {describe_rows(reading.census.rows(tree, node))}" if reading.census else ""
    yield f"{branch}{describe_split(reading, node, max_terms).sentence()}{rows}"
    yield from _lines(reading, tree, node.left, max_terms, f"{indent}├─ yes: ", f"{indent}│  ")
    yield from _lines(reading, tree, node.right, max_terms, f"{indent}└─ no: ", f"{indent}   ")
