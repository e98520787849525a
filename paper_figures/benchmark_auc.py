"""Test AUC and parameter counts of four tuned models."""

import pandas as pd
from matplotlib.figure import Figure
from scipy.stats import gmean

from .common import LOOKS, finish, panels
from .paired import auc_table, dots_by_dataset, summary_table


def draw(frame: pd.DataFrame) -> Figure:
    height = 1.3 + 0.28 * frame.dataset.nunique()
    figure, ((accuracy, size),) = panels(1, 2, height, sharey=True, width_ratios=(3, 2))
    datasets = frame[frame.model == "tel"].groupby("dataset").test_auc.mean().sort_values(ascending=False).index
    dots_by_dataset(accuracy, frame, "model", "test_auc", datasets)
    dots_by_dataset(size, frame, "model", "parameters", datasets)
    accuracy.set_xlabel("Test AUC")
    size.set(xlabel="Parameters", xscale="log")
    return finish(figure, f"Each model tuned for AUC alone, in {frame.rounds[0]} rounds.", frame.seed)


def tables(frame: pd.DataFrame) -> dict[str, pd.DataFrame]:
    sizes = frame.pivot_table(index="dataset", columns="model", values="parameters")[frame.model.unique()]
    sizes.columns = [LOOKS[name].label for name in sizes]
    summary = summary_table(frame, "model", ours="tel")
    summary["Parameters, geometric mean"] = [f"{gmean(sizes[label]):,.0f}" for label in summary.Model]
    return {
        "benchmark_auc": auc_table(frame, "model"),
        "benchmark_parameters": sizes.map("{:,.0f}".format).reset_index(names="Data set"),
        "benchmark_summary": summary,
    }
