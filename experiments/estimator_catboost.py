"""The untuned estimators' test loss against untuned CatBoost's and XGBoost's. The defaults were chosen on seed 100."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from catboost import CatBoostClassifier, CatBoostRegressor
from xgboost import XGBClassifier, XGBRegressor

from tel_triton.datasets import Examples

from . import data, synthetic
from .estimators import score, tel_estimator
from .run import Results, Run


def catboost(examples: Examples, max_steps: int | None, **settings: Any) -> Any:
    kind = CatBoostClassifier if examples.has_classes else CatBoostRegressor
    threads = torch.get_num_threads()
    return kind(
        iterations=max_steps, thread_count=threads, verbose=0, allow_writing_files=False, **settings
    )


def trial(
    device: torch.device, source: str, dataset: str, seed: int, rows: int | None, max_steps: int
) -> Results:
    training, test = data.table(dataset, seed, rows) if source == "pmlb" else made_up(dataset, seed)
    categories = list(pd.DataFrame(training.x).select_dtypes("category"))
    models = {
        "tel": tel_estimator(training, device, max_steps),
        "catboost": catboost(training, max_steps, cat_features=categories),
        "xgboost": (XGBClassifier if training.has_classes else XGBRegressor)(
            enable_categorical=True
        ),
    }
    for name, model in models.items():
        scores = score(model.fit(*training), test)
        yield {"model": name, "loss": scores["log_loss" if training.has_classes else "rmse"]}


def made_up(dataset: str, seed: int) -> tuple[Examples, Examples]:
    X, y = synthetic.make(dataset, seed)
    training, test = (
        Examples(X.iloc[rows], part) for rows, part in Examples(np.arange(len(y)), y).divide(seed)
    )
    return training, test


def measure(run: Run) -> Results:
    budget = run.budget
    shared = {"seed": 0, "rows": budget.catboost_rows, "max_steps": budget.max_steps}
    yield from run.sweep(
        trial, source="pmlb", dataset=budget.datasets + budget.regression_datasets, **shared
    )
    yield from run.sweep(trial, source="synthetic", dataset=budget.synthetic_tables, **shared)
