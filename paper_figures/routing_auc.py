"""Test AUC under the two routings, and their paired difference."""

import pandas as pd
from matplotlib.figure import Figure

from tel_triton.style import GREY

from .common import finish, panels
from .paired import auc_table, dots_by_dataset, summary_table


def draw(frame: pd.DataFrame) -> Figure:
    height = 1.3 + 0.18 * frame.dataset.nunique()
    figure, ((level, difference),) = panels(1, 2, height, sharey=True, width_ratios=(3, 2))
    paired = frame.pivot(index=["dataset", "seed"], columns="routing", values="test_auc")
    datasets = paired.smooth_step.groupby("dataset").mean().sort_values(ascending=False).index
    dots_by_dataset(level, frame, "routing", "test_auc", datasets)
    level.set_xlabel("Test AUC")

    lead = (paired.smooth_step - paired.logistic).groupby("dataset")
    difference.axvline(0, color="black", linewidth=0.8)
    difference.errorbar(
        lead.mean()[datasets], range(len(datasets)), xerr=lead.sem()[datasets], fmt="D", color=GREY, elinewidth=1
    )
    difference.set_xlabel("Smooth-step − logistic, by split")
    setup = f"{frame.trees[0]} trees of depth {frame.depth[0]}, {frame.rounds[0]} tuning rounds."
    return finish(figure, setup, frame.seed)


def tables(frame: pd.DataFrame) -> dict[str, pd.DataFrame]:
    return {
        "routing_auc": auc_table(frame, "routing"),
        "routing_summary": summary_table(frame, "routing", ours="smooth_step"),
    }
