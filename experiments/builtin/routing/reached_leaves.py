"""How many leaves of a deep tree does a row reach, as training goes on?

Protocol: for each table, seed and gamma, train one `OriginalModel` tree at a constant learning
rate. Count the reached leaves before training and after each epoch.

Columns, with a line for each epoch of each trial:
    epoch: How many epochs are done.
    reached_leaves: The mean over the training rows.
"""

from typing import Any

import torch

from experiments import data
from experiments.original import OriginalModel
from experiments.run import Results, Row, Run
from experiments.training import train_epochs
from tel_triton.bench.user_data.table import CLASSES

TARGETS = CLASSES

SETTINGS: Row = {
    "gamma": (0.01, 0.1, 1.0, 10.0),
    "trees": 1,
    "depth": 10,
    "batch_size": 256,
    "learning_rate": 0.01,
}


def measure(run: Run) -> Results:
    """Run a trial for each seed, table and gamma."""
    budget = run.budget
    return run.sweep(
        trial,
        seed=range(budget.seeds),
        dataset=budget.timing_datasets,
        **SETTINGS,
        epochs=budget.timing_epochs,
    )


def trial(
    device: torch.device,
    dataset: str,
    seed: int,
    trees: int,
    depth: int,
    gamma: float,
    **recipe: Any,
) -> Row:
    """Train with `train_epochs(**recipe)`, and count the reached leaves at each epoch."""
    training, _ = data.standardised(dataset, seed)
    model = OriginalModel(training, trees=trees, depth=depth, gamma=gamma).to(device)
    mean_leaves: list[float] = []

    def count_leaves() -> None:
        mean_leaves.append(model.reached_leaves(training).mean().item())

    count_leaves()
    train_epochs(model, training, anneal=False, after_epoch=count_leaves, **recipe)
    return {"epoch": list(range(len(mean_leaves))), "reached_leaves": mean_leaves}
