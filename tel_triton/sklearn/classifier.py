"""The classifier."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy import ndarray
from pandas.api.types import infer_dtype
from sklearn.base import ClassifierMixin
from sklearn.utils import assert_all_finite, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from ..interpret.view import class_name
from .base import TELEstimator
from .preprocessing.dataset import Dataset
from .preprocessing.features import MAX_GUIDING_TARGETS
from .preprocessing.frames import MAX_CELLS
from .preprocessing.spelling import merge_spellings
from .preprocessing.weights import rescale

MAX_CLASSES = 2048
# Labels that mark a missing value. "none", "unknown" and "-" are left out, as they are often
# real classes.
MISSING_LABEL = re.compile(r"\?|#?n/a|<na>|nan|#\S+[!?]", re.IGNORECASE)


@dataclass(eq=False, repr=False, kw_only=True)
class TELClassifier(ClassifierMixin, TELEstimator):
    """Soft decision trees whose leaves add up to logits.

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
        class_weight: a dict from label to weight, "balanced" to give each class the same total
            weight, or None.

    Attributes:
        classes_: [classes], the labels in sorted order.
        layer_: the `TreeEnsemble` that maps `encode(X)` to logits. For two classes it has one
            output, the log-odds of `classes_[1]`.
        feature_importances_: [columns], each column's share of the mean absolute contribution to
            the output.
        n_features_in_: the number of columns in `fit`.
        feature_names_in_: their names. It is set only if all of them were strings.
        n_iter_: the steps taken.
        best_step_: the step whose weights were kept.
        validation_loss_: a dict from step to the loss on the validation rows, penalties included.

    Example:
        from sklearn.datasets import load_wine

        X, y = load_wine(return_X_y=True, as_frame=True)
        model = TELClassifier(num_trees=1, depth=2, sparsity=0.3).fit(X, y)
        probabilities = model.predict_proba(X)
        print(model.export_text())
    """

    class_weight: dict[Any, float] | str | None = None

    def decision_function(self, X: Any) -> ndarray:
        """Computes the layer's output.

        Args:
            X: [rows, columns], with the columns that `fit` had.

        Returns:
            [rows, classes] logits. For two classes it is [rows], the log-odds of `classes_[1]`.
        """
        logits = self._output(X)
        return logits[:, 0] if len(self.classes_) == 2 else logits

    def predict_log_proba(self, X: Any) -> ndarray:
        """Computes the logarithm of each class's probability.

        Args:
            X: [rows, columns], with the columns that `fit` had.

        Returns:
            [rows, classes], in the order of `classes_`.
        """
        logits = self._logits(X)
        return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)

    def predict_proba(self, X: Any) -> ndarray:
        """Computes each class's probability.

        Args:
            X: [rows, columns], with the columns that `fit` had.

        Returns:
            [rows, classes], in the order of `classes_`.
        """
        return torch.from_numpy(self._logits(X)).softmax(1).numpy()

    def predict(self, X: Any) -> ndarray:
        """Finds each row's likeliest class.

        Args:
            X: [rows, columns], with the columns that `fit` had.

        Returns:
            [rows] labels.
        """
        codes = self._logits(X).argmax(1)
        return self.classes_[codes]

    def _logits(self, X: Any) -> ndarray:
        """[rows, classes], even for two classes."""
        output = self._output(X)
        return np.hstack([np.zeros_like(output), output]) if len(self.classes_) == 2 else output

    def _fit_y(self, y: ndarray) -> ndarray:
        y = column_or_1d(y, warn=True)
        if y.dtype == object:
            y = _check_object_labels(y)
        assert_all_finite(y, input_name="y")
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        labels = self.classes_.tolist()
        _check_number_of_classes(labels, len(y))
        _check_text_labels([label for label in labels if isinstance(label, str)])
        return codes[:, None]

    def _encode_y(self, y: ndarray) -> ndarray:
        y = column_or_1d(y)
        codes = pd.Index(self.classes_).get_indexer(y)
        if codes.min() < 0:
            label = y.tolist()[codes.argmin()]
            raise ValueError(f"y holds the label {label!r}, which fit did not see")
        return codes[:, None]

    def _observed_targets(self, y: ndarray) -> ndarray:
        return y == np.arange(len(self.classes_))

    def _guiding_targets(self, dataset: Dataset) -> dict[str, ndarray]:
        labels = self.classes_.tolist()
        codes = dataset.y[:, 0]
        if len(labels) == 2:
            guiding = [1]
        else:
            commonest_first = (-np.bincount(codes, dataset.weight)).argsort(stable=True)
            guiding = commonest_first[:MAX_GUIDING_TARGETS].tolist()
        return {f"share of {class_name(labels[code])}": codes == code for code in guiding}

    def _training_targets(self, rows: Dataset, training: Dataset) -> tuple[ndarray, ndarray]:
        class_totals = np.bincount(training.y[:, 0], training.weight, len(self.classes_))
        factors = self._class_factors(class_totals)
        if np.count_nonzero(factors * class_totals) < 2:
            raise ValueError("at least two classes must have a weight above zero")
        return self._observed_targets(rows.y), rows.weight * factors[rows.y[:, 0]]

    def _class_factors(self, class_totals: ndarray) -> ndarray:
        """[classes]: what `class_weight` multiplies the rows' weights by.

        Scikit-learn's `compute_class_weight` is not used: it takes the label "1" for the number 1.
        """
        if self.class_weight == "balanced":
            return 1 / np.where(class_totals > 0, class_totals, np.inf)
        if not isinstance(self.class_weight, dict | None):
            raise ValueError(
                f"class_weight must be a dict, 'balanced' or None, got {self.class_weight!r}"
            )
        given = self.class_weight or {}
        labels = self.classes_.tolist()
        # A fold may lack a class, so an unknown key is a mistake only if some class has no key.
        unknown_keys = [key for key in given if key not in labels]
        if unknown_keys and set(labels) - set(given):
            raise ValueError(f"class_weight names {unknown_keys}, but the classes are {labels}")
        factors = np.array([given.get(label, 1) for label in labels], float)
        if not (np.isfinite(factors) & (factors >= 0)).all():
            raise ValueError(
                f"class_weight must be finite and not negative, got {self.class_weight}"
            )
        return rescale(factors)


def _check_object_labels(y: ndarray) -> ndarray:
    """Refuses labels of mixed types, and gives booleans their own dtype."""
    kind = infer_dtype(y)
    if kind.startswith("mixed") and kind != "mixed-integer-float":
        types = sorted({type(label).__name__ for label in y})
        raise ValueError(f"y holds labels of several types: {types}")
    # A column of booleans is left as objects when its missing values are dropped.
    if kind == "boolean":
        return np.array(y.tolist())
    return y


def _check_number_of_classes(labels: list[Any], num_rows: int) -> None:
    if len(labels) < 2:
        raise ValueError(f"y must hold at least two classes, got one class: {labels}")
    if len(labels) > MAX_CLASSES or len(labels) * num_rows > MAX_CELLS:
        raise ValueError(
            f"y holds {len(labels):,} classes in {num_rows:,} rows, and the limits are "
            f"{MAX_CLASSES:,} classes and {MAX_CELLS:,} for classes times rows. "
            "If y is a quantity, use TELRegressor"
        )


def _check_text_labels(labels: list[str]) -> None:
    """Refuses labels that are probably missing values or typing mistakes."""
    distinct_words = merge_spellings(Counter(labels))
    for label in labels:
        if MISSING_LABEL.fullmatch(label):
            raise ValueError(
                f"y holds the label {label!r}, which marks a missing value; "
                "drop those rows, or rename it"
            )
        stripped = label.strip()
        is_respelling = label not in distinct_words or (label != stripped and stripped in labels)
        if not stripped or is_respelling:
            raise ValueError(
                f"y holds the label {label!r}, which is blank, "
                "or differs from another only in spaces or case"
            )
