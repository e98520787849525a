"""The mean number of leaves that a training row reaches in one deep tree, epoch by epoch."""

from typing import Any

import torch

from . import data
from .original import OriginalModel
from .run import Results, Row, Run
from .training import train_epochs

SETTINGS: Row = {
    "gamma": (0.01, 0.1, 1.0, 10.0),
    "trees": 1,
    "depth": 10,
    "batch_size": 256,
    "learning_rate": 0.01,
}


def trial(
    device: torch.device,
    dataset: str,
    seed: int,
    trees: int,
    depth: int,
    gamma: float,
    **recipe: Any,
) -> Row:
    training, _ = data.standardised(dataset, seed)
    model = OriginalModel(training, trees=trees, depth=depth, gamma=gamma).to(device)
    leaves: list[float] = []

    def record() -> None:
        leaves.append(model.reached_leaves(training).mean().item())

    record()
    train_epochs(model, training, anneal=False, after_epoch=record, **recipe)
    return {"epoch": list(range(len(leaves))), "reached_leaves": leaves}


def measure(run: Run) -> Results:
    seeds, datasets = range(run.budget.seeds), run.budget.timing_datasets
    return run.sweep(
        trial, seed=seeds, dataset=datasets, **SETTINGS, epochs=run.budget.timing_epochs
    )
