"""The models for tables: what is tuned in each, how it is fitted, and how its parameters are counted."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import xgboost
from optuna.distributions import FloatDistribution as Float
from optuna.distributions import IntDistribution as Int
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier
from torch import nn

import tel_triton as tel
from tel_triton.datasets import Examples

from .budgets import Budget
from .training import count_parameters, probabilities, train_epochs
from .tuning import Space

MAX_TEL_TREES = 100


class Fold(NamedTuple):
    training: Examples
    validation: Examples | None  # for early stopping; None in the final fit
    seed: int
    device: torch.device


class Fitted(NamedTuple):
    predict: Callable[[np.ndarray], np.ndarray]
    parameters: int
    stopped_at_trees: int | None = None


def spaces(budget: Budget) -> dict[str, Space]:
    return {
        "tel": {
            "trees": Int(1, MAX_TEL_TREES, log=True),
            "depth": Int(2, 8),
            "routing": "smooth_step",
            "gamma": Float(budget.min_gamma, 1, log=True),
            "learning_rate": Float(budget.min_learning_rate, 0.1, log=True),
            "split_l2": Float(1e-5, 0.1, log=True),
            "batch_size": Int(32, 512, log=True),
            "epochs": Int(max(1, budget.max_epochs // 5), budget.max_epochs),
        },
        "xgboost": {
            "trees": 500,  # at most: early stopping finds the number, at no cost in rounds
            "depth": Int(2, 20, log=True),
            "learning_rate": Float(0.02, 1, log=True),
            "reg_lambda": Float(0.01, 10, log=True),
            "min_child_weight": Float(0.1, 10, log=True),
            "subsample": Float(0.6, 1),
            "colsample_bynode": Float(0.3, 1),
        },
        "logistic_regression": {"l2": Float(1e-4, 1e3, log=True)},
        "cart": {"depth": Int(2, 20), "min_samples_leaf": Int(1, 50, log=True)},
    }


def fit_tel(
    fold: Fold, *, trees: int, depth: int, routing: str, gamma: float, **recipe: Any
) -> Fitted:
    features = fold.training.x.shape[1]
    layer = tel.TreeEnsemble(
        features, fold.training.classes, trees, depth, gamma=gamma, routing=routing
    )
    model = nn.Sequential(nn.BatchNorm1d(features), layer).to(fold.device)
    train_epochs(model, fold.training, **recipe)
    parameters = count_parameters(model)
    if (
        "split_l1" in recipe
    ):  # the normalisation can be folded into the weights that remain, and the biases
        parameters = sum(int(parameter.count_nonzero()) for parameter in layer.parameters())
    return Fitted(partial(probabilities, model), parameters)


def fit_xgboost(
    fold: Fold, *, trees: int, depth: int, stops_early: bool = True, **settings: float
) -> Fitted:
    validation = fold.validation if stops_early else None
    model = xgboost.XGBClassifier(
        n_estimators=trees,
        max_depth=depth,
        early_stopping_rounds=20 if validation else None,
        random_state=fold.seed,
        n_jobs=torch.get_num_threads(),
        **settings,
    )
    model.fit(*fold.training, eval_set=[validation] if validation else None, verbose=False)
    if validation:
        trees = model.best_iteration + 1
    dumps = model.get_booster()[:trees].get_dump()
    leaves = sum(dump.count("leaf=") for dump in dumps)
    splits = leaves - len(dumps)
    return Fitted(
        model.predict_proba, 2 * splits + leaves, trees
    )  # a split is a feature and a threshold


def fit_logistic_regression(fold: Fold, *, l2: float) -> Fitted:
    model = LogisticRegression(C=1 / l2, max_iter=5000).fit(*fold.training)
    return Fitted(model.predict_proba, model.coef_.size + model.intercept_.size)


def fit_cart(fold: Fold, *, depth: int, min_samples_leaf: int) -> Fitted:
    model = DecisionTreeClassifier(
        max_depth=depth, min_samples_leaf=min_samples_leaf, random_state=fold.seed
    )
    leaves = int(model.fit(*fold.training).get_n_leaves())
    return Fitted(model.predict_proba, 2 * (leaves - 1) + leaves * (fold.training.classes - 1))


# Each takes a fold, and the names in its space as keywords.
LEARNERS: dict[str, Callable[..., Fitted]] = {
    "tel": fit_tel,
    "xgboost": fit_xgboost,
    "logistic_regression": fit_logistic_regression,
    "cart": fit_cart,
}
