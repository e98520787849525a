"""The paired difference in test AUC between the two routings."""

import pandas as pd
from matplotlib.figure import Figure

from .paired import auc_table, draw_leads, summary_table


def draw(frame: pd.DataFrame) -> Figure:
    setup = f"{frame.trees[0]} trees of depth {frame.depth[0]}, {frame.rounds[0]} tuning rounds."
    return draw_leads(frame, "routing", "smooth_step", setup)


def tables(frame: pd.DataFrame) -> dict[str, pd.DataFrame]:
    return {
        "routing_auc": auc_table(frame, "routing"),
        "routing_summary": summary_table(frame, "routing", ours="smooth_step"),
    }
