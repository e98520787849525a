"""The test loss and calibration of each head, before and after temperature scaling."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from paper_figures.common import (
    LOOKS,
    finish,
    look,
    mean_and_error,
    panels,
    points_with_bars,
    signed,
    split_by,
)

from . import DATASET_TITLES


def draw(frame: pd.DataFrame) -> Figure:
    """A column of panels for each image set, with the loss above the calibration error."""
    datasets = split_by(frame, "dataset")
    figure, grid = panels(2, len(datasets), height=4.2, sharex=True)
    for column, (dataset, results) in zip(grid.T, datasets.items(), strict=True):
        loss_axes, error_axes = column
        _plot_before_and_after(loss_axes, results, "loss", factor=1)
        _plot_before_and_after(error_axes, results, "calibration_error", factor=100)
        loss_axes.set_title(DATASET_TITLES[dataset])
        error_axes.set_ylim(bottom=0)

    grid[0, 0].set_ylabel("Test loss")
    grid[1, 0].set_ylabel("Calibration error (%)")
    tuning = f"Each head tuned for accuracy in {frame.rounds[0]} rounds"
    return finish(figure, f"{tuning}, then trained for {frame.epochs[0]} epochs.", frame.seed)


def tables(frame: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Each head's scores, and a summary of how scaling changes TEL's lead."""
    heads = []
    comparisons = []
    for dataset, results in split_by(frame, "dataset").items():
        label = {"Data set": DATASET_TITLES[dataset]}
        dense = results[results["head"] == "dense_large"]
        tel = results[results["head"] == "tel"]
        heads.append(label | _describe_head("dense_large", dense))
        heads.append(label | _describe_head("tel", tel))
        comparisons.append(label | _compare(tel, dense))
    return {
        "cnn_calibration": pd.DataFrame(heads),
        "cnn_calibration_summary": pd.DataFrame(comparisons),
    }


def _plot_before_and_after(axes: Axes, results: pd.DataFrame, score: str, factor: int) -> None:
    for index, (head, runs) in enumerate(split_by(results, "head").items()):
        # Each head is shifted a little, so that the error bars do not overlap.
        shift = index / 20
        before = runs.assign(x=shift, y=factor * runs[score])
        after = runs.assign(x=shift + 1, y=factor * runs[f"scaled_{score}"])
        stages = pd.concat([before, after])
        points_with_bars(axes, stages, by="x", x="x", y="y", capsize=3, **look(head))
    axes.set(xticks=(0, 1), xticklabels=("As trained", "Scaled"), xlim=(-0.3, 1.3))


def _describe_head(head: str, runs: pd.DataFrame) -> dict[str, str]:
    return {
        "Head": LOOKS[head].label,
        "Parameters": f"{runs.parameters.mean():,.0f}",
        "Test accuracy (%)": mean_and_error(100 * runs.accuracy, 2),
        "Test loss": mean_and_error(runs.loss, 4),
        "Calibration error (%)": mean_and_error(100 * runs.calibration_error, 2),
        "Temperature": f"{runs.temperature.mean():.2f}",
        "Loss, scaled": mean_and_error(runs.scaled_loss, 4),
    }


def _compare(tel: pd.DataFrame, dense: pd.DataFrame) -> dict[str, str]:
    def change(losses: pd.Series, reference: pd.Series) -> str:
        return signed(losses.mean() / reference.mean() - 1, ".1%")

    return {
        "Saving in parameters": f"{dense.parameters.mean() / tel.parameters.mean():.1f}×",
        "TEL's loss against the dense head's": change(tel.loss, dense.loss),
        "With the dense head scaled": change(tel.loss, dense.scaled_loss),
        "With both scaled": change(tel.scaled_loss, dense.scaled_loss),
    }
