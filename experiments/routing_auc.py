"""Test AUC under smooth-step and logistic routing, each tuned over the same space."""

from collections.abc import Iterator
from dataclasses import replace

from .run import Row, Run
from .tabular import tune_and_test

TREES, DEPTH = 10, 4
ROUTINGS = ("smooth_step", "logistic")


def measure(run: Run) -> Iterator[Row]:
    run = replace(run, budget=replace(run.budget, max_rows=run.budget.routing_max_rows))
    for seed, dataset, routing in run.grid(range(run.budget.seeds), run.budget.routing_datasets, ROUTINGS):
        yield tune_and_test(run, "tel", dataset, seed, routing=routing, trees=TREES, depth=DEPTH)
