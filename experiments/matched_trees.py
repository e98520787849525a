"""Test AUC against the number of trees, where a tree of XGBoost may be as large as one of the layer.

The layer keeps the depth that tuning gives it. XGBoost grows every tree that it is allowed.
"""

from math import log2

from . import data
from .compactness import sizes
from .run import Results, Run
from .tabular import tune_and_test


def matching_depth(depth: int, features: int, classes: int) -> int:
    """The depth at which a full tree of XGBoost, of 3·2^d - 2 parameters, is nearest in size to one of the layer."""
    parameters = (2**depth - 1) * (features + 1) + 2**depth * classes
    return round(log2((parameters + 2) / 3))


def task(run: Run, dataset: str, seed: int) -> Results:
    training, _ = data.table(dataset, seed, run.budget.max_rows)
    depth = tune_and_test(run, "tel", dataset, seed)["depth"]
    matched = matching_depth(depth, training.x.shape[1], training.classes)
    fixed = {"tel": {"depth": depth}, "xgboost": {"depth": matched, "stops_early": False}}
    for model, trees in sizes(run.budget):
        yield tune_and_test(run, model, dataset, seed, trees=trees, **fixed[model])


def measure(run: Run) -> Results:
    for dataset, seeds in run.budget.matched_seeds:
        yield from run.each(task, [dataset], range(seeds))
