"""Scikit-learn's decision trees and forests as the weights of a layer.

A scikit-learn node sends a row left if x[feature] <= threshold. A hard split sends it left if its
logit is at least 0, so the split gets a weight of -1 on that feature and a bias of `threshold`.

A layer's trees are complete, and scikit-learn's are not. So a leaf above the last level is padded
with splits that send every row left, and all the leaves below it get its value.
"""

from typing import Any

import numpy as np
import torch
from sklearn.base import is_classifier
from sklearn.ensemble import (
    ExtraTreesClassifier,
    ExtraTreesRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from ..checks import MAX_DEPTH, MAX_GAMMA, check_count

SUPPORTED_MODELS = (
    DecisionTreeClassifier,
    DecisionTreeRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
    ExtraTreesClassifier,
    ExtraTreesRegressor,
)

FLOAT32_BYTES = 4
GIB_EXPONENT = 30

# The most that the weights may take. Training with Adam takes four times as much.
MAX_BYTES = 2**GIB_EXPONENT

# The bias of a padding split. It is outside the band at any gamma, so no routing with a band sends
# a row to its right.
ALWAYS_LEFT = MAX_GAMMA


def complete_trees(fitted: Any, max_depth: int | None) -> tuple[Tensor, Tensor, Tensor]:
    """The weights that give a model's `predict_proba` or `predict` under hard routing.

    Args:
        fitted: a fitted model of one of SUPPORTED_MODELS.
        max_depth: a node at this depth becomes a leaf that predicts the mean of its training rows.

    Returns:
        `split_weight` [trees, leaves - 1, features], `split_bias` [trees, leaves - 1] and
        `leaf_weight` [trees, leaves, outputs], in float32.
    """
    _check_model(fitted)
    estimators = getattr(fitted, "estimators_", [fitted])
    trees = [estimator.tree_ for estimator in estimators]

    # A layer has at least one split, even for a model with none.
    depth = max(1, max(tree.max_depth for tree in trees))
    if max_depth is not None:
        check_count("max_depth", max_depth)
        depth = min(depth, int(max_depth))

    num_trees = len(trees)
    num_features = fitted.n_features_in_
    num_outputs = trees[0].value[0].size
    # For each leaf, a tree also has about one split, with its weights and its bias.
    floats_per_leaf = num_trees * (num_features + 1 + num_outputs)
    _check_size(depth, FLOAT32_BYTES * floats_per_leaf)

    num_leaves = 2**depth
    weight = np.zeros((num_trees, num_leaves - 1, num_features), np.float32)
    bias = np.zeros((num_trees, num_leaves - 1), np.float32)
    leaves = np.zeros((num_trees, num_leaves, num_outputs), np.float32)
    for index, tree in enumerate(trees):
        leaf_sources = _copy_splits(tree, depth, weight[index], bias[index])
        # A forest averages its trees, and the layer adds them.
        leaves[index] = tree.value[leaf_sources].reshape(-1, num_outputs) / num_trees
    return torch.from_numpy(weight), torch.from_numpy(bias), torch.from_numpy(leaves)


def _check_model(fitted: Any) -> None:
    if not isinstance(fitted, SUPPORTED_MODELS):
        raise TypeError(
            "fitted must be a scikit-learn decision tree, random forest or extra-trees ensemble, "
            f"got {type(fitted).__name__}"
        )
    check_is_fitted(fitted)
    if is_classifier(fitted) and fitted.n_outputs_ > 1:
        raise ValueError(
            f"fitted must be a classifier of one target, got one of {fitted.n_outputs_}"
        )


def _check_size(depth: int, bytes_per_leaf: int) -> None:
    """Refuse trees that are too large, and name the depth that would fit."""
    leaves_that_fit = MAX_BYTES // bytes_per_leaf
    depth_that_fits = min(MAX_DEPTH, leaves_that_fit.bit_length() - 1)
    if depth <= depth_that_fits:
        return

    # The exponent is capped, since a tree may be deep enough to overflow a float.
    gibibytes = bytes_per_leaf * 2.0 ** min(depth - GIB_EXPONENT, 900)
    max_gibibytes = MAX_BYTES / 2**GIB_EXPONENT
    advice = "Use fewer trees"
    if depth_that_fits > 0:
        advice = f"Pass max_depth={depth_that_fits} or less"
    raise ValueError(
        f"a layer stores complete trees, and at depth {depth} these would take {gibibytes:.3g} "
        f"GiB; the limits are {max_gibibytes:g} GiB and depth {MAX_DEPTH}. {advice}"
    )


def _copy_splits(tree: Any, depth: int, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Fill one complete tree's splits, and return the node of `tree` behind each of its leaves."""
    # The node of `tree` behind each node in the present level of the complete tree.
    sources = np.zeros(1, np.intp)
    for level in range(depth):
        first_node = 2**level - 1
        nodes = first_node + np.arange(2**level)
        left_children = tree.children_left[sources]
        right_children = tree.children_right[sources]
        is_split = left_children >= 0

        features = tree.feature[sources[is_split]]
        weight[nodes[is_split], features] = -1
        thresholds = _round_down_to_float32(tree.threshold[sources])
        bias[nodes] = np.where(is_split, thresholds, ALWAYS_LEFT)

        # A leaf of `tree` stands in for both of its children.
        left_sources = np.where(is_split, left_children, sources)
        right_sources = np.where(is_split, right_children, sources)
        sources = np.stack([left_sources, right_sources], axis=1).ravel()
    return sources


def _round_down_to_float32(threshold: np.ndarray) -> np.ndarray:
    """Scikit-learn compares a float32 x with a float64 threshold.

    Rounding the threshold up could make it equal to a row on its right, which would then go left.
    """
    # A split that only separates missing values has an infinite threshold.
    finite = threshold.clip(max=np.finfo(np.float32).max)
    nearest = finite.astype(np.float32)
    next_below = np.nextafter(nearest, np.float32(-np.inf))
    return np.where(nearest > threshold, next_below, nearest)
