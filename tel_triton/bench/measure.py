"""Check, then time, several methods on one case. `tel-triton speed` and the kernel suite share this.

A method is a backend, a baseline, "logistic", or "sparse_grad", which is timed only in whole eager steps with LazyAdam.
A step is the work that is timed: one of `STEPS`. A mode is how
it is run: "eager", by a call from Python, or "graph", by replaying a CUDA graph. A method, step and mode make a cell,
and a cell's row has a `status`: "ok", or why it has no time.
"""

import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..functional import tree_ensemble
from ..optimizer import LazyAdam
from . import baseline, timing
from .results import Row

BASELINES = ("dense_compiled", "dense_eager")  # where memory holds only one, the faster comes first
VARIANTS = ("logistic", "sparse_grad")  # of the layer, on the case's backend
STEPS = ("forward", "forward_backward", "training_step")
# Of relative error. The baseline rounds at every level, which in bfloat16 costs it up to 1.4e-2.
TOLERANCES = {"float32": 1e-4, "tf32": 1e-2, "bfloat16": 3e-2, "float16": 1e-2}
REFERENCE_LEAVES = {"cpu": 2**21, "cuda": 2**26}  # (row, leaf) pairs that the float64 check takes
BASELINE_NUMBERS_PER_LEAF = 12  # the eager baseline was measured at 8 to 9
BASELINE_CPU_BYTES = 4 * 10**9


class Case(NamedTuple):
    tensors: Sequence[Tensor]  # x, split_weight, leaf_weight, split_bias
    gamma: float
    backend: str = "auto"  # of the variants


@contextmanager
def precision(name: str) -> Iterator[torch.dtype]:
    """The dtype for one of the names in `TOLERANCES`. Inside the block, products may use TF32 only for "tf32"."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if name == "tf32" else "highest")
    try:
        yield torch.float32 if name == "tf32" else getattr(torch, name)
    finally:
        torch.set_float32_matmul_precision(before)


class Method:
    def __init__(self, case: Case, name: str) -> None:
        self.case, self.is_baseline = case, name in BASELINES
        self.routing, self.is_sparse = (
            "logistic" if name == "logistic" else "smooth_step",
            name == "sparse_grad",
        )
        x, _, leaf_weight, _ = tensors = [tensor.detach() for tensor in case.tensors]
        gamma = torch.tensor(float(case.gamma), device=x.device)
        if self.is_baseline:
            if _is_too_large_for_baseline(case):
                raise MemoryError
            function = (
                _compiled_baseline(x.shape, leaf_weight.shape, x.dtype)
                if "compiled" in name
                else baseline.dense
            )
            self.function, tensors = partial(function, gamma=gamma), baseline.arrange(*tensors)
        else:
            options: Row = {
                "backend": case.backend if name in VARIANTS else name,
                "sparse_grad": self.is_sparse,
            }
            self.function = partial(tree_ensemble, gamma=gamma, routing=self.routing, **options)
        self.tensors = [tensor.requires_grad_() for tensor in tensors]
        self.grad_y = torch.randn(
            len(x), leaf_weight.shape[2], generator=torch.Generator().manual_seed(0)
        ).to(x)

    def forward(self) -> Tensor:
        with torch.no_grad():
            return self.function(*self.tensors)

    def forward_backward(self) -> Sequence[Tensor]:
        return torch.autograd.grad(self.function(*self.tensors), self.tensors, self.grad_y)

    def call(self, step: str) -> timing.Call:
        if step != "training_step":
            return getattr(self, step)
        x, *weights = (tensor.detach().clone().requires_grad_() for tensor in self.tensors)
        # The same work at any learning rate, and at 0 the routing stays the case's.
        kind: Any = (
            LazyAdam
            if self.is_sparse
            else partial(torch.optim.Adam, fused=True, capturable=x.is_cuda)
        )
        optimizer = kind(weights, lr=0)

        def training_step() -> None:
            torch.nn.functional.mse_loss(self.function(x, *weights), self.grad_y).backward()
            optimizer.step()
            optimizer.zero_grad()  # last, so that the step's peak memory includes the gradients
            x.grad = None  # x has a gradient, as it does inside a network

        return training_step

    def check(self) -> Row:
        """The worst relative error of the output and gradients against float64, and the status that it earns.

        The whole batch runs, as it is timed. Where float64 cannot take it all, grad_y is zero but for a subset.
        """
        x, _, leaf_weight, _ = self.case.tensors
        rows = slice(
            None, None, -(-len(x) * leaf_weight[..., 0].numel() // REFERENCE_LEAVES[x.device.type])
        )
        grad_y = torch.zeros_like(self.grad_y)
        grad_y[rows] = self.grad_y[rows]
        y = self.function(*self.tensors)
        grad_x, *rest = torch.autograd.grad(y, self.tensors, grad_y)
        exact = self._reference(rows, [tensor.double() for tensor in self.case.tensors])
        errors = _relative_errors(
            [y[rows], grad_x[rows], *(gradient.to_dense() for gradient in rest)], exact
        )
        is_tf32 = x.dtype == torch.float32 and torch.get_float32_matmul_precision() != "highest"
        limits = np.array(TOLERANCES["tf32" if is_tf32 else str(x.dtype).removeprefix("torch.")])
        if (
            errors > limits
        ).any():  # 1 / gamma magnifies rounding, so allow four times what that costs the formulas
            rounded = [
                _to_tf32(tensor) if is_tf32 else tensor.float() for tensor in self.case.tensors
            ]
            limits = np.maximum(limits, 4 * _relative_errors(self._reference(rows, rounded), exact))
        return {
            "error": float(errors.max()),
            "status": "ok" if (errors <= limits).all() else "inaccurate",
        }

    def _reference(self, rows: slice, tensors: list[Tensor]) -> list[Tensor]:
        x, *weights = tensors
        tensors = [tensor.detach().requires_grad_() for tensor in (x[rows], *weights)]
        y = tree_ensemble(
            *tensors, gamma=self.case.gamma, routing=self.routing, backend="reference"
        )
        gradients = torch.autograd.grad(y, tensors, self.grad_y[rows].to(y))
        return [y.detach(), *(baseline.arrange(*gradients) if self.is_baseline else gradients)]


def check(case: Case, name: str) -> Row:
    """Compare a method with float64, and time nothing."""
    with noting_failure({"method": name}) as row:
        row |= Method(case, name).check()
    return row


def measure(
    case: Case,
    names: Sequence[str],
    steps: Sequence[str],
    seconds_each: float,
    most_seconds: float = 5,
) -> Iterator[Row]:
    """A row for each cell, from about `seconds_each` of runs, or one row for a method that cannot be timed at all.

    That is one that raises, is inaccurate or, unless it is the first, takes over `most_seconds` forward and backward.
    """
    device = case.tensors[0].device
    methods, facts = {}, {}
    for name in names:
        with noting_failure({"method": name}) as row:
            method = Method(case, name)
            row["first_call_s"] = timing.seconds(method.forward_backward, device)
            is_slow = (
                name != names[0] and timing.seconds(method.forward_backward, device) > most_seconds
            )
            row |= {"status": "too slow"} if is_slow else method.check()
        if row["status"] == "ok":
            methods[name], facts[name] = method, row
        else:
            yield row
    for step in steps:
        for mode in timing.modes(device):
            for row in _time(methods, step, mode, device, seconds_each):
                yield facts[row["method"]] | row


def _time(
    methods: dict[str, Method], step: str, mode: str, device: torch.device, seconds_each: float
) -> list[Row]:
    """Graphs, and the memory that they hold, last only as long as this call."""
    if (step, mode) != ("training_step", "eager"):  # a graph cannot capture a sparse gradient
        methods = {name: method for name, method in methods.items() if not method.is_sparse}
    rows: dict[str, Row] = {name: {"method": name, "step": step, "mode": mode} for name in methods}
    calls: dict[str, timing.Call] = {}
    for name, method in methods.items():
        with noting_failure(rows[name]) as row:
            if mode == "graph":
                calls[name] = replay = timing.as_cuda_graph(method.call(step))
                row["peak_mb"] = replay.pool_bytes / 1e6
            else:
                call = method.call(step)
                call()
                row["peak_mb"], calls[name] = timing.peak_bytes(call, device) / 1e6, call
    try:
        times = timing.quartiles(calls, device, seconds_each)
    except Exception:  # find out whose it was, and time the others
        times = {}
        for name, call in calls.items():
            with noting_failure(rows[name]):
                times |= timing.quartiles({name: call}, device, seconds_each)
    for name, (first, median, third) in times.items():
        rows[name] |= {"q1_ms": 1e3 * first, "median_ms": 1e3 * median, "q3_ms": 1e3 * third}
    return list(rows.values())


@contextmanager
def noting_failure(row: Row) -> Iterator[Row]:
    """An exception in the block becomes the row's status, so that it loses nothing else."""
    try:
        yield row
    except (MemoryError, torch.OutOfMemoryError):
        row["status"] = "too large"
    except Exception as error:
        row |= {
            "status": "failed",
            "reason": " ".join(f"{type(error).__name__}: {error}".split())[:300],
        }
        if (
            row.get("method") not in BASELINES
        ):  # on a CPU without a C++ compiler, the compiled one always fails
            traceback.print_exc()


def is_fault(row: Row) -> bool:
    """Whether the library itself raised or gave a wrong result."""
    return row["status"] in ("failed", "inaccurate") and row["method"] not in BASELINES


def main_mode(frame: pd.DataFrame) -> str:
    """Graphs show the device's own time, so they count wherever there are any."""
    return "graph" if "graph" in frame.get("mode", pd.Series()).array else "eager"


def with_speed_up(frame: pd.DataFrame, case_columns: list[str]) -> pd.DataFrame:
    """The cells that were timed, each with the faster baseline's time for its case, step and mode."""
    timed = frame.reindex(columns=frame.columns.union(["step", "mode", "median_ms"], sort=False))
    timed = timed[timed.median_ms.notna()]
    baselines = timed.assign(median_ms=timed.median_ms.where(timed.method.isin(BASELINES)))
    fastest = baselines.groupby([*case_columns, "step", "mode"]).median_ms.transform("min")
    return timed.assign(baseline_ms=fastest, speed_up=fastest / timed.median_ms)


def _relative_errors(results: list[Tensor], exact: list[Tensor]) -> np.ndarray:
    pairs = zip(results, exact, strict=True)
    return np.array(
        [
            float((got.detach() - right).norm() / right.norm().clamp(min=1e-300))
            for got, right in pairs
        ]
    )


def _to_tf32(tensor: Tensor) -> Tensor:
    """Tensor cores ignore the last 13 bits."""
    return (tensor.detach().view(torch.int32) >> 13 << 13).view(torch.float32)


def _is_too_large_for_baseline(case: Case) -> bool:
    x, _, leaf_weight, _ = case.tensors
    room = torch.cuda.mem_get_info(x.device)[1] // 3 * 2 if x.is_cuda else BASELINE_CPU_BYTES
    return BASELINE_NUMBERS_PER_LEAF * x.itemsize * len(x) * leaf_weight[..., 0].numel() > room


@lru_cache(maxsize=1)
def _compiled_baseline(*shapes_and_dtype: object) -> Any:
    torch.compiler.reset()  # PyTorch compiles a function only eight times, so it must forget the earlier shapes
    return torch.compile(baseline.dense, dynamic=False, fullgraph=True)
