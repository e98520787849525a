"""The names, colours and marks that the figures share. Every band and bar is one standard error."""

from math import ceil
from textwrap import fill
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tel_triton.plot_style import BLUE, GREEN, GREY, ORANGE, PURPLE, SKY, VERMILION

WIDTH = 5.0  # inches: shrunk to one column of a two-column page, 9-point text is still 6 points
LINE = 72  # characters in that width


class Look(NamedTuple):
    label: str
    color: str
    marker: str


# One colour for each model, as in `tel-triton speed`. Variants of the layer are blues, and dense networks reds.
LOOKS = {
    "tel": Look("TEL", BLUE, "o"),
    "smooth_step": Look("Smooth-step", BLUE, "o"),
    "placed": Look("Trees, with init_from_data", BLUE, "o"),
    "random": Look("Trees, from random splits", SKY, "D"),
    "tel_small": Look("TEL, small", SKY, "D"),
    "tel_hidden": Look("TEL as hidden layer", "#00304D", "^"),
    "sparse_grad": Look("Sparse step", PURPLE, "v"),
    "logistic": Look("Logistic", GREEN, "^"),
    "dense_compiled": Look("Dense PyTorch, compiled", VERMILION, "s"),
    "mlp": Look("MLP, in the time of the first", VERMILION, "s"),
    "dense": Look("Dense", VERMILION, "s"),
    "dense_large": Look("Dense, large", VERMILION, "s"),
    "dense_small": Look("Dense, small", "#7A2E00", "v"),
    "xgboost": Look("XGBoost", ORANGE, "s"),
    "logistic_regression": Look("Logistic regression", "black", "^"),
    "cart": Look("CART", GREY, "x"),
}


def look(name: str) -> dict[str, Any]:
    return LOOKS[name]._asdict()


def panels(rows: int, columns: int, height: float, **sharing: Any) -> tuple[Figure, np.ndarray]:
    figure = Figure(figsize=(WIDTH, height))
    return figure, figure.subplots(rows, columns, squeeze=False, **sharing)


def line_with_band(axes: Axes, frame: pd.DataFrame, x: str, y: str, **style: Any) -> None:
    groups = frame.groupby(x)[y]
    mean, error = groups.mean(), groups.sem()
    (line,) = axes.plot(mean.index, mean, **style)
    axes.fill_between(
        mean.index, mean - error, mean + error, color=line.get_color(), alpha=0.2, linewidth=0
    )


def points_with_bars(
    axes: Axes, frame: pd.DataFrame, by: str, x: str, y: str, **style: Any
) -> None:
    """For each value of `by`, a point at the means of `x` and `y`."""
    groups = frame.groupby(by)
    axes.errorbar(groups[x].mean(), groups[y].mean(), groups[y].sem(), elinewidth=0.8, **style)


def finish(figure: Figure, footnote: str = "", seeds: pd.Series | None = None) -> Figure:
    """Put the first panel's legend above the figure, and the footnote below."""
    handles, labels = figure.axes[0].get_legend_handles_labels()
    if labels:
        columns = (
            len(labels)
            if sum(len(label) + 6 for label in labels) <= LINE
            else ceil(len(labels) / 2)
        )
        figure.legend(
            handles,
            labels,
            loc="outside upper center",
            ncols=columns,
            columnspacing=1,
            handletextpad=0.4,
        )
    if footnote:
        spread = "" if seeds is None else f"\nMean ± standard error of {seeds.nunique()} seeds."
        figure.supxlabel(fill(footnote, LINE) + spread, fontsize=9, color=GREY)
    return figure


def mean_and_error(values: pd.Series, digits: int = 3) -> str:
    return f"{values.mean():.{digits}f} ± {values.sem():.{digits}f}"


def signed(value: float, spec: str) -> str:
    return format(value, "+" + spec).replace("-", "−")
