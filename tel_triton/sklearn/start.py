"""The trees that training starts from. Tree t belongs to group t % groups."""

import numpy as np
import torch
from sklearn.ensemble import RandomForestRegressor
from torch import Tensor

from ..greedy import soften
from ..interpret.structure import blank_layer, pack, unpack, weights
from ..layer import TreeEnsemble
from .training import Task


def random_trees(task: Task, trees: int, depth: int, rng: np.random.Generator) -> TreeEnsemble:
    """Soft splits near the middle of the data, and leaves that add up to the best constant."""
    layer = blank_layer(TreeEnsemble, task.inputs.shape[1], len(task.constant), trees, depth, dtype=torch.float32)
    norm = task.inputs.var(0, correction=0).sum().sqrt().item() or 1.0
    for parameter, spread in zip(weights(layer), (0.3 / norm, 0.01, 0.15), strict=True):
        parameter += spread * torch.from_numpy(rng.standard_normal(parameter.shape, np.float32))
    weights(layer)[1].add_(task.constant / _group_sizes(trees, task.groups))
    return layer


def greedy_trees(task: Task, trees: int, depth: int, rng: np.random.Generator) -> TreeEnsemble:
    """A softened CART tree, or for each group a random forest, grown without the validation rows."""
    layers = []
    for group in range(task.groups):
        size = len(range(group, trees, task.groups))
        forest = RandomForestRegressor(  # on class indicators, squared error is the Gini criterion
            size,
            max_depth=depth,
            min_samples_leaf=1 if len(task.inputs) < 100 else 5,
            max_features=1.0 if trees == 1 else 1 / 3,
            bootstrap=trees > 1,
            random_state=rng.integers(2**31),
        )
        weight = task.weight * (1 - task.held[:, group])
        forest.fit(task.inputs.numpy(), task.targets.squeeze(1).numpy(), weight.numpy())
        layer = TreeEnsemble.from_sklearn(forest)
        soften(layer, logits=task.has_classes)
        layers.append(_as_log_odds(layer) if task.is_binary else layer)
    return pack([unpack(layers[t % task.groups], t // task.groups) for t in range(trees)], layers[0])


def _as_log_odds(layer: TreeEnsemble) -> TreeEnsemble:
    binary = blank_layer(TreeEnsemble, layer.in_features, 1, layer.num_trees, layer.depth, dtype=torch.float32)
    binary.load_state_dict(layer.state_dict() | {"leaf_weight": layer.leaf_weight.diff(dim=2)})
    return binary


def _group_sizes(trees: int, groups: int) -> Tensor:
    group = torch.arange(trees) % groups
    return group.bincount()[group, None, None]
