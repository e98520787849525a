"""Training splits that were placed on raw rows as if the rows had been standardised.

A learning rate suits features of mean 0 and deviation 1. Where a feature is 300 ± 120, the same
step in a weight moves the logit 300 times as far, which undoes the placement. No other rate would
do, since each feature has its own units, and a feature far from 0 ties its weight to the bias.

But the same splits can be written for the standardised rows z = (x - mean) / scale:

    weight · x + bias  =  (weight * scale) · z + (bias + weight · mean)

So `init_from_data` records the rows' *statistics*, their mean and scale, and `param_groups` puts
them in the splits' group. For the length of a step, such a group holds *stand-ins*: the splits and
their gradients, written for z. The optimiser moves those, and the move is then converted back. The
layer itself is never in other units, so an interrupted step leaves it whole.

`param_groups` never sees the optimiser, so the two hooks that do this are PyTorch's global ones.
They leave every other group alone.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ..checks import is_sharded
from .split_rates import GAMMA_KEY

Group = dict[str, Any]

# The key of a group's statistics, [2, features]. An optimiser's state_dict stores them.
STATISTICS_KEY = "tel_row_statistics"

# While a group holds stand-ins, this attribute of the first leads to their `StandIns`.
OWNER_ATTRIBUTE = "tel_stand_ins"


def announce(weight: Tensor, statistics: Tensor | None) -> None:
    """Leave new statistics on a weight, for an optimiser that was built before they changed."""
    setattr(weight, STATISTICS_KEY, statistics)


def largest_feature(statistics: Tensor) -> float:
    """The root mean square of the largest feature, or 1 if that is more."""
    return max(1.0, torch.hypot(*statistics).max().item())


class StandIns:
    """One group's splits, written for standardised rows.

    Args:
        optimizer: the one that is taking a step.
        group: its parameters are `split_weight`, which has a gradient, and perhaps `split_bias`.
    """

    def __init__(self, optimizer: Optimizer, group: Group) -> None:
        self.optimizer = optimizer
        self.group = group
        weight, *others = group["params"]
        self.parameters = [weight, *(bias for bias in others if bias.grad is not None)]
        self.has_bias = len(self.parameters) == 2

        # Loading an optimiser's state may leave the statistics on another device.
        group[STATISTICS_KEY] = group[STATISTICS_KEY].to(weight.device)
        self.mean, self.scale = _like(weight, group[STATISTICS_KEY])
        if not self.has_bias:
            # Only a bias can make up for the mean.
            self.scale = torch.hypot(self.mean, self.scale)

        gradients = self._gradients()
        # With a sparse gradient and no momentum, an optimiser touches only that gradient's nodes.
        self.nodes: Any = ...
        if gradients[0].is_sparse and not group.get("momentum"):
            self.nodes = tuple(gradients[0].indices())

        self.start = self._values()
        self.tensors = []
        for parameter, start, gradient in zip(self.parameters, self.start, gradients, strict=True):
            tensor = torch.empty_like(parameter)
            tensor[self.nodes] = start
            tensor.grad = gradient.to(parameter.dtype)
            self.tensors.append(tensor)

    def _gradients(self) -> list[Tensor]:
        """The gradients of the stand-ins."""
        of_weight = self.parameters[0].grad.to(self.scale.dtype)
        if not self.has_bias:
            return [_map_values(of_weight, lambda values: values / self.scale)]

        of_bias = self.parameters[1].grad
        from_mean = _map_values(of_bias, lambda values: values[..., None] * self.mean)
        if of_weight.is_sparse and not from_mean.is_sparse:
            of_weight = of_weight.to_dense()
        return [_map_values(of_weight - from_mean, lambda values: values / self.scale), of_bias]

    def _values(self) -> list[Tensor]:
        """The values of the stand-ins, at the nodes that the step touches."""
        weight = self.parameters[0][self.nodes]
        values = [weight * self.scale]
        if self.has_bias:
            values.append(self.parameters[1][self.nodes] + (weight * self.mean).sum(-1))
        return [value.to(weight.dtype) for value in values]

    def bring_in(self) -> None:
        """Put the stand-ins in the group, and hand them the optimiser's state."""
        self._swap(self.parameters, self.tensors)
        setattr(self.tensors[0], OWNER_ATTRIBUTE, self)
        # No hook runs if the step raises, and zero_grad would then clear only the stand-ins.
        vars(self.optimizer)["zero_grad"] = partial(_zero_grad_after_failure, self.optimizer)

    def take_out(self) -> None:
        """Undo `bring_in`."""
        self._swap(self.tensors, self.parameters)
        delattr(self.tensors[0], OWNER_ATTRIBUTE)
        vars(self.optimizer).pop("zero_grad", None)

    def _swap(self, old: list[Tensor], new: list[Tensor]) -> None:
        replacements = dict(zip(old, new, strict=True))
        self.group["params"] = [replacements.get(tensor, tensor) for tensor in self.group["params"]]
        state = self.optimizer.state
        for old_tensor, new_tensor in replacements.items():
            if old_tensor in state:
                state[new_tensor] = state.pop(old_tensor)

    def move_parameters(self) -> None:
        """Move the splits as the optimiser has moved their stand-ins."""
        # Converting the move, and not the result, adds no rounding to a split that stood still.
        moves = [
            tensor[self.nodes] - start
            for tensor, start in zip(self.tensors, self.start, strict=True)
        ]
        weight = self.parameters[0]
        old_weight = weight[self.nodes]
        new_weight = (old_weight + moves[0] / self.scale).to(weight.dtype)
        if self.has_bias:
            bias = self.parameters[1]
            bias_move = moves[1] - ((new_weight - old_weight) * self.mean).sum(-1)
            bias[self.nodes] = (bias[self.nodes] + bias_move).to(bias.dtype)
        weight[self.nodes] = new_weight


def _like(weight: Any, statistics: Tensor) -> list[Tensor]:
    """The mean and the scale, in a form that can multiply this weight."""
    if not is_sharded(weight):
        return list(statistics)

    from torch.distributed.tensor import DTensor

    return [DTensor.from_local(each, weight.device_mesh) for each in statistics]


def _map_values(gradient: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply a linear function to each node's part of a gradient, which may be row-sparse."""
    if not gradient.is_sparse:
        return function(gradient)
    gradient = gradient.coalesce()
    values = function(gradient.values())
    shape = gradient.shape[: gradient.sparse_dim()] + values.shape[1:]
    return torch.sparse_coo_tensor(
        gradient.indices(), values, shape, is_coalesced=True, check_invariants=False
    )


# The hooks.


def _groups_with_statistics(optimizer: Optimizer) -> list[Group]:
    groups = [group for group in optimizer.param_groups if group["params"]]
    return [group for group in groups if group.get(STATISTICS_KEY) is not None]


def _follow_announcements(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        is_from_param_groups = GAMMA_KEY in group and len(group["params"]) > 0
        if is_from_param_groups and hasattr(group["params"][0], STATISTICS_KEY):
            group[STATISTICS_KEY] = getattr(group["params"][0], STATISTICS_KEY)


@torch.no_grad()
def _bring_in_stand_ins(optimizer: Optimizer) -> None:
    for group in _groups_with_statistics(optimizer):
        # A group lacks its weight if an earlier layer shares it.
        weight = group["params"][0]
        if weight.dim() == 3 and weight.grad is not None:
            StandIns(optimizer, group).bring_in()


@torch.no_grad()
def _take_out_stand_ins(optimizer: Optimizer, *, keep_moves: bool) -> None:
    for group in _groups_with_statistics(optimizer):
        stand_ins = getattr(group["params"][0], OWNER_ATTRIBUTE, None)
        if stand_ins is not None:
            stand_ins.take_out()
            if keep_moves:
                stand_ins.move_parameters()


def _zero_grad_after_failure(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
    _take_out_stand_ins(optimizer, keep_moves=False)
    optimizer.zero_grad(*args, **kwargs)


def _before_step(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """Give the step a closure that brings in the stand-ins.

    A step calls its closure first. By then the optimiser's own hooks have seen the real parameters,
    and the caller's closure, as in Lightning, has computed their gradients.
    """
    _follow_announcements(optimizer)
    if not _groups_with_statistics(optimizer):
        return None
    # Stand-ins are still there if the last step raised, or if this one is inside a subclass's.
    _take_out_stand_ins(optimizer, keep_moves=True)

    # The first argument is the optimiser.
    is_positional = len(args) > 1
    callers_closure = args[1] if is_positional else kwargs.get("closure")

    # torch.compile cannot trace an optimiser whose parameters are replaced.
    @torch.compiler.disable
    def closure() -> Any:
        # Some optimisers call this again after they have moved the parameters.
        _take_out_stand_ins(optimizer, keep_moves=True)
        loss = None if callers_closure is None else callers_closure()
        # If this step is inside another, as in a subclass, that one has just brought in its own.
        _take_out_stand_ins(optimizer, keep_moves=False)
        _bring_in_stand_ins(optimizer)
        return loss

    if is_positional:
        return (args[0], closure, *args[2:]), kwargs
    return args, kwargs | {"closure": closure}


def _after_step(optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
    if _groups_with_statistics(optimizer):
        _take_out_stand_ins(optimizer, keep_moves=True)


register_optimizer_step_pre_hook(_before_step)
register_optimizer_step_post_hook(_after_step)
