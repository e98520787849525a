"""The figures of `tel-triton speed`, from the median of several processes, and the range that those measured."""

import pandas as pd
from matplotlib.figure import Figure

from tel_triton.bench import speed_figure
from tel_triton.bench.measure import main_mode
from tel_triton.bench.results import text

CELL = ["sweep", "depth", "gamma", "method", "status", "step", "mode"]
TIMES = ["q1_ms", "median_ms", "q3_ms"]
COLUMNS = {
    "forward_backward": ("Forward and backward, ms", "Speed-up"),
    "training_step": ("Training step, ms", "Its speed-up"),
}


def draw(frame: pd.DataFrame) -> Figure:
    return speed_figure.draw(_medians(frame))


def draw_details(frame: pd.DataFrame) -> Figure:
    """Only the first process has every method and step."""
    return speed_figure.draw_details(_processes(frame)[0])


def tables(frame: pd.DataFrame) -> dict[str, pd.DataFrame]:
    cells, mode, lines = (
        pd.concat(map(speed_figure.compared, _processes(frame))),
        main_mode(frame),
        [],
    )
    for (sweep, depth, gamma), point in cells[cells["mode"] == mode].groupby(
        ["sweep", "depth", "gamma"]
    ):
        line = {
            "Sweep": sweep,
            "Depth": depth,
            "Gamma": gamma,
            "Leaves reached": f"{point.leaves.mean():.1f}",
        }
        line["Test accuracy"] = f"{point.test_accuracy.mean():.3f}"
        for step, (time, speed_up) in COLUMNS.items():
            if len(timed := point[point.step == step]):
                line |= {
                    time: _span(timed.median_ms),
                    speed_up: _span(timed.speed_up.dropna(), "×"),
                }
        # A busy process may have given up on the baseline, and then adds nothing to the range.
        counts = point[point.step.isin(COLUMNS)].groupby("step").count().min()
        lines.append(line | {"Processes": counts.speed_up or counts.median_ms})
    where = f"{speed_figure.MODES[mode]}, on {frame.device[0]}"
    return {"speed": pd.DataFrame(lines).rename(columns={"Sweep": where})}


def _medians(frame: pd.DataFrame) -> pd.DataFrame:
    medians = frame.groupby(CELL, dropna=False)[TIMES].transform("median")
    return frame.assign(**medians, processes=len(_processes(frame))).drop_duplicates(CELL)


def _processes(frame: pd.DataFrame) -> list[pd.DataFrame]:
    """A file straight from `tel-triton speed` has no column for its one process."""
    return [rows for _, rows in frame.groupby("process")] if "process" in frame else [frame]


def _span(values: pd.Series, unit: str = "") -> str:
    ends = dict.fromkeys(text(value, 3) for value in (values.min(), values.max()))
    return " to ".join(ends) + unit if len(values) else "no baseline"
