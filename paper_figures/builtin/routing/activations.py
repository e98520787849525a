"""The two routing functions and their derivatives."""

import pandas as pd
from matplotlib.figure import Figure

from paper_figures.common import finish, look, panels, split_by

AXIS_LABELS = {"left": "Probability of going left, $S(t)$", "slope": "Derivative, $S'(t)$"}


def draw(frame: pd.DataFrame) -> Figure:
    """A panel for the functions and one for their derivatives, with the band shaded."""
    figure, (row,) = panels(1, 2, height=2.7)
    gamma = frame.gamma[0]
    band_label = rf"$|t| < \gamma/2$, with $\gamma = {gamma:g}$"
    for axes, (column, axis_label) in zip(row, AXIS_LABELS.items(), strict=True):
        for routing, curve in split_by(frame, "routing").items():
            dashes = "--" if routing == "logistic" else "-"
            style = look(routing) | {"marker": "", "linestyle": dashes}
            axes.plot(curve.logit, curve[column], **style)
        axes.axvspan(
            -gamma / 2, gamma / 2, color="black", alpha=0.06, linewidth=0, label=band_label
        )
        axes.set(xlabel="Split logit, $t$", ylabel=axis_label)
    return finish(figure)
