"""The base class of the classifier and the regressor: fitting, and the methods that they share.

Saved models hold the private attributes too, so their names are a stored format:

    _columns        how each of the table's columns is read
    _terms          the encoded features, which are the layer's inputs
    _predictor      computes the layer's output from those two
    _census         the statistics that are printed beside the rules
    _target_names   the columns of y, if it was a frame of several targets
"""

from abc import ABC, abstractmethod
from copy import copy
from typing import TYPE_CHECKING, Any, ClassVar, Self, SupportsIndex

import numpy as np
import torch
from numpy import ndarray
from scipy.sparse import issparse
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_consistent_length
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from .. import TreeEnsemble, interpret
from ..interpret.census import rows_per_chunk, take_census
from ..interpret.importance import column_importances
from ..interpret.inputs import Row
from ..interpret.view import ModelView, unit_weights
from . import arguments, storage
from .holdout import hold_out, hold_out_groups
from .initialization import greedy_trees, random_trees
from .objective import Objective, count_members
from .parameters import Parameters
from .prediction import Predictor
from .preprocessing.column_types import infer_columns
from .preprocessing.columns import UNKNOWN, to_matrix
from .preprocessing.dataset import Dataset, canonical_dataset, with_limited_weights
from .preprocessing.encoding import encode
from .preprocessing.features import Encoding, choose_features
from .preprocessing.frames import (
    Table,
    as_complete_array,
    read_table,
    records_to_frame,
    row_as_table,
)
from .training import train

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class TELEstimator(Parameters, BaseEstimator, ABC):
    """Soft decision trees on a table of numbers, categories and missing values.

    `TELClassifier` and `TELRegressor` list the parameters and the fitted attributes. They differ
    in how they treat y, which the abstract methods describe.
    """

    # With metadata routing on, pipelines and searches pass these along without being asked.
    __metadata_request__fit: ClassVar = {"groups": True, "X_val": True, "y_val": True}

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
        """Fits the trees to a table.

        Args:
            X: [rows, columns]: an array, a list of rows or records, a sparse matrix, or a pandas,
                Polars or Arrow table. It may hold text, dates and missing values.
            y: [rows] labels or numbers. A regressor also takes [rows, targets].
            sample_weight: [rows], how much each row matters. Only the ratios count.
            groups: [rows], each row's subject, site or the like. A group is not divided between
                fitting and validation, unless it has over three quarters of the weight.
            X_val, y_val: the rows that stop the training, in place of a share of X.

        Returns:
            The estimator.
        """
        # If this fit fails, the previous fit's trees must not be used with this one's columns.
        self.__dict__.pop("layer_", None)
        self._check_parameters()
        if (X_val is None) != (y_val is None):
            raise ValueError("X_val and y_val must be given together")

        X = records_to_frame(X)
        table = read_table(X)
        validate_data(self, arguments.for_name_check(X), y, skip_check_array=True)
        self._target_names = arguments.target_names(y)
        y = self._fit_y(as_complete_array("y", y))
        check_consistent_length(table.columns[0], y)
        weight = arguments.check_sample_weight(sample_weight, len(y))

        self._columns = infer_columns(table, weight > 0)
        matrix = to_matrix(table, self._columns)
        dataset = canonical_dataset(matrix, y, weight, arguments.check_groups(groups, weight))
        given_weight = dataset.weight
        if np.ptp(weight[weight > 0]):
            dataset = with_limited_weights(dataset)
        validation = None if X_val is None else self._read_validation(X_val, y_val, dataset)

        # Training must not depend on the modes that the caller's own PyTorch code has left on.
        with torch.inference_mode(False), torch.enable_grad():
            self._fit_dataset(dataset, validation, given_weight, has_groups=groups is not None)
        return self

    def encode(self, X: Any) -> Tensor:
        """Computes the inputs of `layer_`.

        Args:
            X: [rows, columns], with the columns that `fit` had.

        Returns:
            [rows, encoded features], in float64.
        """
        check_is_fitted(self)
        return encode(self._read_matrix(X), self._terms, torch.float64)

    def prune(self, X: Any, y: Any = None, *, min_rows: float = 5, alpha: float = 0.05) -> Self:
        """Makes a copy without the branches that held-out rows do not support.

        Args:
            X, y: the held-out rows, and their targets.
            min_rows, alpha: as in `interpret.prune`.

        Returns:
            The smaller estimator.
        """
        return interpret.prune(self, X, y, min_rows=min_rows, alpha=alpha)

    def export_text(self, X: Any = None, y: Any = None, **options: Any) -> str:
        """Writes the rules, in the columns' names and units.

        Args:
            X, y: the rows to count into the leaves. By default, those of `fit` or `prune`.
            **options: as in `interpret.export_text`.

        Returns:
            The text.
        """
        return interpret.export_text(self, X, y, **options)

    def plot_tree(self, X: Any = None, y: Any = None, **options: Any) -> "Axes":
        """Draws one tree.

        Args:
            X, y: the rows to count into the leaves. By default, those of `fit` or `prune`.
            **options: as in `interpret.plot_tree`.

        Returns:
            The axes.
        """
        return interpret.plot_tree(self, X, y, **options)

    def explain(self, row: Any, **options: Any) -> interpret.Explanation:
        """Shows why a row gets its prediction.

        Args:
            row: a Series, dict, named tuple, array, or table of one row.
            **options: as in `interpret.explain`.

        Returns:
            The explanation, which prints as text.
        """
        return interpret.explain(self, row, **options)

    def __getstate__(self) -> dict[str, Any]:
        return storage.to_plain(super().__getstate__())

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        # Pickle and `copy` come here, and skops does not. They can take the layer itself, and so
        # keep whatever the user has attached to it.
        constructor, constructor_arguments, state, *rest = super().__reduce_ex__(protocol)
        objects = {name: vars(self)[name] for name in storage.NAMES if name in vars(self)}
        return constructor, constructor_arguments, state | objects, *rest

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = storage.from_plain(state)
        if "_terms" in state:
            state = state | {"_predictor": Predictor(state["_terms"])}
        super().__setstate__(state)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "layer_")

    # What the classifier and the regressor define.

    @abstractmethod
    def _fit_y(self, y: ndarray) -> ndarray:
        """Checks y, records its classes or shape, and returns it as `_encode_y` does."""

    @abstractmethod
    def _encode_y(self, y: ndarray) -> ndarray:
        """Returns y as numbers, [rows, targets]. Classes become one column of codes."""

    @abstractmethod
    def _observed_targets(self, y: ndarray) -> ndarray:
        """Converts an encoded y to what a leaf reports the mean of: values, or one-hot classes."""

    @abstractmethod
    def _guiding_targets(self, dataset: Dataset) -> dict[str, ndarray]:
        """Returns the targets that guide the choice of features. See `choose_features`."""

    @abstractmethod
    def _training_targets(self, rows: Dataset, training: Dataset) -> tuple[ndarray, ndarray]:
        """Returns these rows' targets and weights for the loss, scaled by the `training` rows."""

    def _restore_units(self, layer: TreeEnsemble, training: Dataset) -> None:
        """Undoes, in the leaves, any scaling that `_training_targets` applied."""

    # The stages of fitting.

    def _read_validation(self, X_val: Any, y_val: Any, training: Dataset) -> Dataset:
        matrix = self._read_matrix(X_val)
        y = self._read_y("y_val", y_val)
        if len(y) != len(matrix):
            raise ValueError(
                f"y_val must have one entry for each of the {len(matrix)} rows of X_val, "
                f"got {len(y)}"
            )
        arguments.warn_if_out_of_range(matrix, training.matrix)
        weight = np.full(len(y), training.weight.mean())
        return Dataset(matrix, y, weight, group=np.arange(len(y)))

    def _fit_dataset(
        self, dataset: Dataset, validation: Dataset | None, given_weight: ndarray, has_groups: bool
    ) -> None:
        rng = self._make_generator()
        targets, _ = self._training_targets(dataset, dataset)
        guiding_targets = self._guiding_targets(dataset)
        encoding = choose_features(
            dataset, self._columns, guiding_targets, self._is_piecewise(), rng
        )
        self._terms = encoding.features
        num_weights = self._count_weights(len(encoding.features), targets.shape[1])
        self._predictor = Predictor(encoding.features)

        is_held_out = self._hold_out(dataset, validation, has_groups, rng)
        objective = self._make_objective(dataset, validation, encoding, is_held_out)
        settings = self._training_settings(len(dataset.y), bool(objective.is_held_out.any()))
        device = self._choose_device(num_weights * settings.batch_size)
        initialize = greedy_trees if self._starts_greedy() else random_trees
        with torch.autocast("cpu", enabled=False), torch.autocast(device.type, enabled=False):
            layer = initialize(objective, self.num_trees, self.depth, rng)
            history = train(layer, objective, settings, device, rng)
        self.n_iter_ = history.steps
        self.best_step_ = history.best_step
        self.validation_loss_ = history.validation_loss

        self._restore_units(layer.double(), dataset)
        inputs = objective.inputs[: len(dataset.y)]
        self._store_layer(layer, dataset, given_weight, encoding, inputs)

    def _hold_out(
        self,
        dataset: Dataset,
        validation: Dataset | None,
        has_groups: bool,
        rng: np.random.Generator,
    ) -> ndarray:
        """[rows, members], true where a member validates on a row."""
        num_members = count_members(self.num_trees)
        num_rows = len(dataset.y)
        if validation is not None:
            # The user's validation rows follow the training rows, and all members hold them out.
            is_held_out = np.zeros((num_rows + len(validation.y), num_members), bool)
            is_held_out[num_rows:] = True
            return is_held_out

        has_classes = hasattr(self, "classes_")
        stratum = dataset.y[:, 0].astype(int) if has_classes else np.zeros(num_rows, int)
        fraction = self.validation_fraction
        if has_groups:
            return hold_out_groups(
                dataset.group, stratum, dataset.weight, num_members, fraction, rng
            )
        return hold_out(dataset.group, stratum, num_members, fraction, rng)

    def _make_objective(
        self,
        dataset: Dataset,
        validation: Dataset | None,
        encoding: Encoding,
        is_held_out: ndarray,
    ) -> Objective:
        num_rows = len(dataset.y)
        rows = dataset
        if validation is not None:
            fields = zip(dataset, validation, strict=True)
            rows = Dataset(*(np.concatenate(pair) for pair in fields))

        targets, weight = self._training_targets(rows, dataset)
        inputs = encode(rows.matrix, encoding.features, torch.float32)
        for index, values in encoding.out_of_fold.items():
            inputs[:num_rows, index] = torch.from_numpy(values)
        feature_column = [feature.column for feature in encoding.features]
        return Objective(
            inputs=inputs,
            targets=torch.from_numpy(targets).float(),
            weight=torch.from_numpy(weight),
            is_held_out=torch.from_numpy(is_held_out),
            has_classes=hasattr(self, "classes_"),
            feature_column=torch.tensor(feature_column, device="cpu"),
            step_scale=torch.from_numpy(encoding.step_scale).float(),
        )

    def _store_layer(
        self,
        layer: TreeEnsemble,
        dataset: Dataset,
        given_weight: ndarray,
        encoding: Encoding,
        inputs: Tensor,
    ) -> None:
        """Keeps the trained layer, with its census and importances. It overwrites `inputs`."""
        # These describe the model as it predicts, which is not with out-of-fold target encodings.
        indices = list(encoding.out_of_fold)
        if indices:
            target_encodings = [encoding.features[index] for index in indices]
            inputs[:, indices] = encode(dataset.matrix, target_encodings, inputs.dtype)
        targets = torch.from_numpy(self._observed_targets(dataset.y))
        # The counts beside the rules add up the user's own weights, however large.
        self._census = take_census(layer, inputs, targets, torch.from_numpy(given_weight))
        self.layer_ = layer
        weight = torch.from_numpy(dataset.weight)
        self.feature_importances_ = column_importances(self._view(), inputs, weight)

    # Reading the user's data as `fit` read it, and predicting.

    def _column_names(self) -> list[str]:
        names = getattr(self, "feature_names_in_", None)
        return [column.name for column in self._columns] if names is None else names.tolist()

    def _read_table(self, X: Any) -> Table:
        X = records_to_frame(X)
        table = read_table(X)
        fitted_names = self._column_names()
        has_text_names = hasattr(self, "feature_names_in_")
        expected_names = fitted_names if has_text_names else None
        # Scikit-learn's check is slow beside one row's prediction, so an exact match skips it.
        if table.names != expected_names or len(table.columns) != len(fitted_names):
            arguments.check_column_names(table.names, fitted_names, has_text_names)
            validate_data(self, arguments.for_name_check(X), reset=False, skip_check_array=True)
        return table

    def _read_matrix(self, X: Any) -> ndarray:
        return to_matrix(self._read_table(X), self._columns)

    def _read_y(self, argument: str, y: Any) -> ndarray:
        # Pickles of version 0.1.0 hold no names.
        fitted_names = getattr(self, "_target_names", None)
        names = arguments.target_names(y)
        if fitted_names and names and names != fitted_names:
            raise ValueError(
                f"{argument} must have the columns that y had in fit, {fitted_names}, got {names}"
            )
        return self._encode_y(as_complete_array(argument, y))

    def _output(self, X: Any) -> ndarray:
        """The layer's output, [rows, outputs]."""
        check_is_fitted(self)
        # A large sparse matrix is made dense one chunk at a time.
        if issparse(X) and X.ndim == 2:
            chunk_rows = rows_per_chunk(X.shape[1])
            if X.shape[0] > chunk_rows:
                X = X.tocsr()
                starts = range(0, X.shape[0], chunk_rows)
                outputs = [self._output(X[start : start + chunk_rows]) for start in starts]
                return np.concatenate(outputs)
        return self._predictor.output(self.layer_, self._read_matrix(X))

    # What `interpret` needs. See `interpret.view.Estimator`.

    def _view(self) -> ModelView:
        check_is_fitted(self)
        classes = getattr(self, "classes_", np.empty(0)).tolist()
        return ModelView(
            layer=self.layer_,
            column_names=self._column_names(),
            features=self._terms,
            classes=classes,
            has_logits=bool(classes),
            census=self._census,
            encode_rows=self.encode,
            read_row=self._read_row,
            read_targets=self._read_observed_targets,
        )

    def _with_trees(self, view: ModelView, inputs: Tensor) -> Self:
        assert view.census is not None
        other = copy(self)
        other.layer_ = view.layer
        other._census = view.census
        other.feature_importances_ = column_importances(view, inputs, unit_weights(inputs))
        return other

    def _read_row(self, row: Any) -> Row:
        X = row_as_table(row, self._column_names(), getattr(self, "feature_names_in_", None))
        table = self._read_table(X)
        matrix = to_matrix(table, self._columns)
        if len(matrix) != 1:
            raise ValueError(f"row must be one row, got {len(matrix)}")

        values = []
        unknown_columns = []
        for index, number in enumerate(matrix[0]):
            values.append(None if np.isnan(number) else table.columns[index].tolist()[0])
            if self._columns[index].categories and number == UNKNOWN:
                unknown_columns.append(index)
        return Row(encode(matrix, self._terms, torch.float64)[0], values, unknown_columns)

    def _read_observed_targets(self, y: Any) -> Tensor:
        return torch.from_numpy(self._observed_targets(self._read_y("y", y))).double()
