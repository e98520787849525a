"""Quality against depth and against training time."""

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from .common import LOOKS, finish, line_with_band, look, panels

MODELS = ("placed", "random", "mlp")
PARTS = {"held out": "test_quality", "training rows": "training_quality"}


def measure_of(dataset: object) -> tuple[str, int]:
    """The quality's name, and the digits that it deserves."""
    return ("PSNR (dB)", 1) if dataset == "photograph" else ("Accuracy", 3)


def draw(frame: pd.DataFrame) -> Figure:
    figure, grid = panels(frame.dataset.nunique(), 2, height=5.4)
    for row, (dataset, results) in zip(grid, frame.groupby("dataset", sort=False), strict=True):
        for axes, (part, column) in zip(row, PARTS.items(), strict=True):
            for model in MODELS:
                line_with_band(
                    axes, results[results.model == model], "depth", column, **look(model)
                )
            axes.set(title=f"{dataset}, {part}", xlabel="Tree depth", xticks=results.depth.unique())
        row[0].set_ylabel(measure_of(dataset)[0])
    return finish(figure, setup(frame), frame.seed)


def draw_details(frame: pd.DataFrame) -> Figure:
    """Against time, with each point's depth marked."""
    figure, (row,) = panels(1, frame.dataset.nunique(), height=3.2)
    for axes, (dataset, results) in zip(row, frame.groupby("dataset", sort=False), strict=True):
        for model in MODELS:
            means = (
                results[results.model == model].groupby("depth")[["seconds", "test_quality"]].mean()
            )
            axes.plot(means.seconds, means.test_quality, **look(model))
            mark = {
                "color": LOOKS[model].color,
                "size": 8,
                "ha": "center",
                "textcoords": "offset points",
            }
            marked = {
                "placed": means,
                "random": means.tail(1),
                "mlp": means.head(0),
            }  # more would overlap
            for depth, point in marked[model].iterrows():
                axes.annotate(str(depth), tuple(point), xytext=(0, 4), **mark)
        axes.set(
            title=f"{dataset}, held out",
            xlabel="Training time (s)",
            ylabel=measure_of(dataset)[0],
            xscale="log",
        )
        axes.xaxis.set(
            major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_formatter=""
        )
        axes.margins(0.08, 0.15)
    return finish(
        figure, f"{setup(frame)} Means of {frame.seed.nunique()} seeds, with depths marked."
    )


def setup(frame: pd.DataFrame) -> str:
    return f"{frame.device[0]}. Trees take {frame.steps[0]:g} steps."


def tables(frame: pd.DataFrame) -> dict[str, pd.DataFrame]:
    rows = []
    for (dataset, depth), results in frame.groupby(["dataset", "depth"]):
        (name, digits), means = (
            measure_of(dataset),
            results.groupby("model").mean(numeric_only=True),
        )
        row = {"Held out (training)": f"{dataset}: {name}", "Depth": str(depth)}
        for model, title in zip(MODELS, ("Placed", "Random", "MLP"), strict=True):
            row[title] = (
                f"{means.test_quality[model]:.{digits}f} ({means.training_quality[model]:.{digits}f})"
            )
        row["Leaves used, placed / random"] = (
            f"{means.used_leaves['placed']:.1%} / {means.used_leaves['random']:.1%}"
        )
        rows.append(row)
    return {"depth_scaling": pd.DataFrame(rows)}
