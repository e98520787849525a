"""The default initialisation: random splits whose logits have a chosen spread, and small leaves."""

from statistics import NormalDist

import torch
from torch import nn
from torch.nn.utils import parametrize

from ..checks import is_sharded
from . import hugging_face, parametrizations

# About how many leaves a standardised row reaches in a new deep tree.
INITIAL_LEAVES = 64

# The standard deviation of logit / gamma in a tree with no more leaves than that.
SHALLOW_SPREAD = 0.3

# The parts of a logit's standard deviation that come from the weight and from the bias. Their
# squares add up to 1. The bias has the larger part, since without it a row near the mean would have
# logits near 0, and would reach every leaf.
WEIGHT_SHARE = 0.6
BIAS_SHARE = 0.8

# Small, but not zero, so that the splits and earlier layers have a gradient from the first step.
LEAF_STD = 0.01


def draw_weights(
    layer: nn.Module, in_features: int, depth: int, gamma: float, target_leaves: float | None
) -> None:
    """Draw the layer's `split_weight`, `split_bias` (if it has one) and `leaf_weight`, in place."""
    logit_std = _logit_spread(depth, target_leaves) * gamma
    if layer.split_bias is None:
        _draw_normal(layer, "split_weight", logit_std / in_features**0.5)
    else:
        _draw_normal(layer, "split_weight", WEIGHT_SHARE * logit_std / in_features**0.5)
        _draw_normal(layer, "split_bias", BIAS_SHARE * logit_std)
    _draw_normal(layer, "leaf_weight", LEAF_STD)


def _logit_spread(depth: int, target_leaves: float | None) -> float:
    """The standard deviation of logit / gamma at which a row reaches the target, or INITIAL_LEAVES.

    A row goes both ways where |logit / gamma| < 1/2. At a spread of s, that has the probability
    f = 2Φ(1 / (2s)) - 1, and the row reaches (1 + f)^depth leaves. This solves for s.
    """
    if target_leaves is None and 2**depth <= INITIAL_LEAVES:
        return SHALLOW_SPREAD
    leaves = INITIAL_LEAVES if target_leaves is None else target_leaves
    branches_per_split = leaves ** (1 / depth)
    return 0.5 / NormalDist().inv_cdf(branches_per_split / 2)


def _draw_normal(layer: nn.Module, name: str, std: float) -> None:
    """Fill a weight that may be pruned, parametrized or sharded, unless Hugging Face loaded it."""
    weight = getattr(layer, name)
    parameters = parametrizations.parameters_behind(layer, name)

    can_fill_in_place = (
        len(parameters) == 1
        and not parametrize.is_parametrized(layer, name)
        and not is_sharded(weight)
    )
    if can_fill_in_place:
        # Hugging Face patches `nn.init`, so that this skips a tensor that it has loaded.
        nn.init.normal_(parameters[0], std=std)
        parametrizations.refresh(layer)
        return

    if any(hugging_face.is_loaded(parameter) for parameter in parameters):
        return
    # The weight is drawn whole. On CPUs, ranks with the same seed would otherwise fill their shards
    # with the same trees.
    device = parameters[0].device if parameters else weight.device
    whole = torch.empty(weight.shape, dtype=weight.dtype, device=device)
    nn.init.normal_(whole, std=std)
    parametrizations.overwrite(layer, name, whole)
