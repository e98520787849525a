"""What the classifier and the regressor share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from copy import copy
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
import torch
from numpy import ndarray
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_array, check_consistent_length, check_random_state, check_scalar
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from .. import MAX_DEPTH, TreeEnsemble, interpret, tree_ensemble
from ..interpret.census import CHUNK_ELEMENTS, take_census
from ..interpret.reading import Case, Reading, unit_weights
from ..interpret.structure import weights
from .encoding import choose_terms, encode
from .sample import FEWEST_ROWS, Sample, hold_out, merge_rows, row_counts
from .start import greedy_trees, random_trees
from .table import UNKNOWN, are_positions, as_frame, column_names, find_columns, to_matrix
from .training import Objective, Recipe, train

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_GROUPS, GROUP_TREES = 5, 8
MOST_WEIGHTS = 2**28  # with their gradients, Adam's moments and two averages, 6 GiB
LIMITS = {
    "num_trees": (Integral, 1, None),
    "depth": (Integral, 1, MAX_DEPTH),
    "sparsity": (Real, 0, None),
    "hardness": (Real, 0, 1),
    "learning_rate": (Real, 1e-12, None),
    "batch_size": (Integral, 1, None),
    "max_steps": (Integral, 1, None),
    "validation_fraction": (Real, 0, 0.5),
    "patience": (Integral, 1, None),
}
CHOICES = {"init": ("auto", "random", "greedy"), "encoding": ("auto", "linear", "piecewise")}


class TELEstimator(BaseEstimator, ABC):
    """Soft decision trees on a table of numbers, categories and gaps.

    Args:
        num_trees, depth: the layer's size. One tree of depth 2 or 3 is a model to be read whole.
        init: "random", or "greedy" to refine CART trees. "auto" is greedy for a single tree.
        encoding: "linear" gives the splits each number as it is; "piecewise" adds ramps between its
            quartiles and jumps at sharp thresholds. "auto" is linear for a single tree.
        sparsity: the strength of a penalty on all but each split's largest weight.
        hardness: for a single tree, the share of the loss that each leaf bears alone. At 1 a leaf predicts
            the mean of its rows and splits turn sharp; at 0 only the blend of the leaves means anything.
        learning_rate: Adam's, for the splits. The leaves' follows it.
        batch_size: "auto" is 1/32 of the rows, within 256 to 1,024.
        max_steps: the most steps of gradient descent.
        validation_fraction: the share of rows that stops the training, up to 4,096. 0 trains for `max_steps`.
        patience: how many steps may pass without progress on those rows.
        device: where to train; "auto" is the GPU if there is one. The fitted model is on the CPU.
        random_state: a seed or a RandomState; None takes a new seed. No global generator is used.
        verbose: whether to show a progress bar.

    Attributes:
        layer_: the `TreeEnsemble`, from `encode(X)` to logits or to the target in its own units.
        feature_importances_: each column's share of the mean absolute contribution to the output.
        n_iter_, best_step_: the steps taken, and the step whose weights were kept.
        validation_loss_: the objective on the validation rows, by step.
    """

    def __init__(
        self,
        num_trees: int = 40,
        depth: int = 4,
        *,
        init: str = "auto",
        encoding: str = "auto",
        sparsity: float = 0.0,
        hardness: float = 0.5,
        learning_rate: float = 0.005,
        batch_size: int | str = "auto",
        max_steps: int = 3000,
        validation_fraction: float = 0.2,
        patience: int = 200,
        device: str | torch.device = "auto",
        random_state: int | np.random.RandomState | None = 0,
        verbose: bool = False,
    ) -> None:
        self.num_trees, self.depth, self.init, self.encoding = num_trees, depth, init, encoding
        self.sparsity, self.hardness, self.learning_rate = sparsity, hardness, learning_rate
        self.batch_size, self.max_steps, self.patience = batch_size, max_steps, patience
        self.validation_fraction, self.device = validation_fraction, device
        self.random_state, self.verbose = random_state, verbose

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to an array or a frame. A whole-number weight acts exactly as that many copies of its row."""
        self.__dict__.pop("layer_", None)  # if this fit fails, the last one's trees must not meet its columns
        self._check_parameters()
        device, frame = _find_device(self.device), as_frame(X, self)
        validate_data(self, X, y, skip_check_array=True)
        y = self._learn_targets(_without_gaps(y))
        check_consistent_length(frame, y)
        weight = _check_weight(sample_weight, len(y))
        self._columns = find_columns(frame, row_counts(weight))
        sample = merge_rows(to_matrix(frame, self._columns), y, weight)
        # Training must not depend on the mode that the caller's own PyTorch code has left on.
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
            self._fit_sample(sample, device)
        return self

    def encode(self, X: Any) -> Tensor:
        """The inputs of `layer_`: [rows, terms], in float64."""
        return encode(self._matrix(X), self._terms, torch.float64)

    def prune(self, X: Any, y: Any = None, *, min_rows: float = 5, alpha: float = 0.05) -> Self:
        """A copy without the branches that these held-out rows do not support. See `interpret.prune`."""
        return interpret.prune(self, X, y, min_rows=min_rows, alpha=alpha)

    def export_text(self, X: Any = None, y: Any = None, **options: Any) -> str:
        """The rules, in the columns' names and units. See `interpret.export_text`."""
        return interpret.export_text(self, X, y, **options)

    def plot_tree(self, X: Any = None, y: Any = None, **options: Any) -> "Axes":
        """One tree as a picture. See `interpret.plot_tree`."""
        return interpret.plot_tree(self, X, y, **options)

    def explain(self, row: Any, **options: Any) -> interpret.Explanation:
        """Why a row (Series, dict, array or one-row table) gets its prediction. See `interpret.explain`."""
        return interpret.explain(self, row, **options)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "layer_")

    @abstractmethod
    def _learn_targets(self, y: ndarray) -> ndarray:
        """Check y and note what it is made of. Returns it as numbers: [rows, columns]."""

    @abstractmethod
    def _read_targets(self, y: ndarray) -> ndarray:
        """The same for a fitted estimator, which has nothing to note."""

    @abstractmethod
    def _observed(self, y: ndarray) -> ndarray:
        """What a leaf reports the mean of."""

    @abstractmethod
    def _targets_and_weights(self, sample: Sample) -> tuple[ndarray, ndarray]:
        """The targets and the rows' weights that training sees."""

    def _restore_units(self, layer: TreeEnsemble, sample: Sample) -> None:
        """Undo in the leaves what `_targets_and_weights` did to the targets."""

    def _check_parameters(self) -> None:
        for name, (kind, low, high) in LIMITS.items():
            value = getattr(self, name)
            if name != "batch_size" or value != "auto":
                check_scalar(value, name, kind, min_val=low, max_val=high)
                if not np.isfinite(value):
                    raise ValueError(f"{name} must be finite, got {value}")
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {choices}, got {getattr(self, name)!r}")

    def _fit_sample(self, sample: Sample, device: torch.device) -> None:
        rng, is_single, has_classes = (_generator(self.random_state), self.num_trees == 1, hasattr(self, "classes_"))
        targets, weight = self._targets_and_weights(sample)
        piecewise = not is_single if self.encoding == "auto" else self.encoding == "piecewise"
        self._terms = choose_terms(sample, self._columns, targets, piecewise)
        if (count := self.num_trees * 2**self.depth * (len(self._terms) + targets.shape[1])) > MOST_WEIGHTS:
            raise ValueError(
                f"num_trees={self.num_trees} and depth={self.depth} need {count:,} weights on this table, "
                f"and the limit is {MOST_WEIGHTS:,}; lower depth"
            )
        groups = int(np.clip(self.num_trees // GROUP_TREES, 1, MOST_GROUPS))
        strata = sample.y[:, 0].astype(int) if has_classes else np.zeros(len(weight), int)
        objective = Objective(
            encode(sample.matrix, self._terms, torch.float32),
            torch.from_numpy(targets).float(),
            torch.from_numpy(weight / weight.sum()),
            torch.from_numpy(hold_out(sample, strata, groups, self.validation_fraction, rng)),
            has_classes,
            int(sample.copies.sum()),
        )
        is_greedy = is_single if self.init == "auto" else self.init == "greedy"
        layer = (greedy_trees if is_greedy else random_trees)(objective, self.num_trees, self.depth, rng)
        history = train(layer, objective, self._recipe(sample), device, rng)
        self.n_iter_, self.best_step_, self.validation_loss_ = history
        self._restore_units(layer.double(), sample)
        observed, support = torch.from_numpy(self._observed(sample.y)), torch.from_numpy(sample.weight)
        self.layer_, self._census = layer, take_census(layer, objective.inputs, observed, support)
        self.feature_importances_ = self._reading().importances(objective.inputs, support)

    def _recipe(self, sample: Sample) -> Recipe:
        rows, steps = len(sample.y), self.max_steps
        batch_size = min(max(rows // 32, 256), 1024) if self.batch_size == "auto" else int(self.batch_size)
        if self.validation_fraction and sample.copies.sum() < FEWEST_ROWS:
            steps = min(steps, self.patience)  # there are too few rows to show any progress
        batch_size = min(batch_size, max(rows, 256))  # a larger one would only repeat the rows
        penalties = float(self.sparsity), float(self.hardness) if self.num_trees == 1 else 0.0
        return Recipe(float(self.learning_rate), batch_size, steps, self.patience, *penalties, self.verbose)

    def _with_trees(self, reading: Reading, inputs: Tensor) -> Self:
        other = copy(self)
        assert reading.census is not None
        other.layer_, other._census = reading.layer, reading.census
        other.feature_importances_ = reading.importances(inputs, unit_weights(inputs))
        return other

    def _reading(self) -> Reading:
        check_is_fitted(self)
        classes = getattr(self, "classes_", np.empty(0)).tolist()
        return Reading(
            self.layer_,
            [column.name for column in self._columns],
            self._terms,
            classes,
            bool(classes),
            self._census,
            self.encode,
            self._read_row,
            lambda y: torch.from_numpy(self._observed(self._read_targets(_without_gaps(y)))),
        )

    def _read_row(self, row: Any) -> Case:
        has_names, known = hasattr(self, "feature_names_in_"), [column.name for column in self._columns]
        if isinstance(row, (Mapping, pd.Series)) and (has_names or not are_positions(known)):
            row = pd.DataFrame([dict(row)])
            if sorted(names := column_names(row)) == sorted(known):  # names leave no doubt about the order
                row = row.iloc[:, [names.index(name) for name in known]]
        elif isinstance(row, Mapping):
            raise TypeError("row cannot be a dict, because the estimator was fitted without column names")
        elif np.ndim(row) == 1:
            row = pd.DataFrame([row.tolist() if hasattr(row, "tolist") else list(row)])
            if has_names and row.shape[1] == self.n_features_in_:
                row.columns = self.feature_names_in_
        matrix = self._matrix(row)
        if len(matrix) != 1:
            raise ValueError(f"row must be one row, got {len(matrix)}")
        values = [None if pd.isna(value) else value for value in as_frame(row, self).astype(object).iloc[0]]
        unknown = [i for i, column in enumerate(self._columns) if column.categories and matrix[0, i] == UNKNOWN]
        return Case(encode(matrix, self._terms, torch.float64)[0], values, unknown)

    def _matrix(self, X: Any) -> ndarray:
        check_is_fitted(self)
        frame = as_frame(X, self)
        known, names = [column.name for column in self._columns], column_names(frame)
        is_shuffled = sorted(known) == sorted(names)
        # Scikit-learn compares only names that are strings.
        is_unchecked = not (hasattr(self, "feature_names_in_") or are_positions(known) or are_positions(names))
        if (
            known != names
            and len(known) == len(names)
            and (is_shuffled or is_unchecked)
            and isinstance(X, pd.DataFrame)
        ):
            expected, got = next(pair for pair in zip(known, names, strict=True) if pair[0] != pair[1])
            raise ValueError(
                "The feature names should match those that were passed during fit.\n"
                + "Feature names must be in the same order as they were in fit.\n" * is_shuffled
                + f"Got {got!r} in the place of {expected!r}"
            )
        validate_data(self, X, reset=False, skip_check_array=True)
        return to_matrix(frame, self._columns)

    def _output(self, X: Any) -> ndarray:
        matrix, outputs = self._matrix(X), []
        chunk_rows = max(1, CHUNK_ELEMENTS // len(self._terms))
        for start in range(0, len(matrix), chunk_rows):
            inputs = encode(matrix[start : start + chunk_rows], self._terms, torch.float64)
            # "auto" would choose by the batch's size, and the two ways round differently.
            options: dict[str, Any] = {"gamma": self.layer_.gamma, "routing": self.layer_.routing, "backend": "cpu"}
            outputs.append(tree_ensemble(inputs, *weights(self.layer_), **options))
        return torch.cat(outputs).numpy()


def _find_device(device: str | torch.device) -> torch.device:
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if str(device).split(":")[0] not in ("cpu", "cuda"):
        raise ValueError(f"device must be 'auto', 'cpu' or a CUDA device, got {device!r}")
    if torch.device(device).type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"device is {device!r}, but PyTorch finds no GPU")
    return torch.device(device)


def _generator(random_state: int | np.random.RandomState | None) -> np.random.Generator:
    return np.random.default_rng(None if random_state is None else check_random_state(random_state).randint(2**31 - 1))


def _without_gaps(y: Any) -> ndarray:
    # As objects, since NumPy would turn a NaN among strings into the label "nan".
    gaps = pd.isna(np.asarray(y, dtype=object) if isinstance(y, (list, tuple)) else np.asarray(y))
    if np.any(gaps):
        raise ValueError(f"Input y contains NaN: {np.sum(gaps)} of its values are missing")
    return np.asarray(y)


def _check_weight(sample_weight: Any, rows: int) -> ndarray:
    if sample_weight is None:
        return np.ones(rows)
    if isinstance(sample_weight, Real):
        sample_weight = np.full(rows, sample_weight)
    weight = check_array(sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weight.shape != (rows,):
        raise ValueError(f"sample_weight must have shape ({rows},), got {weight.shape}")
    if weight.min() < 0 or not weight.any():
        raise ValueError("sample_weight must have no negative entry, and at least one above zero")
    return weight
