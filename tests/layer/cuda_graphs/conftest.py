"""The `graphs` fixture, which runs a test on real CUDA graphs and on a simulation of them.

A CUDA graph's replay runs no Python. The tests in this folder check that whatever relies on Python
is still right in a replay, or else refuses the capture.
"""

from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tel_triton._layer.steering import engines

MODULES_THAT_ASK_ABOUT_CAPTURE = [
    "tel_triton._layer.gamma_history",
    "tel_triton._layer.rate_follower",
    "tel_triton.optimizer",
    "tel_triton.schedule",
]


class SimulatedGraph(TorchDispatchMode):
    """Records operators with their tensors, as a CUDA graph records kernels with addresses."""

    def __init__(self):
        super().__init__()
        # Each operator with its arguments, and the results that a replay overwrites.
        self.calls = []
        # Each tensor that the capture wrote to, with its earlier value.
        self.overwritten = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten._local_scalar_dense.default:
            raise AssertionError("a tensor's value cannot be read during a capture")
        for declared, value in zip(operator._schema.arguments, args, strict=False):
            if declared.is_write:
                for tensor in tree_leaves(value):
                    self.overwritten.append((tensor, tensor.clone()))

        call = partial(operator, *args, **(kwargs or {}))
        results = call()
        if operator.namespace != "profiler" and not operator.is_view:
            # The graph keeps aliases, since autograd adopts a tensor as a gradient only if nothing
            # else refers to it.
            aliases = [
                result.detach() if isinstance(result, Tensor) else result
                for result in tree_leaves(results)
            ]
            self.calls.append((call, aliases))
        return results

    @contextmanager
    def capture(self):
        try:
            with self:
                yield
        finally:
            # A real capture does no work, so the writes are undone.
            for tensor, earlier_value in reversed(self.overwritten):
                tensor.data.copy_(earlier_value)

    @torch.no_grad()
    def replay(self):
        for call, captured_results in self.calls:
            new_results = tree_leaves(call())
            for captured, new in zip(captured_results, new_results, strict=True):
                if isinstance(captured, Tensor):
                    captured.data.copy_(new)


class SimulatedGraphs:
    device = "cpu"
    is_capturing = False

    def capture(self, work):
        """A graph of `work()`, and what that returned."""
        graph = SimulatedGraph()
        self.is_capturing = True
        try:
            with graph.capture():
                result = work()
        finally:
            self.is_capturing = False
        return graph, result


class RealGraphs:
    device = "cuda"

    def __init__(self):
        self.stream = torch.cuda.Stream()

    def capture(self, work):
        """A graph of `work()`, and what that returned."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self.stream):
            result = work()
        return graph, result


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def graphs(request, monkeypatch):
    """An object with a `device`, and a method `capture(work)`."""
    if request.param == "real":
        real = RealGraphs()
        torch.cuda.synchronize()
        # A node's backward runs on its forward's stream, so warm-ups and captures all share one.
        with torch.cuda.stream(real.stream):
            yield real
        torch.cuda.synchronize()
        return

    simulated = SimulatedGraphs()
    for module in MODULES_THAT_ASK_ABOUT_CAPTURE:
        monkeypatch.setattr(f"{module}.is_capturing", lambda _tensor: simulated.is_capturing)
    # The simulation records operators, and would miss a Numba kernel.
    monkeypatch.setattr(engines, "_engine", lambda *_: engines.OPERATORS)
    # Let Adam take its capturable step on the CPU. PyTorch hides the module from `torch.optim`.
    adam_globals = torch.optim.Adam.__init__.__globals__
    monkeypatch.setitem(adam_globals, "_get_capturable_supported_devices", lambda **_: ["cpu"])
    yield simulated
