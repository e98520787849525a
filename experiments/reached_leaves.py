"""The mean number of leaves that a training row reaches in one deep tree, epoch by epoch."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from .original import mean_reached_leaves, original_model, standardised
from .run import Row, Run
from .training import train

GAMMAS = (0.01, 0.1, 1.0, 10.0)
SETTINGS: Row = {"trees": 1, "depth": 10, "batch_size": 256, "learning_rate": 0.01}


def follow(
    run: Run, *, dataset: str, seed: int, trees: int, depth: int, gamma: float, **training: Any
) -> Row:
    rows, _ = standardised(dataset, seed)
    model = original_model(rows, run.device, trees=trees, depth=depth, gamma=gamma)
    leaves = [mean_reached_leaves(model, rows)]
    train(
        model,
        rows,
        anneal=False,
        after_epoch=lambda: leaves.append(mean_reached_leaves(model, rows)),
        **training,
    )
    return {"epoch": list(range(len(leaves))), "reached_leaves": leaves}


def measure(run: Run) -> Iterator[Row]:
    budget = run.budget
    for seed, dataset, gamma in run.grid(range(budget.seeds), budget.timing_datasets, GAMMAS):
        settings = {
            "dataset": dataset,
            "seed": seed,
            "gamma": gamma,
            "epochs": budget.timing_epochs,
        } | SETTINGS
        yield run.once(partial(follow, run, **settings), **settings)
