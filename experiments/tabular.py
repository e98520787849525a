"""The protocol for tables: tune on folds of the training rows, refit on them all, and test once."""

from functools import partial
from statistics import mean
from typing import Any

import torch
from sklearn.metrics import log_loss

from tel_triton.datasets import Examples

from . import data
from .budgets import Budget
from .learners import LEARNERS, MAX_TEL_TREES, Fold, spaces
from .run import Row, Run
from .training import auc
from .tuning import tune


def tune_and_test(run: Run, model: str, dataset: str, seed: int, **fixed: Any) -> Row:
    """Tune one model on one table, and score it on the test rows.

    Args:
        run: Stores each round of the search, and the final fit, as a trial.
        model: A key of `learners.LEARNERS`.
        dataset: As for `data.table`.
        seed: Picks the test rows, the proposals and the initial weights.
        **fixed: Settings that are held at these values, and not tuned.

    Returns:
        A row with "dataset", "model", "seed", the chosen settings, and:

        max_rows, train_rows, validation_rows: the budget's limit, and the rows that were used.
        test_auc, parameters: of the final fit.
        validation_auc: of the best round, averaged over the folds.
        rounds, tuning_cpu_seconds: the cost of the search.
    """
    budget = run.budget
    training, test = data.table(dataset, seed, budget.max_rows)
    folds = [data.as_inputs(*fold) for fold in data.folds(training, budget.validation_rows)]

    labels: Row = {
        "dataset": dataset,
        "model": model,
        "seed": seed,
        "max_rows": budget.max_rows,
        "train_rows": len(training.y),
        "validation_rows": sum(len(validation.y) for _, validation in folds),
    }
    space = spaces(budget)[model] | fixed
    validate = partial(_validate, model, folds, seed, run.device)
    best = tune(run, space, validate, **labels)

    def refit_and_test() -> Row:
        scaled_training, scaled_test = data.as_inputs(training, test)
        fold = Fold(scaled_training, None, seed, run.device)
        fitted = LEARNERS[model](fold, **best["chosen"])
        test_auc = auc(scaled_test.y, fitted.predict(scaled_test.x))
        return {"test_auc": test_auc, "parameters": fitted.parameters}

    row = run.once(refit_and_test, **labels, **best["chosen"])
    return row | {"validation_auc": best["score"]} | best["cost"]


def model_sizes(budget: Budget) -> list[tuple[str, int]]:
    """The pairs of a model and a number of trees at which TEL and XGBoost are compared."""
    layers = [("tel", trees) for trees in budget.compactness_trees if trees <= MAX_TEL_TREES]
    boosters = [("xgboost", trees) for trees in budget.compactness_trees]
    return layers + boosters


def _validate(
    model: str,
    folds: list[tuple[Examples, Examples]],
    seed: int,
    device: torch.device,
    settings: Row,
) -> Row:
    """The mean AUC and log loss over the folds, and the settings that the final fit would take."""
    aucs = []
    losses = []
    kept_trees = []
    for fitting, validation in folds:
        fitted = LEARNERS[model](Fold(fitting, validation, seed, device), **settings)
        probability = fitted.predict(validation.x)
        aucs.append(auc(validation.y, probability))
        losses.append(log_loss(validation.y, probability))
        if fitted.stopped_at_trees:
            kept_trees.append(fitted.stopped_at_trees)

    chosen = dict(settings)
    if kept_trees:
        # The final fit has no validation rows to stop on.
        chosen["trees"] = round(mean(kept_trees))
    return {"score": mean(aucs), "loss": mean(losses), "chosen": chosen}
