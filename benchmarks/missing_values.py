"""Routing gaps against filling in the mean: python -m benchmarks.missing_values"""

from collections.abc import Iterator
from itertools import product

import numpy as np
import xgboost
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline

from tel_triton.sklearn import TELClassifier

from .tables import Result, record, score, split

DATASETS = "breast_cancer_wisconsin", "churn", "crx", "flare", "heart_c", "spambase"  # all of two classes
MECHANISMS = "random", "value", "outcome"
SEEDS = range(2)


def with_gaps(x: np.ndarray, y: np.ndarray, median: np.ndarray, mechanism: str, seed: int) -> np.ndarray:
    """Erase cells: at random, mostly the high values, or more often in one class than in the other."""
    chance = {
        "random": np.full(x.shape, 0.3),
        "value": np.where(x > median, 0.6, 0.1),
        "outcome": np.where(y == 1, 0.4, 0.2)[:, None],
    }[mechanism]
    return np.where(np.random.default_rng([seed, len(x)]).random(x.shape) < chance, np.nan, x)


def measure() -> Iterator[Result]:
    for dataset, mechanism, seed in product(DATASETS, MECHANISMS, SEEDS):
        x, x_test, y, y_test = split(dataset, seed)
        median = np.median(x, axis=0)
        x, x_test = (with_gaps(*part, median, mechanism, seed) for part in ((x, y), (x_test, y_test)))
        models = {
            "routed": TELClassifier(),
            "filled": make_pipeline(SimpleImputer(), TELClassifier()),
            "routed, one tree": TELClassifier(num_trees=1),
            "filled, one tree": make_pipeline(SimpleImputer(), TELClassifier(num_trees=1)),
            "xgboost": xgboost.XGBClassifier(),
        }
        for name, model in models.items():
            cell: Result = {"dataset": dataset, "mechanism": mechanism, "seed": seed, "model": name}
            yield cell | score(model.fit(x, y), x_test, y_test)


if __name__ == "__main__":
    table = record("missing_values", measure(), xgboost=xgboost.__version__)
    print(table.pivot_table("auc", "mechanism", "model").round(4))
