"""Scikit-learn's decision trees and forests as the weights of complete trees."""

from typing import Any

import numpy as np
from numpy import ndarray
from sklearn.base import is_classifier
from sklearn.ensemble import (
    ExtraTreesClassifier,
    ExtraTreesRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from sklearn.utils.validation import check_is_fitted

from ..checks import MAX_DEPTH, MAX_GAMMA, check_count

TREES = DecisionTreeClassifier, DecisionTreeRegressor
FORESTS = RandomForestClassifier, RandomForestRegressor, ExtraTreesClassifier, ExtraTreesRegressor
MAX_BYTES = 2**30  # training with Adam takes four times as much


def complete_trees(fitted: Any, max_depth: int | None) -> tuple[ndarray, ndarray, ndarray]:
    """The split weights, split biases and leaf weights that give `predict_proba` or `predict` under hard routing.

    Nodes at `max_depth` become leaves that predict the mean of their training rows.
    """
    if not isinstance(fitted, TREES + FORESTS):
        raise TypeError(
            "fitted must be a scikit-learn decision tree, random forest or extra-trees ensemble, "
            f"got {type(fitted).__name__}"
        )
    check_is_fitted(fitted)
    if is_classifier(fitted) and fitted.n_outputs_ > 1:
        raise ValueError(
            f"fitted must be a classifier of one target, got one of {fitted.n_outputs_}"
        )
    trees = [estimator.tree_ for estimator in getattr(fitted, "estimators_", [fitted])]
    depth = max(1, *(tree.max_depth for tree in trees))
    if max_depth is not None:
        check_count("max_depth", max_depth)
        depth = min(depth, int(max_depth))
    features, outputs = fitted.n_features_in_, trees[0].value[0].size
    _check_size(depth, bytes_per_leaf=4 * len(trees) * (features + 1 + outputs))

    weight = np.zeros((len(trees), 2**depth - 1, features), np.float32)
    bias, leaves = (
        np.zeros(weight.shape[:2], np.float32),
        np.zeros((len(trees), 2**depth, outputs), np.float32),
    )
    for index, tree in enumerate(trees):
        reached = _copy_splits(tree, weight[index], bias[index])
        leaves[index] = tree.value[reached].reshape(-1, outputs) / len(trees)
    return weight, bias, leaves


def _check_size(depth: int, bytes_per_leaf: int) -> None:
    deepest = min(MAX_DEPTH, (MAX_BYTES // bytes_per_leaf).bit_length() - 1)
    if depth > deepest:
        gibibytes = bytes_per_leaf * 2.0 ** min(depth - 30, 900)
        raise ValueError(
            f"a layer stores complete trees, and at depth {depth} these would take {gibibytes:.3g} GiB; "
            f"the limits are {MAX_BYTES / 2**30:g} GiB and depth {MAX_DEPTH}. "
            + (f"Pass max_depth={deepest} or less" if deepest > 0 else "Use fewer trees")
        )


def _copy_splits(tree: Any, weight: ndarray, bias: ndarray) -> ndarray:
    """Fill one complete tree level by level, and return the node of `tree` behind each of its leaves."""
    nodes = np.zeros(1, np.intp)
    while len(nodes) <= len(bias):
        slots = np.arange(len(nodes)) + len(nodes) - 1
        splits = tree.children_left[nodes] >= 0
        weight[slots[splits], tree.feature[nodes[splits]]] = -1
        # Below a leaf of `tree`, a bias outside the band at any gamma sends every row left.
        bias[slots] = np.where(splits, _round_down(tree.threshold[nodes]), MAX_GAMMA)
        children = np.stack([tree.children_left[nodes], tree.children_right[nodes]], axis=1)
        nodes = np.where(splits[:, None], children, nodes[:, None]).ravel()
    return nodes


def _round_down(threshold: ndarray) -> ndarray:
    """Scikit-learn tests a float32 x <= a float64 threshold. Rounding up could land on a row to its right."""
    # A split that only separates missing values has an infinite threshold.
    nearest = threshold.clip(max=np.finfo(np.float32).max).astype(np.float32)
    return np.where(nearest > threshold, np.nextafter(nearest, np.float32(-np.inf)), nearest)
