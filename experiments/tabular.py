"""The protocol for tables: tune on folds of the training rows, refit on them all, and test once."""

from statistics import mean
from typing import Any

import sklearn
import xgboost
from sklearn.metrics import log_loss
from sklearn.preprocessing import StandardScaler

from . import data
from .data import Rows
from .learners import LEARNERS, Fitted, Task
from .run import Row, Run
from .training import auc
from .tuning import tune, tuning_columns

VERSIONS = {"sklearn": sklearn.__version__, "xgboost": xgboost.__version__}


def tune_and_test(run: Run, model: str, dataset: str, seed: int, **fixed: Any) -> Row:
    """One model's test AUC on one split, with the `fixed` settings taken out of its search."""
    learner, budget = LEARNERS[model], run.budget
    train, test = data.table(dataset, seed, budget.max_rows)

    def fit(settings: Row, rows: Rows, validation: Rows | None = None) -> Fitted:
        scale = StandardScaler().fit(rows.x).transform
        validation = validation and Rows(scale(validation.x), validation.y)
        fitted = learner.fit(Task(Rows(scale(rows.x), rows.y), validation, seed, run.device), **settings)
        return fitted._replace(predict=lambda x: fitted.predict(scale(x)))

    def validate(settings: Row) -> Row:
        aucs, losses, stops = [], [], []
        for rows, validation in data.folds(train, budget.validation_rows):
            fitted = fit(settings, rows, validation)
            probability = fitted.predict(validation.x)
            aucs.append(auc(validation.y, probability))
            losses.append(log_loss(validation.y, probability))
            stops += [fitted.stopped_at_trees] if fitted.stopped_at_trees else []
        chosen = settings | ({"trees": round(mean(stops))} if stops else {})
        return {"score": mean(aucs), "loss": mean(losses), "chosen": chosen}

    cell: Row = {"dataset": dataset, "model": model, "seed": seed, "train_rows": len(train.y)}
    cell["validation_rows"] = sum(len(held.y) for _, held in data.folds(train, budget.validation_rows))
    best = tune(run, learner.space(budget) | fixed, validate, **cell)

    def refit_and_test() -> Row:
        fitted = fit(best["chosen"], train)
        return {"test_auc": auc(test.y, fitted.predict(test.x)), "parameters": fitted.parameters} | VERSIONS

    row = run.once(refit_and_test, **cell, **best["chosen"])
    return row | {"validation_auc": best["score"]} | tuning_columns(run, best)
