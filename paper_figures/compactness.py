"""Test AUC against the number of trees and of parameters."""

import pandas as pd
from matplotlib.figure import Figure

from .common import LOOKS, finish, line_with_band, look, panels

COMPETITIVE = 0.005  # how far below XGBoost's test AUC a model may be
SIZE = ["model", "depths", "max_trees"]


def draw(frame: pd.DataFrame) -> Figure:
    figure, grid = panels(2, frame.dataset.nunique(), height=4.9, sharey="col")
    for (by_trees, by_size), (dataset, results) in zip(grid.T, frame.groupby("dataset", sort=False), strict=True):
        for (model, depths), curve in results.groupby(["model", "depths"]):
            style = look(model) | {"label": f"{LOOKS[model].label}, {depths}"}
            if depths == "tuned depth":
                style |= {"linestyle": "--", "markerfacecolor": "white", "linewidth": 1}
            line_with_band(by_trees, curve, "max_trees", "test_auc", **style)
            mean_size = curve.groupby("max_trees").parameters.transform("mean")
            line_with_band(by_size, curve.assign(parameters=mean_size), "parameters", "test_auc", **style)
        by_trees.set(title=dataset, xlabel="Trees allowed", xscale="log")
        by_trees.xaxis.set_major_formatter("{x:g}")
        by_size.set(xlabel="Parameters", xscale="log")
    for axes in grid[:, 0]:
        axes.set_ylabel("Test AUC")
    return finish(figure, f"Each point tuned in {frame.rounds[0]} rounds; XGBoost may stop early.", frame.seed)


def tables(frame: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """XGBoost at the size that validates best, against the smallest of each model that competes with it."""

    def describe(point: pd.Series) -> str:
        return f"{point.parameters:,.0f} ({point.test_auc:.3f})"

    rows = []
    for dataset, results in frame.groupby("dataset", sort=False):
        points = results.groupby(SIZE)[["parameters", "test_auc", "validation_auc"]].mean()
        best = points.loc["xgboost"].nlargest(1, "validation_auc").iloc[0]
        competitive = points[points.test_auc >= best.test_auc - COMPETITIVE].sort_values("parameters")
        row = {"Data set": dataset, "Best XGBoost": describe(best)}
        for model in ("tel", "xgboost"):
            label, found = (LOOKS[model].label, competitive[competitive.index.get_level_values("model") == model])
            row[f"Smallest competitive {label}"] = describe(found.iloc[0]) if len(found) else "none"
            row[f"Saving, {label}"] = f"{best.parameters / found.parameters.iloc[0]:.1f}×" if len(found) else ""
        rows.append(row)
    return {"compactness": pd.DataFrame(rows)}
