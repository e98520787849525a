"""Making and scoring scikit-learn estimators."""

from typing import Any

import torch
from sklearn.base import is_classifier
from sklearn.metrics import log_loss, root_mean_squared_error

from tel_triton.datasets import Examples
from tel_triton.sklearn import TELClassifier, TELRegressor

from .run import Row
from .training import auc


def tel_estimator(
    examples: Examples, device: torch.device, max_steps: int | None, **settings: Any
) -> Any:
    """Make an unfitted `TELClassifier` or `TELRegressor`.

    Args:
        examples: Their targets decide which of the two it is.
        device: Where it trains.
        max_steps: The budget's limit. None keeps the estimator's default.
        **settings: Further keywords of the estimator.
    """
    estimator_class = TELClassifier if examples.has_classes else TELRegressor
    estimator = estimator_class(device=device, **settings)
    if max_steps:
        estimator.set_params(max_steps=max_steps)
    return estimator


def score(model: Any, examples: Examples) -> Row:
    """A fitted classifier's "auc" and "log_loss" on the examples, or a regressor's "rmse"."""
    x, y = examples
    if is_classifier(model):
        probability = model.predict_proba(x)
        return {"auc": auc(y, probability), "log_loss": log_loss(y, probability)}
    return {"rmse": root_mean_squared_error(y, model.predict(x))}
