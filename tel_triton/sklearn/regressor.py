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
from .base import TELEstimator
from .preprocessing.dataset import Dataset
from .preprocessing.encoding import mean_and_std, standardise
from .preprocessing.features import MAX_GUIDING_TARGETS


class TELRegressor(RegressorMixin, TELEstimator):
    """Soft decision trees whose leaves add up to one target or several, fitted by squared error.

    The table needs no preparation: it may hold numbers, categories, dates and missing values.

    Args:
        num_trees: the number of trees. One tree of depth 2 or 3 is a model to be read whole.
        depth: the depth of each tree.
        init: "random", or "greedy" to refine CART trees. "auto" is greedy for a single tree.
        encoding: "linear" gives the splits each number as it is. "piecewise" adds ramps between its
            quantiles, and jumps at sharp thresholds. "auto" is linear for a single tree.
        sparsity: the strength of an L1 penalty on all but each split's largest weight.
        hardness: for a single tree, the share of the loss that each leaf bears alone. At 1, a leaf
            predicts the mean of its rows and the splits turn sharp. At 0, only the blend of the
            leaves means anything.
        target_leaves: the mean number of leaves that a row should reach in a tree during training.
            At 3, a single tree tends to predict better, and blends more leaves to do so.
        learning_rate: Adam's learning rate for the splits. That of the leaves follows it.
        batch_size: the rows in a step. "auto" is 1/32 of the rows, within 256 to 1,024.
        max_steps: the most steps of gradient descent.
        validation_fraction: the share of the rows that stops the training, up to 4,096 of them.
            With 0, training takes `max_steps`.
        patience: how many steps may pass without progress on the validation rows.
        device: where to train. "auto" takes a GPU only for a large model or table. The fitted
            model is always on the CPU.
        random_state: a seed or a `RandomState`. None takes a new seed. No global generator is used.
        verbose: whether to show a progress bar. "auto" shows one on a terminal, once a fit has
            taken two seconds.

    Attributes:
        layer_: the `TreeEnsemble` that maps `encode(X)` to the targets, in their own units.
        feature_importances_: [columns], each column's share of the mean absolute contribution to
            the output.
        n_features_in_: the number of columns in `fit`.
        feature_names_in_: their names. It is set only if all of them were strings.
        n_iter_: the steps taken.
        best_step_: the step whose weights were kept.
        validation_loss_: a dict from step to the loss on the validation rows, penalties included.

    Example:
        from sklearn.datasets import make_friedman1

        X, y = make_friedman1(500, random_state=0)
        model = TELRegressor().fit(X, y)
        predictions = model.predict(X)
        print(model.explain(X[0]))
    """

    def predict(self, X: Any) -> ndarray:
        """Predicts the targets.

        Args:
            X: [rows, columns], with the columns that `fit` had.

        Returns:
            [rows] or [rows, targets], as y was in `fit`.
        """
        output = self._output(X)
        return output.reshape(len(output), *self._target_shape)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _fit_y(self, y: ndarray) -> ndarray:
        self._target_shape = y.shape[1:]
        return self._encode_y(y)

    def _encode_y(self, y: ndarray) -> ndarray:
        if y.dtype.kind in "OU":
            is_unreadable = pd.isna(pd.to_numeric(y.ravel(), errors="coerce"))
            if is_unreadable.any():
                example = y.ravel().tolist()[is_unreadable.argmax()]
                raise ValueError(f"y must hold numbers, got {example!r}")
        y = check_array(y, ensure_2d=False, dtype=np.float64, copy=True, input_name="y")
        y = y.reshape(len(y), -1)
        num_targets = prod(self._target_shape)
        if y.shape[1] != num_targets:
            raise ValueError(
                f"y must have as many targets as in fit, {num_targets}, got {y.shape[1]}"
            )
        return y

    def _observed_targets(self, y: ndarray) -> ndarray:
        return y

    def _guiding_targets(self, dataset: Dataset) -> dict[str, ndarray]:
        targets = dataset.y.T[:MAX_GUIDING_TARGETS]
        if len(targets) == 1:
            return {"mean y": targets[0]}
        return {f"mean y{index}": target for index, target in enumerate(targets)}

    def _training_targets(self, rows: Dataset, training: Dataset) -> tuple[ndarray, ndarray]:
        mean, std = mean_and_std(training.y, training.weight)
        return standardise(rows.y, mean, std), rows.weight

    def _restore_units(self, layer: TreeEnsemble, training: Dataset) -> None:
        mean, std = mean_and_std(training.y, training.weight)
        leaf_weight = layer.leaf_weight.detach()
        leaf_weight *= torch.from_numpy(std)
        # A row's memberships add up to 1 in each tree, so each tree adds its share of the mean.
        leaf_weight += torch.from_numpy(mean) / layer.num_trees
