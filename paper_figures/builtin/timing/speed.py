"""The figures of `tel-triton speed`, and a table, from results of several processes."""

import pandas as pd
from matplotlib.figure import Figure

from paper_figures.common import span
from tel_triton.bench import speed_figure
from tel_triton.bench.measure import main_mode
from tel_triton.bench.results import Row, text

# The columns that identify one measurement within a process, and the columns of its times.
MEASUREMENT = ["sweep", "depth", "gamma", "method", "status", "step", "mode"]
TIMES = ["q1_ms", "median_ms", "q3_ms"]
# For each step in the table, the titles of its time and of its speed-up.
STEP_TITLES = {
    "forward_backward": ("Forward and backward, ms", "Speed-up"),
    "training_step": ("Training step, ms", "Its speed-up"),
}


def draw(frame: pd.DataFrame) -> Figure:
    """The main figure, of each measurement's median over the processes."""
    medians = frame.groupby(MEASUREMENT, dropna=False)[TIMES].transform("median")
    merged = frame.assign(**medians, processes=len(_by_process(frame)))
    return speed_figure.draw(merged.drop_duplicates(MEASUREMENT))


def draw_details(frame: pd.DataFrame) -> Figure:
    """The second figure, from the first process, which alone has every method and step."""
    return speed_figure.draw_details(_by_process(frame)[0])


def tables(frame: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """A line for each depth and gamma, with the range of the processes' times and speed-ups."""
    mode = main_mode(frame)
    compared = pd.concat([speed_figure.compared(process) for process in _by_process(frame)])
    compared = compared[compared["mode"] == mode]
    first_title = f"{speed_figure.MODES[mode]}, on {frame.device[0]}"

    lines = []
    for (sweep, depth, gamma), point in compared.groupby(["sweep", "depth", "gamma"]):
        lines.append({first_title: sweep, "Depth": depth, "Gamma": gamma} | _describe(point))
    return {"speed": pd.DataFrame(lines)}


def _describe(point: pd.DataFrame) -> Row:
    """The table's cells for the measurements at one depth and gamma."""
    cells: Row = {"Leaves reached": f"{point.leaves.mean():.1f}"}
    if "test_r2" in point:
        cells["Test R²"] = f"{point.test_r2.mean():.3f}"
    else:
        cells["Test accuracy"] = f"{point.test_accuracy.mean():.3f}"
    for step, (time_title, speed_up_title) in STEP_TITLES.items():
        timed = point[point.step == step]
        if not timed.empty:
            cells[time_title] = _range(timed.median_ms)
            cells[speed_up_title] = _range(timed.speed_up.dropna(), "×")
        if step == "training_step" and timed.mlp_speed_up.notna().any():
            cells["Over an MLP"] = _range(timed.mlp_speed_up.dropna(), "×")

    # A process on a busy machine may give up on the baseline, and then it has no speed-up to count.
    shown = point[point.step.isin(STEP_TITLES)]
    processes = shown.groupby("step").count().min()
    cells["Processes"] = processes.speed_up or processes.median_ms
    return cells


def _by_process(frame: pd.DataFrame) -> list[pd.DataFrame]:
    # A file straight from `tel-triton speed` has one process, and no column for it.
    if "process" not in frame:
        return [frame]
    return [rows for _, rows in frame.groupby("process")]


def _range(values: pd.Series, unit: str = "") -> str:
    if values.empty:
        return "no baseline"
    return span(text(values.min(), 3), text(values.max(), 3)) + unit
