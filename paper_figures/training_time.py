"""Training time against depth, at each learning rate."""

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from .common import LOOKS, finish, line_with_band, look, mean_and_error, panels

BASELINES = {"logistic": "Over logistic", "dense_compiled": "Over compiled dense"}


def with_methods(frame: pd.DataFrame) -> pd.DataFrame:
    """Where only the two routings were timed, a file may have no column for the method."""
    return frame if "method" in frame else frame.assign(method=frame.routing)


def draw(frame: pd.DataFrame) -> Figure:
    rates = with_methods(frame).groupby("learning_rate", sort=False)
    figure, grid = panels(
        len(rates), frame.dataset.nunique(), 1.3 + 1.6 * len(rates), sharex=True, sharey=True
    )
    for row, (rate, at_rate) in zip(grid, rates, strict=True):
        for axes, (dataset, results) in zip(
            row, at_rate.groupby("dataset", sort=False), strict=True
        ):
            for method, curve in results.groupby("method", sort=False):
                line_with_band(axes, curve, "depth", "seconds", **look(method))
            axes.set(
                title=dataset if axes in grid[0] else "", xticks=frame.depth.unique(), yscale="log"
            )
        row[0].set_ylabel(f"Seconds, at rate {rate:g}")
    for axes in grid[-1]:
        axes.set_xlabel("Tree depth")
    grid[0, 0].yaxis.set(
        major_locator=LogLocator(subs=(1, 3)), major_formatter="{x:g}", minor_formatter=""
    )
    setup = f"{frame.device[0]}. {frame.trees[0]} trees, {frame.epochs[0]} epochs, batch {frame.batch_size[0]}."
    return finish(figure, setup, frame.seed)


def tables(frame: pd.DataFrame) -> dict[str, pd.DataFrame]:
    frame, where, rows = with_methods(frame), f"On {frame.device[0]}", []
    for (rate, dataset, depth), results in frame.groupby(["learning_rate", "dataset", "depth"]):
        methods = dict(list(results.groupby("method", sort=False)))
        row = {where: dataset, "Rate": f"{rate:g}", "Depth": str(depth)}
        row |= {
            f"{LOOKS[name].label} (s)": mean_and_error(runs.seconds, 2)
            for name, runs in methods.items()
        }
        row["Leaves reached"] = f"{methods['smooth_step'].reached_leaves.mean():.1f}"
        rows.append(
            row
            | {
                f"AUC, {LOOKS[name].label}": f"{runs.test_auc.mean():.3f}"
                for name, runs in methods.items()
            }
        )
    return {
        "training_time": pd.DataFrame(rows),
        "training_time_summary": summary(frame).rename(
            columns={"Rate": f"Rate, on {frame.device[0]}"}
        ),
    }


def summary(frame: pd.DataFrame) -> pd.DataFrame:
    """Smooth-step's speed-ups and leaves, from least to most over the data sets, and the mean of its AUCs."""
    rows = []
    for (rate, depth), results in frame.groupby(["learning_rate", "depth"]):
        seconds = results.pivot_table("seconds", "dataset", "method")
        smooth = results[results.method == "smooth_step"].groupby("dataset")
        row = {"Rate": f"{rate:g}", "Depth": str(depth)}
        row |= {
            title: span(seconds[name] / seconds.smooth_step, "×")
            for name, title in BASELINES.items()
            if name in seconds
        }
        if "sparse_grad" in seconds:
            row["Sparse step, over logistic"] = span(seconds.logistic / seconds.sparse_grad, "×")
        row["Leaves reached"] = span(smooth.reached_leaves.mean())
        rows.append(row | {"Mean test AUC": f"{smooth.test_auc.mean().mean():.3f}"})
    return pd.DataFrame(rows)


def span(values: pd.Series, unit: str = "") -> str:
    return " to ".join(dict.fromkeys(f"{end:.1f}" for end in (values.min(), values.max()))) + unit
