"""The nodes that one test row reaches in a trained tree."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import tel_triton as tel

from .original import original_model, standardised
from .run import Row, Run
from .training import train

SETTINGS: Row = {"dataset": "heart_c", "depth": 4, "gamma": 1.0, "batch_size": 32, "learning_rate": 0.03}
LEAVES = 4  # the row shown is the first of those nearest to this many leaves, which makes a legible picture


def trace(run: Run, *, dataset: str, depth: int, gamma: float, **training: Any) -> Row:
    rows, test = standardised(dataset, seed=0)
    model = original_model(rows, run.device, trees=1, depth=depth, gamma=gamma)
    train(model, rows, anneal=False, **training)
    normalise, layer = model.eval().requires_grad_(False)
    x = normalise(torch.as_tensor(test.x, device=run.device))
    row = int((tel.reached_leaves(x, layer.split_weight, gamma=gamma) - LEAVES).abs().argmin())
    path = tel.decision_path(x[row], layer.split_weight, gamma=gamma)
    return {"test_row": row, "node": path.node.tolist(), "probability": path.probability.tolist()}


def measure(run: Run) -> Iterator[Row]:
    settings = SETTINGS | {"epochs": run.budget.timing_epochs}
    yield run.once(partial(trace, run, **settings), **settings)
