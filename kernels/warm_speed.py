"""Run the depths of `tel-triton speed` side by side and drop the times, to fill the compilers' disk caches.

Each depth compiles a dozen kernels and the baseline. One after another, they could outlast a stage.
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tel_triton.bench import environment, speed


def warm(settings: speed.Settings, depth: int) -> str:
    data = speed.load("digits", environment.timing_device())
    sweep = "gamma" if depth == settings.gamma_depth else "depth"  # that sweep also trains logistic trees
    statuses = {row["method"]: row["status"] for row in speed.measure_point(data, settings, sweep, depth, 1.0)}
    return f"depth {depth}: {statuses}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="tiny")
    settings = (speed.SMOKE if parser.parse_args().rehearse else speed.FULL)._replace(steps=2, budget=0)
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        print(*pool.map(partial(warm, settings), settings.depths), sep="\n")
