"""The names, colours and marks that the figures share. Every band and bar is one standard error."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tel_triton.style import BLUE, GREEN, GREY, ORANGE, SKY, VERMILION

WIDTH = 7.0  # inches: a two-column page


class Look(NamedTuple):
    label: str
    color: str
    marker: str


LOOKS = {
    "smooth_step": Look("Smooth-step", BLUE, "o"),
    "logistic": Look("Logistic", VERMILION, "s"),
    "tel": Look("TEL", BLUE, "o"),
    "xgboost": Look("XGBoost", VERMILION, "s"),
    "logistic_regression": Look("Logistic regression", GREEN, "^"),
    "cart": Look("CART", GREY, "x"),
    "placed": Look("Trees, with init_from_data", BLUE, "o"),
    "random": Look("Trees, from random splits", VERMILION, "s"),
    "mlp": Look("MLP, in the same time as the first", GREEN, "^"),
    "dense": Look("Dense", ORANGE, "s"),
    "dense_small": Look("Dense, small", VERMILION, "v"),
    "tel_hidden": Look("TEL as hidden layer", GREEN, "^"),
    "tel_small": Look("TEL, small", SKY, "D"),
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
    axes.fill_between(mean.index, mean - error, mean + error, color=line.get_color(), alpha=0.2, linewidth=0)


def finish(figure: Figure, footnote: str = "", seeds: pd.Series | None = None) -> Figure:
    """Put the first panel's legend above the figure, and the footnote below."""
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper center", ncols=len(labels))
    if footnote:
        spread = "" if seeds is None else f" Mean ± standard error of {seeds.nunique()} seeds."
        figure.supxlabel(footnote + spread, fontsize=8, color=GREY)
    return figure


def mean_and_error(values: pd.Series, digits: int = 3) -> str:
    return f"{values.mean():.{digits}f} ± {values.sem():.{digits}f}"


def signed(value: float, spec: str) -> str:
    return format(value, "+" + spec).replace("-", "−")
