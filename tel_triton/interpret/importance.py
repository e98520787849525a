"""How much each column moves the predictions."""

from typing import Any

from numpy import ndarray

from .. import TreeEnsemble
from .reading import Readable, read, unit_weights


def feature_importances(model: Readable, x: Any) -> ndarray:
    """Each column's mean absolute contribution, as `explain` gives it, over the rows x.

    They add up to 1, unless the output never changes.
    """
    reading = read(
        model, x if isinstance(model, TreeEnsemble) else None
    )  # an estimator knows its means
    inputs = reading.read_rows(x)
    return reading.importances(inputs, unit_weights(inputs))
