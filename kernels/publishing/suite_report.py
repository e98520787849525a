"""The suite's report.md and its plots."""

from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from tel_triton.bench.results import markdown, text
from tel_triton.plot_style import STYLE

from .suite_tables import cases_table, eager_table, judged_cells, scaling_table, targets_table

UNTIMED_COLUMNS = ["part", "workload", "dtype", "method", "status", "reason"]
EAGER_CAPTION = "Eager calls, alone and eight under one `backward()`:"
# One workload's bars take this share of the space from one workload to the next.
BAR_GROUP_WIDTH = 0.8
# The map's colours run from 1/30 to 30. Beyond 1/8 and 8, they are too dark for black text.
MAP_LARGEST_RATIO = 30
MAP_DARK_RATIO = 8


def write(suite: pd.DataFrame, out: Path) -> str:
    """Write report.md and its plots.

    Args:
        suite: The table in suite.csv.
        out: The folder to write them to.

    Returns:
        The text of report.md.
    """
    sections = [
        f"# Kernel suite: {suite.device[0]}\n",
        f"Forward and backward, from `suite.csv`. Commit: {commits(suite)}.\n",
    ]
    with matplotlib.rc_context(STYLE):
        for (part, dtype), rows in suite.groupby(["part", "dtype"], sort=False):
            cells = judged_cells(rows)
            if cells.empty:
                continue
            sections.append(f"## {part.capitalize()}, {dtype}\n")
            if suite.commit.nunique() > 1:
                sections.append(f"Commit: {commits(rows)}.\n")
            if part == "scaling":
                sections.append(markdown(scaling_table(rows)))
            elif part == "map":
                sections.append(_describe_map(rows))
                _draw_map(rows).savefig(out / _figure_name(part, dtype))
            else:
                sections.append(markdown(targets_table(rows)))
                eager = eager_table(rows)
                if len(eager):
                    sections.append(f"{EAGER_CAPTION}\n\n{markdown(eager)}")
                _draw_times(cells).savefig(out / _figure_name(part, dtype))

    untimed = suite[suite.status != "ok"]
    if len(untimed):
        reasons = untimed.filter(UNTIMED_COLUMNS).drop_duplicates()
        sections.append(f"## Not timed\n\n{markdown(reasons)}")
    page = "\n".join(sections)
    (out / "report.md").write_text(page, encoding="utf-8")
    return page


def commits(rows: pd.DataFrame) -> str:
    """Return the commits that the rows were measured at, separated by commas."""
    return ", ".join(rows.commit.unique())


def _figure_name(part: str, dtype: str) -> str:
    if dtype == "float32":
        return f"{part}.png"
    return f"{part}-{dtype}.png"


def _describe_map(rows: pd.DataFrame) -> str:
    table = cases_table(rows).dropna(subset="over_best")
    return (
        "The backend that chooses is within 20% or 20 µs of the faster named one in "
        f"{table.chose_well.sum()} of {len(table)} cases. "
        f"At worst it takes {table.over_best.max():.2f} times as long.\n"
    )


def _draw_times(cells: pd.DataFrame) -> Figure:
    """A group of bars for each workload, with a bar for each method."""
    workloads = list(cells.workload.unique())
    methods = cells.method.unique()
    bar_width = BAR_GROUP_WIDTH / len(methods)

    figure = Figure(figsize=(9, 3.6))
    axes = figure.subplots()
    for index, method in enumerate(methods):
        bars = cells[cells.method == method]
        offset = (index - len(methods) / 2 + 0.5) * bar_width
        positions = bars.workload.map(workloads.index) + offset
        to_quartiles = [bars.median_ms - bars.q1_ms, bars.q3_ms - bars.median_ms]
        axes.bar(positions, bars.median_ms, bar_width, yerr=to_quartiles, label=method)

    title = f"{cells.device.iloc[0]}, {cells['dtype'].iloc[0]}; medians and quartiles"
    axes.set(yscale="log", ylabel="Forward + backward (ms)", title=title)
    axes.set_xticks(range(len(workloads)), [name.replace(", ", ",\n") for name in workloads])
    figure.legend(loc="outside lower center", ncols=len(methods))
    return figure


def _draw_map(rows: pd.DataFrame) -> Figure:
    """A heat map of the dense algorithm's time over the sparse one's, by depth and gamma."""
    table = cases_table(rows).set_index(["depth", "gamma"])
    ratios = (table.dense_ms / table.sparse_ms).unstack()

    figure = Figure(figsize=(6, 3.8))
    axes = figure.subplots()
    norm = LogNorm(1 / MAP_LARGEST_RATIO, MAP_LARGEST_RATIO)
    image = axes.imshow(ratios, cmap="RdBu", norm=norm, origin="lower", aspect="auto")
    for (row, column), ratio in np.ndenumerate(ratios):
        label = "" if np.isnan(ratio) else f"{text(ratio, digits=2)}×"
        color = "black" if 1 / MAP_DARK_RATIO < ratio < MAP_DARK_RATIO else "white"
        axes.text(column, row, label, ha="center", va="center", color=color)

    axes.set_xticks(range(len(ratios.columns)), [f"{gamma:g}" for gamma in ratios.columns])
    axes.set_yticks(range(len(ratios.index)), ratios.index)
    axes.set(xlabel="γ", ylabel="Depth", title=f"Where sparse beats dense: {rows.device.iloc[0]}")
    axes.grid(False)
    figure.colorbar(image, label="Dense time / sparse time, forward + backward", format="%g")
    return figure
