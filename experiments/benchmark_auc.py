"""Test AUC and size of TEL, XGBoost, logistic regression and CART, each with the same rounds of tuning."""

from .learners import LEARNERS
from .run import Results, Run
from .tabular import tune_and_test


def task(run: Run, seed: int, dataset: str, model: str) -> Results:
    yield tune_and_test(run, model, dataset, seed)


def measure(run: Run) -> Results:
    return run.each(task, range(run.budget.seeds), run.budget.datasets, LEARNERS)
