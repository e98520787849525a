"""What the classifier and the regressor share."""

import warnings
from abc import ABC, abstractmethod
from copy import copy
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, ClassVar, Self

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import torch
from numpy import ndarray
from scipy.sparse import issparse
from sklearn.base import BaseEstimator
from sklearn.utils import (
    Tags,
    check_array,
    check_consistent_length,
    check_random_state,
    check_scalar,
)
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from .. import MAX_DEPTH, TreeEnsemble, interpret
from ..interpret.census import CHUNK_ELEMENTS, take_census
from ..interpret.reading import Case, Reading, unit_weights
from .encoding import Encoding, choose_terms, encode
from .frames import Table, keep_names, positions, read_table, row_as_table, without_gaps
from .prediction import Predictor
from .sample import Sample, hold_out, sort_rows
from .start import greedy_trees, random_trees
from .table import UNKNOWN, find_columns, to_matrix
from .training import Objective, Recipe, train

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_MEMBERS, MEMBER_TREES = 5, 8
FREE_STEPS = 40  # for random splits to turn towards the columns that matter, before `sparsity` acts
GUIDING_TARGETS = 16  # of many classes, only the commonest guide the choice of terms
# Rows in a batch times weights. From here on a CPU's fit takes about as long as compiling the GPU's kernels.
# It is an estimate from the CPU's side, with no measurement on a GPU yet.
GPU_PRODUCTS = 2**29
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


@dataclass(
    eq=False, repr=False
)  # only for `__init__`, whose signature tells scikit-learn the parameters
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
        device: where to train; "auto" takes a GPU only for a large model or table. The fitted model is on the CPU.
        random_state: a seed or a RandomState; None takes a new seed. No global generator is used.
        verbose: whether to show a progress bar. "auto" shows one on a terminal, once a fit has taken two seconds.

    Attributes:
        layer_: the `TreeEnsemble`, from `encode(X)` to logits or to the target in its own units.
        feature_importances_: each column's share of the mean absolute contribution to the output.
        n_iter_, best_step_: the steps taken, and the step whose weights were kept.
        validation_loss_: the objective on the validation rows, by step.
    """

    # With metadata routing on, pipelines and searches pass these along without being asked.
    __metadata_request__fit: ClassVar = {"groups": True, "X_val": True, "y_val": True}

    num_trees: int = 40
    depth: int = 4
    _: KW_ONLY
    init: str = "auto"
    encoding: str = "auto"
    sparsity: float = 0.0
    hardness: float = 0.5
    learning_rate: float = 0.005
    batch_size: int | str = "auto"
    max_steps: int = 3000
    validation_fraction: float = 0.2
    patience: int = 200
    device: str | torch.device = "auto"
    random_state: int | np.random.RandomState | None = 0
    verbose: bool | str = "auto"

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        X_val: Any = None,
        y_val: Any = None,
    ) -> Self:
        """Fit to an array, a sparse matrix or a frame.

        Args:
            sample_weight: how much each row matters. Only the ratios count.
            groups: each row's subject, site or the like. A group is never divided between fitting and validation.
            X_val, y_val: the rows that stop the training, in place of a share of X.
        """
        self.__dict__.pop(
            "layer_", None
        )  # if this fit fails, the last one's trees must not meet its columns
        self._check_parameters()
        if (X_val is None) != (y_val is None):
            raise ValueError("X_val and y_val must be given together")
        table = read_table(X := keep_names(X))
        validate_data(self, X, y, skip_check_array=True)
        self._target_names = _target_names(y)
        y = self._learn_targets(without_gaps("y", y))
        check_consistent_length(table.columns[0], y)
        weight = _check_weight(sample_weight, len(y))
        self._columns = find_columns(table, weight > 0)
        sample = sort_rows(
            to_matrix(table, self._columns), y, weight, _check_groups(groups, weight)
        )
        validation = None if X_val is None else self._read_validation(X_val, y_val, sample)
        # Training must not depend on the mode that the caller's own PyTorch code has left on.
        with torch.inference_mode(False), torch.enable_grad():
            self._fit_sample(sample, validation)
        return self

    def encode(self, X: Any) -> Tensor:
        """The inputs of `layer_`: [rows, terms], in float64."""
        check_is_fitted(self)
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

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickles of version 0.1.0 hold no predictor."""
        super().__setstate__(
            state | ({"_predictor": Predictor(state["_terms"])} if "_terms" in state else {})
        )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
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
    def _guiding_targets(self, sample: Sample) -> dict[str, ndarray]:
        """Those of `_observed` that guide the choice of terms, by what a rule calls their means."""

    @abstractmethod
    def _targets_and_weights(self, rows: Sample, training: Sample) -> tuple[ndarray, ndarray]:
        """These rows' targets and weights as training sees them, on the scale that the training rows set."""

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
        if self.verbose != "auto" and not isinstance(self.verbose, (Integral, np.bool_)):
            raise ValueError(f"verbose must be 'auto', True or False, got {self.verbose!r}")
        if (kind_of_device := str(self.device).split(":")[0]) not in ("auto", "cpu", "cuda"):
            raise ValueError(f"device must be 'auto', 'cpu' or a CUDA device, got {self.device!r}")
        if kind_of_device == "cuda" and not torch.cuda.is_available():
            raise ValueError(f"device is {self.device!r}, but PyTorch finds no GPU")

    def _targets(self, name: str, y: Any) -> ndarray:
        known, names = getattr(self, "_target_names", None), _target_names(y)
        if known and names and names != known:
            raise ValueError(
                f"{name} must have the columns that y had in fit, {known}, got {names}"
            )
        return self._read_targets(without_gaps(name, y))

    def _read_validation(self, X_val: Any, y_val: Any, training: Sample) -> Sample:
        matrix, y = self._matrix(X_val), self._targets("y_val", y_val)
        if len(y) != len(matrix):
            raise ValueError(
                f"y_val must have one entry for each of the {len(matrix)} rows of X_val, got {len(y)}"
            )
        is_outside = (matrix < np.fmin.reduce(training.matrix)) | (
            matrix > np.fmax.reduce(training.matrix)
        )
        if is_outside.mean() > 0.5:
            warnings.warn(
                "most values of X_val lie outside the range of X. In a Pipeline, pass transform_input=['X_val'], "
                "or the steps before this one will not transform it",
                stacklevel=3,
            )
        return Sample(matrix, y, np.full(len(y), training.weight.mean()), np.arange(len(y)))

    def _fit_sample(self, sample: Sample, validation: Sample | None) -> None:
        rng, is_single = _generator(self.random_state), self.num_trees == 1
        piecewise = not is_single if self.encoding == "auto" else self.encoding == "piecewise"
        outputs = self._targets_and_weights(sample, sample)[0].shape[1]
        encoding = choose_terms(
            sample, self._columns, self._guiding_targets(sample), piecewise, rng
        )
        self._terms = encoding.terms
        if (count := self.num_trees * 2**self.depth * (len(self._terms) + outputs)) > MOST_WEIGHTS:
            raise ValueError(
                f"num_trees={self.num_trees} and depth={self.depth} need {count:,} weights on this table, "
                f"and the limit is {MOST_WEIGHTS:,}; lower depth"
            )
        self._predictor = Predictor(self._terms)
        objective = self._objective(sample, validation, encoding, rng)
        is_greedy = is_single if self.init == "auto" else self.init == "greedy"
        recipe = self._recipe(len(sample.y), bool(objective.held.any()), is_greedy)
        device = _find_device(self.device, count * recipe.batch_size)
        with torch.autocast("cpu", enabled=False), torch.autocast(device.type, enabled=False):
            layer = (greedy_trees if is_greedy else random_trees)(
                objective, self.num_trees, self.depth, rng
            )
            self.n_iter_, self.best_step_, self.validation_loss_ = train(
                layer, objective, recipe, device, rng
            )
        self._restore_units(layer.double(), sample)
        inputs, support = objective.inputs[: len(sample.y)], torch.from_numpy(sample.weight)
        if own := list(
            encoding.unseen
        ):  # the counts and importances describe the model as it predicts
            inputs[:, own] = encode(sample.matrix, [self._terms[i] for i in own], inputs.dtype)
        observed = torch.from_numpy(self._observed(sample.y))
        self.layer_, self._census = layer, take_census(layer, inputs, observed, support)
        self.feature_importances_ = self._reading().importances(inputs, support)

    def _objective(
        self,
        sample: Sample,
        validation: Sample | None,
        encoding: Encoding,
        rng: np.random.Generator,
    ) -> Objective:
        members, has_classes = (
            int(np.clip(self.num_trees // MEMBER_TREES, 1, MOST_MEMBERS)),
            hasattr(self, "classes_"),
        )
        if validation is None:
            strata = sample.y[:, 0].astype(int) if has_classes else np.zeros(len(sample.y), int)
            rows, held = sample, hold_out(sample, strata, members, self.validation_fraction, rng)
        else:
            rows = Sample(*map(np.concatenate, zip(sample, validation, strict=True)))
            held = np.repeat(np.arange(len(rows.y))[:, None] >= len(sample.y), members, axis=1)
        targets, weight = map(torch.from_numpy, self._targets_and_weights(rows, sample))
        inputs = encode(rows.matrix, self._terms, torch.float32)
        for term, values in encoding.unseen.items():
            inputs[: len(values), term] = torch.from_numpy(values)
        emphasis = torch.from_numpy(encoding.emphasis).float()
        column = torch.tensor([term.column for term in self._terms], device="cpu")
        return Objective(
            inputs, targets.float(), weight, torch.from_numpy(held), has_classes, column, emphasis
        )

    def _recipe(self, rows: int, has_validation: bool, is_greedy: bool) -> Recipe:
        batch_size = (
            min(max(rows // 32, 256), 1024) if self.batch_size == "auto" else int(self.batch_size)
        )
        batch_size = min(batch_size, max(rows, 256))  # a larger one would only repeat the rows
        is_too_small = self.validation_fraction and not has_validation
        steps = min(self.max_steps, self.patience) if is_too_small else self.max_steps
        # The penalty spares a split's largest weight, and at a random start that is on any column at all.
        free_steps = 0 if is_greedy else min(FREE_STEPS, steps // 4, self.patience // 4)
        penalties = (
            float(self.sparsity),
            free_steps,
            float(self.hardness) if self.num_trees == 1 else 0.0,
        )
        return Recipe(
            float(self.learning_rate), batch_size, steps, self.patience, *penalties, self.verbose
        )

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
            self._names(),
            self._terms,
            classes,
            bool(classes),
            self._census,
            self.encode,
            self._read_row,
            lambda y: torch.from_numpy(self._observed(self._targets("y", y))).double(),
        )

    def _names(self) -> list[str]:
        names = getattr(self, "feature_names_in_", None)
        return [column.name for column in self._columns] if names is None else names.tolist()

    def _read_row(self, row: Any) -> Case:
        X = row_as_table(row, self._names(), getattr(self, "feature_names_in_", None))
        table = self._table(X)
        matrix = to_matrix(table, self._columns)
        if len(matrix) != 1:
            raise ValueError(f"row must be one row, got {len(matrix)}")
        cells = matrix[0]
        values = [
            None if gap else given.tolist()[0]
            for gap, given in zip(np.isnan(cells), table.columns, strict=True)
        ]
        unknown = [
            i for i, column in enumerate(self._columns) if column.categories and cells[i] == UNKNOWN
        ]
        return Case(encode(matrix, self._terms, torch.float64)[0], values, unknown)

    def _table(self, X: Any) -> Table:
        table, known = read_table(X := keep_names(X)), self._names()
        has_names, names = hasattr(self, "feature_names_in_"), table.names
        if names == (known if has_names else None) and len(table.columns) == len(known):
            return table
        if names and names != known and len(names) == len(known):
            is_shuffled = sorted(known) == sorted(names)
            # Scikit-learn compares only names that are strings.
            if is_shuffled or not (has_names or positions(len(known)) in (known, names)):
                expected, got = next(
                    pair for pair in zip(known, names, strict=True) if pair[0] != pair[1]
                )
                raise ValueError(
                    "The feature names should match those that were passed during fit.\n"
                    + "Feature names must be in the same order as they were in fit.\n" * is_shuffled
                    + f"Got {got!r} in the place of {expected!r}"
                )
        validate_data(self, X, reset=False, skip_check_array=True)
        return table

    def _matrix(self, X: Any) -> ndarray:
        return to_matrix(self._table(X), self._columns)

    def _output(self, X: Any) -> ndarray:
        check_is_fitted(self)
        if (
            issparse(X)
            and X.ndim == 2
            and X.shape[0] > (most := max(1, CHUNK_ELEMENTS // X.shape[1]))
        ):
            X = X.tocsr()
            return np.concatenate(
                [self._output(X[start : start + most]) for start in range(0, X.shape[0], most)]
            )
        return self._predictor.output(self.layer_, self._matrix(X))


def _find_device(device: str | torch.device, products_a_step: int) -> torch.device:
    if device == "auto":
        return torch.device(
            "cuda" if products_a_step >= GPU_PRODUCTS and torch.cuda.is_available() else "cpu"
        )
    return torch.device(device)


def _generator(random_state: int | np.random.RandomState | None) -> np.random.Generator:
    return np.random.default_rng(
        None if random_state is None else check_random_state(random_state).randint(2**31 - 1)
    )


def _target_names(y: Any) -> list[Any] | None:
    frame = nw.from_native(y, pass_through=True)
    return frame.columns if isinstance(frame, nw.DataFrame) and len(frame.columns) > 1 else None


def _check_groups(groups: Any, weight: ndarray) -> ndarray | None:
    if groups is None:
        return None
    if (groups := without_gaps("groups", groups)).shape not in (weight.shape, (*weight.shape, 1)):
        raise ValueError(f"groups must have shape {weight.shape}, got {groups.shape}")
    if groups.dtype.kind in "OU":  # 7, "7" and "7 " are one subject
        groups = np.char.strip(groups.astype(str))
    codes = pd.factorize(groups.ravel(), sort=True)[0]
    if not np.ptp(codes[weight > 0]):
        raise ValueError("groups must hold at least two groups, so that one can be held out")
    return codes


def _check_weight(sample_weight: Any, rows: int) -> ndarray:
    if sample_weight is None:
        return np.ones(rows)
    if isinstance(sample_weight, Real):
        sample_weight = np.full(rows, sample_weight)
    sample_weight = without_gaps("sample_weight", sample_weight)
    weight = check_array(
        sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight"
    )
    if weight.shape != (rows,):
        raise ValueError(f"sample_weight must have shape ({rows},), got {weight.shape}")
    if weight.min() < 0 or not weight.any():
        raise ValueError("sample_weight must have no negative entry, and at least one above zero")
    return weight
