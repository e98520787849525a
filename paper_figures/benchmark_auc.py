"""Test AUC and parameter counts of four tuned models."""

import pandas as pd
from matplotlib.figure import Figure
from scipy.stats import gmean

from .common import LOOKS, finish, look
from .paired import auc_table, dataset_panels, draw_leads, summary_table


def draw(frame: pd.DataFrame) -> Figure:
    return draw_leads(frame, "model", "tel", f"Each model tuned in {frame.rounds[0]} rounds.")


def draw_details(frame: pd.DataFrame) -> Figure:
    sizes = frame.pivot_table("parameters", "dataset", "model", sort=False).sort_values("tel")
    figure, (axes,) = dataset_panels(sizes.index, 1)
    for model in sizes:
        axes.plot(sizes[model], range(len(sizes)), linestyle="none", **look(model))
    axes.set(xlabel="Parameters", xscale="log")
    return finish(figure, f"Each model tuned for AUC alone. Means of {frame.seed.nunique()} seeds.")


def tables(frame: pd.DataFrame) -> dict[str, pd.DataFrame]:
    sizes = frame.pivot_table(index="dataset", columns="model", values="parameters")[
        frame.model.unique()
    ]
    sizes.columns = [LOOKS[name].label for name in sizes]
    summary = summary_table(frame, "model", ours="tel")
    summary["Parameters, geometric mean"] = [
        f"{gmean(sizes[label]):,.0f}" for label in summary.Model
    ]
    return {
        "benchmark_auc": auc_table(frame, "model"),
        "benchmark_parameters": sizes.map("{:,.0f}".format).reset_index(names="Data set"),
        "benchmark_summary": summary,
    }
