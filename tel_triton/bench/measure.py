"""Check and then time several methods on one case, and compare the rows that this gives.

`methods` defines cases, methods and steps. A *mode* is how a step is run: "eager", by a call from
Python, or "graph", by replaying a CUDA graph. A method, a step and a mode make a *cell*, and each
cell gets one row of results:

    method, step, mode        the cell
    status                    "ok", or why there is no time: "inaccurate", "too slow",
                              "too large", or "failed", with the exception in `reason`
    first_call_s              the first forward and backward pass, which includes compiling
    error                     the worst relative error against float64, for all but the MLP
    peak_mb                   an eager call's peak memory, or the size of a graph's pool
    q1_ms, median_ms, q3_ms   the quartiles of the time; under `EIGHT_CALLS`, of the time per call
"""

import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import pandas as pd
import torch

from . import timing
from .accuracy import compare_with_float64
from .cli.errors import is_out_of_memory
from .methods import BASELINES, DENSE_BASELINES, EIGHT_CALLS, LAYERS, MLP, VARIANTS, Case, Method
from .results import Row

MOST_REASON_CHARACTERS = 300
# A slower call is not timed in eights. Starting autograd is a small part of it, and eight of them
# would take much time and memory.
MOST_MS_FOR_EIGHT_CALLS = 15


def measure(
    case: Case,
    names: Sequence[str],
    steps: Sequence[str],
    seconds_each: float,
    most_seconds: float = 5,
) -> Iterator[Row]:
    """Check each method against float64, and then time each step in each of the device's modes.

    Args:
        case: The inputs and weights.
        names: The methods. The first is the subject of the comparison, and is never too slow.
        steps: Some of `methods.STEPS`. After "forward_backward" may come `EIGHT_CALLS`, which is
            only eager, and leaves out the variants and any method that was slow in that step.
        seconds_each: About how long to run each cell for.
        most_seconds: A method whose forward and backward pass takes longer is not timed.

    Yields:
        A row for each cell. A method that raises, is inaccurate or is too slow gets a single row
        instead, with no step or mode.
    """
    device = case.x.device
    passed = []
    check_rows = {}
    for name in names:
        with recording_failure({"method": name}) as row:
            method = Method(case, name)
            row["first_call_s"] = timing.seconds(method.forward_backward, device)
            if name != names[0] and timing.seconds(method.forward_backward, device) > most_seconds:
                row["status"] = "too slow"
            elif name == MLP:
                # It is another function, and PyTorch's own.
                row["status"] = "ok"
            else:
                row |= compare_with_float64(method)
        if row["status"] == "ok":
            passed.append(method)
            check_rows[name] = row
        else:
            yield row

    for_eight_calls = set()
    for step in steps:
        methods = passed
        modes = timing.modes(device)
        if step == EIGHT_CALLS:
            methods = [method for method in passed if method.name in for_eight_calls]
            modes = ("eager",)
        for mode in modes:
            for row in _measure_cells(methods, step, mode, device, seconds_each):
                if _suits_eight_calls(row):
                    for_eight_calls.add(row["method"])
                yield check_rows[row["method"]] | row


def check(case: Case, name: str) -> Row:
    """Compare the method `name` with float64, time nothing, and return its status and error."""
    with recording_failure({"method": name}) as row:
        row |= compare_with_float64(Method(case, name))
    return row


def compile_steps(case: Case, name: str, steps: Sequence[str]) -> Row:
    """Run each step of the method `name` once to fill the compilers' caches. Return its status."""
    with recording_failure({"method": name, "status": "ok"}) as row:
        # The eager baselines have nothing to compile, and take the most memory.
        if name not in ("dense_eager", MLP):
            method = Method(case, name)
            for step in steps:
                # Eight calls need no other kernels than one does.
                if step != EIGHT_CALLS:
                    method.call(step)()
    return row


@contextmanager
def recording_failure(row: Row) -> Iterator[Row]:
    """Catch an exception in the block and make it the status of `row`, so that the run goes on."""
    try:
        yield row
    except Exception as error:
        if is_out_of_memory(error):
            row["status"] = "too large"
            return
        on_one_line = " ".join(f"{type(error).__name__}: {error}".split())
        row["status"] = "failed"
        row["reason"] = on_one_line[:MOST_REASON_CHARACTERS]
        # A baseline needs no traceback: without a C++ compiler, the compiled one always fails on
        # a CPU.
        if row.get("method") not in BASELINES:
            traceback.print_exc()


def is_fault(row: Row) -> bool:
    """Return whether the row says that the library itself raised or gave a wrong result."""
    return row["status"] in ("failed", "inaccurate") and row["method"] not in BASELINES


def main_mode(frame: pd.DataFrame) -> str:
    """Return the mode to judge results by: "graph", the GPU's own time, wherever there is one."""
    if "mode" in frame and "graph" in frame["mode"].array:
        return "graph"
    return "eager"


def with_speed_up(frame: pd.DataFrame, case_columns: list[str]) -> pd.DataFrame:
    """Compare each cell with the baselines on the same case, step and mode.

    Args:
        frame: Rows from `measure`, for any number of cases.
        case_columns: The columns that tell those cases apart.

    Returns:
        The rows that have a time. They gain "baseline_ms" and "speed_up", for the faster dense
        PyTorch, and "mlp_ms" and "mlp_speed_up". These are NaN where that baseline has no time.
    """
    # If nothing was timed, these columns are missing.
    columns = frame.columns.union(["step", "mode", "median_ms"], sort=False)
    cells = frame.reindex(columns=columns)
    cells = cells[cells.median_ms.notna()]

    def fastest_ms(methods: Sequence[str]) -> pd.Series:
        times = cells.assign(median_ms=cells.median_ms.where(cells.method.isin(methods)))
        return times.groupby([*case_columns, "step", "mode"]).median_ms.transform("min")

    dense_ms = fastest_ms(DENSE_BASELINES)
    mlp_ms = fastest_ms([MLP])
    return cells.assign(
        baseline_ms=dense_ms,
        speed_up=dense_ms / cells.median_ms,
        mlp_ms=mlp_ms,
        mlp_speed_up=mlp_ms / cells.median_ms,
    )


def _suits_eight_calls(row: Row) -> bool:
    """Whether this row shows that its method should be timed under `EIGHT_CALLS` too."""
    is_one_eager_call = row["step"] == "forward_backward" and row["mode"] == "eager"
    is_fast = "median_ms" in row and row["median_ms"] <= MOST_MS_FOR_EIGHT_CALLS
    return is_one_eager_call and is_fast and row["method"] not in VARIANTS


def _measure_cells(
    methods: list[Method], step: str, mode: str, device: torch.device, seconds_each: float
) -> list[Row]:
    """One step and mode of every method. Graphs and their memory are freed when this returns."""
    # Row-sparse gradients are timed only together with LazyAdam, and a graph cannot capture them.
    if not (step == "training_step" and mode == "eager"):
        methods = [method for method in methods if not method.has_sparse_grad]

    rows: dict[str, Row] = {}
    calls: dict[str, timing.Call] = {}
    for method in methods:
        rows[method.name] = {"method": method.name, "step": step, "mode": mode}
        with recording_failure(rows[method.name]) as row:
            call, peak_bytes = _prepare_call(method, step, mode, device)
            calls[method.name] = call
            row["peak_mb"] = peak_bytes / 1e6

    try:
        times = timing.quartiles(calls, device, seconds_each)
    except Exception:
        # Time each call alone, so that only the one that raises loses its time.
        times = {}
        for name, call in calls.items():
            with recording_failure(rows[name]):
                times |= timing.quartiles({name: call}, device, seconds_each)

    layers = LAYERS if step == EIGHT_CALLS else 1
    for name, quartiles in times.items():
        first, median, third = (1e3 * seconds / layers for seconds in quartiles)
        rows[name] |= {"q1_ms": first, "median_ms": median, "q3_ms": third}
    return list(rows.values())


def _prepare_call(
    method: Method, step: str, mode: str, device: torch.device
) -> tuple[timing.Call, int]:
    """The call to time for one cell, and the bytes of memory that it takes."""
    call = method.call(step)
    if mode == "graph":
        replay = timing.as_cuda_graph(call)
        return replay, replay.pool_bytes
    # The first call allocates the optimiser's state, which is not the step's own memory.
    call()
    return call, timing.peak_bytes(call, device)
