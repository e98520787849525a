"""Test AUC under smooth-step and logistic routing, each tuned over the same space."""

from .run import Results, Run
from .tabular import tune_and_test

TREES, DEPTH = 10, 4
ROUTINGS = ("smooth_step", "logistic")


def task(run: Run, seed: int, dataset: str, routing: str) -> Results:
    yield tune_and_test(run, "tel", dataset, seed, routing=routing, trees=TREES, depth=DEPTH)


def measure(run: Run) -> Results:
    return run.each(task, range(run.budget.seeds), run.budget.datasets, ROUTINGS)
