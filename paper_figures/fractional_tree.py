"""One row's reached tree beside its fractional tree."""

from collections.abc import Iterable

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tel_triton.plot_style import BLUE, GREEN, GREY, ORANGE

from .common import finish, panels

UNREACHED = "#D0D0D0"


def ancestors(node: int) -> list[int]:
    """Nearest first."""
    return [((node + 1) >> up) - 1 for up in range(1, (node + 1).bit_length())]


def fractional_parents(reached: set[int], depth: int) -> dict[int, int | None]:
    """The reached tree without the splits that send the row one way only: each node's parent in it."""
    fractional = {node for node in reached if {2 * node + 1, 2 * node + 2} <= reached}
    leaves = {node for node in reached if node >= 2**depth - 1}
    return {
        node: next((above for above in ancestors(node) if above in fractional), None)
        for node in sorted(fractional | leaves)
    }


def draw(frame: pd.DataFrame) -> Figure:
    figure, ((full, reduced),) = panels(1, 2, height=3.1, width_ratios=(5, 3), sharey=True)
    depth, probability = int(frame.depth[0]), dict(zip(frame.node, frame.probability, strict=True))
    reached, nodes = set(probability), range(2 ** (depth + 1) - 1)
    parents = fractional_parents(reached, depth)
    leaves = [node for node in parents if node >= 2**depth - 1]

    def across(node: int, spread: Iterable[int]) -> float:
        """Midway over the node's share of these leaves, which stand one apart."""
        return pd.Series(
            [i for i, leaf in enumerate(spread) if node in (leaf, *ancestors(leaf))]
        ).mean()

    def plot(axes: Axes, tree: dict[int, int | None], spread: Iterable[int]) -> None:
        place = {node: (across(node, spread), -len(ancestors(node))) for node in tree}
        for node, parent in tree.items():
            if parent is not None:
                color = GREY if node in reached else UNREACHED
                axes.plot(*zip(place[parent], place[node], strict=True), color=color, zorder=1)
        for label, members, color, marker in (
            ("Fractional split", set(parents) - set(leaves), ORANGE, "D"),
            ("One-way split", reached - set(parents), BLUE, "o"),
            ("Reached leaf, with its probability", set(leaves), GREEN, "s"),
            ("Not reached", set(nodes) - reached, UNREACHED, "."),
        ):
            if points := [place[node] for node in tree if node in members]:
                x, y = zip(*points, strict=True)
                axes.scatter(x, y, s=60, c=color, marker=marker, label=label)
        for leaf in leaves if axes is reduced else ():
            text = f"{probability[leaf]:.3f}".removeprefix("0")
            axes.annotate(
                text, place[leaf], (0, -15), textcoords="offset points", ha="center", fontsize=9
            )
        axes.margins(0.08 if axes is full else 0.25, 0.12)
        axes.set_axis_off()

    plot(full, {node: (node - 1) // 2 if node else None for node in nodes}, nodes[2**depth - 1 :])
    plot(reduced, parents, leaves)
    full.set_title(f"Reached tree\nforward, {len(reached)} of {len(nodes)} nodes")
    reduced.set_title(f"Fractional tree\nbackward, {len(parents)} nodes")
    return finish(
        figure,
        f"One test row of {frame.dataset[0]}, in a tree trained for {frame.epochs[0]} epochs.",
    )
