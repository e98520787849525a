"""How small can the layer be made, with a few shallow trees and a penalty on split weights?

Protocol: `tabular.tune_and_test` at depth 2. The layer runs at each of `TREES` and `PENALTIES`.
XGBoost runs at each number of trees, and does not stop early.

Columns, with a line for each search: those of `tabular.tune_and_test`, in which:
    split_l1: The penalty, as a multiple of the learning rate.
    parameters: For the layer, only the numbers that are not zero.
"""

from experiments.run import Results, Run
from experiments.tabular import tune_and_test
from tel_triton.bench.user_data.table import CLASSES

TARGETS = CLASSES

DEPTH = 2
TREES = (1, 3)
# Adam's step is at most about the learning rate, so at 1 few weights outgrow the penalty.
PENALTIES = (0.0, 0.3, 0.6, 1.0)


def measure(run: Run) -> Results:
    """Run a task for each table and seed."""
    return run.each(task, run.budget.sparse_datasets, range(run.budget.sparse_seeds))


def task(run: Run, dataset: str, seed: int) -> Results:
    """Tune and test the layer at each size and penalty, and XGBoost at each size."""
    for trees in TREES:
        for penalty in PENALTIES:
            yield tune_and_test(
                run, "tel", dataset, seed, trees=trees, depth=DEPTH, split_l1=penalty, split_l2=0.0
            )
    for trees in run.budget.compactness_trees:
        yield tune_and_test(
            run, "xgboost", dataset, seed, trees=trees, depth=DEPTH, stops_early=False
        )
