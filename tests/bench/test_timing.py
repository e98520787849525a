"""Timing and peak memory, on a simulated GPU whose true times and sizes are known.

No real clock is read.
"""

import gc
import time
import weakref
from contextlib import contextmanager
from itertools import cycle, groupby

import pytest
import torch

from tel_triton.bench import timing

CPU = torch.device("cpu")
# It is not the current device, so a call that leaves out its device gets the wrong one.
GPU = torch.device("cuda", 1)


class SimulatedGpu:
    """A launch returns at once. The host's clock reaches the end of the work only by waiting."""

    def __init__(self):
        self.now = 100.0
        self.idle_at = 0.0
        self.allocated = 0
        self.peak = 0
        self.reserved = 0
        self.stream = "default"
        self.capturing = None

    def launch(self, seconds):
        if self.capturing is None:
            self.idle_at = max(self.idle_at, self.now) + seconds
        else:
            self.capturing.kernels.append(seconds)

    def call(self, gpu_seconds, python_seconds=0.0):
        """A call that spends time in Python, and then launches one kernel."""

        def call():
            self.now += python_seconds
            self.launch(gpu_seconds)

        return call

    def allocate(self, count):
        self.allocated += count
        self.peak = max(self.peak, self.allocated)
        self.reserved = max(self.reserved, self.allocated)

    def free(self, count):
        self.allocated -= count

    # What stands in for torch.cuda.

    def synchronize(self, device=None):
        if device == GPU:
            self.now = max(self.now, self.idle_at)

    def reset_peak_memory_stats(self, device=None):
        if device == GPU:
            self.peak = self.allocated

    def memory_allocated(self, device=None):
        return self.allocated if device == GPU else 0

    def max_memory_allocated(self, device=None):
        return self.peak if device == GPU else 0

    def memory_reserved(self):
        return self.reserved

    @contextmanager
    def use_stream(self, stream):
        before = self.stream
        self.stream = stream
        try:
            yield
        finally:
            self.stream = before

    @contextmanager
    def capture(self, graph, stream="another"):
        self.reserved = self.allocated  # PyTorch empties its cache first
        self.capturing = graph
        with self.use_stream(stream):
            yield
        self.capturing = None


class SimulatedGraph:
    def __init__(self, gpu):
        self.gpu = gpu
        self.kernels = []

    def replay(self):
        for seconds in self.kernels:
            self.gpu.launch(seconds)


@pytest.fixture
def gpu(monkeypatch):
    gpu = SimulatedGpu()
    monkeypatch.setattr(time, "perf_counter", lambda: gpu.now)
    monkeypatch.setattr(torch.cuda, "synchronize", gpu.synchronize)
    for name in (
        "reset_peak_memory_stats",
        "memory_allocated",
        "max_memory_allocated",
        "memory_reserved",
    ):
        monkeypatch.setattr(torch.cuda, name, getattr(gpu, name))
    monkeypatch.setattr(torch.cuda, "stream", gpu.use_stream)
    monkeypatch.setattr(torch.cuda, "graph", gpu.capture)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: SimulatedGraph(gpu))
    monkeypatch.setattr(timing, "_capture_stream", lambda: "side")
    return gpu


@pytest.mark.parametrize("repeats", [1, 7])
def test_a_time_includes_the_gpus_work(gpu, repeats):
    assert timing.seconds(gpu.call(2.0), GPU, repeats) == pytest.approx(2.0)


def test_a_time_leaves_out_work_that_was_launched_earlier(gpu):
    gpu.launch(50.0)
    assert timing.seconds(gpu.call(2.0), GPU) == pytest.approx(2.0)


def test_python_counts_but_overlaps_with_the_gpu(gpu):
    assert timing.seconds(gpu.call(1.0, python_seconds=3.0), GPU, 10) == pytest.approx(3.1)
    assert timing.seconds(gpu.call(3.0, python_seconds=1.0), GPU, 10) == pytest.approx(3.1)


@pytest.mark.parametrize("device", [CPU, GPU], ids=str)
def test_each_call_gets_its_own_time(gpu, device):
    true_times = {"short": 1e-4, "middle": 4e-3, "long": 2.0}
    if device == GPU:
        calls = {name: gpu.call(seconds) for name, seconds in true_times.items()}
    else:
        calls = {name: gpu.call(0, python_seconds=seconds) for name, seconds in true_times.items()}
    times = timing.quartiles(calls, device, 0.1)
    assert times == {name: pytest.approx([seconds] * 3) for name, seconds in true_times.items()}


def test_the_quartiles_are_of_several_runs_after_the_first(gpu):
    durations = iter([900.0, 800.0, 5.0, 1.0, 40.0, 2.0, 3.0])
    times = timing.quartiles({"call": lambda: gpu.launch(next(durations))}, GPU, 0)
    assert times == {"call": pytest.approx([2.0, 3.0, 5.0])}


def test_a_short_call_is_timed_in_bursts(gpu):
    """Timed alone, a call would be charged for Python and the GPU one after the other."""
    times = timing.quartiles({"call": gpu.call(1e-4, python_seconds=1e-4)}, GPU, 0.05)
    assert times == {"call": pytest.approx([1e-4] * 3, rel=0.03)}


def test_calls_are_interleaved_and_start_with_a_warm_cache(gpu):
    order = []

    def call_named(name):
        def call():
            is_cached = order[-1:] == [name]
            order.append(name)
            gpu.launch(1e-3 if is_cached else 5e-3)

        return call

    times = timing.quartiles({name: call_named(name) for name in "ab"}, GPU, 0.2)
    assert times == {name: pytest.approx([1e-3] * 3) for name in "ab"}
    bursts = [name for name, _ in groupby(order)]
    # Each of the two gets 0.2 s, in bursts of 10 ms.
    assert len(bursts) >= 2 * 20
    assert all(name == expected for name, expected in zip(bursts, cycle("ab")))


def test_only_a_gpu_has_graphs():
    assert timing.modes(GPU) == ("eager", "graph")
    assert timing.modes(CPU) == ("eager",)


def test_a_graph_replays_the_gpus_work_of_one_call_and_no_python(gpu):
    replay = timing.as_cuda_graph(gpu.call(2.0, python_seconds=30.0))
    assert timing.seconds(replay, GPU, 4) == pytest.approx(2.0)


def test_a_graph_leaves_out_what_a_call_does_only_once_on_a_stream(gpu):
    streams = set()

    def call():
        # cuBLAS makes its workspace in this way.
        if gpu.stream not in streams:
            streams.add(gpu.stream)
            gpu.allocate(32_000)
            gpu.launch(60.0)
        gpu.allocate(500)
        gpu.launch(2.0)
        gpu.free(500)

    gpu.allocate(7_000)
    replay = timing.as_cuda_graph(call)
    assert timing.seconds(replay, GPU) == pytest.approx(2.0)
    assert replay.pool_bytes == 500
    assert gpu.stream == "default"


def test_a_graph_keeps_its_calls_tensors_alive(gpu):
    tensor = torch.ones(1)
    reference = weakref.ref(tensor)
    replay = timing.as_cuda_graph(tensor.sum)
    del tensor
    gc.collect()
    assert reference() is not None
    del replay
    assert reference() is None


def test_peak_memory_on_a_gpu_is_the_calls_own(gpu):
    def call():
        gpu.allocate(500)  # a temporary
        gpu.allocate(30)  # the result
        gpu.free(500)

    gpu.allocate(1_000_000)  # an earlier call's peak
    gpu.free(993_000)
    assert timing.peak_bytes(call, GPU) == 530


def test_peak_memory_on_the_cpu_counts_tensors_and_arrays():
    def call():
        torch.ones(10**6).sum()
        torch.ones(10**6).numpy().copy()

    assert timing.peak_bytes(call, CPU) == pytest.approx(8e6, rel=0.05)


@pytest.mark.gpu
def test_a_graph_holds_the_memory_of_its_call():
    replay = timing.as_cuda_graph(lambda: torch.ones(10**8, device="cuda").sum())
    assert 4e8 <= replay.pool_bytes < 4.5e8
