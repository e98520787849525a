"""Comparisons of models across data sets, for `routing_auc` and `benchmark_auc`."""

from textwrap import fill

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.stats import wilcoxon

from .common import LOOKS, finish, look, mean_and_error, panels, signed

TIE = 0.001  # mean AUCs closer than this count as neither a win nor a loss


def dataset_panels(datasets: pd.Index, columns: int) -> tuple[Figure, np.ndarray]:
    """Panels side by side, with a row for each data set."""
    widths = [2] + [1] * (columns - 1)  # the first holds the closest rival
    figure, (row,) = panels(
        1, columns, 1.4 + 0.16 * len(datasets), sharey=True, width_ratios=widths
    )
    for axes in row:
        for place in range(0, len(datasets), 2):
            axes.axhspan(place - 0.5, place + 0.5, color="#F3F3F3", linewidth=0, zorder=0)
        axes.grid(False, axis="y")
    row[0].set_yticks(range(len(datasets)), datasets)
    row[0].set_ylim(len(datasets) - 0.5, -0.5)
    return figure, row


def draw_leads(frame: pd.DataFrame, by: str, ours: str, setup: str) -> Figure:
    """A panel for each other model, on its own scale: how far `ours` leads it on the same test rows."""
    aucs = frame.pivot(index=["dataset", "seed"], columns=by, values="test_auc")
    others = [name for name in frame[by].unique() if name != ours]
    leads = (100 * aucs[others].rsub(aucs[ours], axis=0)).groupby("dataset")
    mean = leads.mean().sort_values(others[0], ascending=False)
    figure, row = dataset_panels(mean.index, len(others))
    for axes, name in zip(row, others, strict=True):
        style = look(name) | {"label": None, "linestyle": "none", "elinewidth": 1}
        axes.axvline(0, color="black", linewidth=0.8)
        axes.errorbar(mean[name], range(len(mean)), xerr=leads.sem()[name][mean.index], **style)
        axes.set_title(fill(f"over {LOOKS[name].label}", 13), size=9)
    figure.suptitle(f"{LOOKS[ours].label}'s lead in test AUC, in hundredths", x=0.98, ha="right")
    return finish(figure, f"{setup} Differences are paired by seed.", frame.seed)


def auc_table(frame: pd.DataFrame, by: str) -> pd.DataFrame:
    cells = (
        frame.groupby(["dataset", by]).test_auc.agg(mean_and_error).unstack()[frame[by].unique()]
    )
    return cells.rename(columns=lambda name: LOOKS[name].label).reset_index(names="Data set")


def summary_table(frame: pd.DataFrame, by: str, ours: str) -> pd.DataFrame:
    """`ours` against each other model. A data set is one observation: its splits share rows."""
    means = frame.pivot_table(index="dataset", columns=by, values="test_auc", sort=False)
    label, rows = LOOKS[ours].label, []
    for name in means:
        row = {by.capitalize(): LOOKS[name].label, "Mean test AUC": f"{means[name].mean():.3f}"}
        if name != ours:
            lead = means[ours] - means[name]
            wins, losses = (lead > TIE).sum(), (lead < -TIE).sum()
            row[f"{label}'s lead"] = f"{signed(lead.mean(), '.4f')} ± {lead.sem():.4f}"
            row["Wins / ties / losses"] = f"{wins} / {len(lead) - wins - losses} / {losses}"
            p = wilcoxon(lead).pvalue if lead.any() else 1.0
            row["Wilcoxon p"] = f"{p:.3f}" if p >= 0.001 else "< 0.001"
        rows.append(row)
    return pd.DataFrame(rows).fillna("")
