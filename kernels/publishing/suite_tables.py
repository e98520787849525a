"""Tables from the rows of suite.csv. Each function takes the rows of one part of the suite."""

import numpy as np
import pandas as pd
from measuring import rehearsal

from tel_triton.bench.measure import main_mode, with_speed_up
from tel_triton.bench.methods import EIGHT_CALLS

# The backends that choose an algorithm, and those that always take one, for a GPU and a CPU.
AUTOMATIC_BACKENDS = ["triton", "auto"]
SPARSE_BACKENDS = ["triton_sparse", "cpu"]
DENSE_BACKENDS = ["triton_dense", "cpu_dense"]

# The columns that tell one case from another.
CASE = ["workload", "dtype", "depth", "gamma"]
# For each column that may hold a case's target, how the target is shown.
TARGET_FORMS = {"target": "{:g}×", "mlp_target": "{:g}× the MLP", "most_mb": "{:g} MB"}
# A file may lack these, as it does if nothing was timed.
OPTIONAL_COLUMNS = (*TARGET_FORMS, "leaves", "inputs_mb", "peak_mb", "share_of_floor")
TARGETS_HEADINGS = {
    "workload": "workload",
    "dtype": "dtype",
    "leaves": "leaves",
    "median_ms": "ms",
    "baseline_ms": "baseline, ms",
    "speed_up": "speed-up",
    "mlp_ms": "MLP, ms",
    "mlp_speed_up": "speed-up over it",
    "target": "target",
    "verdict": "verdict",
    "over_best": "over the best backend",
    "peak_mb": "peak MB",
    "share_of_floor": "share of floor",
}
EAGER_COLUMNS = ["median_ms", "baseline_ms", "speed_up", "mlp_ms"]

# The automatic backend has chosen well if it is within 20% or 20 µs of the faster algorithm.
GOOD_CHOICE_RATIO = 1.2
GOOD_CHOICE_SLACK_MS = 0.02


def judged_cells(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the forward and backward cells by which each case is judged, with their speed-ups.

    Those are CUDA graphs, if there are any. The workload "small" is there to show Python's time,
    so it is always judged by eager calls.
    """
    cells = with_speed_up(rows, CASE)
    judged_mode = np.where(cells.workload == "small", "eager", main_mode(rows))
    return cells[(cells.step == "forward_backward") & (cells["mode"] == judged_mode)]


def cases_table(rows: pd.DataFrame) -> pd.DataFrame:
    """Compare the automatic backend with the two algorithms.

    Returns:
        A line for each case, timed or not, in the order of `rows`. It has the automatic backend's
        judged cell, and these columns:
            sparse_ms, dense_ms   the times of the two algorithms
            over_best             the automatic backend's time over the faster of those
            chose_well            whether it is close enough to that
    """
    cells = judged_cells(rows).set_index(CASE)
    every_case = pd.MultiIndex.from_frame(rows[CASE].drop_duplicates())
    automatic = cells[cells.method.isin(AUTOMATIC_BACKENDS)]
    table = automatic.groupby(CASE).first().reindex(every_case)
    table["sparse_ms"] = cells[cells.method.isin(SPARSE_BACKENDS)].groupby(CASE).median_ms.min()
    table["dense_ms"] = cells[cells.method.isin(DENSE_BACKENDS)].groupby(CASE).median_ms.min()

    best_ms = table[["sparse_ms", "dense_ms"]].min(axis=1)
    allowed_ms = np.maximum(GOOD_CHOICE_RATIO * best_ms, best_ms + GOOD_CHOICE_SLACK_MS)
    table["over_best"] = table.median_ms / best_ms
    table["chose_well"] = table.median_ms <= allowed_ms
    return table.reset_index()


def targets_table(rows: pd.DataFrame) -> pd.DataFrame:
    """Return a line for each case, with its target as met or missed. Empty columns are left out."""
    missing = [name for name in OPTIONAL_COLUMNS if name not in rows]
    rows = rows.assign(**dict.fromkeys(missing, np.nan))
    table = cases_table(rows)
    # The targets come from the rows themselves, since the table is empty where nothing was timed.
    cases = rows.drop_duplicates(CASE).reset_index()

    # A case has at most one of the three kinds of target. A margin of 1 just meets it.
    speed_margin = table.speed_up / cases.target
    mlp_margin = table.mlp_speed_up / cases.mlp_target
    memory_margin = cases.most_mb / (table.inputs_mb + table.peak_mb)
    margin = speed_margin.fillna(mlp_margin).fillna(memory_margin)
    verdict = pd.Series(np.select([margin >= 1, margin < 1], ["met", "missed"], "not measured"))

    target = pd.Series(None, cases.index, dtype=object)
    for column, form in TARGET_FORMS.items():
        target = target.where(cases[column].isna(), cases[column].map(form.format))

    table["target"] = target
    table["verdict"] = verdict.where(target.notna() & (cases.device != rehearsal.LABEL))
    shown = table[list(TARGETS_HEADINGS)].rename(columns=TARGETS_HEADINGS)
    return shown.dropna(axis=1, how="all")


def eager_table(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the automatic backend's eager times, for one call and for each of eight.

    It has a line for each case that has both. Empty columns are left out.
    """
    cells = with_speed_up(rows, CASE)
    cells = cells[cells.method.isin(AUTOMATIC_BACKENDS) & (cells["mode"] == "eager")]
    steps = []
    for step, label in (("forward_backward", "one call"), (EIGHT_CALLS, "each of eight")):
        times = cells[cells.step == step].groupby(CASE, sort=False)[EAGER_COLUMNS].first()
        steps.append(times.rename(columns=TARGETS_HEADINGS).add_prefix(f"{label}: "))
    table = pd.concat(steps, axis=1, join="inner").reset_index()
    return table.drop(columns=["dtype", "depth", "gamma"]).dropna(axis=1, how="all")


def scaling_table(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the factors by which time and memory grow at ten times each size."""
    table = cases_table(rows)
    # `workloads.tenfold` names the cases "deep: 1", "deep: 10 B", and so on.
    table[["growth from", "size"]] = table.workload.str.split(": ", expand=True)
    growth = []
    for column, label in (("median_ms", "time"), ("peak_mb", "memory")):
        by_size = table.pivot(index=["growth from", "dtype"], columns="size", values=column)
        base = by_size.pop("1")
        growth.append(by_size.div(base, axis=0).add_prefix(f"{label} at "))
    return pd.concat(growth, axis=1).reset_index()
