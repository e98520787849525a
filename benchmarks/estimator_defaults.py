"""The untuned estimators against untuned XGBoost: python -m benchmarks.estimator_defaults"""

from collections.abc import Iterator
from itertools import product
from typing import Any

import xgboost

from tel_triton.datasets import PMLB_CLASSIFICATION, PMLB_REGRESSION
from tel_triton.sklearn import TELClassifier, TELRegressor

from .tables import Result, record, score, split

SEEDS = range(3)


def measure() -> Iterator[Result]:
    for dataset, seed in product(PMLB_CLASSIFICATION + PMLB_REGRESSION, SEEDS):
        x, x_test, y, y_test = split(dataset, seed)
        models: dict[str, Any]
        if dataset in PMLB_CLASSIFICATION:
            models = {"tel": TELClassifier(), "xgboost": xgboost.XGBClassifier()}
        else:
            models = {"tel": TELRegressor(), "xgboost": xgboost.XGBRegressor()}
        for name, model in models.items():
            yield {"dataset": dataset, "seed": seed, "model": name} | score(model.fit(x, y), x_test, y_test)


if __name__ == "__main__":
    table = record("estimator_defaults", measure(), xgboost=xgboost.__version__)
    for metric in ("auc", "log_loss", "rmse"):
        print(table.pivot_table(metric, "dataset", "model", margins=metric != "rmse").round(4))
