"""Where a forward and backward pass on the CPU spends its time, in microseconds, beside what the target allows."""

import time
from typing import Any
from unittest.mock import patch

import pandas as pd
import torch
import workloads

from tel_triton.bench import environment, timing
from tel_triton.bench.measure import Method
from tel_triton.cpu import threads


class Idle(torch.autograd.Function):
    """What any Python operator on these tensors must pay: autograd, and zeroed gradients."""

    @staticmethod
    def forward(ctx: Any, grad_y: torch.Tensor, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(*tensors)
        return torch.zeros_like(grad_y)

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *map(torch.zeros_like, ctx.saved_tensors)


def profile(workload: workloads.Workload) -> dict[str, float]:
    device = torch.device("cpu")
    ours, baseline = (Method(workload.case(device), name) for name in ("auto", "dense_compiled"))
    launches: list[tuple[Any, ...]] = []
    run = threads.run

    def timed_run(*arguments: Any) -> None:
        start = time.perf_counter()
        run(*arguments)
        launches.append((arguments[0].__name__, len(launches) % 2, time.perf_counter() - start))

    calls = {
        "whole": ours.forward_backward,
        "idle operator": lambda: torch.autograd.grad(
            Idle.apply(ours.grad_y, *ours.tensors), ours.tensors, ours.grad_y
        ),
        "baseline": baseline.forward_backward,
    }
    with patch.object(threads, "run", timed_run):
        times = {
            name: quartiles[1] for name, quartiles in timing.quartiles(calls, device, 2).items()
        }
    times["kernels"] = pd.DataFrame(launches).groupby([0, 1])[2].median().sum()
    times["our Python"] = times["whole"] - times["kernels"] - times["idle operator"]
    times["target allows"] = times.pop("baseline") / workload.targets["float32"]
    return {name: round(1e6 * seconds) for name, seconds in times.items()}


if __name__ == "__main__":
    print(environment.device_name(torch.device("cpu")))
    print(
        pd.DataFrame(
            {workload.workload: profile(workload) for workload in workloads.CPU}
        ).T.to_string()
    )
