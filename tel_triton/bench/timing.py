"""The time and the peak memory of calls that take no arguments, eager or in a CUDA graph."""

import os
import time
import tracemalloc
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import TypeVar

import numpy as np
import torch

Call = Callable[[], object]
Key = TypeVar("Key", bound=Hashable)

# One sample is the mean of a *burst*: as many calls, back to back, as take about this long.
# Bursts are shorter where the time allowed would hold too few of them.
BURST_SECONDS = 0.01
MIN_SAMPLES = 5
CALLS_BEFORE_CAPTURE = 3


def seconds(call: Call, device: torch.device, repeats: int = 1) -> float:
    """Return the mean wall time of `repeats` calls, Python's included, until `device` is idle."""
    _synchronize(device)
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    _synchronize(device)
    return (time.perf_counter() - start) / repeats


def quartiles(
    calls: Mapping[Key, Call], device: torch.device, seconds_each: float
) -> dict[Key, list[float]]:
    """Time several calls side by side.

    Their bursts are interleaved, so that a drift in the machine's speed affects all alike.

    Args:
        calls: The calls, under any keys.
        device: The device that they run on.
        seconds_each: About how long to run each for. Each gets at least `MIN_SAMPLES` samples.

    Returns:
        For each key, the first quartile, the median and the third quartile, in seconds.
    """
    # The first call may compile, so the estimate is the faster of two.
    estimates = {}
    for key, call in calls.items():
        estimates[key] = min(seconds(call, device), seconds(call, device))

    samples: dict[Key, list[float]] = {key: [] for key in calls}
    burst_seconds = min(BURST_SECONDS, seconds_each / MIN_SAMPLES)
    most_samples = max(MIN_SAMPLES, int(seconds_each / BURST_SECONDS))
    for taken in range(most_samples):
        for key, call in calls.items():
            has_enough = taken >= MIN_SAMPLES and taken * estimates[key] > seconds_each
            if not has_enough:
                samples[key].append(_time_burst(call, device, estimates[key], burst_seconds))
    return {key: np.percentile(times, [25, 50, 75]).tolist() for key, times in samples.items()}


def medians(
    calls: Mapping[Key, Call], device: torch.device, seconds_each: float
) -> dict[Key, float]:
    """Time the calls as `quartiles` does, and return only the median seconds of each."""
    times = quartiles(calls, device, seconds_each)
    return {key: median for key, (_, median, _) in times.items()}


def modes(device: torch.device) -> tuple[str, ...]:
    """Return the ways in which the device can run a call: "eager", and on a GPU "graph" too."""
    return ("eager", "graph") if device.type == "cuda" else ("eager",)


@dataclass
class Replay:
    """A call that replays a CUDA graph.

    Attributes:
        graph: The captured graph.
        pool_bytes: The graph's own memory, which it holds for as long as it lives.
        call: The call that was captured. It is kept because the graph uses its tensors by
            address, and does not keep them alive.
    """

    graph: torch.cuda.CUDAGraph
    pool_bytes: int
    call: Call

    def __call__(self) -> None:
        self.graph.replay()


def as_cuda_graph(call: Call) -> Replay:
    """Run `call` a few times, capture it in a CUDA graph, and return a call that replays that."""
    graph = torch.cuda.CUDAGraph()
    stream = _capture_stream()
    torch.cuda.synchronize()
    # Leaving this block also restores the current stream, which a failed capture does not.
    with torch.cuda.stream(stream):
        # Compiling, and allocating cuBLAS's workspace for this stream, must not be captured.
        for _ in range(CALLS_BEFORE_CAPTURE):
            call()
        with torch.cuda.graph(graph, stream=stream):
            before = torch.cuda.memory_reserved()
            call()
            pool_bytes = torch.cuda.memory_reserved() - before
    return Replay(graph, pool_bytes, call)


def peak_bytes(call: Call, device: torch.device) -> int:
    """Return the most memory that one call allocates at once on `device`, its results included."""
    if device.type != "cuda":
        return _cpu_peak_bytes(call)
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    call()
    return torch.cuda.max_memory_allocated(device) - before


def _time_burst(
    call: Call, device: torch.device, estimated_seconds: float, burst_seconds: float
) -> float:
    # A short call first runs once untimed, so that it starts with its data in the cache.
    if estimated_seconds < BURST_SECONDS:
        call()
    repeats = max(1, int(burst_seconds / estimated_seconds))
    return seconds(call, device, repeats)


@cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def _cpu_peak_bytes(call: Call) -> int:
    """The sum of two peaks: of tensors, and of the NumPy arrays that the CPU backend makes."""
    # Otherwise the profiler logs each start and stop.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()
        try:
            call()
            _, array_peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()

    assert profile.kineto_results is not None
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    # An allocation is a positive number of bytes, and a release a negative one.
    changes = [event.nbytes() for event in events if event.name() == "[memory]"]
    tensor_peak = max(accumulate(changes, initial=0))
    return array_peak + tensor_peak


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
