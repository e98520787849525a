"""Is it better to route missing values than to fill in the column's mean?

Protocol: for each two-class table, mechanism and seed, erase cells from both the training and the
test rows. Fit the estimator on them as they are, and after `SimpleImputer`. Do both with the
default number of trees and with one tree. XGBoost is the reference.

Columns, with a line for each table, mechanism, seed and model:
    mechanism: How cells are chosen for erasing. See `erase_cells`.
    model: "routed" or "filled", either with ", one tree", or "xgboost".
    auc, log_loss: On the test rows.
"""

from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from xgboost import XGBClassifier

from experiments import data
from experiments.estimators import score, tel_estimator
from experiments.run import Results, Run
from tel_triton.bench.user_data.table import TWO_CLASSES
from tel_triton.datasets import Examples

TARGETS = (TWO_CLASSES,)

TWO_CLASS_DATASETS = ("breast_cancer_wisconsin", "churn", "crx", "flare", "heart_c", "spambase")
MECHANISMS = ("random", "value", "outcome")


def measure(run: Run) -> Results:
    """Run a trial for each table, mechanism and seed."""
    budget = run.budget
    datasets = [name for name in (*TWO_CLASS_DATASETS, budget.own_table) if name in budget.datasets]
    return run.sweep(
        trial,
        dataset=datasets,
        mechanism=MECHANISMS,
        seed=range(budget.variant_seeds),
        max_steps=budget.max_steps,
    )


def trial(
    device: torch.device, dataset: str, mechanism: str, seed: int, max_steps: int | None
) -> Results:
    """Fit and score every model on one table with cells erased."""
    training, test = map(_with_codes, data.table(dataset, seed))
    median = np.nanmedian(training.x, axis=0)
    training = erase_cells(training, median, mechanism, seed)
    test = erase_cells(test, median, mechanism, seed)

    def estimator(**settings: int) -> Any:
        return tel_estimator(training, device, max_steps, **settings)

    models = {
        "routed": estimator(),
        "filled": make_pipeline(SimpleImputer(), estimator()),
        "routed, one tree": estimator(num_trees=1),
        "filled, one tree": make_pipeline(SimpleImputer(), estimator(num_trees=1)),
        "xgboost": XGBClassifier(),
    }
    for name, model in models.items():
        model.fit(*training)
        yield {"model": name} | score(model, test)


def _with_codes(examples: Examples) -> Examples:
    """Replace a user's labels by their places in the alphabet, as PMLB's have been."""
    if not isinstance(examples.x, pd.DataFrame):
        return examples
    x = examples.x.copy()
    for name, labels in examples.x.select_dtypes("category").items():
        x[name] = labels.cat.codes.where(labels.notna())
    return Examples(x.to_numpy(float), examples.y)


def erase_cells(examples: Examples, median: np.ndarray, mechanism: str, seed: int) -> Examples:
    """Copy the examples, with NaN in some cells of x.

    Args:
        examples: x is [rows, columns], and y holds two classes.
        median: Each column's, [columns].
        mechanism: "random" erases all cells alike, "value" mostly those above the median, and
            "outcome" more of one class than of the other.
        seed: With the number of rows, it seeds the choice of cells.
    """
    x, y = examples
    chances = {
        "random": np.array(0.3),
        "value": np.where(x > median, 0.6, 0.1),
        "outcome": np.where(y == 1, 0.4, 0.2)[:, None],
    }
    rng = np.random.default_rng([seed, len(x)])
    is_erased = rng.random(x.shape) < chances[mechanism]
    return Examples(np.where(is_erased, np.nan, x), y)
