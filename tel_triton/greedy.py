"""Refining a greedily grown tree, once `TreeEnsemble.from_sklearn` has made a layer of it."""

import torch

from ._layer import parametrizations
from .layer import TreeEnsemble

# Added to every probability before its logarithm is taken, since a pure leaf has no finite logit.
LOWEST_PROBABILITY = 0.02


def soften(layer: TreeEnsemble, gamma: float = 1.0, *, logits: bool = False) -> None:
    """Prepare a converted layer for gradient descent, in place, by giving it smooth-step routing.

    Args:
        layer: a result of `TreeEnsemble.from_sklearn`, for a model of standardised inputs.
        gamma: the width of the band around each threshold, in standard deviations.
        logits: whether to turn a classifier's leaves from probabilities into logits, for a
            cross-entropy loss.

    Example:
        >>> layer = TreeEnsemble.from_sklearn(DecisionTreeClassifier(max_depth=4).fit(x, y))
        >>> soften(layer, logits=True)
    """
    layer.routing = "smooth_step"
    layer.gamma = gamma
    if logits:
        # The leaves are divided by the number of trees, so that the sum of the trees is their mean.
        parametrizations.refresh(layer)
        with torch.no_grad():
            probability = layer.leaf_weight * layer.num_trees + LOWEST_PROBABILITY
        parametrizations.overwrite(layer, "leaf_weight", probability.log() / layer.num_trees)
