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

from ..interpret.reading import class_name
from .base import GUIDING_TARGETS, TELEstimator
from .frames import MOST_CELLS
from .sample import Sample
from .table import merge_spellings

MOST_CLASSES = 2048
NO_LABEL = re.compile(
    r"\?|#?n/a|<na>|nan|#\S+[!?]", re.I
)  # but "none", "unknown" and "-" are often classes


@dataclass(eq=False, repr=False, kw_only=True)
class TELClassifier(ClassifierMixin, TELEstimator):
    """Soft decision trees whose leaves add up to logits. See `TELEstimator` for the other arguments.

    Args:
        class_weight: a dict from label to weight, or "balanced" to give each class the same total weight.
    """

    class_weight: dict[Any, float] | str | None = None

    def decision_function(self, X: Any) -> ndarray:
        """The log-odds of `classes_[1]`, [rows]; with more classes, their logits, [rows, classes]."""
        logits = self._output(X)
        return logits[:, 0] if len(self.classes_) == 2 else logits

    def predict_log_proba(self, X: Any) -> ndarray:
        logits = self._logits(X)
        return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)

    def predict_proba(self, X: Any) -> ndarray:
        return torch.from_numpy(self._logits(X)).softmax(1).numpy()

    def predict(self, X: Any) -> ndarray:
        codes = self._logits(X).argmax(1)
        return self.classes_[codes]

    def _logits(self, X: Any) -> ndarray:
        output = self._output(X)
        return np.hstack([np.zeros_like(output), output]) if len(self.classes_) == 2 else output

    def _learn_targets(self, y: ndarray) -> ndarray:
        y = column_or_1d(y, warn=True)
        if y.dtype == object and (kind := infer_dtype(y)) != "string":
            if kind.startswith("mixed") and kind != "mixed-integer-float":
                raise ValueError(
                    f"y holds labels of several types: {sorted({type(label).__name__ for label in y})}"
                )
            y = (
                np.array(y.tolist()) if kind == "boolean" else y
            )  # as dropping its gaps leaves a column of booleans
        assert_all_finite(y, input_name="y")
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError(
                f"y must hold at least two classes, got one class: {self.classes_.tolist()}"
            )
        if (count := len(self.classes_)) > MOST_CLASSES or count * len(y) > MOST_CELLS:
            raise ValueError(
                f"y holds {count:,} classes in {len(y):,} rows, and the limits are {MOST_CLASSES:,} classes and "
                f"{MOST_CELLS:,} for classes times rows. If y is a quantity, use TELRegressor"
            )
        texts = [label for label in self.classes_.tolist() if isinstance(label, str)]
        words = merge_spellings(Counter(texts))
        for label in texts:
            if NO_LABEL.fullmatch(label):
                raise ValueError(
                    f"y holds the label {label!r}, which marks a gap; drop those rows, or rename it"
                )
            if (
                not label.strip()
                or label not in words
                or (label != label.strip() and label.strip() in texts)
            ):
                raise ValueError(
                    f"y holds the label {label!r}, which is blank, or another but for spaces or case"
                )
        return codes[:, None]

    def _read_targets(self, y: ndarray) -> ndarray:
        y = column_or_1d(y)
        codes = pd.Index(self.classes_).get_indexer(y)
        if codes.min() < 0:
            raise ValueError(
                f"y holds the label {y.tolist()[codes.argmin()]!r}, which fit did not see"
            )
        return codes[:, None]

    def _observed(self, y: ndarray) -> ndarray:
        return y == np.arange(len(self.classes_))

    def _guiding_targets(self, sample: Sample) -> dict[str, ndarray]:
        commonest = (-np.bincount(sample.y[:, 0], sample.weight)).argsort(stable=True)[
            :GUIDING_TARGETS
        ]
        codes = [1] if len(self.classes_) == 2 else commonest
        return {
            f"share of {class_name(self.classes_.tolist()[code])}": sample.y[:, 0] == code
            for code in codes
        }

    def _targets_and_weights(self, rows: Sample, training: Sample) -> tuple[ndarray, ndarray]:
        totals = np.bincount(training.y[:, 0], training.weight, len(self.classes_))
        factors = self._class_factors(totals)
        if np.count_nonzero(factors * totals) < 2:
            raise ValueError("at least two classes must have a weight above zero")
        return self._observed(rows.y), rows.weight * factors[rows.y[:, 0]]

    def _class_factors(self, totals: ndarray) -> ndarray:
        if self.class_weight == "balanced":
            return 1 / np.where(totals > 0, totals, np.inf)
        if not isinstance(self.class_weight, dict | None):
            raise ValueError(
                f"class_weight must be a dict, 'balanced' or None, got {self.class_weight!r}"
            )
        # Not by compute_class_weight, which takes the label "1" for the number 1.
        given, labels = self.class_weight or {}, self.classes_.tolist()
        # A fold may lack a class, so a spare key is a mistake only while some class has none.
        if (spare := [key for key in given if key not in labels]) and set(labels) - set(given):
            raise ValueError(f"class_weight names {spare}, but the classes are {labels}")
        factors = np.array([given.get(label, 1) for label in labels], float)
        if not (np.isfinite(factors) & (factors >= 0)).all():
            raise ValueError(
                f"class_weight must be finite and not negative, got {self.class_weight}"
            )
        return factors
