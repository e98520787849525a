"""Keeping the splits' learning rate in step with a gamma that changes.

`split_rates.py` explains why the rate must scale with gamma. Here, hooks on the optimiser scale
it before each step, and put it back afterwards.

The scaled rate cannot be left in the group. Some learning-rate schedulers multiply the rate that
they find, and would scale it twice. Others overwrite it, and would lose the scaling.
"""

from collections.abc import Sequence
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.optim import Optimizer

from ..checks import is_capturing
from .split_rates import GAMMA_KEY, POWER_KEY, Group


class Layer(Protocol):
    """What this file needs of a `TreeEnsemble`, which stands above it in the order of imports."""

    gamma_value: Tensor
    given_gamma: float | Tensor

    @property
    def gamma(self) -> float: ...

    @property
    def target_leaves(self) -> float | None: ...

    def split_parameters(self) -> list[nn.Parameter]: ...


# The layer that each parameter of the splits belongs to.
Owners = dict[nn.Parameter, Layer]


class RateFollower:
    """The hooks of one optimiser."""

    def __init__(self) -> None:
        self.layers: list[Layer] = []
        self.owners: Owners = {}
        # The optimiser's parameters when `owners` was made: the first of each group.
        self.known_parameters: set[nn.Parameter] = set()
        # Each group that is scaled at present, with the options to put back.
        self.scaled_groups: list[tuple[Group, dict[str, Any]]] = []

    def follow(self, optimizer: Optimizer, layers: Sequence[Layer]) -> None:
        """Add these layers, and find the splits of all the layers in the optimiser's groups."""
        all_layers = list(dict.fromkeys([*self.layers, *layers]))
        owners = _owners_of_splits(all_layers)
        split_groups = _checked_split_groups(optimizer, owners)

        self.layers = all_layers
        self.owners = owners
        self.known_parameters = _first_parameters(optimizer)
        # A group that the user made by hand has its rate set for the present gamma.
        for group in split_groups:
            if GAMMA_KEY not in group:
                group[GAMMA_KEY] = owners[_leading_parameter(group)].gamma

    def scale(self, optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
        """Before a step, scale each group of splits by how far its gamma has moved."""
        # If the last step raised, its groups are still scaled.
        self.restore()

        # A group may have been added. Or the parameters may have been replaced, as they are when
        # Accelerate shards a model.
        if not _first_parameters(optimizer) <= self.known_parameters:
            self.follow(optimizer, [])

        # Every group is checked before any is scaled, so that a refusal leaves them all unscaled.
        split_groups = []
        for group in optimizer.param_groups:
            parameters = group["params"]
            if parameters and parameters[0] in self.owners:
                layer = self.owners[_leading_parameter(group)]
                # A rate that followed a steered gamma would undo the steering.
                if layer.target_leaves is not None:
                    continue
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

    def unscale_state(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        """Keep scaled rates out of a state_dict, or a resumed run would scale them twice.

        Lightning runs the whole training step inside the optimiser's. So it may save a checkpoint
        during a step, or after one that raised.
        """
        for scaled_group, unscaled in self.scaled_groups:
            for group, stored in zip(optimizer.param_groups, state["param_groups"], strict=True):
                if group is scaled_group:
                    stored.update(unscaled)

    def _scale_group(self, group: Group, layer: Layer) -> None:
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


def follow_gamma(optimizer: Optimizer, layers: Sequence[Layer]) -> None:
    """From this call on, scale the splits' learning rate in each of the optimiser's steps.

    Args:
        optimizer: it must hold some of the splits, in groups that hold nothing else and have one
            gamma each.
        layers: the layers whose gamma to follow.
    """
    optimizer = _unwrap(optimizer)
    if not _checked_split_groups(optimizer, _owners_of_splits(layers)):
        raise ValueError(
            "optimizer must hold the splits of a TreeEnsemble in the model, but holds none"
        )

    if optimizer not in _followers:
        follower = RateFollower()
        optimizer.register_step_pre_hook(follower.scale)
        optimizer.register_step_post_hook(follower.restore)
        optimizer.register_state_dict_post_hook(follower.unscale_state, prepend=True)
        _followers[optimizer] = follower
    _followers[optimizer].follow(optimizer, layers)


def is_following_gamma(optimizer: Optimizer) -> bool:
    """Whether `follow_gamma` has been called for this optimiser."""
    return _unwrap(optimizer) in _followers


def _unwrap(optimizer: Any) -> Optimizer:
    """The optimiser that takes the steps, inside any wrappers of Accelerate or Lightning."""
    while isinstance(getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer must be a torch.optim.Optimizer, got {type(optimizer).__name__}"
        )
    return optimizer


def _owners_of_splits(layers: Sequence[Layer]) -> Owners:
    # As in `param_groups`, a parameter that several layers share goes to the first of them.
    owners: Owners = {}
    for layer in layers:
        for parameter in layer.split_parameters():
            owners.setdefault(parameter, layer)
    return owners


def _first_parameters(optimizer: Optimizer) -> set[nn.Parameter]:
    return {group["params"][0] for group in optimizer.param_groups if group["params"]}


def _leading_parameter(group: Group) -> nn.Parameter:
    """The parameter whose layer's gamma the group follows. A frozen layer's does not move."""
    for parameter in group["params"]:
        if parameter.requires_grad:
            return parameter
    return group["params"][0]


def _checked_split_groups(optimizer: Optimizer, owners: Owners) -> list[Group]:
    """The groups that hold splits. Each must have one gamma to follow."""
    split_groups = []
    for group in optimizer.param_groups:
        splits = [parameter for parameter in group["params"] if parameter in owners]
        if not splits:
            continue
        has_other_parameters = len(splits) < len(group["params"])
        layers = [owners[parameter] for parameter in splits if parameter.requires_grad]
        # None stands for any steered gamma, which no rate follows.
        gammas = {layer.given_gamma if layer.target_leaves is None else None for layer in layers}
        if has_other_parameters or len(gammas) > 1:
            raise ValueError(
                "optimizer has a group that mixes splits with other parameters, or with splits of "
                "another gamma, so their rate cannot follow gamma. Build it from "
                "tel_triton.param_groups(model, lr)"
            )
        split_groups.append(group)
    return split_groups


def _rate_factor(group: Group, gamma: float | Tensor) -> float | Tensor:
    """What takes the group's rate from the gamma that it was set for to this one."""
    return (gamma / group[GAMMA_KEY]) ** group.get(POWER_KEY, 1)


def _has_rate_on_device(group: Group, layer: Layer) -> bool:
    return isinstance(group["lr"], Tensor) and group["lr"].device == layer.gamma_value.device


def _check_capturable(group: Group, layer: Layer) -> None:
    """A replay keeps each Python number as it was in the capture, and weight_decay must be one."""
    if not _has_rate_on_device(group, layer) or group.get("weight_decay"):
        raise RuntimeError(
            "in a CUDA graph, the splits' rate can follow gamma only if their lr is a tensor on "
            "the GPU and they have no weight_decay. Otherwise step the optimiser outside the graph"
        )
