"""Does smooth-step routing cost accuracy, against logistic routing?

Protocol: `tabular.tune_and_test`, for each seed, table and routing. The trees and the depth are
fixed, and both routings are tuned over the same space.

Columns, with a line for each seed, table and routing: those of `tabular.tune_and_test`. The result
is `test_auc`.
"""

from experiments.run import Results, Run
from experiments.tabular import tune_and_test
from tel_triton.bench.user_data.table import CLASSES

TARGETS = CLASSES

TREES = 10
DEPTH = 4
ROUTINGS = ("smooth_step", "logistic")


def measure(run: Run) -> Results:
    """Run a search for each seed, table and routing."""
    return run.each(task, range(run.budget.seeds), run.budget.datasets, ROUTINGS)


def task(run: Run, seed: int, dataset: str, routing: str) -> Results:
    """Tune and test the layer under one routing."""
    yield tune_and_test(run, "tel", dataset, seed, routing=routing, trees=TREES, depth=DEPTH)
