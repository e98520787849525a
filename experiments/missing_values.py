"""Routing gaps against filling in the mean."""

import numpy as np
import torch
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from xgboost import XGBClassifier

from tel_triton.datasets import Examples

from . import data
from .estimators import score, tel_estimator
from .run import Results, Run

TWO_CLASS_DATASETS = "breast_cancer_wisconsin", "churn", "crx", "flare", "heart_c", "spambase"
MECHANISMS = "random", "value", "outcome"


def with_gaps(examples: Examples, median: np.ndarray, mechanism: str, seed: int) -> Examples:
    """Erase cells: at random, mostly the high values, or more often in one class than in the other."""
    x, y = examples
    chances = 0.3, np.where(x > median, 0.6, 0.1), np.where(y == 1, 0.4, 0.2)[:, None]
    is_erased = (
        np.random.default_rng([seed, len(x)]).random(x.shape) < chances[MECHANISMS.index(mechanism)]
    )
    return Examples(np.where(is_erased, np.nan, x), y)


def trial(
    device: torch.device, dataset: str, mechanism: str, seed: int, max_steps: int | None
) -> Results:
    whole = data.table(dataset, seed)
    training, test = (
        with_gaps(part, np.median(whole[0].x, axis=0), mechanism, seed) for part in whole
    )
    models = {}
    for suffix, size in (("", {}), (", one tree", {"num_trees": 1})):
        models[f"routed{suffix}"] = tel_estimator(training, device, max_steps, **size)
        models[f"filled{suffix}"] = make_pipeline(
            SimpleImputer(), tel_estimator(training, device, max_steps, **size)
        )
    for name, model in (models | {"xgboost": XGBClassifier()}).items():
        yield {"model": name} | score(model.fit(*training), test)


def measure(run: Run) -> Results:
    datasets = [dataset for dataset in TWO_CLASS_DATASETS if dataset in run.budget.datasets]
    seeds = range(run.budget.variant_seeds)
    return run.sweep(
        trial, dataset=datasets, mechanism=MECHANISMS, seed=seeds, max_steps=run.budget.max_steps
    )
