"""What the experiments on the scikit-learn estimators share."""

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
    """The classifier or the regressor, as the examples need. With no `max_steps`, it keeps its own."""
    estimator = (TELClassifier if examples.has_classes else TELRegressor)(device=device, **settings)
    return estimator.set_params(max_steps=max_steps) if max_steps else estimator


def score(model: Any, examples: Examples) -> Row:
    if is_classifier(model):
        probability = model.predict_proba(examples.x)
        return {"auc": auc(examples.y, probability), "log_loss": log_loss(examples.y, probability)}
    return {"rmse": root_mean_squared_error(examples.y, model.predict(examples.x))}
