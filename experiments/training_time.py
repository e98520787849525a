"""Wall time of a whole training run against depth, under smooth-step and logistic routing.

Both use the backend "auto", so the logistic trees get the library's fastest dense code.
"""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from tel_triton.bench.environment import device_name

from .original import OriginalModel, standardised
from .run import Row, Run
from .training import auc, probabilities, train

ROUTINGS = ("smooth_step", "logistic")
SETTINGS: Row = {"trees": 10, "gamma": 1.0, "batch_size": 256, "learning_rate": 0.1}


def clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def time_training(
    run: Run, *, dataset: str, seed: int, trees: int, depth: int, gamma: float, routing: str, **training: Any
) -> Row:
    rows, test = standardised(dataset, seed)
    build = partial(OriginalModel, rows, trees=trees, depth=depth, gamma=gamma, routing=routing)
    # Untimed, to compile. Smooth-step changes kernels as it grows sparse, so it rehearses the whole run.
    warm_up: Row = training if routing == "smooth_step" else training | {"epochs": 2}
    train(build().to(run.device), rows, anneal=False, **warm_up)
    model = build().to(run.device)
    start = clock(run.device)
    train(model, rows, anneal=False, **training)
    return {
        "seconds": clock(run.device) - start,
        "test_auc": auc(test.y, probabilities(model, test.x)),
        "reached_leaves": model.reached_leaves(rows).mean().item() if routing == "smooth_step" else 2**depth,
    }


def measure(run: Run) -> Iterator[Row]:
    budget = run.budget
    for seed, dataset, depth, routing in run.grid(
        range(budget.seeds), budget.timing_datasets, budget.timing_depths, ROUTINGS
    ):
        settings = {"dataset": dataset, "seed": seed, "depth": depth, "routing": routing} | SETTINGS
        settings["epochs"] = budget.timing_epochs
        # With the device among the settings, a resumed run cannot mix the times of two machines.
        yield run.once(partial(time_training, run, **settings), device=device_name(run.device), **settings)
