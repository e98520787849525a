"""The figure of `tel-triton speed`, drawn from its results."""

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, NullFormatter

from ..style import BLUE, GREEN, GREY, STYLE, VERMILION

METHODS = {  # label, colour, marker
    "auto": ("Smooth-step (this library)", BLUE, "o"),
    "logistic": ("Logistic (this library)", GREEN, "^"),
    "dense_compiled": ("Dense PyTorch, compiled", VERMILION, "s"),
    "dense_eager": ("Dense PyTorch, eager", GREY, "D"),
}
PANELS = [  # step, column, axis label
    ("forward", "median_ms", "Forward (ms)"),
    ("forward_backward", "median_ms", "Forward + backward (ms)"),
    ("forward_backward", "peak_mb", "Peak memory (MB)"),
    ("forward_backward", "leaves", "Leaves per row and tree"),
    ("forward_backward", "test_accuracy", "Test accuracy"),
]
PLAIN = FuncFormatter(lambda value, _: f"{value:,g}")


def draw(frame: pd.DataFrame) -> Figure:
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(12.5, 5.6))
        figure.set_layout_engine("constrained", wspace=0.06, hspace=0.06)
        for axes_row, sweep in zip(figure.subplots(2, len(PANELS)), ("depth", "gamma"), strict=True):
            results = frame[(frame.sweep == sweep) & (frame["mode"] == "eager")]
            for axes, (step, column, label) in zip(axes_row, PANELS, strict=True):
                _panel(axes, results[results.step == step], sweep, column)
                fixed = f"γ = {results.gamma.iloc[0]:g}" if sweep == "depth" else f"depth {results.depth.iloc[0]}"
                axes.set(xlabel=f"{'Depth' if sweep == 'depth' else 'γ'} (at {fixed})", ylabel=label)
        handles = [
            Line2D([], [], color=color, marker=marker, label=label + _left_out(frame[frame.method == method]))
            for method, (label, color, marker) in METHODS.items()
            if method in frame.method.to_numpy()
        ]
        figure.legend(handles=handles, loc="outside lower center", ncols=len(handles))
        first = frame.iloc[0]
        figure.suptitle(
            f"{first.trees} trees trained on {first.dataset}, batch {first.rows}, float32, on {first.device}. "
            "Medians, with bands between the quartiles."
        )
    return figure


def _panel(axes: Axes, results: pd.DataFrame, sweep: str, column: str) -> None:
    for order, (method, (_, color, marker)) in enumerate(METHODS.items()):
        line = results[results.method == method]
        axes.plot(line[sweep], line[column], color=color, marker=marker, zorder=10 - order)
        if column == "median_ms":
            axes.fill_between(line[sweep], line.q1_ms, line.q3_ms, color=color, alpha=0.25, linewidth=0)
    if column == "test_accuracy":
        axes.set_ylim(min(0.5, results[column].min() - 0.05), 1)
    else:
        axes.set_yscale("log")
        # From a whole decade to at least the next, so that two ticks have labels.
        low = 0.8 if column == "leaves" else 10 ** np.floor(np.log10(results[column].min()))
        axes.set_ylim(low, max(axes.get_ylim()[1], 12 * low))
        axes.yaxis.set(major_formatter=PLAIN, minor_formatter=NullFormatter())
    if sweep == "gamma":
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter(PLAIN)
    else:
        axes.set_xticks(results.depth.unique())


def _left_out(results: pd.DataFrame) -> str:
    missing = results[results.status != "ok"]
    return "" if missing.empty else f"\n({missing.status.iloc[0]} at depth {missing.depth.iloc[0]})"
