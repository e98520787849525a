"""The nodes that one test row reaches in a trained tree."""

from typing import Any

import torch

import tel_triton as tel

from . import data
from .original import OriginalModel
from .run import Results, Row, Run
from .training import outputs, train_epochs

SETTINGS: Row = {
    "dataset": "heart_c",
    "seed": 0,
    "depth": 4,
    "gamma": 1.0,
    "batch_size": 32,
    "learning_rate": 0.03,
}
LEAVES = 4  # the row shown is the first of those nearest to this many leaves, which makes a legible picture


def trial(
    device: torch.device, dataset: str, seed: int, depth: int, gamma: float, **recipe: Any
) -> Row:
    training, test = data.standardised(dataset, seed)
    model = OriginalModel(training, trees=1, depth=depth, gamma=gamma).to(device)
    train_epochs(model, training, anneal=False, **recipe)
    row = int((model.reached_leaves(test) - LEAVES).abs().argmin())
    path = tel.decision_path(
        outputs(model.normalise, test.x)[row], model.layer.split_weight, gamma=gamma
    )
    return {"test_row": row, "node": path.node, "probability": path.probability}


def measure(run: Run) -> Results:
    return run.sweep(trial, **SETTINGS, epochs=run.budget.timing_epochs)
