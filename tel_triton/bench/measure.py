"""Check, then time, several ways of computing one case. `tel-triton speed` and the kernel suite share this."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._dynamo.exc import BackendCompilerFailed

from ..functional import tree_ensemble
from . import baseline, timing

BASELINES = ("dense_compiled", "dense_eager")  # where memory holds only one, the faster comes first
REFERENCE_LEAVES = {"cpu": 2**21, "cuda": 2**26}  # (row, leaf) pairs that the float64 check takes
BASELINE_NUMBERS_PER_LEAF = 12  # the eager baseline was measured at 8 to 9
CPU_MEMORY_BYTES = 4 * 10**9
HALF_TOLERANCE = 3e-2  # bfloat16 rounds to 4e-3, and the baseline does so at every level


class Case(NamedTuple):
    tensors: Sequence[Tensor]  # x, split_weight, leaf_weight, split_bias
    gamma: float


class Method:
    """A backend or a baseline on a case. "logistic" is "auto" with logistic routing."""

    def __init__(self, case: Case, name: str) -> None:
        self.case, self.is_baseline = case, name in BASELINES
        self.routing = "logistic" if name == "logistic" else "smooth_step"
        x, _, leaf_weight, _ = tensors = [tensor.detach() for tensor in case.tensors]
        gamma = torch.tensor(float(case.gamma), device=x.device)
        if self.is_baseline:
            function = _compiled_baseline() if name == "dense_compiled" else baseline.dense
            self.function, tensors = partial(function, gamma=gamma), baseline.arrange(*tensors)
        else:
            backend = "auto" if name == "logistic" else name
            self.function = partial(tree_ensemble, gamma=gamma, routing=self.routing, backend=backend)
        self.tensors = [tensor.requires_grad_() for tensor in tensors]
        self.grad_y = torch.randn(len(x), leaf_weight.shape[2], generator=torch.Generator().manual_seed(0)).to(x)

    def forward(self) -> Tensor:
        with torch.no_grad():
            return self.function(*self.tensors)

    def forward_backward(self) -> Sequence[Tensor]:
        return torch.autograd.grad(self.function(*self.tensors), self.tensors, self.grad_y)

    def call(self, step: str) -> timing.Call:
        """One of "forward", "forward_backward" and "training_step"."""
        if step != "training_step":
            return getattr(self, step)
        x, *weights = self.tensors
        weights = [weight.detach().clone().requires_grad_() for weight in weights]
        # The same work at any learning rate, and at 0 the routing stays the case's.
        optimizer = torch.optim.Adam(weights, lr=0, fused=True, capturable=x.is_cuda)

        def training_step() -> None:
            optimizer.zero_grad()
            x.grad = None  # x has a gradient, as it does inside a network
            torch.nn.functional.mse_loss(self.function(x, *weights), self.grad_y).backward()
            optimizer.step()

        return training_step

    def check(self) -> tuple[float, bool]:
        """The worst relative error of the output and gradients against float64, and whether all are accurate.

        The whole batch runs, as it is timed. Where float64 cannot take it all, grad_y is zero but for a subset.
        """
        x, _, leaf_weight, _ = self.case.tensors
        rows = slice(None, None, -(-len(x) * leaf_weight[..., 0].numel() // REFERENCE_LEAVES[x.device.type]))
        grad_y = torch.zeros_like(self.grad_y)
        grad_y[rows] = self.grad_y[rows]
        y = self.function(*self.tensors)
        grad_x, *rest = torch.autograd.grad(y, self.tensors, grad_y)
        exact = self._reference(rows, torch.float64)
        errors = list(map(relative_error, [y[rows], grad_x[rows], *rest], exact))
        worst = float(np.max(errors))  # unlike max, it keeps a NaN
        if x.dtype != torch.float32:
            return worst, worst <= HALF_TOLERANCE
        if worst <= 1e-4:
            return worst, True
        own_errors = map(relative_error, self._reference(rows, x.dtype), exact)
        return worst, all(error <= max(1e-4, 4 * own) for error, own in zip(errors, own_errors, strict=True))

    def _reference(self, rows: slice, dtype: torch.dtype) -> list[Tensor]:
        x, *weights = self.case.tensors
        tensors = [tensor.detach().to(dtype).requires_grad_() for tensor in (x[rows], *weights)]
        y = tree_ensemble(*tensors, gamma=self.case.gamma, routing=self.routing, backend="reference")
        gradients = torch.autograd.grad(y, tensors, self.grad_y[rows].to(dtype))
        return [y.detach(), *(baseline.arrange(*gradients) if self.is_baseline else gradients)]


def relative_error(got: Tensor, exact: Tensor) -> float:
    return ((got.detach().double() - exact).norm() / exact.norm().clamp(min=1e-300)).item()


def measure(
    case: Case, names: Sequence[str], steps: Sequence[str], budget: float, most_seconds: float
) -> list[dict[str, Any]]:
    """A row for each method, step and mode: "eager", and on a GPU also "graph".

    Where a method is not timed, `status` says why.
    """
    device = case.tensors[0].device
    rows: list[dict[str, Any]] = []
    methods: dict[str, tuple[Method, dict[str, Any]]] = {}
    torch.compiler.reset()  # or the tenth shape would quietly run uncompiled
    for name in names:
        method, facts = _prepare(case, name, most_seconds)
        if method is None:
            rows.append(facts)
        else:
            methods[name] = method, facts
    for step in steps:
        for mode in ("eager", "graph") if device.type == "cuda" else ("eager",):
            results = _time({name: method for name, (method, _) in methods.items()}, step, mode, device, budget)
            rows += [methods[name][1] | {"step": step, "mode": mode} | result for name, result in results.items()]
    return rows


def _time(
    methods: dict[str, Method], step: str, mode: str, device: torch.device, budget: float
) -> dict[str, dict[str, Any]]:
    """Graphs, and the memory that they hold, last only as long as this call."""
    calls, replays = {name: method.call(step) for name, method in methods.items()}, {}
    results: dict[str, dict[str, Any]] = {}
    for name, call in calls.items():
        try:
            call()
            results[name] = {"peak_mb": timing.peak_bytes(call, device) / 1e6}
            replays[name] = timing.as_cuda_graph(call) if mode == "graph" else call
        except torch.OutOfMemoryError:
            results[name] = {"status": "too large"}
    for name, (first, median, third) in timing.quartiles(replays, device, budget).items():
        results[name] |= {"q1_ms": 1e3 * first, "median_ms": 1e3 * median, "q3_ms": 1e3 * third}
    return results


def _prepare(case: Case, name: str, most_seconds: float) -> tuple[Method | None, dict[str, Any]]:
    x, _, leaf_weight, _ = case.tensors
    facts: dict[str, Any] = {"method": name}
    room = torch.cuda.mem_get_info(x.device)[1] // 3 * 2 if x.is_cuda else CPU_MEMORY_BYTES
    if name in BASELINES and BASELINE_NUMBERS_PER_LEAF * x.itemsize * len(x) * leaf_weight[..., 0].numel() > room:
        return None, facts | {"status": "too large"}
    try:
        method = Method(case, name)
        facts["first_call_s"] = timing.seconds(method.forward_backward, x.device)
        if timing.seconds(method.forward_backward, x.device) > most_seconds:
            return None, facts | {"status": "too slow"}
        facts["error"], is_accurate = method.check()
    except torch.OutOfMemoryError:
        return None, facts | {"status": "too large"}
    except BackendCompilerFailed:  # on a CPU it needs a C++ compiler
        return None, facts | {"status": "did not compile"}
    return (method, facts | {"status": "ok"}) if is_accurate else (None, facts | {"status": "inaccurate"})


@cache
def _compiled_baseline() -> Any:
    return torch.compile(baseline.dense, dynamic=False, fullgraph=True)
