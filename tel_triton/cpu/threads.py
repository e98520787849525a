"""Running a kernel's parts side by side.

Parts run on PyTorch's own OpenMP threads, which OpenMP calls a *team*. Those threads spin for a
while after each PyTorch operator, so a second pool would compete with them: on two cores, it was no
faster than one thread. A Python pool serves only in builds of PyTorch that lack OpenMP's GNU entry
points.

A team ends only when every thread has been scheduled, which on busy cores takes longer than a small
kernel itself. So each launch reports the time that its team lost or gained against one thread. Once
the losses clearly outweigh the gains, the team is rested, and the calling thread runs all the parts
alone for a while. They are the same parts, with the same sums. A single loss proves nothing: on
idle cores too, a thread may be slow to wake, or wait for a page.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from time import perf_counter
from typing import Any

import torch

from .codegen.openmp import HAS_OPENMP, team_launcher

# Keeps starting and joining threads a small share of the time. It is not tuned.
MIN_NANOSECONDS_PER_PART = 20_000
# A smaller loss is within the error of its own estimate, and is not counted.
MIN_LOSS_SECONDS = 5e-4
# The net loss at which the team is rested: several of a scheduler's time slices.
MAX_NET_LOSS_SECONDS = 0.03
# Trying the team again then costs a twentieth of the time.
REST_PER_SECOND_LOST = 20
MAX_REST_SECONDS = 1

# The seconds that the team has lost, less those that it has gained since. It is never negative.
_net_loss = 0.0
# The `perf_counter` at which the team's rest ends.
_alone_until = 0.0


def count(nanoseconds: float, max_parts: int) -> int:
    """How many parts some work is worth dividing into.

    Args:
        nanoseconds: The time that one thread would take.
        max_parts: The number of things to divide, such as rows or trees.

    Returns:
        At least 1, and at most PyTorch's number of threads.
    """
    worthwhile = int(nanoseconds // MIN_NANOSECONDS_PER_PART)
    return max(1, min(torch.get_num_threads(), max_parts, worthwhile))


def is_alone() -> bool:
    """Whether the team is resting, so that the caller should wait for no other thread."""
    return perf_counter() < _alone_until


def run(kernel: Callable[..., None], parts: int, *arguments: Any) -> None:
    """Call `kernel(part, parts, *arguments)` for each part, and wait for them all.

    Args:
        kernel: A function under `jit.kernel`. Its parts must write to separate memory.
        parts: Their number, as from `count`.
        *arguments: Given to every part.
    """
    if parts == 1 or is_alone():
        for part in range(parts):
            kernel(part, parts, *arguments)
    elif HAS_OPENMP:
        # The whole team runs even for fewer parts, or OpenMP would end the threads left out.
        seconds_lost = team_launcher(kernel)(torch.get_num_threads(), (parts, *arguments))
        _record_loss(seconds_lost)
    else:
        pool = _pool(os.getpid())
        futures = [pool.submit(kernel, part, parts, *arguments) for part in range(parts)]
        for future in wait(futures).done:
            future.result()


def _record_loss(seconds: float) -> None:
    """Rest the team if it has lost too much. A gain is a negative loss."""
    global _alone_until, _net_loss
    if seconds <= 0 or seconds >= MIN_LOSS_SECONDS:
        _net_loss = max(0.0, _net_loss + seconds)
    if _net_loss > MAX_NET_LOSS_SECONDS:
        rest = min(REST_PER_SECOND_LOST * _net_loss, MAX_REST_SECONDS)
        _alone_until = perf_counter() + rest
        _net_loss = 0.0


@cache
def _pool(process_id: int) -> ThreadPoolExecutor:
    """One pool for each process, because a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(os.cpu_count())
