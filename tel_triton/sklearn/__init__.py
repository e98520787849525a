"""Scikit-learn estimators on the Tree Ensemble Layer.

`base.py` holds `fit`, which goes through these stages:

    parameters, arguments   check what the user passed
    preprocessing/          turns the table into the layer's inputs, called encoded features
    holdout                 picks the validation rows
    initialization          makes the trees that training starts from
    objective, training     run gradient descent

`prediction.py` then computes the fitted layer's output for new rows, and `storage.py` saves it.
"""

# Importing `table` sets the name under which pickles store a column.
from . import table  # noqa: F401
from .classifier import TELClassifier
from .regressor import TELRegressor

__all__ = ["TELClassifier", "TELRegressor"]
