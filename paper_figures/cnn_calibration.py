"""Test loss and calibration of each head, before and after temperature scaling."""

import pandas as pd
from matplotlib.figure import Figure

from .cnn_head import TITLES
from .common import LOOKS, finish, look, mean_and_error, panels, points_with_bars, signed

MEASURES = {"loss": ("Test loss", 1), "calibration_error": ("Calibration error (%)", 100)}


def draw(frame: pd.DataFrame) -> Figure:
    figure, grid = panels(2, frame.dataset.nunique(), height=4.2, sharex=True)
    for column, (dataset, results) in zip(
        grid.T, frame.groupby("dataset", sort=False), strict=True
    ):
        for axes, (measure, (_, scale)) in zip(column, MEASURES.items(), strict=True):
            for place, (head, runs) in enumerate(results.groupby("head", sort=False)):
                stages = [
                    runs.assign(x=place / 20 + i, y=scale * runs[prefix + measure])
                    for i, prefix in enumerate(("", "scaled_"))
                ]
                points_with_bars(axes, pd.concat(stages), "x", "x", "y", capsize=3, **look(head))
            axes.set(xticks=(0, 1), xticklabels=("As trained", "Scaled"), xlim=(-0.3, 1.3))
        column[0].set_title(TITLES[dataset])
        column[1].set_ylim(bottom=0)
    for axes, (label, _) in zip(grid[:, 0], MEASURES.values(), strict=True):
        axes.set_ylabel(label)
    setup = f"Each head tuned for accuracy in {frame.rounds[0]} rounds, then trained for {frame.epochs[0]} epochs."
    return finish(figure, setup, frame.seed)


def tables(frame: pd.DataFrame) -> dict[str, pd.DataFrame]:
    heads, changes = [], []
    for dataset, results in frame.groupby("dataset", sort=False):
        dense, tel = (results[results["head"] == head] for head in ("dense_large", "tel"))
        for runs in (dense, tel):
            heads.append(
                {
                    "Data set": TITLES[dataset],
                    "Head": LOOKS[runs["head"].iloc[0]].label,
                    "Parameters": f"{runs.parameters.mean():,.0f}",
                    "Test accuracy (%)": mean_and_error(100 * runs.accuracy, 2),
                    "Test loss": mean_and_error(runs.loss, 4),
                    "Calibration error (%)": mean_and_error(100 * runs.calibration_error, 2),
                    "Temperature": f"{runs.temperature.mean():.2f}",
                    "Loss, scaled": mean_and_error(runs.scaled_loss, 4),
                }
            )
        changes.append(
            {
                "Data set": TITLES[dataset],
                "Saving in parameters": f"{dense.parameters.mean() / tel.parameters.mean():.1f}×",
                "TEL's loss against the dense head's": signed(
                    tel.loss.mean() / dense.loss.mean() - 1, ".1%"
                ),
                "With the dense head scaled": signed(
                    tel.loss.mean() / dense.scaled_loss.mean() - 1, ".1%"
                ),
                "With both scaled": signed(
                    tel.scaled_loss.mean() / dense.scaled_loss.mean() - 1, ".1%"
                ),
            }
        )
    return {
        "cnn_calibration": pd.DataFrame(heads),
        "cnn_calibration_summary": pd.DataFrame(changes),
    }
