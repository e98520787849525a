"""How does the estimators' test loss compare with CatBoost's and XGBoost's, all untuned?

Protocol: fit the three models on one division of each PMLB table and each generated table. It has
seed 0, and the estimators' defaults were chosen on seed 100.

Columns, with a line for each table and model:
    source: "pmlb", "synthetic", or "file" for a user's table.
    rows: The budget's limit on a PMLB table.
    model: "tel", "catboost" or "xgboost".
    loss: On the test rows. It is log loss for classes, and RMSE otherwise.
"""

from typing import Any

import pandas as pd
import torch
from catboost import CatBoostClassifier, CatBoostRegressor
from xgboost import XGBClassifier, XGBRegressor

from experiments import data, synthetic
from experiments.estimators import score, tel_estimator
from experiments.run import Results, Run
from tel_triton.bench.user_data.table import ANY_TARGET
from tel_triton.datasets import Examples

TARGETS = ANY_TARGET


def measure(run: Run) -> Results:
    """Run a trial for each table."""
    budget = run.budget
    shared = {"seed": 0, "rows": budget.catboost_rows, "max_steps": budget.max_steps}
    source = "file" if budget.own_table else "pmlb"
    tables = budget.datasets + budget.regression_datasets
    yield from run.sweep(trial, source=source, dataset=tables, **shared)
    yield from run.sweep(trial, source="synthetic", dataset=budget.synthetic_tables, **shared)


def trial(
    device: torch.device,
    source: str,
    dataset: str,
    seed: int,
    rows: int | None,
    max_steps: int | None,
) -> Results:
    """Fit and score the three models on one table."""
    if source == "synthetic":
        training, test = Examples(*synthetic.make(dataset, seed)).divide(seed)
    else:
        training, test = data.table(dataset, seed, rows)

    categorical_columns = list(pd.DataFrame(training.x).select_dtypes("category"))
    xgboost_class = XGBClassifier if training.has_classes else XGBRegressor
    models = {
        "tel": tel_estimator(training, device, max_steps),
        "catboost": catboost_estimator(training, max_steps, cat_features=categorical_columns),
        "xgboost": xgboost_class(enable_categorical=True),
    }
    loss_name = "log_loss" if training.has_classes else "rmse"
    for name, model in models.items():
        parts = [training, test]
        if name == "catboost" and categorical_columns:
            parts = [_with_blank_labels(part, categorical_columns) for part in parts]
        model.fit(*parts[0])
        yield {"model": name, "loss": score(model, parts[1])[loss_name]}


def catboost_estimator(examples: Examples, max_steps: int | None, **settings: Any) -> Any:
    """Make an unfitted CatBoost model, which has as many threads as PyTorch and writes no files.

    Args:
        examples: Their targets decide between the classifier and the regressor.
        max_steps: The budget's limit on iterations. None keeps CatBoost's default.
        **settings: Further keywords of the model.
    """
    estimator_class = CatBoostClassifier if examples.has_classes else CatBoostRegressor
    return estimator_class(
        iterations=max_steps,
        thread_count=torch.get_num_threads(),
        verbose=0,
        allow_writing_files=False,
        **settings,
    )


def _with_blank_labels(examples: Examples, columns: list[str]) -> Examples:
    """CatBoost refuses NaN among labels."""
    x = examples.x.copy()
    for column in columns:
        if x[column].hasnans:
            x[column] = x[column].cat.add_categories("").fillna("")
    return Examples(x, examples.y)
