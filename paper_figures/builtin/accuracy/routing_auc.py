"""The difference in test AUC between smooth-step and logistic routing."""

import pandas as pd
from matplotlib.figure import Figure

from .paired import auc_table, draw_leads, summary_table


def draw(frame: pd.DataFrame) -> Figure:
    """Smooth-step's lead on each data set."""
    setup = f"{frame.trees[0]} trees of depth {frame.depth[0]}, {frame.rounds[0]} tuning rounds."
    return draw_leads(frame, by="routing", ours="smooth_step", setup=setup)


def tables(frame: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """The AUCs on each data set, and a summary over the data sets."""
    return {
        "routing_auc": auc_table(frame, by="routing"),
        "routing_summary": summary_table(frame, by="routing", ours="smooth_step"),
    }
