"""Print where a forward and backward pass on the CPU spends its time, in microseconds.

whole           the pass
idle operator   what autograd takes for any Python operator on the same tensors
kernels         the Numba kernels
our Python      the rest
target allows   the most that the pass may take and still meet the workload's target
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable
from itertools import cycle
from statistics import median
from typing import Any
from unittest.mock import patch

import pandas as pd
import torch
from measuring import workloads
from torch import Tensor

from tel_triton.bench import environment, timing
from tel_triton.bench.cli.errors import reporting
from tel_triton.bench.methods import Method
from tel_triton.cpu import threads

CPU = torch.device("cpu")
SECONDS_EACH = 2


class IdleOperator(torch.autograd.Function):
    """An operator that computes nothing, and so costs only autograd and zeroed results."""

    @staticmethod
    def forward(ctx: Any, like_output: Tensor, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return torch.zeros_like(like_output)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [torch.zeros_like(tensor) for tensor in ctx.saved_tensors]
        return (None, *gradients)


def profile(workload: workloads.Workload) -> dict[str, int]:
    """Return the microseconds of each part that the module's docstring lists."""
    layer = Method(workload.case(CPU), "auto")
    baseline = Method(workload.case(CPU), "dense_compiled")

    def idle_forward_backward() -> None:
        y = IdleOperator.apply(layer.grad_y, *layer.tensors)
        torch.autograd.grad(y, layer.tensors, layer.grad_y)

    # One kernel may serve both passes, so launches are told apart by their order too.
    passes = cycle(["forward", "backward"])
    kernel_samples: dict[tuple[str, str], list[float]] = defaultdict(list)
    untimed_run = threads.run

    def timed_run(kernel: Callable[..., None], *arguments: Any) -> None:
        start = time.perf_counter()
        untimed_run(kernel, *arguments)
        elapsed = time.perf_counter() - start
        kernel_samples[kernel.__name__, next(passes)].append(elapsed)

    calls = {
        "whole": layer.forward_backward,
        "idle operator": idle_forward_backward,
        "baseline": baseline.forward_backward,
    }
    with patch.object(threads, "run", timed_run):
        seconds = timing.medians(calls, CPU, SECONDS_EACH)
    seconds["kernels"] = sum(median(samples) for samples in kernel_samples.values())
    seconds["our Python"] = seconds["whole"] - seconds["kernels"] - seconds["idle operator"]
    seconds["target allows"] = seconds.pop("baseline") / workload.targets["float32"]
    return {part: round(1e6 * value) for part, value in seconds.items()}


@reporting("profile_cpu.py")
def main(argv: list[str] | None = None) -> None:
    """Run the command, on each of the CPU's workloads."""
    formatter = argparse.RawDescriptionHelpFormatter
    argparse.ArgumentParser(description=__doc__, formatter_class=formatter).parse_args(argv)
    print(environment.device_name(CPU))
    profiles = {workload.name: profile(workload) for workload in workloads.CPU}
    print(pd.DataFrame.from_dict(profiles, orient="index").to_string())


if __name__ == "__main__":
    main()
