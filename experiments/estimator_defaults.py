"""The untuned estimators against untuned XGBoost. The estimators' defaults were chosen on seeds 100 and 101."""

import torch
from xgboost import XGBClassifier, XGBRegressor

from . import data
from .estimators import score, tel_estimator
from .run import Results, Run


def trial(device: torch.device, dataset: str, seed: int, max_steps: int | None) -> Results:
    training, test = data.table(dataset, seed)
    models = {
        "tel": tel_estimator(training, device, max_steps),
        "xgboost": XGBClassifier() if training.has_classes else XGBRegressor(),
    }
    for name, model in models.items():
        yield {"model": name} | score(model.fit(*training), test)


def measure(run: Run) -> Results:
    budget = run.budget
    datasets = budget.datasets + budget.regression_datasets
    return run.sweep(trial, dataset=datasets, seed=range(budget.seeds), max_steps=budget.max_steps)
