"""Training time against depth."""

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from .common import LOOKS, finish, line_with_band, look, mean_and_error, panels


def speed_up(results: pd.DataFrame) -> float:
    seconds = results.groupby("routing").seconds.mean()
    return seconds["logistic"] / seconds["smooth_step"]


def draw(frame: pd.DataFrame) -> Figure:
    figure, (row,) = panels(1, frame.dataset.nunique(), height=2.9, sharey=True)
    for axes, (dataset, results) in zip(row, frame.groupby("dataset", sort=False), strict=True):
        for routing, curve in results.groupby("routing", sort=False):
            line_with_band(axes, curve, "depth", "seconds", **look(routing))
        depth = results.depth.max()
        gain = f"{speed_up(results[results.depth == depth]):.1f}× faster at depth {depth}"
        axes.text(0.05, 0.99, gain, transform=axes.transAxes, va="top", color=LOOKS["smooth_step"].color)
        axes.set(title=dataset, xlabel="Tree depth", xticks=results.depth.unique(), yscale="log")
    row[0].yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_formatter="")
    row[0].set_ylabel("Training time (s)")
    setup = f"{frame.device[0]}. {frame.trees[0]} trees, {frame.epochs[0]} epochs, batch {frame.batch_size[0]}."
    return finish(figure, setup, frame.seed)


def tables(frame: pd.DataFrame) -> dict[str, pd.DataFrame]:
    rows = []
    for (dataset, depth), results in frame.groupby(["dataset", "depth"]):
        smooth, logistic = (results[results.routing == routing] for routing in ("smooth_step", "logistic"))
        rows.append(
            {
                "Data set": dataset,
                "Depth": str(depth),
                "Smooth-step (s)": mean_and_error(smooth.seconds, 2),
                "Logistic (s)": mean_and_error(logistic.seconds, 2),
                "Speed-up": f"{speed_up(results):.1f}×",
                "Leaves reached": f"{smooth.reached_leaves.mean():.1f}",
                "AUC, smooth-step": f"{smooth.test_auc.mean():.3f}",
                "AUC, logistic": f"{logistic.test_auc.mean():.3f}",
            }
        )
    return {"training_time": pd.DataFrame(rows).rename(columns={"Data set": f"On {frame.device[0]}"})}
