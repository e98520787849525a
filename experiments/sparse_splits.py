"""How small the layer can be made: a few shallow trees under the penalty on splits, beside shallow XGBoost.

The layer's parameters are those that are not zero.
"""

from .run import Results, Run
from .tabular import tune_and_test

DEPTH = 2
TREES = (1, 3)
PENALTIES = (
    0.0,
    0.3,
    0.6,
    1.0,
)  # Adam's step is at most about the rate, so at 1 few weights outgrow the penalty


def task(run: Run, dataset: str, seed: int) -> Results:
    for trees in TREES:
        for penalty in PENALTIES:
            yield tune_and_test(
                run, "tel", dataset, seed, trees=trees, depth=DEPTH, split_l1=penalty, split_l2=0.0
            )
    for trees in run.budget.compactness_trees:
        yield tune_and_test(
            run, "xgboost", dataset, seed, trees=trees, depth=DEPTH, stops_early=False
        )


def measure(run: Run) -> Results:
    return run.each(task, run.budget.sparse_datasets, range(run.budget.sparse_seeds))
