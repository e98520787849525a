"""The two routing functions and their derivatives."""

import pandas as pd
from matplotlib.figure import Figure

from .common import finish, look, panels


def draw(frame: pd.DataFrame) -> Figure:
    figure, (row,) = panels(1, 2, height=2.7)
    gamma = frame.gamma[0]
    labels = {"left": "Probability of going left, $S(t)$", "slope": "Derivative, $S'(t)$"}
    for axes, (column, label) in zip(row, labels.items(), strict=True):
        for routing, curve in frame.groupby("routing", sort=False):
            dashes = "--" if routing == "logistic" else "-"
            axes.plot(
                curve.logit, curve[column], **look(routing) | {"marker": "", "linestyle": dashes}
            )
        band = rf"$|t| < \gamma/2$, with $\gamma = {gamma:g}$"
        axes.axvspan(-gamma / 2, gamma / 2, color="black", alpha=0.06, linewidth=0, label=band)
        axes.set(xlabel="Split logit, $t$", ylabel=label)
    return finish(figure)
