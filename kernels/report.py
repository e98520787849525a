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

from tel_triton.bench.measure import with_speed_up
from tel_triton.bench.results import markdown
from tel_triton.style import STYLE

CHOOSERS, SPARSE, DENSE = ["triton", "auto"], ["triton_sparse", "cpu"], ["triton_dense", "cpu_dense"]
CASE = ["workload", "dtype", "depth", "gamma"]


def judged(rows: pd.DataFrame) -> pd.DataFrame:
    """Forward and backward: by CUDA graph where there are any, but "small" with Python's time."""
    cells = with_speed_up(rows, CASE)
    has_graphs = "graph" in rows.get("mode", pd.Series()).array
    mode = np.where(has_graphs & (cells.workload != "small"), "graph", "eager")
    return cells[(cells.step == "forward_backward") & (cells["mode"] == mode)]


def compare(rows: pd.DataFrame) -> pd.DataFrame:
    """A line for each case, timed or not: the cell of the backend that chooses, and the named backends' times."""
    cells, cases = judged(rows).set_index(CASE), pd.MultiIndex.from_frame(rows[CASE].drop_duplicates())
    table = cells[cells.method.isin(CHOOSERS)].groupby(CASE).first().reindex(cases)
    for kind, names in (("sparse_ms", SPARSE), ("dense_ms", DENSE)):
        table[kind] = cells[cells.method.isin(names)].groupby(CASE).median_ms.min()
    best = table[["sparse_ms", "dense_ms"]].min(axis=1)
    chose_well = table.median_ms <= np.maximum(1.2 * best, best + 0.02)
    return table.assign(over_best=table.median_ms / best, chose_well=chose_well).reset_index()


def targets_table(rows: pd.DataFrame) -> pd.DataFrame:
    def column(frame: pd.DataFrame, name: str) -> pd.Series:
        """Where nothing was timed, a results file lacks the columns of timings."""
        return frame.reindex(columns=[name])[name].astype(float)

    table, cases = compare(rows), rows.drop_duplicates(CASE).reset_index()
    target, most_mb = column(cases, "target"), column(cases, "most_mb")
    margin = (table.speed_up / target).fillna(most_mb / (column(table, "inputs_mb") + column(table, "peak_mb")))
    verdict = pd.Series(np.select([margin >= 1, margin < 1], ["met", "missed"], "not measured"))
    columns = {
        "workload": table.workload,
        "dtype": table["dtype"],
        "leaves": column(table, "leaves"),
        "ms": table.median_ms,
        "baseline, ms": table.baseline_ms,
        "speed-up": table.speed_up,
        "target": target.map("{:g}×".format, na_action="ignore").combine_first(
            most_mb.map("{:g} MB".format, na_action="ignore")
        ),
        "verdict": verdict.where((target.notna() | most_mb.notna()) & (cases.device != rehearsal.LABEL)),
        "over the best backend": table.over_best,
        "peak MB": column(table, "peak_mb"),
        "share of floor": column(table, "share_of_floor"),
    }
    return pd.DataFrame(columns).dropna(axis=1, how="all")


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
        axes.bar(at, own.median_ms, width, yerr=[own.median_ms - own.q1_ms, own.q3_ms - own.median_ms], label=method)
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
        axes.text(j, i, "" if np.isnan(value) else f"{float(f'{value:.2g}'):g}×", ha="center", va="center", color=color)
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


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    out = parser.parse_args(argv).out
    try:
        suite = archive.read(out, "suite.csv")
    except FileNotFoundError as error:
        parser.error(str(error))
    sections = [
        f"# Kernel suite: {suite.device[0]}\n\nForward and backward. Written by `kernels/report.py` from `suite.csv`.\n"
    ]
    with matplotlib.rc_context(STYLE):
        for (part, dtype), rows in suite.groupby(["part", "dtype"], sort=False):
            if (cells := judged(rows)).empty:
                continue
            text = (
                describe_map(rows)
                if part == "map"
                else markdown((scaling_table if part == "scaling" else targets_table)(rows))
            )
            sections.append(f"## {str(part).capitalize()}, {dtype}\n\n{text}")
            if part != "scaling":
                figure = draw_map(rows) if part == "map" else draw_targets(cells)
                figure.savefig(out / f"{part}{'' if dtype == 'float32' else f'-{dtype}'}.png")
    if len(untimed := suite[suite.status != "ok"]):
        columns = ["part", "workload", "dtype", "method", "status", "reason"]
        sections.append(f"## Not timed\n\n{markdown(untimed.filter(columns).drop_duplicates())}")
    (out / "report.md").write_text(text := "\n".join(sections), encoding="utf-8")
    print(text)


if __name__ == "__main__":
    main()
