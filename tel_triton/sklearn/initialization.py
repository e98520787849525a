"""The trees that training starts from."""

import numpy as np
import torch
from sklearn.ensemble import RandomForestRegressor
from torch import Tensor

from .. import TreeEnsemble
from ..greedy import soften
from ..interpret.structure import blank_layer, detached_weights, pack, unpack
from .objective import Objective
from .preprocessing.weights import counts_for_cart

# The standard deviations of a random split's logit over the rows, of its bias, and of a leaf.
LOGIT_STD = 0.3
BIAS_STD = 0.15
LEAF_STD = 0.01

# A greedy tree's leaves hold at least this many rows, unless the table is smaller than this.
MIN_LEAF_ROWS = 5
SMALL_TABLE_ROWS = 100
# Each split of a forest chooses among this fraction of the features.
FOREST_FEATURE_FRACTION = 1 / 3


def random_trees(
    objective: Objective, num_trees: int, depth: int, rng: np.random.Generator
) -> TreeEnsemble:
    """Makes soft splits near the middle of the data, with leaves that add up to the best constant.

    Returns:
        A float32 layer on the CPU, in which each member's trees add up to a whole prediction.
    """
    num_features = objective.inputs.shape[1]
    num_outputs = len(objective.best_constant)
    layer = blank_layer(num_features, num_outputs, num_trees, depth, dtype=torch.float32)
    split_weight, leaf_weight, split_bias = detached_weights(layer)

    def normal_like(tensor: Tensor) -> Tensor:
        return torch.from_numpy(rng.standard_normal(tensor.shape, np.float32))

    fitted_inputs = objective.inputs[objective.fitted_weight > 0]
    input_norm = fitted_inputs.var(0, correction=0).sum().sqrt().item() or 1.0
    split_weight += LOGIT_STD / input_norm * normal_like(split_weight)
    leaf_weight += LEAF_STD * normal_like(leaf_weight)
    split_bias += BIAS_STD * normal_like(split_bias)

    # Features whose weights will move slowly also start with small ones.
    split_weight *= objective.step_scale / objective.step_scale.median().clamp(min=0.5)
    member_of_tree = torch.arange(num_trees, device="cpu") % objective.num_members
    trees_in_member = member_of_tree.bincount()[member_of_tree]
    leaf_weight += objective.best_constant / trees_in_member[:, None, None]
    return layer


def greedy_trees(
    objective: Objective, num_trees: int, depth: int, rng: np.random.Generator
) -> TreeEnsemble:
    """Grows and softens a CART tree, or for each member a random forest on the rows that it fits.

    Returns:
        A float32 layer on the CPU, in which each member's trees add up to a whole prediction.
    """
    num_members = objective.num_members
    forests = [
        _softened_forest(objective, member, num_trees, depth, rng) for member in range(num_members)
    ]
    roots = [unpack(forests[tree % num_members], tree // num_members) for tree in range(num_trees)]
    return pack(roots, like=forests[0])


def _softened_forest(
    objective: Objective, member: int, num_trees: int, depth: int, rng: np.random.Generator
) -> TreeEnsemble:
    """One member's share of the `num_trees` trees."""
    # A regressor serves classes too: on one-hot targets, squared error is the Gini criterion.
    forest = RandomForestRegressor(
        n_estimators=len(range(member, num_trees, objective.num_members)),
        max_depth=depth,
        min_samples_leaf=1 if len(objective.inputs) < SMALL_TABLE_ROWS else MIN_LEAF_ROWS,
        max_features=1.0 if num_trees == 1 else FOREST_FEATURE_FRACTION,
        bootstrap=num_trees > 1,
        random_state=rng.integers(2**31),
    )
    weight = objective.weight.masked_fill(objective.is_held_out[:, member], 0).numpy()
    weight = np.where(counts_for_cart(weight), weight, 0)
    forest.fit(objective.inputs.numpy(), objective.targets.squeeze(1).numpy(), weight)
    layer = TreeEnsemble.from_sklearn(forest)
    soften(layer, logits=objective.has_classes)
    return _as_log_odds(layer) if objective.is_binary else layer


def _as_log_odds(layer: TreeEnsemble) -> TreeEnsemble:
    """Replaces the logits of two classes by their difference."""
    binary = blank_layer(layer.in_features, 1, layer.num_trees, layer.depth, dtype=torch.float32)
    binary.load_state_dict(layer.state_dict() | {"leaf_weight": layer.leaf_weight.diff(dim=2)})
    return binary
