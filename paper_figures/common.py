"""The labels, colours, layout and number formats that the figures and tables share.

Every band, bar and ± is one standard error.
"""

from math import ceil
from textwrap import fill
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tel_triton.plot_style import BLUE, GREEN, GREY, ORANGE, PURPLE, SKY, VERMILION

# In inches. Shrunk to one column of a two-column page, 9-point text is still 6 points.
WIDTH = 5.0
# How many characters fit in that width, and how many of them a legend entry's marker takes.
LINE_LENGTH = 72
LEGEND_MARKER_LENGTH = 6

NAVY = "#00304D"
BROWN = "#7A2E00"


class Look(NamedTuple):
    """How a model is named and drawn."""

    label: str
    color: str
    marker: str


# A model has one colour in every figure, those of `tel-triton speed` included. Variants of the
# layer are blues, and dense networks are reds.
LOOKS = {
    "tel": Look("TEL", BLUE, "o"),
    "smooth_step": Look("Smooth-step", BLUE, "o"),
    "placed": Look("Trees, with init_from_data", BLUE, "o"),
    "random": Look("Trees, from random splits", SKY, "D"),
    "tel_small": Look("TEL, small", SKY, "D"),
    "tel_hidden": Look("TEL as hidden layer", NAVY, "^"),
    "sparse_grad": Look("Sparse step", PURPLE, "v"),
    "logistic": Look("Logistic", GREEN, "^"),
    "dense_compiled": Look("Dense PyTorch, compiled", VERMILION, "s"),
    "mlp": Look("MLP, in the time of the first", VERMILION, "s"),
    "dense": Look("Dense", VERMILION, "s"),
    "dense_large": Look("Dense, large", VERMILION, "s"),
    "dense_small": Look("Dense, small", BROWN, "v"),
    "trees": Look("Trees", BLUE, "o"),
    "gelu_mlp": Look("MLP", VERMILION, "s"),
    "swiglu": Look("SwiGLU", BROWN, "v"),
    "xgboost": Look("XGBoost", ORANGE, "s"),
    "logistic_regression": Look("Logistic regression", "black", "^"),
    "cart": Look("CART", GREY, "x"),
}


def look(name: str) -> dict[str, Any]:
    """`LOOKS[name]`, as keywords for Matplotlib."""
    return LOOKS[name]._asdict()


def split_by(frame: pd.DataFrame, column: str) -> dict[Any, pd.DataFrame]:
    """The rows for each value of a column, in the order in which the values first appear."""
    return dict(list(frame.groupby(column, sort=False)))


def panels(rows: int, columns: int, height: float, **sharing: Any) -> tuple[Figure, np.ndarray]:
    """Make a figure of the standard width.

    Args:
        rows, columns: Of panels.
        height: In inches.
        **sharing: Further keywords of `Figure.subplots`, such as `sharex`.

    Returns:
        The figure, and its axes [rows, columns].
    """
    figure = Figure(figsize=(WIDTH, height))
    return figure, figure.subplots(rows, columns, squeeze=False, **sharing)


def line_with_band(axes: Axes, frame: pd.DataFrame, x: str, y: str, **style: Any) -> None:
    """Plot the mean of column `y` at each value of column `x`, in a band of its standard error."""
    groups = frame.groupby(x)[y]
    mean = groups.mean()
    error = groups.sem()
    (line,) = axes.plot(mean.index, mean, **style)
    axes.fill_between(
        mean.index, mean - error, mean + error, color=line.get_color(), alpha=0.2, linewidth=0
    )


def points_with_bars(
    axes: Axes, frame: pd.DataFrame, by: str, x: str, y: str, **style: Any
) -> None:
    """For each value of column `by`, plot the means of `x` and `y`, with an error bar on `y`."""
    groups = frame.groupby(by)
    axes.errorbar(groups[x].mean(), groups[y].mean(), groups[y].sem(), elinewidth=0.8, **style)


def finish(figure: Figure, footnote: str = "", seeds: pd.Series | None = None) -> Figure:
    """Put the first panel's legend above the figure, and a footnote below it.

    Args:
        figure: It is changed in place, and returned.
        footnote: It is wrapped to the figure's width.
        seeds: The results' column of seeds. If given, the footnote says how many there are.
    """
    handles, labels = figure.axes[0].get_legend_handles_labels()
    if labels:
        legend_length = sum(len(label) + LEGEND_MARKER_LENGTH for label in labels)
        legend_rows = 1 if legend_length <= LINE_LENGTH else 2
        figure.legend(
            handles,
            labels,
            loc="outside upper center",
            ncols=ceil(len(labels) / legend_rows),
            columnspacing=1,
            handletextpad=0.4,
        )

    if footnote:
        text = fill(footnote, LINE_LENGTH)
        if seeds is not None:
            text += f"\nMean ± standard error of {seeds.nunique()} seeds."
        figure.supxlabel(text, fontsize=9, color=GREY)
    return figure


def mean_and_error(values: pd.Series, digits: int = 3) -> str:
    """The mean and its standard error, such as "0.953 ± 0.002"."""
    return f"{values.mean():.{digits}f} ± {values.sem():.{digits}f}"


def signed(value: float, spec: str) -> str:
    """`format(value, spec)`, always with a plus or a typographic minus."""
    return format(value, "+" + spec).replace("-", "−")


def span(lowest: str, highest: str) -> str:
    """A range such as "1.4 to 2.6", or one number if its ends are written alike."""
    return lowest if lowest == highest else f"{lowest} to {highest}"
