"""Test AUC of TEL and XGBoost against their numbers of trees and of parameters.

Tuning for AUC ignores size, so each model also runs at the least depth, where it is smallest.
"""

from .budgets import Budget
from .learners import MAX_TEL_TREES
from .run import Results, Row, Run
from .tabular import tune_and_test

DEPTHS: dict[str, Row] = {"depth 2": {"depth": 2}, "tuned depth": {}}


def sizes(budget: Budget) -> list[tuple[str, int]]:
    """Each model with each of its numbers of trees."""
    layers = [("tel", trees) for trees in budget.compactness_trees if trees <= MAX_TEL_TREES]
    return layers + [("xgboost", trees) for trees in budget.compactness_trees]


def task(run: Run, seed: int, dataset: str, size: tuple[str, int], depths: str) -> Results:
    model, trees = size
    yield {"max_trees": trees, "depths": depths} | tune_and_test(
        run, model, dataset, seed, trees=trees, **DEPTHS[depths]
    )


def measure(run: Run) -> Results:
    return run.each(
        task, range(run.budget.seeds), run.budget.compactness_datasets, sizes(run.budget), DEPTHS
    )
