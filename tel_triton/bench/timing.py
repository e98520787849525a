"""Time and memory of calls that take no arguments."""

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

MIN_ROUNDS = 5
BURST_SECONDS = 0.01


def seconds(call: Call, device: torch.device, repeats: int = 1) -> float:
    """Wall time for each call, Python's included, until the device is idle."""
    _synchronize(device)
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    _synchronize(device)
    return (time.perf_counter() - start) / repeats


def quartiles(
    calls: Mapping[Key, Call], device: torch.device, seconds_each: float
) -> dict[Key, list[float]]:
    """Each call's three quartiles, in seconds, from about `seconds_each` of runs.

    The calls take turns, so that a drift in the machine's speed falls on all alike. A turn is a burst of
    about 10 ms, after one untimed call if they are shorter than that: all start with their data in cache.
    """
    once = {key: min(seconds(call, device) for _ in range(2)) for key, call in calls.items()}
    samples: dict[Key, list[float]] = {key: [] for key in calls}
    for turn in range(max(MIN_ROUNDS, int(seconds_each / BURST_SECONDS))):
        for key, call in calls.items():
            if turn >= MIN_ROUNDS and turn * once[key] > seconds_each:
                continue
            if once[key] < BURST_SECONDS:
                call()
            samples[key].append(seconds(call, device, max(1, int(BURST_SECONDS / once[key]))))
    return {key: np.percentile(times, [25, 50, 75]).tolist() for key, times in samples.items()}


def modes(device: torch.device) -> tuple[str, ...]:
    return ("eager", "graph") if device.type == "cuda" else ("eager",)


@dataclass
class Replay:
    graph: torch.cuda.CUDAGraph
    pool_bytes: int  # the graph's own memory, which it holds for as long as it lives
    call: Call  # the graph uses this call's tensors by address, and does not keep them alive

    def __call__(self) -> None:
        self.graph.replay()


def as_cuda_graph(call: Call) -> Replay:
    graph, stream = torch.cuda.CUDAGraph(), _capture_stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(
        stream
    ):  # this also restores the current stream, which a failed capture does not
        for _ in range(
            3
        ):  # compiling, and cuBLAS's workspace for this stream, must not be captured
            call()
        with torch.cuda.graph(graph, stream=stream):
            before = torch.cuda.memory_reserved()
            call()
            pool_bytes = torch.cuda.memory_reserved() - before
    return Replay(graph, pool_bytes, call)


@cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def peak_bytes(call: Call, device: torch.device) -> int:
    """The most memory that the call holds at once, its results included."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    # PyTorch's profiler sees tensors, and tracemalloc the CPU backend's NumPy arrays. The peaks are added.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()
        try:
            call()
            arrays = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert profile.kineto_results is not None
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return arrays + max(
        accumulate((event.nbytes() for event in events if event.name() == "[memory]"), initial=0)
    )


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
