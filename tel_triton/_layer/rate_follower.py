"""Keeping the splits' learning rate in step with a gamma that changes.

`split_rates.py` explains why the rate must scale with gamma. Here, two hooks on the optimiser scale
it before each step, and put it back afterwards.

The scaled rate cannot be left in the group. Some learning-rate schedulers multiply the rate that
they find, and would scale it twice. Others overwrite it, and would lose the scaling.
"""

from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.optim import Optimizer

from ..checks import is_capturing
from .split_rates import GAMMA_KEY, POWER_KEY, Group
from .state import LayerState

# The layer that each parameter of the splits belongs to.
Owners = dict[nn.Parameter, LayerState]


class RateFollower:
    """The two step hooks of one optimiser."""

    def __init__(self) -> None:
        self.owners: Owners = {}
        # Each group that is scaled at present, with the options to put back.
        self.scaled_groups: list[tuple[Group, dict[str, Any]]] = []

    def scale(self, optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
        """Before a step, scale each group of splits by how far its gamma has moved."""
        # If the last step raised, its groups are still scaled.
        self.restore()

        # Every group is checked before any is scaled, so that a refusal leaves them all unscaled.
        split_groups = []
        for group in optimizer.param_groups:
            parameters = group["params"]
            if parameters and parameters[0] in self.owners:
                layer = self.owners[parameters[0]]
                if is_capturing(layer.gamma_value):
                    _check_capturable(group, layer)
                split_groups.append((group, layer))

        for group, layer in split_groups:
            self._scale_group(group, layer)

    def restore(self, *_hook_arguments: Any) -> None:
        """After a step, put back what `scale` changed."""
        while self.scaled_groups:
            group, unscaled = self.scaled_groups.pop()
            group.update(unscaled)

    def _scale_group(self, group: Group, layer: LayerState) -> None:
        # Loading an optimiser's state replaces its groups, perhaps by ones without this key.
        if GAMMA_KEY not in group:
            group[GAMMA_KEY] = float(layer.given_gamma)

        lr = group["lr"]
        unscaled = {"lr": lr}
        if "weight_decay" in group:
            unscaled["weight_decay"] = group["weight_decay"]
        self.scaled_groups.append((group, unscaled))

        if _has_rate_on_device(group, layer):
            # The product is computed on the device, so that a CUDA graph's replay follows gamma.
            group["lr"] = (lr * _rate_factor(group, layer.gamma_value)).to(lr.dtype)
        else:
            group["lr"] = lr * _rate_factor(group, float(layer.given_gamma))

        # A step shrinks the weights by lr · weight_decay, which must not change with gamma.
        if group.get("weight_decay"):
            factor = _rate_factor(group, float(layer.given_gamma))
            group["weight_decay"] = group["weight_decay"] / factor


# One follower for each optimiser, so that a second schedule does not scale the rate twice.
_followers: WeakKeyDictionary[Optimizer, RateFollower] = WeakKeyDictionary()


def follow_gamma(optimizer: Optimizer, owners: Owners) -> None:
    """From this call on, scale the splits' learning rate in each of the optimiser's steps.

    Args:
        optimizer: it must hold some of the splits, in groups that hold nothing else and have one
            gamma each.
        owners: the layer that each parameter of the splits belongs to.
    """
    optimizer = _unwrap(optimizer)
    split_groups = _checked_split_groups(optimizer, owners)

    if optimizer not in _followers:
        follower = RateFollower()
        optimizer.register_step_pre_hook(follower.scale)
        optimizer.register_step_post_hook(follower.restore)
        _followers[optimizer] = follower
    _followers[optimizer].owners.update(owners)

    # A group that the user made by hand has its rate set for the present gamma.
    for group in split_groups:
        layer = owners[group["params"][0]]
        group.setdefault(GAMMA_KEY, layer.gamma)


def _unwrap(optimizer: Any) -> Optimizer:
    """The optimiser that takes the steps, inside any wrappers of Accelerate or Lightning."""
    while isinstance(getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer must be a torch.optim.Optimizer, got {type(optimizer).__name__}"
        )
    return optimizer


def _checked_split_groups(optimizer: Optimizer, owners: Owners) -> list[Group]:
    """The groups that hold splits. Each must have one gamma to follow."""
    split_groups = []
    for group in optimizer.param_groups:
        layers = [owners[parameter] for parameter in group["params"] if parameter in owners]
        if not layers:
            continue
        has_other_parameters = len(layers) < len(group["params"])
        gammas = {layer.given_gamma for layer in layers}
        if has_other_parameters or len(gammas) > 1:
            raise ValueError(
                "optimizer has a group that mixes splits with other parameters, or with splits of "
                "another gamma, so their rate cannot follow gamma. Build it from "
                "tel_triton.param_groups(model, lr)"
            )
        split_groups.append(group)

    if not split_groups:
        raise ValueError(
            "optimizer must hold the splits of a TreeEnsemble in the model, but holds none"
        )
    return split_groups


def _rate_factor(group: Group, gamma: float | Tensor) -> float | Tensor:
    """What takes the group's rate from the gamma that it was set for to this one."""
    return (gamma / group[GAMMA_KEY]) ** group.get(POWER_KEY, 1)


def _has_rate_on_device(group: Group, layer: LayerState) -> bool:
    return isinstance(group["lr"], Tensor) and group["lr"].device == layer.gamma_value.device


def _check_capturable(group: Group, layer: LayerState) -> None:
    """A replay keeps each Python number as it was in the capture, and weight_decay must be one."""
    if not _has_rate_on_device(group, layer) or group.get("weight_decay"):
        raise RuntimeError(
            "in a CUDA graph, the splits' rate can follow gamma only if their lr is a tensor on "
            "the GPU and they have no weight_decay. Otherwise step the optimiser outside the graph"
        )
