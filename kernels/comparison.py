"""The layer beside dense PyTorch, forward and backward: what the README and docs/benchmarks.md show of a GPU.

A comparison is a table with a line for each case. It is made alike from the suite's targets, which have random
weights, and from the main job, `tel-triton speed`, which has trained ones. Its columns are:

    workload or sweep                                the case's name in the suite, or its sweep in the main job
    rows, features, outputs, trees, depth, gamma     its shape
    leaves                                           how many a row reaches in a tree, on average
    graph_ms, graph_dense_ms, graph_speed_up         replays of a CUDA graph
    eager_ms, eager_dense_ms, eager_speed_up         calls from Python
    peak_mb, dense_peak_mb                           the peak memory of an eager call
    status, dense_status                             why a time is missing, where one is
    commit                                           the code that was timed
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from tel_triton.bench import results
from tel_triton.bench.measure import BASELINES, VARIANTS
from tel_triton.bench.results import Row

DTYPES = ("bfloat16", "tf32", "float32")  # in the order in which they are shown
MODES = ("graph", "eager")
SHAPE = ["rows", "features", "outputs", "trees", "depth", "gamma"]


class Comparison(NamedTuple):
    cases: pd.DataFrame
    dtype: str
    device: str
    versions: str
    weights: str  # "random weights", or what they were trained on
    baseline: str

    @property
    def is_main_job(self) -> bool:
        return "sweep" in self.cases

    @property
    def commits(self) -> list[str]:
        return list(self.cases.commit.unique())

    @property
    def modes(self) -> list[str]:
        """Those in which the layer has a time. A rehearsal has no CUDA graphs."""
        return [mode for mode in MODES if self.cases[f"{mode}_ms"].notna().any()]


def main_job_file(dtype: str) -> str:
    """Its path in an archive, and in a GPU's folder of results."""
    return f"speed-{dtype}/speed.csv"


def read_all(folder: Path) -> list[Comparison]:
    """What a GPU's folder of results has times for: the main job and then the suite, each in the order of DTYPES."""
    comparisons = []
    for dtype in DTYPES:
        if (folder / main_job_file(dtype)).exists():
            comparisons.append(of_main_job(results.read(folder / main_job_file(dtype))))
    if (folder / "suite.csv").exists():
        comparisons += of_suite(results.read(folder / "suite.csv"))
    return [comparison for comparison in comparisons if comparison.modes]


def of_main_job(measurements: pd.DataFrame) -> Comparison:
    weights = f"weights trained on {measurements.dataset.iloc[0]}"
    return _compare(measurements, "sweep", weights)


def of_suite(measurements: pd.DataFrame) -> list[Comparison]:
    comparisons = []
    for dtype in DTYPES:
        targets = measurements[(measurements.part == "targets") & (measurements["dtype"] == dtype)]
        if len(targets):
            # From the shallowest trees to the deepest, and at each depth from soft routing to sparse.
            targets = targets.sort_values(
                ["depth", "gamma"], ascending=[True, False], kind="stable"
            )
            comparisons.append(_compare(targets, "workload", "random weights"))
    return comparisons


def trees_in_words(case: pd.Series) -> str:
    noun = "tree" if case.trees == 1 else "trees"
    return f"{case.trees:,} {noun} of depth {case.depth}, γ = {case.gamma:g}"


def sizes_in_words(case: pd.Series) -> str:
    return f"{case.rows:,} rows, {case.features:,} features, {case.outputs:,} outputs"


def speed_up_in_words(speed_up: float) -> str:
    if np.isnan(speed_up):
        return ""
    if speed_up < 1:
        return f"{speed_up:#.2g}×"  # or a loss of 4% would read as a draw
    if speed_up < 10:
        return f"{speed_up:.1f}×"
    return f"{speed_up:,.0f}×"


def _compare(measurements: pd.DataFrame, name_column: str, weights: str) -> Comparison:
    # A file in which nothing was timed lacks these columns.
    optional = [
        name
        for name in ("step", "mode", "median_ms", "peak_mb", "leaves")
        if name not in measurements
    ]
    measurements = measurements.assign(**dict.fromkeys(optional, np.nan))
    cases = []
    for (name, _, _), cells in measurements.groupby([name_column, "depth", "gamma"], sort=False):
        cases.append({name_column: name} | _compare_case(cells))
    first = measurements.iloc[0]
    return Comparison(
        cases=pd.DataFrame(cases),
        dtype=first["dtype"],
        device=first.device,
        versions=f"PyTorch {first.torch}, Triton {first.triton}",
        weights=weights,
        baseline=_baseline_in_words(measurements),
    )


def _compare_case(cells: pd.DataFrame) -> Row:
    # A method that could not be timed at all has one line, with no step.
    cells = cells[(cells.step == "forward_backward") | cells.step.isna()]
    layer = cells[~cells.method.isin((*BASELINES, *VARIANTS))]
    dense = cells[cells.method.isin(BASELINES)]
    case = cells.iloc[0][SHAPE].to_dict()
    case["leaves"] = layer.leaves.max()
    for mode in MODES:
        case[f"{mode}_ms"] = _fastest(layer, mode).median_ms
        case[f"{mode}_dense_ms"] = _fastest(dense, mode).median_ms
        case[f"{mode}_speed_up"] = case[f"{mode}_dense_ms"] / case[f"{mode}_ms"]
    # A graph's figure is its whole pool, which PyTorch rounds up to blocks of 2 MB or more.
    case["peak_mb"] = _fastest(layer, "eager").peak_mb
    case["dense_peak_mb"] = _fastest(dense, "eager").peak_mb
    case["status"] = _why_untimed(layer)
    case["dense_status"] = _why_untimed(dense)
    case["commit"] = " and ".join(cells.commit.unique())
    return case


def _fastest(cells: pd.DataFrame, mode: str) -> pd.Series:
    timed = cells[(cells["mode"] == mode) & (cells.status == "ok")]
    if timed.empty:
        return pd.Series({"median_ms": np.nan, "peak_mb": np.nan})
    return timed.sort_values("median_ms").iloc[0]


def _why_untimed(cells: pd.DataFrame) -> str:
    reasons = cells.status[cells.status != "ok"]
    if reasons.empty:
        return "not timed"
    return reasons.iloc[0]


def _baseline_in_words(measurements: pd.DataFrame) -> str:
    timed = set(measurements.method[measurements.status == "ok"])
    if "dense_compiled" in timed and "dense_eager" in timed:
        return "dense PyTorch, compiled where that is faster"
    if "dense_eager" in timed:
        return "dense PyTorch, not compiled"
    return "compiled dense PyTorch"
