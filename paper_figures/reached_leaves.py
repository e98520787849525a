"""Leaves reached against epoch, a line per gamma."""

import pandas as pd
from matplotlib.figure import Figure

from .common import finish, line_with_band, panels

DASHES = ("-", "--", "-.", ":")


def draw(frame: pd.DataFrame) -> Figure:
    figure, (row,) = panels(1, frame.dataset.nunique(), height=3.0, sharey=True)
    depth = int(frame.depth[0])
    for axes, (dataset, results) in zip(row, frame.groupby("dataset", sort=False), strict=True):
        for i, (gamma, curve) in enumerate(results.groupby("gamma")):
            style = {"label": rf"$\gamma = {gamma:g}$", "linestyle": DASHES[i % len(DASHES)]}
            line_with_band(axes, curve, "epoch", "reached_leaves", **style)
        axes.set(title=dataset, xlabel="Epoch")
    row[0].set_yscale("log", base=2)
    ticks = [2**level for level in range(0, depth + 1, 2)]
    row[0].set_yticks(ticks, map(str, ticks))
    row[0].set_ylabel(f"Leaves reached per row, of {2**depth}")
    return finish(figure, f"One tree of depth {depth}, learning rate {frame.learning_rate[0]:g}.", frame.seed)
