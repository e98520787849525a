"""The trees that training starts from. Tree t belongs to member t % members."""

import numpy as np
import torch
from sklearn.ensemble import RandomForestRegressor
from torch import Tensor

from .. import TreeEnsemble
from ..greedy import soften
from ..interpret.structure import blank_layer, pack, unpack, weights
from .training import Objective


def random_trees(
    objective: Objective, trees: int, depth: int, rng: np.random.Generator
) -> TreeEnsemble:
    """Soft splits near the middle of the data, and leaves that add up to the best constant."""
    layer = blank_layer(
        objective.inputs.shape[1], len(objective.constant), trees, depth, dtype=torch.float32
    )
    norm = (
        objective.inputs[objective.fitted_weight > 0].var(0, correction=0).sum().sqrt().item()
        or 1.0
    )
    for parameter, spread in zip(weights(layer), (0.3 / norm, 0.01, 0.15), strict=True):
        parameter += spread * torch.from_numpy(rng.standard_normal(parameter.shape, np.float32))
    weights(layer)[0].mul_(objective.emphasis / objective.emphasis.median().clamp(min=0.5))
    weights(layer)[1].add_(objective.constant / _member_sizes(trees, objective.members))
    return layer


def greedy_trees(
    objective: Objective, trees: int, depth: int, rng: np.random.Generator
) -> TreeEnsemble:
    """A softened CART tree, or for each member a random forest, grown without the validation rows."""
    layers = []
    for member in range(objective.members):
        size = len(range(member, trees, objective.members))
        forest = RandomForestRegressor(  # on class indicators, squared error is the Gini criterion
            size,
            max_depth=depth,
            min_samples_leaf=1 if len(objective.inputs) < 100 else 5,
            max_features=1.0 if trees == 1 else 1 / 3,
            bootstrap=trees > 1,
            random_state=rng.integers(2**31),
        )
        weight = objective.weight * ~objective.held[:, member]
        forest.fit(objective.inputs.numpy(), objective.targets.squeeze(1).numpy(), weight.numpy())
        layer = TreeEnsemble.from_sklearn(forest)
        soften(layer, logits=objective.has_classes)
        layers.append(_as_log_odds(layer) if objective.is_binary else layer)
    return pack(
        [unpack(layers[t % objective.members], t // objective.members) for t in range(trees)],
        layers[0],
    )


def _as_log_odds(layer: TreeEnsemble) -> TreeEnsemble:
    binary = blank_layer(layer.in_features, 1, layer.num_trees, layer.depth, dtype=torch.float32)
    binary.load_state_dict(layer.state_dict() | {"leaf_weight": layer.leaf_weight.diff(dim=2)})
    return binary


def _member_sizes(trees: int, members: int) -> Tensor:
    member = torch.arange(trees, device="cpu") % members
    return member.bincount()[member, None, None]
