"""Quality against depth, and against training time."""

from typing import Any, NamedTuple

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from paper_figures.common import LOOKS, finish, line_with_band, look, panels, split_by

MODEL_TITLES = {
    "placed": "Placed",
    "placed_target": "Placed, with a target",
    "random": "Random",
    "random_target": "Random, with a target",
    "mlp": "MLP",
}
TARGET_SUFFIX = "_target"
QUALITY_COLUMNS = {"held out": "test_quality", "training rows": "training_quality"}


class Metric(NamedTuple):
    """What a data set's quality is, and the decimal places that it is shown with."""

    label: str
    digits: int


def draw(frame: pd.DataFrame) -> Figure:
    """Quality against depth: a row of panels for each data set, on held-out and training rows."""
    datasets = split_by(frame, "dataset")
    figure, grid = panels(len(datasets), 2, height=5.4)
    for row, (dataset, results) in zip(grid, datasets.items(), strict=True):
        for axes, (part, column) in zip(row, QUALITY_COLUMNS.items(), strict=True):
            for model in _models(results):
                curve = results[results.model == model]
                line_with_band(axes, curve, "depth", column, **_style(model))
            axes.set(title=f"{dataset}, {part}", xlabel="Tree depth", xticks=results.depth.unique())
        row[0].set_ylabel(_metric(dataset).label)
    return finish(figure, _setup(frame), frame.seed)


def draw_details(frame: pd.DataFrame) -> Figure:
    """Held-out quality against training time: a panel for each data set, a point for each depth."""
    datasets = split_by(frame, "dataset")
    figure, (row,) = panels(1, len(datasets), height=3.2)
    for axes, (dataset, results) in zip(row, datasets.items(), strict=True):
        for model in _models(results):
            runs = results[results.model == model]
            means = runs.groupby("depth")[["seconds", "test_quality"]].mean()
            axes.plot(means.seconds, means.test_quality, **_style(model))
            # Marking more points than these would make the labels overlap.
            if model == "placed":
                _mark_depths(axes, means, model)
            elif model == "random":
                _mark_depths(axes, means.tail(1), model)
        axes.set(
            title=f"{dataset}, held out",
            xlabel="Training time (s)",
            ylabel=_metric(dataset).label,
            xscale="log",
        )
        axes.xaxis.set(
            major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_formatter=""
        )
        axes.margins(0.08, 0.15)

    footnote = f"{_setup(frame)} Means of {frame.seed.nunique()} seeds, with depths marked."
    return finish(figure, footnote)


def tables(frame: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """For each data set and depth, each model's quality, and the trees' time and leaves."""
    quality_rows = []
    cost_rows = []
    for (dataset, depth), results in frame.groupby(["dataset", "depth"]):
        label, digits = _metric(dataset)
        means = results.groupby("model").mean(numeric_only=True)

        quality = {"Held out (training)": f"{dataset}: {label}", "Depth": str(depth)}
        costs = {"Seconds (leaves reached; share used)": dataset, "Depth": str(depth)}
        for model in _models(results):
            title = MODEL_TITLES[model]
            mean = means.loc[model]
            quality[title] = f"{mean.test_quality:.{digits}f} ({mean.training_quality:.{digits}f})"
            if model != "mlp":
                leaves = f"{mean.reached_leaves:.1f}; {mean.used_leaves:.1%}"
                costs[title] = f"{mean.seconds:.1f} ({leaves})"
        if "random_target" in means.index:
            speed_up = means.seconds["random"] / means.seconds["random_target"]
            quality["The target's speed-up, random"] = f"{speed_up:.1f}×"
        quality_rows.append(quality)
        cost_rows.append(costs)
    return {
        "depth_scaling": pd.DataFrame(quality_rows),
        "depth_scaling_costs": pd.DataFrame(cost_rows),
    }


def _models(results: pd.DataFrame) -> list[str]:
    """Those that the file has. One from before `target_leaves` has three."""
    return [model for model in MODEL_TITLES if model in set(results.model)]


def _style(model: str) -> dict[str, Any]:
    """Trees with a target have the colour of those without, and a dashed line."""
    style = look(model.removesuffix(TARGET_SUFFIX)) | {"label": MODEL_TITLES[model]}
    if model.endswith(TARGET_SUFFIX):
        style |= {"linestyle": "--", "markerfacecolor": "white"}
    return style


def _mark_depths(axes: Axes, means: pd.DataFrame, model: str) -> None:
    for depth, point in means.iterrows():
        axes.annotate(
            str(depth),
            (point.seconds, point.test_quality),
            xytext=(0, -11),
            textcoords="offset points",
            color=LOOKS[model].color,
            size=8,
            ha="center",
        )


def _metric(dataset: str) -> Metric:
    if dataset == "photograph":
        return Metric("PSNR (dB)", digits=1)
    return Metric("Accuracy", digits=3)


def _setup(frame: pd.DataFrame) -> str:
    return (
        f"{frame.device[0]}. Trees take {frame.steps[0]:g} steps. Placed splits are from "
        "init_from_data, and the MLP gets their time."
    )
