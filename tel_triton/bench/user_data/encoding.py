"""A layer's inputs from a user's table: the estimators' linear encoding."""

import warnings

import numpy as np
import torch

from ...datasets import Examples
from ...sklearn.preprocessing import encoding
from ...sklearn.preprocessing.column_types import infer_columns
from ...sklearn.preprocessing.columns import to_matrix
from ...sklearn.preprocessing.dataset import Dataset
from ...sklearn.preprocessing.features import MAX_GUIDING_TARGETS, choose_features
from ...sklearn.preprocessing.frames import read_table


def encode(training: Examples, test: Examples) -> tuple[Examples, Examples]:
    """Encode two parts of a `UserTable`, with the categories and statistics of the first alone.

    Returns:
        Both parts, with x as float32 [rows, encoded features], and their targets unchanged.
    """
    rows = len(training.y)
    table = read_table(training.x)
    with warnings.catch_warnings():
        # Reading the file has warned about its columns, under their own names.
        warnings.simplefilter("ignore", UserWarning)
        columns = infer_columns(table, np.ones(rows, bool))
        training_matrix = to_matrix(table, columns)
        test_matrix = to_matrix(read_table(test.x), columns)

    dataset = Dataset(training_matrix, training.y[:, None], np.ones(rows), np.arange(rows))
    chosen = choose_features(
        dataset, columns, _guiding_targets(training), piecewise=False, rng=np.random.default_rng(0)
    )
    training_x = encoding.encode(training_matrix, chosen.features, torch.float32).numpy()
    test_x = encoding.encode(test_matrix, chosen.features, torch.float32).numpy()
    # A training row's target encoding must not hold its own target.
    for feature, values in chosen.out_of_fold.items():
        training_x[:, feature] = values
    return Examples(training_x, training.y), Examples(test_x, test.y)


def _guiding_targets(training: Examples) -> dict[str, np.ndarray]:
    """The target, or the indicators of the commonest classes."""
    if not training.has_classes:
        return {"mean": training.y}
    commonest_first = np.argsort(-np.bincount(training.y), stable=True)
    # One indicator tells two classes apart.
    count = 1 if training.classes == 2 else MAX_GUIDING_TARGETS
    return {f"share of {label}": training.y == label for label in commonest_first[:count]}
