"""Test AUC against trees of matched size, and where each model levels off."""

import pandas as pd
from matplotlib.figure import Figure

from paper_figures.common import finish, panels, signed, split_by

from .curves import COMPETITIVE_MARGIN, plot_curves

SIZES = ("trees", "parameters")


def draw(frame: pd.DataFrame) -> Figure:
    """A column of panels for each data set: against the trees, and against the parameters."""
    datasets = split_by(frame, "dataset")
    figure, grid = panels(len(SIZES), len(datasets), height=4.6, sharey="col")
    for column, (dataset, results) in zip(grid.T, datasets.items(), strict=True):
        for axes, size in zip(column, SIZES, strict=True):
            plot_curves(axes, results, "trees", size)
        column[0].set_title(f"{dataset}\n{results.seed.nunique()} seeds")

    for axes in grid[:, 0]:
        axes.set_ylabel("Test AUC")
    setup = f"Each point tuned in {frame.rounds[0]} rounds; no early stopping."
    return finish(figure, f"{setup} Mean ± standard error.")


def tables(frame: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """For each data set, the two models' sizes and AUCs where each levels off."""
    rows = []
    for dataset, results in split_by(frame, "dataset").items():
        tel = _levelled_off(results[results.model == "tel"])
        xgboost = _levelled_off(results[results.model == "xgboost"])

        row = {"Data set": dataset, "Seeds": str(len(tel))}
        for size in SIZES:
            tel_size = tel[size].mean()
            xgboost_size = xgboost[size].mean()
            row[f"{size.capitalize()}, TEL / XGBoost"] = f"{tel_size:,.0f} / {xgboost_size:,.0f}"
            row[f"Saving in {size}"] = f"{xgboost_size / tel_size:.1f}×"

        leads = tel.test_auc - xgboost.test_auc
        row["TEL's AUC"] = f"{tel.test_auc.mean():.3f}"
        row["Its lead"] = f"{signed(leads.mean(), '.3f')} ± {leads.sem():.3f}"
        rows.append(row)
    return {"matched_trees": pd.DataFrame(rows)}


def _levelled_off(curve: pd.DataFrame) -> pd.DataFrame:
    """The results, by seed, at the fewest trees that are competitive with the curve's best."""
    means = curve.groupby("trees").test_auc.mean()
    is_competitive = means >= means.max() - COMPETITIVE_MARGIN
    fewest_trees = means.index[is_competitive].min()
    return curve[curve.trees == fewest_trees].set_index("seed")
