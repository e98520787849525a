"""Test loss and accuracy against the size of the network, for each head."""

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator

from .common import LOOKS, finish, look, mean_and_error, panels, signed

TITLES = {"mnist": "MNIST", "fashion-mnist": "Fashion-MNIST", "cifar-10": "CIFAR-10"}


def draw(frame: pd.DataFrame) -> Figure:
    figure, grid = panels(2, frame.dataset.nunique(), height=4.4, sharex=True)
    for (loss, accuracy), (dataset, results) in zip(
        grid.T, frame.groupby("dataset", sort=False), strict=True
    ):
        for head, runs in results.groupby("head", sort=False):
            for axes, values in ((loss, runs.loss), (accuracy, 100 * runs.accuracy)):
                style = look(head) | {"linestyle": "none", "markersize": 6, "capsize": 3}
                axes.errorbar(runs.parameters.mean(), values.mean(), values.sem(), **style)
        loss.set_title(TITLES[dataset])
        accuracy.set(xlabel="Parameters of the network", xscale="log")
        accuracy.xaxis.set(major_locator=LogLocator(subs=(1, 3)), minor_formatter="")
        accuracy.xaxis.set_major_formatter(EngFormatter(sep=""))
    grid[0, 0].set_ylabel("Test loss")
    grid[1, 0].set_ylabel("Test accuracy (%)")
    setup = (
        f"Each head tuned in {frame.rounds[0]} rounds, then trained for {frame.epochs[0]} epochs."
    )
    return finish(figure, setup, frame.seed)


def tables(frame: pd.DataFrame) -> dict[str, pd.DataFrame]:
    rows = []
    for (dataset, head), runs in frame.groupby(["dataset", "head"], sort=False):
        dense = frame[(frame.dataset == dataset) & (frame["head"] == "dense")]
        rows.append(
            {
                "Data set": TITLES[dataset],
                "Head": LOOKS[head].label,
                "Test accuracy (%)": mean_and_error(100 * runs.accuracy, 2),
                "Test loss": mean_and_error(runs.loss, 4),
                "Loss against dense": ""
                if head == "dense"
                else signed(runs.loss.mean() / dense.loss.mean() - 1, ".1%"),
                "Parameters": f"{runs.parameters.mean():,.0f}",
                "Saving": ""
                if head == "dense"
                else f"{dense.parameters.mean() / runs.parameters.mean():.1f}×",
            }
        )
    return {"cnn_head": pd.DataFrame(rows)}
