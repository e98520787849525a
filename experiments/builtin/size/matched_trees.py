"""How many trees do TEL and XGBoost need, if a tree of either may have as many parameters?

Protocol: for each table and seed, a first search chooses the layer's depth, and XGBoost gets the
depth that matches it in size. Then `tabular.tune_and_test` tunes the other settings at each number
of trees. XGBoost does not stop early.

Columns, with a line for each search but the first: those of `tabular.tune_and_test`. The results
are `test_auc` and `parameters`, against `trees`.
"""

from math import log2

from experiments import data
from experiments.run import Results, Run
from experiments.tabular import model_sizes, tune_and_test
from tel_triton.bench.user_data.table import CLASSES

TARGETS = CLASSES


def measure(run: Run) -> Results:
    """Run a task for each table and seed."""
    for dataset, seeds in run.budget.matched_seeds:
        yield from run.each(task, [dataset], range(seeds))


def task(run: Run, dataset: str, seed: int) -> Results:
    """Choose the two depths, and then tune and test both models at each number of trees."""
    training, _ = data.as_inputs(*data.table(dataset, seed, run.budget.max_rows))
    tel_depth = tune_and_test(run, "tel", dataset, seed)["depth"]
    xgboost_depth = matching_depth(tel_depth, training.x.shape[1], training.classes)
    fixed = {
        "tel": {"depth": tel_depth},
        "xgboost": {"depth": xgboost_depth, "stops_early": False},
    }
    for model, trees in model_sizes(run.budget):
        yield tune_and_test(run, model, dataset, seed, trees=trees, **fixed[model])


def matching_depth(depth: int, features: int, classes: int) -> int:
    """The depth at which a full XGBoost tree is nearest in size to a TEL tree of this shape."""
    leaves = 2**depth
    splits = leaves - 1
    tel_parameters = splits * (features + 1) + leaves * classes
    # A full XGBoost tree of depth d has 3 * 2**d - 2 parameters.
    return round(log2((tel_parameters + 2) / 3))
