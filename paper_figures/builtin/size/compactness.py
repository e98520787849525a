"""Test AUC against size, at depth 2 and at a tuned depth."""

import pandas as pd
from matplotlib.figure import Figure

from paper_figures.common import finish, panels, split_by

from .curves import plot_curves, savings_table


def draw(frame: pd.DataFrame) -> Figure:
    """Test AUC against the parameters."""
    return _draw_against(frame, "parameters")


def draw_details(frame: pd.DataFrame) -> Figure:
    """Test AUC against the trees allowed."""
    return _draw_against(frame, "max_trees")


def tables(frame: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """The saving in parameters against the best XGBoost."""
    return {"compactness": savings_table(frame, ["depths", "max_trees"])}


def _draw_against(frame: pd.DataFrame, size: str) -> Figure:
    """A column of panels for each data set, and a row for each choice of depth."""
    datasets = split_by(frame, "dataset")
    depth_choices = sorted(frame.depths.unique())
    figure, grid = panels(2, len(datasets), height=4.3, sharey="col", sharex="col")
    for column, (dataset, results) in zip(grid.T, datasets.items(), strict=True):
        for axes, depths in zip(column, depth_choices, strict=True):
            plot_curves(axes, results[results.depths == depths], "max_trees", size)
        column[0].set(title=dataset, xlabel="")

    for axes, depths in zip(grid[:, 0], depth_choices, strict=True):
        axes.set_ylabel(f"Test AUC, {depths}")
    setup = f"Each point tuned in {frame.rounds[0]} rounds; XGBoost may stop early."
    return finish(figure, setup, frame.seed)
