"""The mean number of leaves that a training row reaches in one deep tree, epoch by epoch."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from .original import OriginalModel, standardised
from .run import Row, Run
from .training import train

GAMMAS = (0.01, 0.1, 1.0, 10.0)
SETTINGS: Row = {"trees": 1, "depth": 10, "batch_size": 256, "learning_rate": 0.01}


def follow(run: Run, *, dataset: str, seed: int, trees: int, depth: int, gamma: float, **training: Any) -> Row:
    rows, _ = standardised(dataset, seed)
    model = OriginalModel(rows, trees=trees, depth=depth, gamma=gamma).to(run.device)
    leaves: list[float] = []

    def record() -> None:
        leaves.append(model.reached_leaves(rows).mean().item())

    record()
    train(model, rows, anneal=False, after_epoch=record, **training)
    return {"epoch": list(range(len(leaves))), "reached_leaves": leaves}


def measure(run: Run) -> Iterator[Row]:
    budget = run.budget
    for seed, dataset, gamma in run.grid(range(budget.seeds), budget.timing_datasets, GAMMAS):
        settings = {"dataset": dataset, "seed": seed, "gamma": gamma, "epochs": budget.timing_epochs} | SETTINGS
        yield run.once(partial(follow, run, **settings), **settings)
