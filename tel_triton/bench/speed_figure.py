"""The figures of `tel-triton speed`, drawn from its results."""

from collections.abc import Iterator
from typing import Any

import matplotlib
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from ..plot_style import BLUE, GREEN, GREY, PURPLE, STYLE, VERMILION
from .measure import BASELINES, VARIANTS, main_mode, with_speed_up

LINES: dict[str, dict[str, Any]] = {
    "smooth_step": {"label": "Smooth-step (this library)", "color": BLUE, "marker": "o"},
    "sparse_grad": {"label": "With sparse_grad and LazyAdam", "color": PURPLE, "marker": "v"},
    "logistic": {"label": "Logistic (this library)", "color": GREEN, "marker": "^"},
    "dense_compiled": {"label": "Dense PyTorch, compiled", "color": VERMILION, "marker": "s"},
    "dense_eager": {"label": "Dense PyTorch, not compiled", "color": GREY, "marker": "D"},
}
MODES = {"graph": "CUDA-graph replays", "eager": "Eager calls, with Python's time"}
FAINT: dict[str, Any] = {
    "linestyle": ":",
    "markerfacecolor": "white",
}  # eager calls, where there are graphs too
STEP_LABELS = {
    "forward": "Forward (ms)",
    "forward_backward": "Forward + backward (ms)",
    "training_step": "Training step, with Adam (ms)",
}
DETAILS = [  # step, column, axis label
    *((step, "median_ms", label) for step, label in STEP_LABELS.items()),
    ("forward_backward", "peak_mb", "Peak memory (MB)"),
    ("forward_backward", "leaves", "Leaves per row and tree"),
    ("forward_backward", "test_accuracy", "Test accuracy"),
]
PLAIN = FuncFormatter(lambda value, _: f"{value:,g}")


def compared(frame: pd.DataFrame) -> pd.DataFrame:
    """The smooth-step layer's timed cells, each with its speed-up."""
    cells = with_speed_up(frame, ["sweep", "depth", "gamma"])
    return cells[~cells.method.isin((*VARIANTS, *BASELINES))]


def sparse_steps(frame: pd.DataFrame) -> pd.DataFrame:
    return frame[(frame.method == "sparse_grad") & (frame.status == "ok")]


def draw(frame: pd.DataFrame) -> Figure:
    """Time against depth and gamma, beside the faster baseline's, with the speed-up marked."""
    cells, sparse = compared(frame), sparse_steps(frame)
    steps = [
        step for step in ("forward_backward", "training_step") if step in frame.step.array
    ] or ["forward"]
    dense = LINES["dense_eager"]
    if "dense_compiled" in frame[frame.status == "ok"].method.array:
        dense = LINES["dense_compiled"] | {"label": "Dense PyTorch, compiled where that is faster"}
    with matplotlib.rc_context(
        STYLE | {"font.size": 11, "figure.titlesize": 11, "lines.markersize": 5}
    ):
        figure = Figure(figsize=(9, 1.2 + 2.8 * len(steps)))
        for axes, index, sweep in _panels(figure, frame, [STEP_LABELS[step] for step in steps]):
            panel = cells[(cells.sweep == sweep) & (cells.step == steps[index])]
            heights = panel.groupby(sweep)[["median_ms", "baseline_ms"]].max().max(axis=1)
            for line, look in _by_mode(panel, frame):
                axes.plot(line[sweep], line.baseline_ms, **dense | look)
                _plot(axes, line, sweep, "median_ms", LINES["smooth_step"] | look)
                for point, speed_up in line.set_index(sweep).speed_up.dropna().items():
                    _mark(axes, (point, heights[point]), speed_up, is_faint=bool(look))
            for line, look in _by_mode(
                sparse[(sparse.sweep == sweep) & (sparse.step == steps[index])], frame
            ):
                _plot(axes, line, sweep, "median_ms", LINES["sparse_grad"] | look)
            axes.margins(x=0.1, y=0.2 if main_mode(frame) == "graph" else 0.12)
        lines = [LINES["smooth_step"], dense, *([LINES["sparse_grad"]] if len(sparse) else [])]
        _caption(figure, frame, lines, "Marked: the speed-up")
    return figure


def draw_details(frame: pd.DataFrame) -> Figure:
    """Every method's times, memory, leaves reached and accuracy."""
    timed = frame[frame.status == "ok"]
    kinds = timed.method.where(timed.method.isin(LINES), "smooth_step")
    details = [detail for detail in DETAILS if detail[0] in timed.step.array]
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(8, 1 + 1.9 * len(details)))
        for axes, index, sweep in _panels(
            figure, frame, [label.replace(", ", ",\n") for *_, label in details]
        ):
            step, column, _ = details[index]
            is_shown = (timed.sweep == sweep) & (timed.step == step)
            for kind in reversed(LINES):
                for line, look in _by_mode(timed[is_shown & (kinds == kind)], frame):
                    _plot(axes, line, sweep, column, LINES[kind] | look)
            if column == "test_accuracy":
                axes.set(yscale="linear", ylim=(min(0.5, timed[column].min() - 0.05), 1))
        _caption(
            figure,
            frame,
            [LINES[kind] for kind in LINES if kind in kinds.array],
            "Bands: the quartiles",
        )
    return figure


def _panels(
    figure: Figure, frame: pd.DataFrame, labels: list[str]
) -> Iterator[tuple[Axes, int, str]]:
    """A line of panels for each label and a column for each sweep: their axes, label's index and sweep."""
    sweeps = frame.sweep.unique()
    for index, line in enumerate(
        figure.subplots(len(labels), len(sweeps), squeeze=False, sharex="col")
    ):
        line[0].set_ylabel(labels[index])
        for axes, sweep in zip(line, sweeps, strict=True):
            points = frame[frame.sweep == sweep]
            axes.set(xscale="log" if sweep == "gamma" else "linear", yscale="log")
            axes.set_xticks(ticks := points[sweep].unique(), [f"{tick:g}" for tick in ticks])
            axes.set_xticks([], minor=True)
            if index == len(labels) - 1:
                axes.set_xlabel(
                    "Depth, at γ = 1" if sweep == "depth" else f"γ, at depth {points.depth.iloc[0]}"
                )
            yield axes, index, sweep
            if axes.get_yscale() == "log":
                low, high = axes.get_ylim()  # a short range needs ticks between the powers of ten
                locator = LogLocator(
                    subs=(1,) if high > 300 * low else (1, 2, 5) if high > 5 * low else "all"
                )
                axes.yaxis.set(
                    major_locator=locator, major_formatter=PLAIN, minor_formatter=NullFormatter()
                )


def _by_mode(
    cells: pd.DataFrame, frame: pd.DataFrame
) -> Iterator[tuple[pd.DataFrame, dict[str, Any]]]:
    for mode, line in cells.groupby("mode"):
        yield line, {} if mode == main_mode(frame) else FAINT


def _plot(axes: Axes, line: pd.DataFrame, sweep: str, column: str, look: dict[str, Any]) -> None:
    axes.plot(line[sweep], line[column], **look)
    if column == "median_ms":
        axes.fill_between(
            line[sweep], line.q1_ms, line.q3_ms, color=look["color"], alpha=0.25, linewidth=0
        )


def _mark(axes: Axes, at: tuple[float, float], speed_up: float, is_faint: bool) -> None:
    text = f"{speed_up:,.{int(speed_up < 10)}f}×"
    look: dict[str, Any] = {"text": text, "weight": "bold", "xytext": (-4, 7)}
    if is_faint:
        look = {"text": f"({text})", "color": GREY, "size": 9, "xytext": (-4, 20)}
    axes.annotate(xy=at, textcoords="offset points", ha="center", **look)


def _caption(figure: Figure, frame: pd.DataFrame, lines: list[dict[str, Any]], note: str) -> None:
    first = frame.iloc[0]
    if main_mode(frame) == "graph":
        graph = {"label": MODES["graph"], "color": "black", "marker": "o"}
        lines = [
            *lines,
            graph,
            graph | FAINT | {"label": MODES["eager"] + " (in brackets)" * ("speed-up" in note)},
        ]
    figure.legend(
        handles=[Line2D([], [], **line) for line in lines], loc="outside lower center", ncols=2
    )
    untimed = frame[frame.status != "ok"]
    if (processes := first.get("processes", 1)) > 1:
        note += f". Medians of {processes} processes"
    figure.suptitle(
        f"{first.trees} trees trained on {first.dataset}; batch {first.rows:,}, {first.features:,} features, "
        f"{first.outputs:,} outputs, {first.get('dtype', 'float32')}\n{first.device}. {note}."
        + (f" Missing points: {', '.join(untimed.status.unique())}." if len(untimed) else ""),
        wrap=True,
    )
