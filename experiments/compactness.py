"""Test AUC of TEL and XGBoost against their numbers of trees and of parameters.

Tuning for AUC ignores size, so each model also runs at the least depth, where it is smallest.
"""

from .learners import MAX_TEL_TREES
from .run import Results, Row, Run
from .tabular import tune_and_test

DEPTHS: dict[str, Row] = {"depth 2": {"depth": 2}, "tuned depth": {}}


def measure(run: Run) -> Results:
    budget = run.budget
    sizes = [("tel", trees) for trees in budget.compactness_trees if trees <= MAX_TEL_TREES]
    sizes += [("xgboost", trees) for trees in budget.compactness_trees]
    for seed, dataset, (model, trees), depths in run.grid(
        range(budget.seeds), budget.compactness_datasets, sizes, DEPTHS
    ):
        row = tune_and_test(run, model, dataset, seed, trees=trees, **DEPTHS[depths])
        yield {"max_trees": trees, "depths": depths} | row
