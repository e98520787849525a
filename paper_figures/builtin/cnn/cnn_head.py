"""Test loss and accuracy against the size of the network, for each head."""

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator

from paper_figures.common import LOOKS, finish, look, mean_and_error, panels, signed, split_by

from . import DATASET_TITLES


def draw(frame: pd.DataFrame) -> Figure:
    """A column of panels for each image set, with the loss above the accuracy."""
    datasets = split_by(frame, "dataset")
    figure, grid = panels(2, len(datasets), height=4.4, sharex=True)
    for column, (dataset, results) in zip(grid.T, datasets.items(), strict=True):
        loss_axes, accuracy_axes = column
        for head, runs in split_by(results, "head").items():
            style = look(head) | {"linestyle": "none", "markersize": 6, "capsize": 3}
            parameters = runs.parameters.mean()
            percent = 100 * runs.accuracy
            loss_axes.errorbar(parameters, runs.loss.mean(), runs.loss.sem(), **style)
            accuracy_axes.errorbar(parameters, percent.mean(), percent.sem(), **style)
        loss_axes.set_title(DATASET_TITLES[dataset])
        accuracy_axes.set(xlabel="Parameters of the network", xscale="log")
        accuracy_axes.xaxis.set(
            major_locator=LogLocator(subs=(1, 3)),
            major_formatter=EngFormatter(sep=""),
            minor_formatter="",
        )

    grid[0, 0].set_ylabel("Test loss")
    grid[1, 0].set_ylabel("Test accuracy (%)")
    tuning = f"Each head tuned in {frame.rounds[0]} rounds"
    return finish(figure, f"{tuning}, then trained for {frame.epochs[0]} epochs.", frame.seed)


def tables(frame: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Each head's scores and size, and how they compare with the dense head's."""
    rows = []
    for (dataset, head), runs in frame.groupby(["dataset", "head"], sort=False):
        if head == "dense":
            loss_change = ""
            saving = ""
        else:
            dense = frame[(frame.dataset == dataset) & (frame["head"] == "dense")]
            loss_change = signed(runs.loss.mean() / dense.loss.mean() - 1, ".1%")
            saving = f"{dense.parameters.mean() / runs.parameters.mean():.1f}×"
        row = {
            "Data set": DATASET_TITLES[dataset],
            "Head": LOOKS[head].label,
            "Test accuracy (%)": mean_and_error(100 * runs.accuracy, 2),
            "Test loss": mean_and_error(runs.loss, 4),
            "Loss against dense": loss_change,
            "Parameters": f"{runs.parameters.mean():,.0f}",
            "Saving": saving,
        }
        rows.append(row)
    return {"cnn_head": pd.DataFrame(rows)}
