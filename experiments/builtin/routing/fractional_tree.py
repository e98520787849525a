"""Which nodes of a trained tree does one row reach?

A node is *fractional* for a row if its logit is inside the band, so that the row reaches both of
its children. The *fractional tree* has only those nodes and the reached leaves. The figure draws
it beside the whole tree.

Protocol: train one `OriginalModel` tree at a constant learning rate. Take the first of the test
rows whose number of reached leaves is nearest to `LEGIBLE_LEAVES`.

Columns, with a line for each node that the row reaches:
    test_row: The row's index among the test rows.
    node: The node's number, in breadth-first order from 0.
    probability: The probability that the row reaches it.
"""

from typing import Any

import torch

import tel_triton as tel
from experiments import data
from experiments.original import OriginalModel
from experiments.run import Results, Row, Run
from experiments.training import outputs, train_epochs

SETTINGS: Row = {
    "dataset": "heart_c",
    "seed": 0,
    "depth": 4,
    "gamma": 1.0,
    "batch_size": 32,
    "learning_rate": 0.03,
}
# A row that reaches this many leaves makes a legible picture.
LEGIBLE_LEAVES = 4


def measure(run: Run) -> Results:
    """Run the one trial."""
    return run.sweep(trial, **SETTINGS, epochs=run.budget.timing_epochs)


def trial(
    device: torch.device, dataset: str, seed: int, depth: int, gamma: float, **recipe: Any
) -> Row:
    """Train a tree with `train_epochs(**recipe)`, and follow one test row through it."""
    training, test = data.standardised(dataset, seed)
    model = OriginalModel(training, trees=1, depth=depth, gamma=gamma).to(device)
    train_epochs(model, training, anneal=False, **recipe)

    distance = (model.reached_leaves(test) - LEGIBLE_LEAVES).abs()
    test_row = int(distance.argmin())
    x = outputs(model.normalise, test.x)[test_row]
    path = tel.decision_path(x, model.layer.split_weight, gamma=gamma)
    return {"test_row": test_row, "node": path.node, "probability": path.probability}
