"""The README's figure, with one panel for CUDA graphs and one for eager calls."""

from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from tel_triton.bench.speed_figure import LINES, MODES, PLAIN_NUMBERS
from tel_triton.plot_style import GREY, STYLE

from .comparison import Comparison, sizes_in_words, speed_up_in_words, trees_in_words

# A README is about 830 pixels wide. In a figure of 9 inches, type of 11 points is then as large as
# the page's own.
WIDTH_INCHES = 9
README_STYLE: dict[Any, Any] = {
    "font.size": 11,
    "axes.titlesize": 11,
    "figure.titlesize": 11,
    "lines.markersize": 7,
}
TIME_LABEL = "Forward + backward (ms)"
NOTE_LOOK: dict[str, Any] = {"color": GREY, "size": 9.5}


def draw(comparison: Comparison) -> Figure:
    """Draw time against depth for the main job, or the time on each shape for the suite."""
    with matplotlib.rc_context(STYLE | README_STYLE):
        figure = _draw_depths(comparison) if comparison.is_main_job else _draw_shapes(comparison)
        handles, labels = figure.axes[0].get_legend_handles_labels()
        figure.legend(handles, labels, loc="outside lower center", ncols=2)
    return figure


def _draw_shapes(comparison: Comparison) -> Figure:
    """A line for each shape, on which a grey bar joins the layer's time to the baseline's."""
    cases = comparison.cases
    figure = Figure(figsize=(WIDTH_INCHES, 1.5 + 0.43 * len(cases)))
    (panels,) = figure.subplots(1, len(comparison.modes), sharex=True, sharey=True, squeeze=False)
    lines = range(len(cases))
    for axes, mode in zip(panels, comparison.modes, strict=True):
        layer_ms = cases[f"{mode}_ms"]
        dense_ms = cases[f"{mode}_dense_ms"]
        axes.hlines(lines, layer_ms, dense_ms, color="#BBBBBB", linewidth=2)
        axes.plot(layer_ms, lines, linestyle="none", zorder=3, **_layer_look())
        axes.plot(dense_ms, lines, linestyle="none", **_dense_look(comparison))
        for line in lines:
            _mark_shape(axes, comparison, mode, line)
        axes.set(xscale="log", xlabel=TIME_LABEL, title=MODES[mode])
        axes.xaxis.set(major_formatter=PLAIN_NUMBERS, minor_formatter=NullFormatter())
        axes.grid(False, axis="y")
        axes.tick_params(axis="y", length=0)

    first = panels[0]
    low, high = first.get_xlim()
    # Leave room for the speed-up beside the slowest time.
    first.set_xlim(low, 6 * high)
    first.set_ylim(len(cases) - 0.5, -0.5)
    first.set_yticks([])
    for line, case in cases.iterrows():
        _name_shape(first, line, trees_in_words(case), points_up=6)
        _name_shape(first, line, sizes_in_words(case), points_up=-6, **NOTE_LOOK)
    figure.suptitle(_title(comparison, comparison.weights.capitalize()), wrap=True)
    return figure


def _name_shape(axes: Axes, line: int, words: str, points_up: float, **look: Any) -> None:
    """Write to the left of a line. A tick's label could not have two sizes of type."""
    axes.annotate(
        words,
        xy=(0, line),
        xycoords=("axes fraction", "data"),
        xytext=(-6, points_up),
        textcoords="offset points",
        ha="right",
        va="center",
        **look,
    )


def _mark_shape(axes: Axes, comparison: Comparison, mode: str, line: int) -> None:
    """Write the speed-up to the right of a shape's two times, or why one of them is missing."""
    case = comparison.cases.iloc[line]
    layer_ms = case[f"{mode}_ms"]
    dense_ms = case[f"{mode}_dense_ms"]
    place: dict[str, Any] = {"xytext": (8, 0), "textcoords": "offset points", "va": "center"}
    note: dict[str, Any] = place | NOTE_LOOK
    if np.isnan(layer_ms):
        axes.annotate(
            f"tel-triton: {case.status}", (0, line), xycoords=("axes fraction", "data"), **note
        )
    elif np.isnan(dense_ms):
        axes.annotate(f"dense: {case.dense_status}", (layer_ms, line), **note)
    else:
        words = speed_up_in_words(case[f"{mode}_speed_up"])
        axes.annotate(words, (max(layer_ms, dense_ms), line), weight="bold", **place)


def _draw_depths(comparison: Comparison) -> Figure:
    """The main job's sweep over depth, with the speed-up above each pair of times."""
    cases = comparison.cases[comparison.cases.sweep == "depth"]
    first = cases.iloc[0]
    figure = Figure(figsize=(WIDTH_INCHES, 4.4))
    (panels,) = figure.subplots(1, len(comparison.modes), sharex=True, sharey=True, squeeze=False)
    for axes, mode in zip(panels, comparison.modes, strict=True):
        axes.plot(cases.depth, cases[f"{mode}_ms"], zorder=3, **_layer_look())
        axes.plot(cases.depth, cases[f"{mode}_dense_ms"], **_dense_look(comparison))
        for _, case in cases.dropna(subset=f"{mode}_speed_up").iterrows():
            words = speed_up_in_words(case[f"{mode}_speed_up"])
            above = (case.depth, max(case[f"{mode}_ms"], case[f"{mode}_dense_ms"]))
            axes.annotate(
                words, above, xytext=(-9, 8), textcoords="offset points", ha="center", weight="bold"
            )
        _note_missing_baseline(axes, cases[cases[f"{mode}_dense_ms"].isna()])
        axes.set(
            xlabel=f"Tree depth, at γ = {first.gamma:g}",
            xticks=cases.depth,
            yscale="log",
            title=MODES[mode],
        )
        axes.yaxis.set(major_formatter=PLAIN_NUMBERS, minor_formatter=NullFormatter())
        axes.margins(x=0.1, y=0.12)
    panels[0].set_ylabel(TIME_LABEL)

    setup = f"{first.trees:,} trees, {sizes_in_words(first)}, {comparison.weights}"
    figure.suptitle(_title(comparison, setup), wrap=True)
    return figure


def _note_missing_baseline(axes: Axes, cases: pd.DataFrame) -> None:
    notes = []
    for reason, depths in cases.groupby("dense_status").depth:
        notes.append(f"dense: {reason} at depth {', '.join(map(str, depths))}")
    if notes:
        axes.text(0.98, 0.02, "\n".join(notes), transform=axes.transAxes, ha="right", **NOTE_LOOK)


def _title(comparison: Comparison, setup: str) -> str:
    commits = ", ".join(comparison.commits)
    heading = f"{comparison.device}, {comparison.dtype}, with the speed-up in bold"
    return f"{heading}\n{setup}. Commit timed: {commits}"


def _layer_look() -> dict[str, Any]:
    return LINES["smooth_step"] | {"label": "tel-triton"}


def _dense_look(comparison: Comparison) -> dict[str, Any]:
    label = comparison.baseline[0].upper() + comparison.baseline[1:]
    return LINES["dense_compiled"] | {"label": label}
