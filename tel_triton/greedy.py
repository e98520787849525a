"""Refining a greedy tree, once `TreeEnsemble.from_sklearn` has made a layer of it."""

import torch

from .layer import TreeEnsemble

LOWEST_PROBABILITY = 0.02  # a pure leaf has no finite logit


def soften(layer: TreeEnsemble, gamma: float = 1.0, *, logits: bool = False) -> None:
    """Ready a converted layer for gradient descent, in place. Its inputs must be standardised.

    Each threshold becomes a band `gamma` standard deviations wide. With `logits`, a classifier's leaves
    turn from probabilities into logits, for a cross-entropy loss.
    """
    layer.routing, layer.gamma = "smooth_step", gamma
    if logits:
        with torch.no_grad():
            probability = layer.leaf_weight * layer.num_trees + LOWEST_PROBABILITY
            layer.leaf_weight.copy_(probability.log() / layer.num_trees)
