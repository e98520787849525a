"""Comparing models across data sets, on the same test rows.

The functions take a results file with "dataset", "seed" and "test_auc". `by` names its column of
models, and `ours` is the model that each of the others is compared with.
"""

from textwrap import fill

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.stats import wilcoxon

from paper_figures.common import LOOKS, finish, look, mean_and_error, panels, signed

# Mean AUCs that are closer than this count as a tie.
TIE = 0.001
STRIPE_COLOR = "#F3F3F3"
TITLE_LENGTH = 13
# A longer name, such as that of a user's file, would leave the panels no room.
NAME_LENGTH = 25


def dataset_panels(datasets: pd.Index, columns: int) -> tuple[Figure, np.ndarray]:
    """Make panels side by side, in which the data sets are striped rows at y = 0, 1, and so on.

    Returns:
        The figure, and its axes [columns].
    """
    # The first panel is wider, since it holds the closest rival.
    widths = [2] + [1] * (columns - 1)
    height = 1.4 + 0.16 * len(datasets)
    figure, (row,) = panels(1, columns, height, sharey=True, width_ratios=widths)
    for axes in row:
        for place in range(0, len(datasets), 2):
            axes.axhspan(place - 0.5, place + 0.5, color=STRIPE_COLOR, linewidth=0, zorder=0)
        axes.grid(False, axis="y")
    row[0].set_yticks(range(len(datasets)), [fill(name, NAME_LENGTH) for name in datasets])
    row[0].set_ylim(len(datasets) - 0.5, -0.5)
    return figure, row


def draw_leads(frame: pd.DataFrame, by: str, ours: str, setup: str) -> Figure:
    """Draw how far `ours` leads each other model, in a panel with its own scale.

    `setup` begins the footnote.
    """
    aucs = frame.pivot(index=["dataset", "seed"], columns=by, values="test_auc")
    rivals = [name for name in frame[by].unique() if name != ours]
    leads = aucs[rivals].rsub(aucs[ours], axis="index")
    hundredths = (100 * leads).groupby("dataset")
    means = hundredths.mean().sort_values(rivals[0], ascending=False)
    errors = hundredths.sem().loc[means.index]

    figure, row = dataset_panels(means.index, len(rivals))
    for axes, rival in zip(row, rivals, strict=True):
        style = look(rival) | {"label": None, "linestyle": "none", "elinewidth": 1}
        axes.axvline(0, color="black", linewidth=0.8)
        axes.errorbar(means[rival], range(len(means)), xerr=errors[rival], **style)
        axes.set_title(fill(f"over {LOOKS[rival].label}", TITLE_LENGTH), size=9)
    figure.suptitle(f"{LOOKS[ours].label}'s lead in test AUC, in hundredths", x=0.98, ha="right")
    return finish(figure, f"{setup} Differences are paired by seed.", frame.seed)


def auc_table(frame: pd.DataFrame, by: str) -> pd.DataFrame:
    """Each model's test AUC on each data set."""
    cells = frame.groupby(["dataset", by]).test_auc.agg(mean_and_error).unstack()
    in_order = cells[frame[by].unique()]
    return in_order.rename(columns=lambda name: LOOKS[name].label).reset_index(names="Data set")


def summary_table(frame: pd.DataFrame, by: str, ours: str) -> pd.DataFrame:
    """Each model's mean test AUC, and how `ours` compares with it.

    A data set counts as one observation, since its seeds share rows and are not independent.
    """
    means = frame.pivot_table(index="dataset", columns=by, values="test_auc", sort=False)
    rows = []
    for name in means.columns:
        row = {by.capitalize(): LOOKS[name].label, "Mean test AUC": f"{means[name].mean():.3f}"}
        if name != ours:
            row |= _describe_leads(means[ours] - means[name], LOOKS[ours].label)
        rows.append(row)
    return pd.DataFrame(rows).fillna("")


def _describe_leads(leads: pd.Series, leader: str) -> dict[str, str]:
    if len(leads) == 1:
        # An error and a test need several data sets.
        return {f"{leader}'s lead": signed(leads.mean(), ".4f")}
    wins = (leads > TIE).sum()
    losses = (leads < -TIE).sum()
    ties = len(leads) - wins - losses
    # The signed-rank test is undefined if every difference is zero.
    p_value = wilcoxon(leads).pvalue if leads.any() else 1.0
    return {
        f"{leader}'s lead": f"{signed(leads.mean(), '.4f')} ± {leads.sem():.4f}",
        "Wins / ties / losses": f"{wins} / {ties} / {losses}",
        "Wilcoxon p": f"{p_value:.3f}" if p_value >= 0.001 else "< 0.001",
    }
