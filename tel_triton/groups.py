"""Optimiser groups for a whole model, in which the splits' learning rate is scaled by gamma.

The output depends on the splits only through splits / gamma, so a step with the same effect is
gamma times as long. With these groups, training is the same at any gamma.
"""

from typing import Any

from torch import nn

from ._layer.split_rates import GAMMA_KEY, POWER_KEY, copy_rate
from .checks import check_not_negative
from .layer import TreeEnsemble


def param_groups(
    model: nn.Module,
    lr: float,
    *,
    split_lr: float | None = None,
    weight_decay: float = 0.0,
    adaptive: bool = True,
) -> list[dict[str, Any]]:
    """Divide a model's parameters into groups to give to an optimiser.

    Args:
        model: any module, with any number of `TreeEnsemble` layers in it.
        lr: the learning rate.
        split_lr: the splits' rate at gamma = 1, by default `lr`. Each layer's is multiplied by its
            present gamma. It does not follow a gamma that `target_leaves` steers later.
        weight_decay: as in AdamW. A step shrinks the splits by the same factor at any gamma.
        adaptive: whether the optimiser's steps are independent of the gradient's size, as Adam's
            are. For plain SGD pass False, which multiplies by gamma² instead.

    Returns:
        A group for each layer's splits, and then one for all the rest. Every parameter is in
        exactly one group, and no group is empty. The groups' rates differ, so give a scheduler that
        takes rates, such as `OneCycleLR`, a list: `[group["lr"] for group in groups]`.

    Example:
        >>> model = nn.Sequential(nn.Linear(8, 16), TreeEnsemble(16, 2, gamma=0.5))
        >>> optimizer = torch.optim.Adam(param_groups(model, lr=0.01))
        >>> [group["lr"] for group in optimizer.param_groups]
        [0.005, 0.01]
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if split_lr is None:
        split_lr = lr
    # Optimisers check their own arguments, but not the options in a group.
    check_not_negative(lr=lr, split_lr=split_lr, weight_decay=weight_decay)

    groups = []
    ungrouped = set(model.parameters())
    for layer in layers_of(model):
        splits, _ = layer.param_groups(split_lr, adaptive=adaptive)
        # A parameter that several layers share goes to the first of them.
        splits["params"] = [parameter for parameter in splits["params"] if parameter in ungrouped]
        ungrouped.difference_update(splits["params"])
        # A step shrinks the weights by lr · weight_decay, so the rate's factor is divided out.
        rate_factor = splits[GAMMA_KEY] ** splits[POWER_KEY]
        splits["weight_decay"] = float(weight_decay) / rate_factor
        groups.append(splits)

    others = [parameter for parameter in model.parameters() if parameter in ungrouped]
    groups.append({"params": others, "lr": copy_rate(lr), "weight_decay": float(weight_decay)})

    # With this option, Adam and its relatives decay the weights as AdamW does.
    for group in groups:
        group["decoupled_weight_decay"] = True
    return [group for group in groups if group["params"]]


def layers_of(model: nn.Module) -> list[TreeEnsemble]:
    """Every `TreeEnsemble` in the model, which may be one itself, each once."""
    return [module for module in model.modules() if isinstance(module, TreeEnsemble)]
