"""The models that are tuned on tables: their search spaces, fitting and parameter counts."""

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
EARLY_STOPPING_ROUNDS = 20
# An axis-aligned split holds a feature and a threshold.
PARAMETERS_PER_SPLIT = 2


class Fold(NamedTuple):
    """What a model is fitted with.

    Attributes:
        training: The rows to fit.
        validation: The rows for early stopping. None in the final fit.
        seed: For a model that does not draw from PyTorch's generator.
        device: Where a PyTorch model runs.
    """

    training: Examples
    validation: Examples | None
    seed: int
    device: torch.device


class Fitted(NamedTuple):
    """A fitted model.

    Attributes:
        predict: From x [rows, features] to probabilities [rows, classes].
        parameters: The model's size.
        stopped_at_trees: The number of trees kept, for a model that can stop early.
    """

    predict: Callable[[np.ndarray], np.ndarray]
    parameters: int
    stopped_at_trees: int | None = None


def spaces(budget: Budget) -> dict[str, Space]:
    """The search space of each of `LEARNERS`, under this budget."""
    min_epochs = max(1, budget.max_epochs // 5)
    return {
        "tel": {
            "trees": Int(1, MAX_TEL_TREES, log=True),
            "depth": Int(2, 8),
            "routing": "smooth_step",
            "gamma": Float(budget.min_gamma, 1, log=True),
            "learning_rate": Float(budget.min_learning_rate, 0.1, log=True),
            "split_l2": Float(1e-5, 0.1, log=True),
            "batch_size": Int(32, 512, log=True),
            "epochs": Int(min_epochs, budget.max_epochs),
        },
        "xgboost": {
            # An upper limit. Early stopping finds the number, which takes no round of the search.
            "trees": 500,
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
    """Fit the layer, after batch normalisation.

    Args:
        fold: The rows and the device.
        trees, depth, routing, gamma: As in `TreeEnsemble`.
        **recipe: The keywords of `train_epochs`.

    Returns:
        The model. Every trained number counts as a parameter, unless the recipe has "split_l1".
        Then only the layer's nonzero numbers count.
    """
    features = fold.training.x.shape[1]
    classes = fold.training.classes
    layer = tel.TreeEnsemble(features, classes, trees, depth, gamma=gamma, routing=routing)
    model = nn.Sequential(nn.BatchNorm1d(features), layer).to(fold.device)
    train_epochs(model, fold.training, **recipe)

    if "split_l1" in recipe:
        # The normalisation is left out, since it can be folded into the weights and biases.
        parameters = sum(int(parameter.count_nonzero()) for parameter in layer.parameters())
    else:
        parameters = count_parameters(model)
    return Fitted(partial(probabilities, model), parameters)


def fit_xgboost(
    fold: Fold, *, trees: int, depth: int, stops_early: bool = True, **settings: float
) -> Fitted:
    """Fit XGBoost.

    Args:
        fold: The rows and the seed.
        trees: The most rounds of boosting.
        depth: The most levels of a tree.
        stops_early: Whether to stop on the fold's validation rows, if it has any.
        **settings: Further keywords of `XGBClassifier`.

    Returns:
        The model. A split counts as two parameters, and a leaf as one.
    """
    validation = fold.validation if stops_early else None
    model = xgboost.XGBClassifier(
        n_estimators=trees,
        max_depth=depth,
        early_stopping_rounds=EARLY_STOPPING_ROUNDS if validation else None,
        random_state=fold.seed,
        n_jobs=torch.get_num_threads(),
        **settings,
    )
    model.fit(*fold.training, eval_set=[validation] if validation else None, verbose=False)

    kept_trees = model.best_iteration + 1 if validation else trees
    tree_texts = model.get_booster()[:kept_trees].get_dump()
    leaves = sum(text.count("leaf=") for text in tree_texts)
    # Each binary tree has one split fewer than it has leaves.
    splits = leaves - len(tree_texts)
    return Fitted(model.predict_proba, PARAMETERS_PER_SPLIT * splits + leaves, kept_trees)


def fit_logistic_regression(fold: Fold, *, l2: float) -> Fitted:
    """Fit logistic regression with the penalty `l2`. Its weights and intercepts are counted."""
    model = LogisticRegression(C=1 / l2, max_iter=5000)
    model.fit(*fold.training)
    return Fitted(model.predict_proba, model.coef_.size + model.intercept_.size)


def fit_cart(fold: Fold, *, depth: int, min_samples_leaf: int) -> Fitted:
    """Fit one greedy tree. A split counts as two parameters, and a leaf as `classes - 1`."""
    model = DecisionTreeClassifier(
        max_depth=depth, min_samples_leaf=min_samples_leaf, random_state=fold.seed
    )
    model.fit(*fold.training)
    leaves = int(model.get_n_leaves())
    splits = leaves - 1
    parameters = PARAMETERS_PER_SPLIT * splits + leaves * (fold.training.classes - 1)
    return Fitted(model.predict_proba, parameters)


# Each takes a fold, and the names in its search space as keywords.
LEARNERS: dict[str, Callable[..., Fitted]] = {
    "tel": fit_tel,
    "xgboost": fit_xgboost,
    "logistic_regression": fit_logistic_regression,
    "cart": fit_cart,
}
