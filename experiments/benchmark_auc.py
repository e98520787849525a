"""Test AUC and size of TEL, XGBoost, logistic regression and CART, each with the same rounds of tuning."""

from .learners import LEARNERS
from .run import Results, Run
from .tabular import tune_and_test


def measure(run: Run) -> Results:
    for seed, dataset, model in run.grid(range(run.budget.seeds), run.budget.datasets, LEARNERS):
        yield tune_and_test(run, model, dataset, seed)
