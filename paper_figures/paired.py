"""Comparisons of models across data sets, for `routing_auc` and `benchmark_auc`."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy.stats import wilcoxon

from .common import LOOKS, look, mean_and_error, signed

TIE = 0.001  # mean AUCs closer than this count as neither a win nor a loss


def dots_by_dataset(axes: Axes, frame: pd.DataFrame, by: str, value: str, datasets: pd.Index) -> None:
    """One row per data set, and in it one dot with its error bar for each value of `by`."""
    names, rows = frame[by].unique(), np.arange(len(datasets))
    for name, offset in zip(names, np.linspace(-0.08, 0.08, len(names)) * (len(names) - 1), strict=True):
        groups = frame[frame[by] == name].groupby("dataset")[value]
        mean, error = groups.mean()[datasets], groups.sem()[datasets]
        axes.errorbar(mean, rows + offset, xerr=error, linestyle="none", elinewidth=1, **look(name))
    for row in rows[::2]:
        axes.axhspan(row - 0.5, row + 0.5, color="#F3F3F3", linewidth=0, zorder=0)
    axes.set_yticks(rows, datasets)
    axes.set_ylim(len(datasets) - 0.5, -0.5)
    axes.grid(False, axis="y")


def auc_table(frame: pd.DataFrame, by: str) -> pd.DataFrame:
    cells = frame.groupby(["dataset", by]).test_auc.agg(mean_and_error).unstack()[frame[by].unique()]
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
