"""From OUT/suite.csv: the targets as met or missed in report.md, and the plots targets.png and map.png."""

import argparse
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from tel_triton.bench.measure import BASELINES
from tel_triton.style import STYLE

SPARSE, DENSE = ["triton_sparse", "cpu"], ["triton_dense", "cpu_dense"]


def judged(suite: pd.DataFrame) -> pd.DataFrame:
    """Forward and backward: by CUDA graph where there is one, but "small" with Python's time."""
    has_graphs = (suite["mode"] == "graph").any()
    mode = np.where(has_graphs & (suite.workload != "small"), "graph", "eager")
    return suite[(suite.step == "forward_backward") & (suite["mode"] == mode) & (suite.status == "ok")]


def compare(rows: pd.DataFrame, index: list[str]) -> pd.DataFrame:
    """One row for each workload: the facts of "auto", and the best time of each kind of method."""
    times = rows.pivot(index=index, columns="method", values="median_ms")
    kinds = {"baseline": BASELINES, "sparse": SPARSE, "dense": DENSE}
    table = (
        rows[rows.method == "auto"]
        .set_index(index)
        .join(pd.DataFrame({kind: times.filter(names).min(axis=1) for kind, names in kinds.items()}))
    )
    best = table[["sparse", "dense"]].min(axis=1)
    return table.assign(
        over_best=table.median_ms / best, chose_well=table.median_ms <= np.maximum(1.2 * best, best + 0.02)
    )


def targets_table(rows: pd.DataFrame) -> pd.DataFrame:
    table = compare(rows, ["workload"])
    speed_up, memory = table.baseline / table.median_ms, table.inputs_mb + table.peak_mb
    is_met = (speed_up >= table.target).where(table.target.notna(), memory <= 2000).astype(bool)
    columns = {
        "leaves": table.leaves,
        "auto, ms": table.median_ms,
        "baseline, ms": table.baseline,
        "speed-up": speed_up,
        "target": table.target,
        "verdict": is_met.map({True: "met", False: "missed"}).where(table.dtype == "float32", ""),
        "auto / best backend": table.over_best,
        "peak MB": table.peak_mb,
        "share of floor": table.share_of_floor,
    }
    return pd.DataFrame(columns)


def scaling_table(rows: pd.DataFrame) -> pd.DataFrame:
    rows = rows.assign(base=rows.workload.str.split(": ").str[0], size=rows.workload.str.split(": ").str[1])
    growth = []
    for column, label in (("median_ms", "time"), ("peak_mb", "memory")):
        table = rows.pivot(index="base", columns="size", values=column)
        growth.append(table.div(table.iloc[:, 0], axis=0).iloc[:, 1:].add_prefix(f"{label} at "))
    return pd.concat(growth, axis=1).rename_axis("growth from")


def markdown(table: pd.DataFrame) -> str:
    def cell(value: object) -> str:
        return "" if pd.isna(value) else f"{float(f'{value:.3g}'):g}" if isinstance(value, float) else str(value)

    table = table.reset_index()
    lines = [table.columns, ["---"] * table.shape[1], *table.itertuples(index=False)]
    return "\n".join(f"| {' | '.join(map(cell, line))} |" for line in lines)


def draw_targets(rows: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(8, 3.6))
    axes, names, methods = figure.subplots(), list(rows.workload.unique()), rows.method.unique()
    for i, method in enumerate(methods):
        own = rows[rows.method == method]
        at = own.workload.map(names.index) + (i - len(methods) / 2 + 0.5) * 0.16
        axes.bar(at, own.median_ms, 0.16, yerr=[own.median_ms - own.q1_ms, own.q3_ms - own.median_ms], label=method)
    axes.set(
        yscale="log", ylabel="Forward + backward (ms)", title=f"{rows.device.iloc[0]}, float32; medians and quartiles"
    )
    axes.set_xticks(range(len(names)), [name.replace(", ", ",\n") for name in names])
    figure.legend(loc="outside lower center", ncols=len(methods))
    return figure


def draw_map(rows: pd.DataFrame) -> Figure:
    table = compare(rows, ["depth", "gamma"])
    ratio, figure = (table["dense"] / table["sparse"]).unstack(), Figure(figsize=(6, 3.8))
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    out = parser.parse_args().out
    suite = pd.read_csv(out / "suite.csv")
    sections = [
        f"# Kernel suite: {suite.device[0]}\n\nForward and backward. Written by `kernels/report.py` from `suite.csv`."
    ]
    with matplotlib.rc_context(STYLE):
        for part, rows in judged(suite).groupby("part", sort=False):
            if part == "map":
                draw_map(rows).savefig(out / "map.png")
                table = compare(rows, ["depth", "gamma"])
                text = (
                    f"`auto` is within 20% or 20 µs of the faster named backend in {table.chose_well.sum()} of "
                    f"{len(table)} cells. At worst it takes {table.over_best.max():.2f} times as long."
                )
            else:
                text = markdown(scaling_table(rows) if part == "scaling" else targets_table(rows))
            if part == "targets":
                draw_targets(rows).savefig(out / "targets.png")
            sections.append(f"## {str(part).capitalize()}\n\n{text}")
    if len(untimed := suite[suite.status != "ok"]):
        sections.append(f"## Not timed\n\n{markdown(untimed.set_index('part')[['workload', 'method', 'status']])}")
    (out / "report.md").write_text(text := "\n\n".join(sections) + "\n")
    print(text)


if __name__ == "__main__":
    main()
