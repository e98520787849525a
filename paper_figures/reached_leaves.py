"""Leaves reached against epoch, a line per gamma."""

import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure

from .common import finish, line_with_band, panels

DASHES = ("-", "--", "-.", ":")
BLUES = colormaps["Blues"]  # every line is the smooth-step layer


def draw(frame: pd.DataFrame) -> Figure:
    figure, (row,) = panels(1, frame.dataset.nunique(), height=2.9, sharey=True)
    depth = int(frame.depth[0])
    for axes, (dataset, results) in zip(row, frame.groupby("dataset", sort=False), strict=True):
        for i, (gamma, curve) in enumerate(results.groupby("gamma")):
            style = {"label": rf"$\gamma = {gamma:g}$", "linestyle": DASHES[i % len(DASHES)]}
            shade = BLUES(0.45 + 0.55 * (i + 1) / frame.gamma.nunique())
            line_with_band(axes, curve, "epoch", "reached_leaves", color=shade, **style)
        axes.set(title=dataset, xlabel="Epoch")
    row[0].set_yscale("log", base=2)
    ticks = [2**level for level in range(0, depth + 1, 2)]
    row[0].set_yticks(ticks, map(str, ticks))
    row[0].set_ylabel(f"Leaves reached, of {2**depth}")
    return finish(
        figure, f"One tree of depth {depth}, learning rate {frame.learning_rate[0]:g}.", frame.seed
    )
