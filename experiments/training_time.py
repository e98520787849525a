"""Wall time of a whole training run against depth, under smooth-step and logistic routing.

Both use the backend "auto", so the logistic trees get the library's fastest dense code.
"""

from functools import partial
from typing import Any

import torch

from tel_triton.bench.timing import seconds

from . import data
from .original import OriginalModel
from .run import Results, Row, Run
from .training import auc, probabilities, train_epochs

ROUTINGS = ("smooth_step", "logistic")
SETTINGS: Row = {"trees": 10, "gamma": 1.0, "batch_size": 256, "learning_rate": 0.1}


def trial(
    device: torch.device, dataset: str, seed: int, trees: int, depth: int, gamma: float, routing: str, **recipe: Any
) -> Row:
    training, test = data.standardised(dataset, seed)
    build = partial(OriginalModel, training, trees=trees, depth=depth, gamma=gamma, routing=routing)
    # Untimed, to compile. Smooth-step changes kernels as it grows sparse, so it rehearses the whole run.
    warm_up: Row = recipe if routing == "smooth_step" else recipe | {"epochs": 2}
    train_epochs(build().to(device), training, anneal=False, **warm_up)
    model = build().to(device)
    return {
        "seconds": seconds(lambda: train_epochs(model, training, anneal=False, **recipe), device),
        "test_auc": auc(test.y, probabilities(model, test.x)),
        "reached_leaves": model.reached_leaves(training).mean().item() if routing == "smooth_step" else 2**depth,
    }


def measure(run: Run) -> Results:
    budget = run.budget
    axes = {"seed": range(budget.seeds), "dataset": budget.timing_datasets, "depth": budget.timing_depths}
    return run.sweep(trial, **axes, routing=ROUTINGS, **SETTINGS, epochs=budget.timing_epochs)
