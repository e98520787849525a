"""Optimiser groups in which the splits' learning rate is in proportion to gamma.

The output depends on the splits only through splits / gamma, so a step of the same effect is gamma times as long.
"""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.optim import Optimizer

from .checks import check_not_negative, is_capturing
from .layer import GAMMA_KEY, POWER_KEY, TreeEnsemble, own_rate

Group = dict[str, Any]


def param_groups(
    model: nn.Module,
    lr: float,
    *,
    split_lr: float | None = None,
    weight_decay: float = 0.0,
    adaptive: bool = True,
) -> list[Group]:
    """Every parameter of the model once: a group for each TreeEnsemble's splits, then one for all the rest.

    Args:
        lr: the learning rate.
        split_lr: the splits' rate at gamma = 1, by default `lr`. Each layer's is multiplied by its present gamma.
        weight_decay: as in AdamW. A step shrinks the splits by the same factor at any gamma.
        adaptive: whether the optimiser's steps are independent of the gradient's size, as Adam's are. For plain
            SGD pass False, which multiplies by gamma² instead.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    split_lr = lr if split_lr is None else split_lr
    check_not_negative(
        lr=lr, split_lr=split_lr, weight_decay=weight_decay
    )  # no optimiser checks a group's
    rest, groups = dict.fromkeys(model.parameters()), []
    for layer in layers_of(model):
        splits, _ = layer.param_groups(split_lr, adaptive=adaptive)
        splits["params"] = [
            parameter for parameter in splits["params"] if rest.pop(parameter, True) is None
        ]
        groups.append(
            splits | {"weight_decay": float(weight_decay) / splits[GAMMA_KEY] ** splits[POWER_KEY]}
        )
    groups.append({"params": list(rest), "lr": own_rate(lr), "weight_decay": float(weight_decay)})
    # Given this option, Adam and its relatives decay as AdamW does.
    return [group | {"decoupled_weight_decay": True} for group in groups if group["params"]]


def layers_of(model: nn.Module) -> list[TreeEnsemble]:
    return [module for module in model.modules() if isinstance(module, TreeEnsemble)]


def follow_gamma(optimizer: Optimizer, layers: Sequence[TreeEnsemble]) -> None:
    """From now on, scale the splits' rate in each of the optimiser's steps by how far their gamma has moved."""
    while isinstance(
        inner := getattr(optimizer, "optimizer", None), Optimizer
    ):  # Accelerate and Lightning wrap it
        optimizer = inner
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer must be a torch.optim.Optimizer, got {type(optimizer).__name__}"
        )
    owners = {
        parameter: layer for layer in reversed(layers) for parameter in layer.split_parameters()
    }
    groups = [
        group for group in optimizer.param_groups if any(each in owners for each in group["params"])
    ]
    if not groups:
        raise ValueError(
            "optimizer must hold the splits of a TreeEnsemble in the model, but holds none"
        )
    for group in groups:
        gammas = {
            owners[parameter].given_gamma if parameter in owners else None
            for parameter in group["params"]
        }
        if len(gammas) > 1:
            raise ValueError(
                "optimizer has a group that mixes splits with other parameters, or with splits of another gamma, so "
                "their rate cannot follow gamma. Build it from tel_triton.param_groups(model, lr)"
            )
    if (
        optimizer not in _followers
    ):  # a second schedule for the same optimiser must not scale the rate twice
        _followers[optimizer] = follower = _Follower()
        optimizer.register_step_pre_hook(follower.scale)
        optimizer.register_step_post_hook(follower.restore)
    _followers[optimizer].owners |= owners
    for group in groups:
        group.setdefault(GAMMA_KEY, owners[group["params"][0]].gamma)


class _Follower:
    """Scales a group's rate only for the length of a step.

    Some learning-rate schedulers multiply the rate that they find, and others overwrite it. A scaled rate that
    was left in the group would be scaled twice under the first kind, or lost under the second.
    """

    def __init__(self) -> None:
        self.owners: dict[nn.Parameter, TreeEnsemble] = {}
        self.unscaled: list[tuple[Group, Group]] = []

    def scale(self, optimizer: Optimizer, *_: Any) -> None:
        self.restore()  # the last step may have raised
        groups = [
            group
            for group in optimizer.param_groups
            if group["params"] and group["params"][0] in self.owners
        ]
        layers = [self.owners[group["params"][0]] for group in groups]
        for group, layer in zip(
            groups, layers, strict=True
        ):  # first, so that a refusal leaves no group scaled
            if is_capturing(layer.gamma_value):
                _check_capturable(group, layer)
        for group, layer in zip(groups, layers, strict=True):
            self._scale_group(group, layer)

    def _scale_group(self, group: Group, layer: TreeEnsemble) -> None:
        if GAMMA_KEY not in group:
            group[GAMMA_KEY] = float(layer.given_gamma)
        self.unscaled.append(
            (group, {name: group[name] for name in ("lr", "weight_decay") if name in group})
        )
        lr = group["lr"]
        if _has_rate_on_device(group, layer):  # a graph's replay follows this
            group["lr"] = (lr * _factor(group, layer.gamma_value)).to(lr.dtype)
        else:
            group["lr"] = lr * _factor(group, float(layer.given_gamma))
        if group.get("weight_decay"):
            group["weight_decay"] = group["weight_decay"] / _factor(group, float(layer.given_gamma))

    def restore(self, *_: Any) -> None:
        while self.unscaled:
            group, values = self.unscaled.pop()
            group.update(values)


def _factor(group: Group, gamma: float | Tensor) -> float | Tensor:
    return (gamma / group[GAMMA_KEY]) ** group.get(POWER_KEY, 1)


def _has_rate_on_device(group: Group, layer: TreeEnsemble) -> bool:
    return isinstance(group["lr"], Tensor) and group["lr"].device == layer.gamma_value.device


def _check_capturable(group: Group, layer: TreeEnsemble) -> None:
    """A replay would keep any Python number as it was in the capture, and optimisers take weight_decay as one."""
    if not _has_rate_on_device(group, layer) or group.get("weight_decay"):
        raise RuntimeError(
            "in a CUDA graph, the splits' rate can follow gamma only if their lr is a tensor on the GPU "
            "and they have no weight_decay. Otherwise step the optimiser outside the graph"
        )


_followers: WeakKeyDictionary[Optimizer, _Follower] = WeakKeyDictionary()
