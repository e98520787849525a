"""The regressor."""

from math import prod
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy import ndarray
from sklearn.base import RegressorMixin
from sklearn.utils import Tags, check_array

from .. import TreeEnsemble
from ..interpret.structure import weights
from .base import GUIDING_TARGETS, TELEstimator
from .encoding import moments
from .sample import Sample


class TELRegressor(RegressorMixin, TELEstimator):
    """Soft decision trees whose leaves add up to one target or several. See `TELEstimator`."""

    def predict(self, X: Any) -> ndarray:
        output = self._output(X)
        return output.reshape(len(output), *self._target_shape)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _learn_targets(self, y: ndarray) -> ndarray:
        self._target_shape = y.shape[1:]
        return self._read_targets(y)

    def _read_targets(self, y: ndarray) -> ndarray:
        if (
            y.dtype.kind in "OU"
            and (gaps := pd.isna(pd.to_numeric(y.ravel(), errors="coerce"))).any()
        ):
            raise ValueError(f"y must hold numbers, got {y.ravel().tolist()[gaps.argmax()]!r}")
        y = check_array(y, ensure_2d=False, dtype=np.float64, copy=True, input_name="y")
        y, targets = y.reshape(len(y), -1), prod(self._target_shape)
        if y.shape[1] != targets:
            raise ValueError(f"y must have as many targets as in fit, {targets}, got {y.shape[1]}")
        return y

    def _observed(self, y: ndarray) -> ndarray:
        return y

    def _guiding_targets(self, sample: Sample) -> dict[str, ndarray]:
        targets = sample.y.T[:GUIDING_TARGETS]
        return {
            f"mean y{i if len(targets) > 1 else ''}": target for i, target in enumerate(targets)
        }

    def _targets_and_weights(self, rows: Sample, training: Sample) -> tuple[ndarray, ndarray]:
        mean, spread = moments(training.y, training.weight)
        return (rows.y - mean) / np.where(spread > 0, spread, 1), rows.weight

    def _restore_units(self, layer: TreeEnsemble, sample: Sample) -> None:
        mean, spread = map(torch.from_numpy, moments(sample.y, sample.weight))
        weights(layer)[1].mul_(spread).add_(mean / layer.num_trees)
