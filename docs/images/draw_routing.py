"""Draw routing.png: the nodes that one row reaches in a tree, under smooth-step routing."""

from pathlib import Path

import matplotlib
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import tel_triton as tel
from tel_triton.plot_style import STYLE

DEPTH = 5
SPLITS = 2**DEPTH - 1
REACHED = "#0072B2"
FRACTIONAL = "#D55E00"
SKIPPED = "#C8C8C8"


def draw_curve(axes: Axes) -> None:
    logits = torch.linspace(-1.1, 1.1, 221)
    one_split = torch.ones(1, 1, 1)
    goes_left = tel.leaf_probabilities(logits[:, None], one_split)[:, 0, 0]
    axes.axvspan(-0.5, 0.5, color=FRACTIONAL, alpha=0.12, linewidth=0)
    axes.plot(logits, goes_left, color=REACHED, linewidth=2)
    axes.text(-0.8, 0.05, "exactly 0", ha="center")
    axes.text(0.8, 0.9, "exactly 1", ha="center")
    axes.text(0, 1.06, "both ways", ha="center", color=FRACTIONAL)
    axes.set_xticks([-0.5, 0, 0.5], ["−γ/2", "0", "γ/2"])
    axes.set(xlabel="A split's logit, w · x + b", ylabel="Probability of going left")
    axes.set(xlim=(-1.15, 1.15), ylim=(-0.04, 1.16), yticks=[0, 0.5, 1])
    axes.grid(False)


def position(node: int) -> np.ndarray:
    level = (node + 1).bit_length() - 1
    place_in_level = node + 1 - 2**level
    return np.array([(place_in_level + 0.5) / 2**level, -level])


def draw_tree(axes: Axes) -> None:
    torch.manual_seed(884)
    path = tel.decision_path(torch.randn(1, 8), torch.randn(1, SPLITS, 8) / 2)
    probabilities = dict(zip(path.node.tolist(), path.probability.tolist(), strict=True))

    for node in range(2 * SPLITS + 1):
        is_reached = node in probabilities
        is_fractional = 2 * node + 1 in probabilities and 2 * node + 2 in probabilities
        colour = REACHED if is_reached else SKIPPED
        if node > 0:
            edge = np.stack([position((node - 1) // 2), position(node)], axis=1)
            axes.plot(*edge, color=colour, linewidth=2 if is_reached else 0.7, zorder=0)
        if is_fractional:
            colour = FRACTIONAL
        marker = "s" if node >= SPLITS else "o"
        axes.scatter(*position(node), color=colour, marker=marker, s=45 if is_reached else 14)
        if is_reached and node >= SPLITS:
            x, y = position(node)
            axes.text(x, y - 0.55, f"{probabilities[node]:.2f}", ha="center", color=REACHED)

    for colour, label in [
        (REACHED, "Reached"),
        (FRACTIONAL, "Goes both ways, and has a gradient"),
        (SKIPPED, "Never computed"),
    ]:
        axes.scatter([], [], color=colour, label=label)
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 0.98), ncols=3, columnspacing=1)
    axes.set(xlim=(0, 1), ylim=(-DEPTH - 0.7, 0.3))
    axes.axis("off")


if __name__ == "__main__":
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(8, 2.6), layout="constrained")
        curve_axes, tree_axes = figure.subplots(1, 2, width_ratios=(1, 2))
        draw_curve(curve_axes)
        draw_tree(tree_axes)
        figure.savefig(Path(__file__).with_name("routing.png"), dpi=170)
