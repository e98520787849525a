"""The figures of `tel-triton speed`, drawn from its results.

Both are grids of panels, with a column for each sweep and a row for each quantity. Where there
are CUDA graphs, their times are solid lines, and those of eager calls are faint ones.
"""

from typing import Any, NamedTuple

import matplotlib
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from ..plot_style import BLUE, GREEN, GREY, ORANGE, PURPLE, STYLE, VERMILION
from .measure import main_mode, with_speed_up
from .methods import BASELINES, MLP, VARIANTS

# Keyword arguments for Matplotlib.
Look = dict[str, Any]

# The columns that tell one trained layer from another.
POINT_COLUMNS = ["sweep", "depth", "gamma"]
# By method. "smooth_step" stands for the layer on whichever backend was measured.
LINES: dict[str, Look] = {
    "smooth_step": {"label": "Smooth-step (this library)", "color": BLUE, "marker": "o"},
    "sparse_grad": {"label": "With sparse_grad and LazyAdam", "color": PURPLE, "marker": "v"},
    "logistic": {"label": "Logistic (this library)", "color": GREEN, "marker": "^"},
    "dense_compiled": {"label": "Dense PyTorch, compiled", "color": VERMILION, "marker": "s"},
    "dense_eager": {"label": "Dense PyTorch, not compiled", "color": GREY, "marker": "D"},
    MLP: {"label": "MLP with as many parameters", "color": ORANGE, "marker": "P"},
}
FAINT: Look = {"linestyle": ":", "markerfacecolor": "white"}
LARGE_TYPE: dict[Any, Any] = {"font.size": 11, "figure.titlesize": 11, "lines.markersize": 5}
MODES = {"graph": "CUDA-graph replays", "eager": "Eager calls, with Python's time"}
# On a logarithmic axis, 1,000 in place of a power of ten.
PLAIN_NUMBERS = FuncFormatter(lambda value, _: f"{value:,g}")


class Quantity(NamedTuple):
    """What a row of panels shows: one column of the results, for one step."""

    step: str
    column: str
    label: str


FORWARD = Quantity("forward", "median_ms", "Forward (ms)")
FORWARD_BACKWARD = Quantity("forward_backward", "median_ms", "Forward + backward (ms)")
TRAINING_STEP = Quantity("training_step", "median_ms", "Training step, with Adam (ms)")
DETAILS = [
    FORWARD,
    FORWARD_BACKWARD,
    TRAINING_STEP,
    Quantity("forward_backward", "peak_mb", "Peak memory (MB)"),
    Quantity("forward_backward", "leaves", "Leaves per row and tree"),
    Quantity("forward_backward", "test_accuracy", "Test accuracy"),
    Quantity("forward_backward", "test_r2", "Test R²"),
]


class Panel(NamedTuple):
    """One quantity against one sweep. The sweep's name is also the column on the x axis."""

    axes: Axes
    quantity: Quantity
    sweep: str

    def select(self, cells: pd.DataFrame) -> pd.DataFrame:
        """Return the cells that belong in this panel."""
        return cells[(cells.sweep == self.sweep) & (cells.step == self.quantity.step)]


def compared(frame: pd.DataFrame) -> pd.DataFrame:
    """Return the smooth-step layer's timed cells, with the columns that `with_speed_up` adds."""
    cells = with_speed_up(frame, POINT_COLUMNS)
    return cells[~cells.method.isin((*VARIANTS, *BASELINES))]


def sparse_grad_cells(frame: pd.DataFrame) -> pd.DataFrame:
    """Return the timed training steps that had row-sparse gradients."""
    return frame[(frame.method == "sparse_grad") & (frame.status == "ok")]


def draw(frame: pd.DataFrame) -> Figure:
    """Draw time against depth and gamma, beside the baselines'.

    The marks are the speed-ups over the faster dense PyTorch.

    Args:
        frame: The table in speed.csv.
    """
    cells = compared(frame)
    sparse_grad = sparse_grad_cells(frame)
    mlp = frame[(frame.method == MLP) & (frame.status == "ok")]
    solid_mode = main_mode(frame)
    baseline_look = _baseline_look(frame)
    times = [each for each in (FORWARD_BACKWARD, TRAINING_STEP) if each.step in frame.step.array]
    times = times or [FORWARD]

    with matplotlib.rc_context(STYLE | LARGE_TYPE):
        figure = Figure(figsize=(9, 1.2 + 2.8 * len(times)))
        for panel in _add_panels(figure, frame, times):
            _plot_method(panel, mlp, solid_mode, LINES[MLP])
            _plot_beside_baseline(panel, cells, solid_mode, baseline_look)
            _plot_method(panel, sparse_grad, solid_mode, LINES["sparse_grad"])
            # With graphs, each point has two speed-ups above it.
            panel.axes.margins(x=0.1, y=0.2 if solid_mode == "graph" else 0.12)
            _set_log_ticks(panel.axes)

        looks = [LINES["smooth_step"], baseline_look]
        if len(mlp):
            looks.append(LINES[MLP])
        if len(sparse_grad):
            looks.append(LINES["sparse_grad"])
        _add_legend(figure, looks, solid_mode, eager_label=f"{MODES['eager']} (in brackets)")
        _add_title(figure, frame, "Marked: the speed-up over dense PyTorch")
    return figure


def draw_details(frame: pd.DataFrame) -> Figure:
    """Draw every method's times, memory, leaves reached and accuracy.

    Args:
        frame: The table in speed.csv.
    """
    cells = frame[frame.status == "ok"]
    line_names = cells.method.where(cells.method.isin(LINES), "smooth_step")
    solid_mode = main_mode(frame)
    # These panels are low, so a long label takes two lines.
    quantities = [
        each._replace(label=each.label.replace(", ", ",\n"))
        for each in DETAILS
        if each.step in cells.step.array and each.column in cells
    ]

    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(8, 1 + 1.9 * len(quantities)))
        for panel in _add_panels(figure, frame, quantities):
            # In reverse, so that the layer's own line is on top.
            for name in reversed(LINES):
                _plot_method(panel, cells[line_names == name], solid_mode, LINES[name])
            if panel.quantity.column in ("test_accuracy", "test_r2"):
                lowest = min(0.5, cells[panel.quantity.column].min() - 0.05)
                panel.axes.set(yscale="linear", ylim=(lowest, 1))
            else:
                _set_log_ticks(panel.axes)

        looks = [look for name, look in LINES.items() if name in line_names.array]
        _add_legend(figure, looks, solid_mode, eager_label=MODES["eager"])
        _add_title(figure, frame, "Bands: the quartiles")
    return figure


def _baseline_look(frame: pd.DataFrame) -> Look:
    timed_methods = frame[frame.status == "ok"].method.array
    if "dense_compiled" in timed_methods:
        return LINES["dense_compiled"] | {"label": "Dense PyTorch, compiled where that is faster"}
    return LINES["dense_eager"]


def _add_panels(figure: Figure, frame: pd.DataFrame, quantities: list[Quantity]) -> list[Panel]:
    """An empty grid with its scales, x ticks and labels. The panels are listed row by row."""
    sweeps = frame.sweep.unique()
    grid = figure.subplots(len(quantities), len(sweeps), squeeze=False, sharex="col")
    panels = []
    for quantity, row in zip(quantities, grid, strict=True):
        row[0].set_ylabel(quantity.label)
        for axes, sweep in zip(row, sweeps, strict=True):
            ticks = frame[frame.sweep == sweep][sweep].unique()
            axes.set(xscale="log" if sweep == "gamma" else "linear", yscale="log")
            axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
            axes.set_xticks([], minor=True)
            panels.append(Panel(axes, quantity, sweep))

    for axes, sweep in zip(grid[-1], sweeps, strict=True):
        if sweep == "depth":
            axes.set_xlabel("Depth, at γ = 1")
        else:
            axes.set_xlabel(f"γ, at depth {frame[frame.sweep == sweep].depth.iloc[0]}")
    return panels


def _set_log_ticks(axes: Axes) -> None:
    """Call this after plotting: a short range needs ticks between the powers of ten."""
    low, high = axes.get_ylim()
    if high > 300 * low:
        locator = LogLocator(subs=(1,))
    elif high > 5 * low:
        locator = LogLocator(subs=(1, 2, 5))
    else:
        locator = LogLocator(subs="all")
    axes.yaxis.set(
        major_locator=locator, major_formatter=PLAIN_NUMBERS, minor_formatter=NullFormatter()
    )


def _plot_method(panel: Panel, cells: pd.DataFrame, solid_mode: str, look: Look) -> None:
    """One method's line in each mode."""
    for mode, line in panel.select(cells).groupby("mode"):
        _plot_line(panel, line, look if mode == solid_mode else look | FAINT)


def _plot_beside_baseline(
    panel: Panel, cells: pd.DataFrame, solid_mode: str, baseline_look: Look
) -> None:
    """The layer's line and the baseline's in each mode, with the speed-ups above them all."""
    shown = panel.select(cells)
    times = ["median_ms", "baseline_ms", "mlp_ms"]
    highest_ms = shown.groupby(panel.sweep)[times].max().max(axis=1)
    for mode, line in shown.groupby("mode"):
        is_faint = mode != solid_mode
        mode_look = FAINT if is_faint else {}
        panel.axes.plot(line[panel.sweep], line.baseline_ms, **(baseline_look | mode_look))
        _plot_line(panel, line, LINES["smooth_step"] | mode_look)
        speed_ups = line.set_index(panel.sweep).speed_up.dropna()
        for x, speed_up in speed_ups.items():
            _mark_speed_up(panel.axes, (x, highest_ms[x]), speed_up, is_faint)


def _plot_line(panel: Panel, line: pd.DataFrame, look: Look) -> None:
    """A time also gets a band between its quartiles."""
    x = line[panel.sweep]
    panel.axes.plot(x, line[panel.quantity.column], **look)
    if panel.quantity.column == "median_ms":
        panel.axes.fill_between(
            x, line.q1_ms, line.q3_ms, color=look["color"], alpha=0.25, linewidth=0
        )


def _mark_speed_up(axes: Axes, xy: tuple[float, float], speed_up: float, is_faint: bool) -> None:
    decimals = 1 if speed_up < 10 else 0
    text = f"{speed_up:,.{decimals}f}×"
    place: Look = {"xy": xy, "textcoords": "offset points", "ha": "center"}
    if is_faint:
        axes.annotate(f"({text})", xytext=(-4, 20), color=GREY, size=9, **place)
    else:
        axes.annotate(text, xytext=(-4, 7), weight="bold", **place)


def _add_legend(figure: Figure, looks: list[Look], solid_mode: str, eager_label: str) -> None:
    """Where there are graphs, two black lines explain solid and faint."""
    if solid_mode == "graph":
        graph_look: Look = {"label": MODES["graph"], "color": "black", "marker": "o"}
        eager_look = graph_look | FAINT | {"label": eager_label}
        looks = [*looks, graph_look, eager_look]
    handles = [Line2D([], [], **look) for look in looks]
    figure.legend(handles=handles, loc="outside lower center", ncols=2)


def _add_title(figure: Figure, frame: pd.DataFrame, note: str) -> None:
    first = frame.iloc[0]
    # Files from release 0.1.0 have no dtype.
    dtype = first.get("dtype", "float32")
    setup = (
        f"{first.trees} trees trained on {first.dataset}; batch {first.rows:,}, "
        f"{first.features:,} features, {first.outputs:,} outputs, {dtype}"
    )

    lines = [setup, f"{first.device}. {note}."]
    remarks = []
    # paper_figures adds this column when it combines several runs.
    processes = first.get("processes", 1)
    if processes > 1:
        remarks.append(f"Medians of {processes} processes.")
    untimed = frame[frame.status != "ok"]
    if len(untimed):
        remarks.append(f"Missing points: {', '.join(untimed.status.unique())}.")
    if remarks:
        lines.append(" ".join(remarks))
    figure.suptitle("\n".join(lines), wrap=True)
