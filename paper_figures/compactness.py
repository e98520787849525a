"""Test AUC against the number of parameters, and of trees."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator

from .common import LOOKS, finish, look, panels, points_with_bars

COMPETITIVE = 0.005  # how far below another's test AUC a model may be
SIZES = {"parameters": "Parameters", "max_trees": "Trees allowed", "trees": "Trees"}


def size_axis(axes: Axes, size: str) -> None:
    axes.set(xlabel=SIZES[size], xscale="log")
    axes.xaxis.set(major_locator=LogLocator(numticks=4), major_formatter=EngFormatter(sep=""))
    axes.minorticks_off()


def curves(axes: Axes, results: pd.DataFrame, trees: str, size: str) -> None:
    """Points are joined only along the trees: under tuning, more trees need not have more parameters."""
    for model, curve in results.groupby("model"):
        style = look(model) | {"linestyle": "-" if size == trees else "none", "linewidth": 1}
        points_with_bars(axes, curve, trees, size, "test_auc", **style)
    size_axis(axes, size)


def draw(frame: pd.DataFrame, size: str = "parameters") -> Figure:
    figure, grid = panels(2, frame.dataset.nunique(), height=4.3, sharey="col", sharex="col")
    for column, (dataset, results) in zip(
        grid.T, frame.groupby("dataset", sort=False), strict=True
    ):
        for axes, (_, part) in zip(column, results.groupby("depths"), strict=True):
            curves(axes, part, "max_trees", size)
        column[0].set(title=dataset, xlabel="")
    for axes, depths in zip(grid[:, 0], sorted(frame.depths.unique()), strict=True):
        axes.set_ylabel(f"Test AUC, {depths}")
    return finish(
        figure, f"Each point tuned in {frame.rounds[0]} rounds; XGBoost may stop early.", frame.seed
    )


def draw_details(frame: pd.DataFrame) -> Figure:
    return draw(frame, "max_trees")


def tables(frame: pd.DataFrame) -> dict[str, pd.DataFrame]:
    return {"compactness": savings(frame, ["depths", "max_trees"])}


def savings(frame: pd.DataFrame, settings: list[str]) -> pd.DataFrame:
    """XGBoost at the size that validates best, against the smallest of each model that competes with it."""

    def describe(point: pd.Series) -> str:
        return f"{point.parameters:,.0f} ({point.test_auc:.3f})"

    rows = []
    for dataset, results in frame.groupby("dataset", sort=False):
        points = results.groupby(["model", *settings], dropna=False)[
            ["parameters", "test_auc", "validation_auc"]
        ].mean()
        best = points.loc["xgboost"].nlargest(1, "validation_auc").iloc[0]
        competitive = points[points.test_auc >= best.test_auc - COMPETITIVE].sort_values(
            "parameters"
        )
        row = {"Data set": dataset, "Best XGBoost": describe(best)}
        for model in ("tel", "xgboost"):
            label, found = (
                LOOKS[model].label,
                competitive[competitive.index.get_level_values("model") == model],
            )
            row[f"Smallest competitive {label}"] = describe(found.iloc[0]) if len(found) else "none"
            row[f"Saving, {label}"] = (
                f"{best.parameters / found.parameters.iloc[0]:.1f}×" if len(found) else ""
            )
        rows.append(row)
    return pd.DataFrame(rows)
