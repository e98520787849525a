"""How accurate are the estimators beside XGBoost, both untuned?

Protocol: fit both on each whole PMLB table, for each seed. The estimators' defaults were chosen on
seeds 100 and 101, which are not among these.

Columns, with a line for each table, seed and model:
    model: "tel" or "xgboost".
    auc, log_loss: On the test rows of a classification table.
    rmse: On the test rows of a regression table.
"""

import torch
from xgboost import XGBClassifier, XGBRegressor

from experiments import data
from experiments.estimators import score, tel_estimator
from experiments.run import Results, Run
from tel_triton.bench.user_data.table import ANY_TARGET

TARGETS = ANY_TARGET


def measure(run: Run) -> Results:
    """Run a trial for each table and seed."""
    budget = run.budget
    datasets = budget.datasets + budget.regression_datasets
    return run.sweep(trial, dataset=datasets, seed=range(budget.seeds), max_steps=budget.max_steps)


def trial(device: torch.device, dataset: str, seed: int, max_steps: int | None) -> Results:
    """Fit and score both models on one division of a table."""
    training, test = data.table(dataset, seed)
    xgboost_class = XGBClassifier if training.has_classes else XGBRegressor
    models = {
        "tel": tel_estimator(training, device, max_steps),
        "xgboost": xgboost_class(enable_categorical=True),
    }
    for name, model in models.items():
        model.fit(*training)
        yield {"model": name} | score(model, test)
