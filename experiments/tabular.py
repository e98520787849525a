"""The protocol for tables: tune on folds of the training rows, refit on them all, and test once."""

from statistics import mean
from typing import Any

from sklearn.metrics import log_loss

from tel_triton.datasets import standardise

from . import data
from .learners import LEARNERS, Fold, spaces
from .run import Row, Run
from .training import auc
from .tuning import tune


def tune_and_test(run: Run, model: str, dataset: str, seed: int, **fixed: Any) -> Row:
    """One model's test AUC under one seed, with the `fixed` settings taken out of its search."""
    fit, budget = LEARNERS[model], run.budget
    training, test = data.table(dataset, seed, budget.max_rows)
    folds = [standardise(*fold) for fold in data.folds(training, budget.validation_rows)]

    def validate(settings: Row) -> Row:
        aucs, losses, stops = [], [], []
        for fitting, validation in folds:
            fitted = fit(Fold(fitting, validation, seed, run.device), **settings)
            probability = fitted.predict(validation.x)
            aucs.append(auc(validation.y, probability))
            losses.append(log_loss(validation.y, probability))
            stops += [fitted.stopped_at_trees] if fitted.stopped_at_trees else []
        chosen = settings | ({"trees": round(mean(stops))} if stops else {})
        return {"score": mean(aucs), "loss": mean(losses), "chosen": chosen}

    labels: Row = {"dataset": dataset, "model": model, "seed": seed, "max_rows": budget.max_rows}
    labels |= {
        "train_rows": len(training.y),
        "validation_rows": sum(len(held.y) for _, held in folds),
    }
    best = tune(run, spaces(budget)[model] | fixed, validate, **labels)

    def refit_and_test() -> Row:
        fitting, scored = standardise(training, test)
        fitted = fit(Fold(fitting, None, seed, run.device), **best["chosen"])
        return {
            "test_auc": auc(scored.y, fitted.predict(scored.x)),
            "parameters": fitted.parameters,
        }

    row = run.once(refit_and_test, **labels, **best["chosen"])
    return row | {"validation_auc": best["score"]} | best["cost"]
