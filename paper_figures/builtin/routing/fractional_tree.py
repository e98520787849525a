"""The nodes that one row reaches, beside its fractional tree.

A split is *fractional* if the row reaches both of its children. The fractional tree has only those
splits and the reached leaves. Nodes are numbered breadth-first from 0, so the children of node i
are 2i + 1 and 2i + 2.
"""

from collections.abc import Sequence
from statistics import mean
from typing import NamedTuple

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from paper_figures.common import finish, panels
from tel_triton.plot_style import BLUE, GREEN, GREY, ORANGE

LIGHT_GREY = "#D0D0D0"

# Each node's parent, or None for the root.
Parents = dict[int, int | None]
Positions = dict[int, tuple[float, int]]


class NodeKind(NamedTuple):
    """Nodes that are drawn alike, and share an entry in the legend."""

    label: str
    nodes: set[int]
    color: str
    marker: str


def draw(frame: pd.DataFrame) -> Figure:
    """The whole tree, of which the forward pass visits the reached nodes, and the backward's."""
    depth = int(frame.depth[0])
    probability = dict(zip(frame.node, frame.probability, strict=True))
    reached = set(probability)

    first_leaf = 2**depth - 1
    all_nodes = range(2 ** (depth + 1) - 1)
    whole_tree = {node: _parent(node) for node in all_nodes}
    fractional_tree = fractional_parents(reached, depth)
    reached_leaves = [node for node in fractional_tree if node >= first_leaf]
    kinds = [
        NodeKind("Fractional split", set(fractional_tree) - set(reached_leaves), ORANGE, "D"),
        NodeKind("One-way split", reached - set(fractional_tree), BLUE, "o"),
        NodeKind("Reached leaf, with its probability", set(reached_leaves), GREEN, "s"),
        NodeKind("Not reached", set(all_nodes) - reached, LIGHT_GREY, "."),
    ]
    figure, ((left, right),) = panels(1, 2, height=3.1, width_ratios=(5, 3), sharey=True)

    positions = _lay_out(whole_tree, leaves=all_nodes[first_leaf:])
    _draw_tree(left, whole_tree, positions, reached, kinds)
    left.margins(0.08, 0.12)
    left.set_title(f"Reached tree\nforward, {len(reached)} of {len(all_nodes)} nodes")

    positions = _lay_out(fractional_tree, leaves=reached_leaves)
    _draw_tree(right, fractional_tree, positions, reached, kinds)
    for leaf in reached_leaves:
        text = f"{probability[leaf]:.3f}".removeprefix("0")
        right.annotate(
            text, positions[leaf], (0, -15), textcoords="offset points", ha="center", fontsize=9
        )
    right.margins(0.25, 0.12)
    right.set_title(f"Fractional tree\nbackward, {len(fractional_tree)} nodes")

    setup = f"One test row of {frame.dataset[0]}, in a tree trained for {frame.epochs[0]} epochs."
    return finish(figure, setup)


def fractional_parents(reached: set[int], depth: int) -> Parents:
    """Build the fractional tree.

    Args:
        reached: The nodes that a row reaches.
        depth: The whole tree's.

    Returns:
        For each fractional split and reached leaf, the nearest fractional split above it.
    """
    splits = {node for node in reached if {2 * node + 1, 2 * node + 2} <= reached}
    leaves = {node for node in reached if node >= 2**depth - 1}
    parents: Parents = {}
    for node in sorted(splits | leaves):
        splits_above = [ancestor for ancestor in _ancestors(node) if ancestor in splits]
        parents[node] = splits_above[0] if splits_above else None
    return parents


def _parent(node: int) -> int | None:
    return (node - 1) // 2 if node > 0 else None


def _ancestors(node: int) -> list[int]:
    """The nodes above this one in the whole tree, nearest first."""
    parent = _parent(node)
    return [] if parent is None else [parent, *_ancestors(parent)]


def _lay_out(tree: Parents, leaves: Sequence[int]) -> Positions:
    """The leaves stand one apart. A split stands midway over its leaves, at its own level."""
    paths = [[leaf, *_ancestors(leaf)] for leaf in leaves]
    positions: Positions = {}
    for node in tree:
        leaf_places = [place for place, path in enumerate(paths) if node in path]
        level = len(_ancestors(node))
        positions[node] = (mean(leaf_places), -level)
    return positions


def _draw_tree(
    axes: Axes, tree: Parents, positions: Positions, reached: set[int], kinds: list[NodeKind]
) -> None:
    for node, parent in tree.items():
        if parent is not None:
            x, y = zip(positions[parent], positions[node], strict=True)
            axes.plot(x, y, color=GREY if node in reached else LIGHT_GREY, zorder=1)

    for kind in kinds:
        points = [positions[node] for node in tree if node in kind.nodes]
        if points:
            x, y = zip(*points, strict=True)
            axes.scatter(x, y, s=60, c=kind.color, marker=kind.marker, label=kind.label)
    axes.set_axis_off()
