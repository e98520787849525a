"""Test AUC against the parameters that are not zero."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from paper_figures.common import finish, look, panels, points_with_bars, split_by

from .curves import format_size_axis, savings_table


def draw(frame: pd.DataFrame) -> Figure:
    """A panel for each data set."""
    datasets = split_by(frame, "dataset")
    figure, (row,) = panels(1, len(datasets), height=3.2)
    for axes, (dataset, results) in zip(row, datasets.items(), strict=True):
        _plot_models(axes, results)
        axes.set_title(f"{dataset}\n{results.seed.nunique()} seeds")
        format_size_axis(axes, "parameters")
    row[0].set_ylabel("Test AUC")

    footnote = (
        f"Depth {frame.depth[0]}. TEL has a point for each penalty, and XGBoost for each number of "
        "trees. Zeros are not counted. Mean ± standard error."
    )
    return finish(figure, footnote)


def tables(frame: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """The saving in parameters against the best XGBoost, and every point of the figure."""
    # XGBoost has no penalty, so the groups must include a missing one.
    groups = frame.groupby(["model", "trees", "split_l1", "dataset"], dropna=False)
    parameters = groups.parameters.mean().map("{:,.0f}".format)
    aucs = groups.test_auc.mean().map(" ({:.3f})".format)
    points = (parameters + aucs).unstack()[frame.dataset.unique()]
    return {
        "sparse_splits": savings_table(frame, ["trees", "split_l1"]),
        "sparse_splits_points": points.reset_index(names=["Model", "Trees", "Penalty"]),
    }


def _plot_models(axes: Axes, results: pd.DataFrame) -> None:
    xgboost = results[results.model == "xgboost"]
    style = look("xgboost") | {"linewidth": 1}
    points_with_bars(axes, xgboost, by="trees", x="parameters", y="test_auc", **style)

    for trees, curve in results[results.model == "tel"].groupby("trees"):
        style = look("tel") | {"linestyle": "none"}
        if trees == 1:
            style["label"] = f"TEL, {trees} tree"
        else:
            style["label"] = f"TEL, {trees} trees"
            style["markerfacecolor"] = "white"
        points_with_bars(axes, curve, by="split_l1", x="parameters", y="test_auc", **style)
