"""Test AUC and size of TEL, XGBoost, logistic regression and CART, each with the same rounds of tuning."""

from collections.abc import Iterator

from .learners import LEARNERS
from .run import Row, Run
from .tabular import tune_and_test


def measure(run: Run) -> Iterator[Row]:
    for seed, dataset, model in run.grid(range(run.budget.seeds), run.budget.datasets, LEARNERS):
        yield tune_and_test(run, model, dataset, seed)
