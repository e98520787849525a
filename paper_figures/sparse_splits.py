"""Test AUC against the parameters that are not zero."""

import pandas as pd
from matplotlib.figure import Figure

from .common import finish, look, panels, points_with_bars
from .compactness import savings, size_axis


def draw(frame: pd.DataFrame) -> Figure:
    figure, (row,) = panels(1, frame.dataset.nunique(), height=3.2)
    for axes, (dataset, results) in zip(row, frame.groupby("dataset", sort=False), strict=True):
        layers, boosted = (results[results.model == model] for model in ("tel", "xgboost"))
        points_with_bars(
            axes, boosted, "trees", "parameters", "test_auc", linewidth=1, **look("xgboost")
        )
        for trees, curve in layers.groupby("trees"):
            style = look("tel") | {
                "label": f"TEL, {trees} tree{'s' * (trees != 1)}",
                "linestyle": "none",
            }
            face = None if trees == 1 else "white"
            points_with_bars(
                axes, curve, "split_l1", "parameters", "test_auc", markerfacecolor=face, **style
            )
        axes.set_title(f"{dataset}\n{results.seed.nunique()} seeds")
        size_axis(axes, "parameters")
    row[0].set_ylabel("Test AUC")
    setup = f"Depth {frame.depth[0]}. TEL has a point for each penalty, and XGBoost for each number of trees."
    return finish(figure, f"{setup} Zeros are not counted. Mean ± standard error.")


def tables(frame: pd.DataFrame) -> dict[str, pd.DataFrame]:
    points = frame.groupby(["model", "trees", "split_l1", "dataset"], dropna=False)[
        ["parameters", "test_auc"]
    ].mean()
    cells = points.parameters.map("{:,.0f}".format) + points.test_auc.map(" ({:.3f})".format)
    every = cells.unstack()[frame.dataset.unique()].reset_index(names=["Model", "Trees", "Penalty"])
    return {"sparse_splits": savings(frame, ["trees", "split_l1"]), "sparse_splits_points": every}
