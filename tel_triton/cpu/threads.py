"""A thread pool for kernels that release the GIL. Numba's own `prange` does not survive a fork."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from itertools import pairwise

import torch

# Waking a thread and waiting for it took about 50 µs on a two-core AMD EPYC virtual machine.
MIN_NANOSECONDS_PER_THREAD = 100_000


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, because a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="tel_triton")


def count(nanoseconds: float, most: int) -> int:
    """How many threads are worth starting for this much work."""
    return max(1, min(torch.get_num_threads(), most, int(nanoseconds // MIN_NANOSECONDS_PER_THREAD)))


def share(work: Callable[[int, int, int], None], size: int, threads: int) -> None:
    """Call work(part, start, stop) on `threads` equal parts of range(size), the first on this thread."""
    if threads == 1:
        return work(0, 0, size)
    first, *rest = enumerate(pairwise(size * part // threads for part in range(threads + 1)))
    futures = [_pool(os.getpid()).submit(work, part, *bounds) for part, bounds in rest]
    try:
        work(0, *first[1])
    except BaseException:
        wait(futures)  # they write to the caller's tensors
        raise
    for future in futures:
        future.result()
