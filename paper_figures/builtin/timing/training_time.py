"""The time of a training run against depth, at each learning rate."""

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from paper_figures.common import (
    LOOKS,
    finish,
    line_with_band,
    look,
    mean_and_error,
    panels,
    span,
    split_by,
)

BASELINE_TITLES = {"logistic": "Over logistic", "dense_compiled": "Over compiled dense"}


def draw(frame: pd.DataFrame) -> Figure:
    """A row of panels for each learning rate, and a column for each data set."""
    rates = split_by(_with_methods(frame), "learning_rate")
    height = 1.3 + 1.6 * len(rates)
    figure, grid = panels(len(rates), frame.dataset.nunique(), height, sharex=True, sharey=True)
    for row, (rate, at_rate) in zip(grid, rates.items(), strict=True):
        for axes, (dataset, results) in zip(row, split_by(at_rate, "dataset").items(), strict=True):
            for method, curve in split_by(results, "method").items():
                line_with_band(axes, curve, "depth", "seconds", **look(method))
            title = dataset if axes in grid[0] else ""
            axes.set(title=title, xticks=frame.depth.unique(), yscale="log")
        row[0].set_ylabel(f"Seconds, at rate {rate:g}")

    for axes in grid[-1]:
        axes.set_xlabel("Tree depth")
    grid[0, 0].yaxis.set(
        major_locator=LogLocator(subs=(1, 3)), major_formatter="{x:g}", minor_formatter=""
    )
    recipe = f"{frame.trees[0]} trees, {frame.epochs[0]} epochs, batch {frame.batch_size[0]}"
    return finish(figure, f"{frame.device[0]}. {recipe}.", frame.seed)


def tables(frame: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Every method's time and AUC, and the summary of the speed-ups."""
    frame = _with_methods(frame)
    rate_title = f"Rate, on {frame.device[0]}"
    return {
        "training_time": _full_table(frame),
        "training_time_summary": summary(frame).rename(columns={"Rate": rate_title}),
    }


def summary(frame: pd.DataFrame) -> pd.DataFrame:
    """For each rate and depth, smooth-step's speed-ups, leaves and mean AUC.

    The speed-ups and the leaves are ranges over the data sets.
    """
    rows = []
    for (rate, depth), results in frame.groupby(["learning_rate", "depth"]):
        row = {"Rate": f"{rate:g}", "Depth": str(depth)}

        seconds = results.pivot_table(values="seconds", index="dataset", columns="method")
        for baseline, title in BASELINE_TITLES.items():
            if baseline in seconds:
                row[title] = _range(seconds[baseline] / seconds.smooth_step, "×")
        if "sparse_grad" in seconds:
            row["Sparse step, over logistic"] = _range(seconds.logistic / seconds.sparse_grad, "×")

        smooth_step = results[results.method == "smooth_step"]
        by_dataset = smooth_step.groupby("dataset")[["reached_leaves", "test_auc"]].mean()
        row["Leaves reached"] = _range(by_dataset.reached_leaves)
        row["Mean test AUC"] = f"{by_dataset.test_auc.mean():.3f}"
        rows.append(row)
    return pd.DataFrame(rows)


def _full_table(frame: pd.DataFrame) -> pd.DataFrame:
    dataset_title = f"On {frame.device[0]}"
    rows = []
    for (rate, dataset, depth), results in frame.groupby(["learning_rate", "dataset", "depth"]):
        methods = split_by(results, "method")
        row = {dataset_title: dataset, "Rate": f"{rate:g}", "Depth": str(depth)}
        for method, runs in methods.items():
            row[f"{LOOKS[method].label} (s)"] = mean_and_error(runs.seconds, 2)
        row["Leaves reached"] = f"{methods['smooth_step'].reached_leaves.mean():.1f}"
        for method, runs in methods.items():
            row[f"AUC, {LOOKS[method].label}"] = f"{runs.test_auc.mean():.3f}"
        rows.append(row)
    return pd.DataFrame(rows)


def _with_methods(frame: pd.DataFrame) -> pd.DataFrame:
    # A file of release 0.1.0 times only the two routings, and has no column for the method.
    return frame if "method" in frame else frame.assign(method=frame.routing)


def _range(values: pd.Series, unit: str = "") -> str:
    return span(f"{values.min():.1f}", f"{values.max():.1f}") + unit
