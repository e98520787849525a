"""The test AUC and the size of four tuned models."""

import pandas as pd
from matplotlib.figure import Figure
from scipy.stats import gmean

from paper_figures.common import LOOKS, finish, look

from .paired import auc_table, dataset_panels, draw_leads, summary_table


def draw(frame: pd.DataFrame) -> Figure:
    """TEL's lead over each other model, on each data set."""
    setup = f"Each model tuned in {frame.rounds[0]} rounds."
    return draw_leads(frame, by="model", ours="tel", setup=setup)


def draw_details(frame: pd.DataFrame) -> Figure:
    """Each model's parameters, on each data set."""
    sizes = frame.pivot_table(values="parameters", index="dataset", columns="model", sort=False)
    sizes = sizes.sort_values("tel")
    figure, (axes,) = dataset_panels(sizes.index, columns=1)
    for model in sizes.columns:
        axes.plot(sizes[model], range(len(sizes)), linestyle="none", **look(model))
    axes.set(xlabel="Parameters", xscale="log")
    return finish(figure, f"Each model tuned for AUC alone. Means of {frame.seed.nunique()} seeds.")


def tables(frame: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """The AUCs and the parameters on each data set, and a summary over the data sets."""
    sizes = frame.pivot_table(values="parameters", index="dataset", columns="model")
    sizes = sizes[frame.model.unique()]
    sizes.columns = [LOOKS[model].label for model in sizes.columns]

    summary = summary_table(frame, by="model", ours="tel")
    typical_sizes = [gmean(sizes[label]) for label in summary["Model"]]
    summary["Parameters, geometric mean"] = [f"{size:,.0f}" for size in typical_sizes]
    return {
        "benchmark_auc": auc_table(frame, by="model"),
        "benchmark_parameters": sizes.map("{:,.0f}".format).reset_index(names="Data set"),
        "benchmark_summary": summary,
    }
