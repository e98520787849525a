"""The layer beside dense PyTorch, forward and backward: what the README and docs show of a GPU.

A comparison is a table with a line for each case. It is made in the same way from the suite's
targets, which have random weights, and from the main job, `tel-triton speed`, which has trained
ones. Its columns are:

    workload or sweep                             its name in the suite, or its main job's sweep
    rows, features, outputs, trees, depth, gamma  its shape
    leaves                                        how many a row reaches in a tree, on average
    graph_ms, graph_dense_ms, graph_speed_up      replays of a CUDA graph
    eager_ms, eager_dense_ms, eager_speed_up      calls from Python
    eight_calls_ms, and so on                     each of eight such calls under one backward()
    graph_mlp_speed_up, eager_mlp_speed_up        over an MLP with as many parameters
    peak_mb, dense_peak_mb                        the peak memory of an eager call
    status, dense_status                          why a time is missing, where one is
    commit                                        the code that was timed
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from tel_triton.bench import results
from tel_triton.bench.methods import BASELINES, DENSE_BASELINES, EIGHT_CALLS, MLP, VARIANTS
from tel_triton.bench.results import Row

# In the order in which they are shown.
DTYPES = ("bfloat16", "tf32", "float32")
MODES = ("graph", "eager")
SHAPE = ["rows", "features", "outputs", "trees", "depth", "gamma"]
# A file in which nothing was timed lacks these.
OPTIONAL_COLUMNS = ("step", "mode", "median_ms", "peak_mb", "leaves")


class Comparison(NamedTuple):
    """One device's results in one precision.

    Attributes:
        cases: The table that the module's docstring describes.
        dtype: One of `DTYPES`.
        device: The GPU's name.
        versions: PyTorch's and Triton's, in words.
        weights: "random weights", or what they were trained on.
        baseline: Which baselines were timed, in words.
    """

    cases: pd.DataFrame
    dtype: str
    device: str
    versions: str
    weights: str
    baseline: str

    @property
    def is_main_job(self) -> bool:
        """Whether it is from `tel-triton speed`, and not from the suite."""
        return "sweep" in self.cases

    @property
    def commits(self) -> list[str]:
        """The commits that were timed."""
        return list(self.cases.commit.unique())

    @property
    def modes(self) -> list[str]:
        """The modes in which the layer has a time. A rehearsal has no CUDA graphs."""
        return [mode for mode in MODES if self.cases[f"{mode}_ms"].notna().any()]


def main_job_file(dtype: str) -> str:
    """Return the path of the main job's results in an archive, and in a GPU's folder."""
    return f"speed-{dtype}/speed.csv"


def read_all(folder: Path) -> list[Comparison]:
    """Return the comparisons that a GPU's folder has times for: the main job's, then the rest."""
    comparisons = []
    for dtype in DTYPES:
        path = folder / main_job_file(dtype)
        if path.exists():
            comparisons.append(of_main_job(results.read(path)))
    if (folder / "suite.csv").exists():
        comparisons += of_suite(results.read(folder / "suite.csv"))
    return [comparison for comparison in comparisons if comparison.modes]


def of_main_job(measurements: pd.DataFrame) -> Comparison:
    """Return the comparison of the rows of one speed.csv."""
    weights = f"weights trained on {measurements.dataset.iloc[0]}"
    return _compare(measurements, "sweep", weights)


def of_suite(measurements: pd.DataFrame) -> list[Comparison]:
    """Return a comparison for each precision in which the rows of suite.csv have targets."""
    comparisons = []
    for dtype in DTYPES:
        targets = measurements[(measurements.part == "targets") & (measurements["dtype"] == dtype)]
        if len(targets):
            # From shallow trees to deep ones, and at each depth from soft routing to sparse.
            targets = targets.sort_values(
                ["depth", "gamma"], ascending=[True, False], kind="stable"
            )
            comparisons.append(_compare(targets, "workload", "random weights"))
    return comparisons


def trees_in_words(case: pd.Series) -> str:
    """Describe a case's trees, as in "32 trees of depth 10, γ = 0.1"."""
    noun = "tree" if case.trees == 1 else "trees"
    return f"{case.trees:,} {noun} of depth {case.depth}, γ = {case.gamma:g}"


def sizes_in_words(case: pd.Series) -> str:
    """Describe a case's sizes, as in "8,192 rows, 64 features, 8 outputs"."""
    return f"{case.rows:,} rows, {case.features:,} features, {case.outputs:,} outputs"


def speed_up_in_words(speed_up: float) -> str:
    """Format a speed-up as "0.96×", "4.0×" or "120×". A missing one is empty."""
    if np.isnan(speed_up):
        return ""
    if speed_up < 1:
        # With one decimal, a loss of 4% would read as 1.0×.
        return f"{speed_up:#.2g}×"
    if speed_up < 10:
        return f"{speed_up:.1f}×"
    return f"{speed_up:,.0f}×"


def _compare(measurements: pd.DataFrame, name_column: str, weights: str) -> Comparison:
    """The column `name_column`, with depth and gamma, tells one case from another."""
    missing = [name for name in OPTIONAL_COLUMNS if name not in measurements]
    measurements = measurements.assign(**dict.fromkeys(missing, np.nan))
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
    """One line of the table, from all the rows of one case."""
    # A method that could not be timed at all has one line, with no step.
    cells = cells[cells.step.isin(["forward_backward", EIGHT_CALLS]) | cells.step.isna()]
    # The eight calls are shown as one more mode of forward and backward.
    cells = cells.assign(mode=cells["mode"].mask(cells.step == EIGHT_CALLS, EIGHT_CALLS))
    layer = cells[~cells.method.isin((*BASELINES, *VARIANTS))]
    dense = cells[cells.method.isin(DENSE_BASELINES)]
    mlp = cells[cells.method == MLP]
    case = cells.iloc[0][SHAPE].to_dict()
    case["leaves"] = layer.leaves.max()
    for mode in (*MODES, EIGHT_CALLS):
        case[f"{mode}_ms"] = _fastest(layer, mode).median_ms
        case[f"{mode}_dense_ms"] = _fastest(dense, mode).median_ms
        case[f"{mode}_speed_up"] = case[f"{mode}_dense_ms"] / case[f"{mode}_ms"]
        case[f"{mode}_mlp_speed_up"] = _fastest(mlp, mode).median_ms / case[f"{mode}_ms"]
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
