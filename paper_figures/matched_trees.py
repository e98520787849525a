"""Test AUC against trees of matched size, and where each model levels off."""

import pandas as pd
from matplotlib.figure import Figure

from .common import finish, panels, signed
from .compactness import COMPETITIVE, curves


def draw(frame: pd.DataFrame) -> Figure:
    figure, grid = panels(2, frame.dataset.nunique(), height=4.6, sharey="col")
    for column, (dataset, results) in zip(
        grid.T, frame.groupby("dataset", sort=False), strict=True
    ):
        for axes, size in zip(column, ("trees", "parameters"), strict=True):
            curves(axes, results, "trees", size)
        column[0].set_title(f"{dataset}\n{results.seed.nunique()} seeds")
    for axes in grid[:, 0]:
        axes.set_ylabel("Test AUC")
    return finish(
        figure,
        f"Each point tuned in {frame.rounds[0]} rounds; no early stopping. Mean ± standard error.",
    )


def levelled_off(curve: pd.DataFrame) -> pd.DataFrame:
    """Each seed's result at the fewest trees whose mean test AUC is competitive with the curve's highest."""
    means = curve.groupby("trees").test_auc.mean()
    return curve[curve.trees == means.index[means >= means.max() - COMPETITIVE].min()].set_index(
        "seed"
    )


def tables(frame: pd.DataFrame) -> dict[str, pd.DataFrame]:
    rows = []
    for dataset, results in frame.groupby("dataset", sort=False):
        tel, xgboost = (
            levelled_off(results[results.model == model]) for model in ("tel", "xgboost")
        )
        row = {"Data set": dataset, "Seeds": str(len(tel))}
        for size in ("trees", "parameters"):
            ours, theirs = tel[size].mean(), xgboost[size].mean()
            row[f"{size.capitalize()}, TEL / XGBoost"] = f"{ours:,.0f} / {theirs:,.0f}"
            row[f"Saving in {size}"] = f"{theirs / ours:.1f}×"
        lead = tel.test_auc - xgboost.test_auc
        row["TEL's AUC"] = f"{tel.test_auc.mean():.3f}"
        rows.append(row | {"Its lead": f"{signed(lead.mean(), '.3f')} ± {lead.sem():.3f}"})
    return {"matched_trees": pd.DataFrame(rows)}
