"""From suite.csv, in OUT or in the archive there: report.md, with each target as met or missed, and the plots."""

import argparse
from pathlib import Path

import archive
import matplotlib
import numpy as np
import pandas as pd
import rehearsal
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from tel_triton.bench.measure import main_mode, with_speed_up
from tel_triton.bench.results import markdown, text
from tel_triton.plot_style import STYLE

CHOOSERS, SPARSE, DENSE = (
    ["triton", "auto"],
    ["triton_sparse", "cpu"],
    ["triton_dense", "cpu_dense"],
)
CASE = ["workload", "dtype", "depth", "gamma"]
MAY_BE_MISSING = (
    "target",
    "most_mb",
    "leaves",
    "inputs_mb",
    "peak_mb",
    "share_of_floor",
)  # as where nothing was timed
HEADINGS = {
    "leaves": "leaves",
    "median_ms": "ms",
    "baseline_ms": "baseline, ms",
    "speed_up": "speed-up",
}
HEADINGS |= {
    "target": "target",
    "verdict": "verdict",
    "over_best": "over the best backend",
    "peak_mb": "peak MB",
}
HEADINGS |= {"share_of_floor": "share of floor"}


def judged(rows: pd.DataFrame) -> pd.DataFrame:
    """Forward and backward: by CUDA graph where there are any, but "small" with Python's time."""
    cells = with_speed_up(rows, CASE)
    mode = np.where(cells.workload == "small", "eager", main_mode(rows))
    return cells[(cells.step == "forward_backward") & (cells["mode"] == mode)]


def compare(rows: pd.DataFrame) -> pd.DataFrame:
    """A line for each case, timed or not: the cell of the backend that chooses, and the named backends' times."""
    cells, cases = (
        judged(rows).set_index(CASE),
        pd.MultiIndex.from_frame(rows[CASE].drop_duplicates()),
    )
    table = cells[cells.method.isin(CHOOSERS)].groupby(CASE).first().reindex(cases)
    for kind, names in (("sparse_ms", SPARSE), ("dense_ms", DENSE)):
        table[kind] = cells[cells.method.isin(names)].groupby(CASE).median_ms.min()
    best = table[["sparse_ms", "dense_ms"]].min(axis=1)
    chose_well = table.median_ms <= np.maximum(1.2 * best, best + 0.02)
    return table.assign(over_best=table.median_ms / best, chose_well=chose_well).reset_index()


def targets_table(rows: pd.DataFrame) -> pd.DataFrame:
    rows = rows.assign(**{name: np.nan for name in MAY_BE_MISSING if name not in rows})
    table, cases = compare(rows), rows.drop_duplicates(CASE).reset_index()
    margin = (table.speed_up / cases.target).fillna(
        cases.most_mb / (table.inputs_mb + table.peak_mb)
    )
    target = cases.target.map("{:g}×".format).where(
        cases.target.notna(), cases.most_mb.map("{:g} MB".format)
    )
    verdict = pd.Series(np.select([margin >= 1, margin < 1], ["met", "missed"], "not measured"))
    has_target = cases.target.notna() | cases.most_mb.notna()
    table["target"] = target.where(has_target)
    table["verdict"] = verdict.where(has_target & (cases.device != rehearsal.LABEL))
    return table[[*CASE[:2], *HEADINGS]].rename(columns=HEADINGS).dropna(axis=1, how="all")


def scaling_table(rows: pd.DataFrame) -> pd.DataFrame:
    table = compare(rows)
    table[["growth from", "size"]] = table.workload.str.split(": ", expand=True)
    growth = []
    for column, label in (("median_ms", "time"), ("peak_mb", "memory")):
        sizes = table.pivot(index=["growth from", "dtype"], columns="size", values=column)
        growth.append(sizes.div(sizes.pop("1"), axis=0).add_prefix(f"{label} at "))
    return pd.concat(growth, axis=1).reset_index()


def draw_targets(cells: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(9, 3.6))
    axes, names, methods = figure.subplots(), list(cells.workload.unique()), cells.method.unique()
    width = 0.8 / len(methods)
    for i, method in enumerate(methods):
        own = cells[cells.method == method]
        at = own.workload.map(names.index) + (i - len(methods) / 2 + 0.5) * width
        axes.bar(
            at,
            own.median_ms,
            width,
            yerr=[own.median_ms - own.q1_ms, own.q3_ms - own.median_ms],
            label=method,
        )
    title = f"{cells.device.iloc[0]}, {cells['dtype'].iloc[0]}; medians and quartiles"
    axes.set(yscale="log", ylabel="Forward + backward (ms)", title=title)
    axes.set_xticks(range(len(names)), [name.replace(", ", ",\n") for name in names])
    figure.legend(loc="outside lower center", ncols=len(methods))
    return figure


def draw_map(rows: pd.DataFrame) -> Figure:
    table = compare(rows).set_index(["depth", "gamma"])
    ratio, figure = (table.dense_ms / table.sparse_ms).unstack(), Figure(figsize=(6, 3.8))
    axes = figure.subplots()
    image = axes.imshow(ratio, cmap="RdBu", norm=LogNorm(1 / 30, 30), origin="lower", aspect="auto")
    for (i, j), value in np.ndenumerate(ratio):
        color = "black" if 1 / 8 < value < 8 else "white"
        axes.text(
            j,
            i,
            "" if np.isnan(value) else f"{text(value, 2)}×",
            ha="center",
            va="center",
            color=color,
        )
    axes.set_xticks(range(ratio.shape[1]), [f"{gamma:g}" for gamma in ratio.columns])
    axes.set_yticks(range(len(ratio)), ratio.index)
    axes.set(xlabel="γ", ylabel="Depth", title=f"Where sparse beats dense: {rows.device.iloc[0]}")
    axes.grid(False)
    figure.colorbar(image, label="Dense time / sparse time, forward + backward", format="%g")
    return figure


def describe_map(rows: pd.DataFrame) -> str:
    table = compare(rows).dropna(subset="over_best")
    return (
        f"The backend that chooses is within 20% or 20 µs of the faster named one in {table.chose_well.sum()} of "
        f"{len(table)} cases. At worst it takes {table.over_best.max():.2f} times as long.\n"
    )


def commits(rows: pd.DataFrame) -> str:
    return ", ".join(rows.commit.unique())


def figure_name(part: str, dtype: str) -> str:
    if dtype == "float32":
        return f"{part}.png"
    return f"{part}-{dtype}.png"


def write(suite: pd.DataFrame, out: Path) -> str:
    """Write report.md and its plots into the folder `out`, and return the page."""
    sections = [f"# Kernel suite: {suite.device[0]}\n"]
    sections.append(f"Forward and backward, from `suite.csv`. Commit: {commits(suite)}.\n")
    with matplotlib.rc_context(STYLE):
        for (part, dtype), rows in suite.groupby(["part", "dtype"], sort=False):
            cells = judged(rows)
            if cells.empty:
                continue
            sections.append(f"## {part.capitalize()}, {dtype}\n")
            if suite.commit.nunique() > 1:
                sections.append(f"Commit: {commits(rows)}.\n")
            if part == "scaling":
                sections.append(markdown(scaling_table(rows)))
            elif part == "map":
                sections.append(describe_map(rows))
                draw_map(rows).savefig(out / figure_name(part, dtype))
            else:
                sections.append(markdown(targets_table(rows)))
                draw_targets(cells).savefig(out / figure_name(part, dtype))
    untimed = suite[suite.status != "ok"]
    if len(untimed):
        columns = ["part", "workload", "dtype", "method", "status", "reason"]
        sections.append(f"## Not timed\n\n{markdown(untimed.filter(columns).drop_duplicates())}")
    page = "\n".join(sections)
    (out / "report.md").write_text(page, encoding="utf-8")
    return page


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    out = parser.parse_args(argv).out
    try:
        suite = archive.read(out, "suite.csv")
    except FileNotFoundError as error:
        parser.error(str(error))
    print(write(suite, out))


if __name__ == "__main__":
    main()
