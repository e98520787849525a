"""Test AUC under smooth-step and logistic routing, each tuned over the same space."""

from .run import Results, Run
from .tabular import tune_and_test

TREES, DEPTH = 10, 4
ROUTINGS = ("smooth_step", "logistic")


def measure(run: Run) -> Results:
    for seed, dataset, routing in run.grid(range(run.budget.seeds), run.budget.datasets, ROUTINGS):
        yield tune_and_test(run, "tel", dataset, seed, routing=routing, trees=TREES, depth=DEPTH)
