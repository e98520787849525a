"""The leaves that a row reaches, against the epoch."""

import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure

from paper_figures.common import finish, line_with_band, panels, split_by

DASHES = ("-", "--", "-.", ":")
# Every line is the smooth-step layer, so all are shades of its colour.
BLUES = colormaps["Blues"]


def draw(frame: pd.DataFrame) -> Figure:
    """A panel for each data set, with a line for each gamma. A larger gamma is darker."""
    datasets = split_by(frame, "dataset")
    gamma_count = frame.gamma.nunique()
    figure, (row,) = panels(1, len(datasets), height=2.9, sharey=True)
    for axes, (dataset, results) in zip(row, datasets.items(), strict=True):
        for index, (gamma, curve) in enumerate(results.groupby("gamma")):
            darkness = 0.45 + 0.55 * (index + 1) / gamma_count
            style = {
                "color": BLUES(darkness),
                "label": rf"$\gamma = {gamma:g}$",
                "linestyle": DASHES[index % len(DASHES)],
            }
            line_with_band(axes, curve, "epoch", "reached_leaves", **style)
        axes.set(title=dataset, xlabel="Epoch")

    depth = int(frame.depth[0])
    ticks = [2**level for level in range(0, depth + 1, 2)]
    row[0].set_yscale("log", base=2)
    row[0].set_yticks(ticks, [str(tick) for tick in ticks])
    row[0].set_ylabel(f"Leaves reached, of {2**depth}")
    setup = f"One tree of depth {depth}, learning rate {frame.learning_rate[0]:g}."
    return finish(figure, setup, frame.seed)
