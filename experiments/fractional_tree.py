"""The nodes that one test row reaches in a trained tree."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import tel_triton as tel

from .original import OriginalModel, standardised
from .run import Row, Run
from .training import outputs, train

SETTINGS: Row = {"dataset": "heart_c", "depth": 4, "gamma": 1.0, "batch_size": 32, "learning_rate": 0.03}
LEAVES = 4  # the row shown is the first of those nearest to this many leaves, which makes a legible picture


def trace(run: Run, *, dataset: str, depth: int, gamma: float, **training: Any) -> Row:
    rows, test = standardised(dataset, seed=0)
    model = OriginalModel(rows, trees=1, depth=depth, gamma=gamma).to(run.device)
    train(model, rows, anneal=False, **training)
    row = int((model.reached_leaves(test) - LEAVES).abs().argmin())
    path = tel.decision_path(outputs(model.normalise, test.x)[row], model.layer.split_weight, gamma=gamma)
    return {"test_row": row, "node": path.node.tolist(), "probability": path.probability.tolist()}


def measure(run: Run) -> Iterator[Row]:
    settings: Row = SETTINGS | {"epochs": run.budget.timing_epochs}
    yield run.once(partial(trace, run, **settings), **settings)
