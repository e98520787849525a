"""Scikit-learn estimators on the Tree Ensemble Layer."""

from .classifier import TELClassifier
from .regressor import TELRegressor

__all__ = ["TELClassifier", "TELRegressor"]
