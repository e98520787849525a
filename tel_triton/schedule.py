"""Annealing gamma during training."""

from typing import Any

import numpy as np
from torch import nn
from torch.optim import Optimizer

from ._layer.rate_follower import Owners, follow_gamma
from ._layer.state import gamma_as_float
from .checks import check_count, is_capturing
from .groups import layers_of


class GammaScheduler:
    """Takes gamma from its present value to `final_gamma`, by the same factor at each step.

    Use it like a learning-rate scheduler: call `step()` after the optimiser's, and save
    `state_dict()` with your checkpoints. Override `get_gamma` for another curve.

    Args:
        model: a module with at least one `TreeEnsemble`. Each starts from its own gamma.
        final_gamma: the gamma after `total_steps` steps, and from then on.
        total_steps: how many calls of `step()` it takes to get there.
        optimizer: if it is given, the splits' learning rate follows gamma. The factor is applied
            only within `optimizer.step()`, so a group's "lr" is left to you and to any
            learning-rate scheduler. The splits need groups of their own, as from `param_groups`.

    Attributes:
        base_gammas: each layer's gamma at step 0.
        last_step: how many steps have been taken.

    Example:
        >>> optimizer = torch.optim.Adam(param_groups(model, lr=0.01))
        >>> scheduler = GammaScheduler(model, 0.1, total_steps=1000, optimizer=optimizer)
        >>> for x, y in batches:
        ...     optimizer.zero_grad()
        ...     loss_fn(model(x), y).backward()
        ...     optimizer.step()
        ...     scheduler.step()
    """

    def __init__(
        self,
        model: nn.Module,
        final_gamma: float,
        total_steps: int,
        optimizer: Optimizer | None = None,
    ) -> None:
        check_count("total_steps", total_steps)
        self.final_gamma = gamma_as_float(final_gamma)
        self.total_steps = int(total_steps)
        self.last_step = 0
        self.layers = layers_of(model)
        self.optimizer = optimizer
        if not self.layers:
            raise ValueError(
                f"model must hold a TreeEnsemble, got {type(model).__name__} with none"
            )
        self.base_gammas = [layer.gamma for layer in self.layers]

        if optimizer is not None:
            # The rate follows the gamma that was last set, and a loader may have filled the buffer
            # without setting it.
            self._set_gammas(self.base_gammas)
            self._make_rate_follow(optimizer)

    def get_gamma(self, base_gamma: float, step: int) -> float:
        """The curve of the schedule, which a subclass may replace.

        Args:
            base_gamma: a layer's gamma at step 0.
            step: how many steps have been taken.

        Returns:
            That layer's gamma after those steps.
        """
        if step >= self.total_steps:
            return self.final_gamma
        progress = step / self.total_steps
        return base_gamma * (self.final_gamma / base_gamma) ** progress

    def get_last_gamma(self) -> list[float]:
        """Each layer's scheduled gamma. Unlike `layer.gamma`, this does not wait for the GPU."""
        return [
            float(self.get_gamma(base_gamma, self.last_step)) for base_gamma in self.base_gammas
        ]

    def step(self) -> None:
        """Set each layer's gamma to its next value. This must be outside any CUDA graph."""
        if is_capturing(self.layers[0].gamma_value):
            raise RuntimeError(
                "call GammaScheduler.step() outside the CUDA graph: every replay would set one "
                "gamma"
            )
        self.last_step += 1
        self._set_gammas(self.get_last_gamma())

    def state_dict(self) -> dict[str, Any]:
        """Every attribute but the layers and the optimiser, including those of a subclass."""
        return {
            name: _without_numpy(value)
            for name, value in vars(self).items()
            if name not in ("layers", "optimizer")
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume a schedule, and set each layer's gamma to where it had got.

        Args:
            state: the `state_dict()` of a scheduler for as many layers.
        """
        stored_layers = len(state["base_gammas"])
        if stored_layers != len(self.layers):
            raise ValueError(
                f"state must be for {len(self.layers)} layers, got one for {stored_layers}"
            )
        vars(self).update(state)
        self._set_gammas(self.get_last_gamma())

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A scheduler pickled by version 0.1 has no such attribute.
        self.optimizer = None
        vars(self).update(state)
        # A copied or pickled optimiser has lost its hooks.
        if self.optimizer is not None:
            self._make_rate_follow(self.optimizer)

    def _set_gammas(self, gammas: list[float]) -> None:
        for layer, gamma in zip(self.layers, gammas, strict=True):
            layer.gamma = gamma

    def _make_rate_follow(self, optimizer: Optimizer) -> None:
        # As in `param_groups`, a parameter that several layers share goes to the first of them.
        owners: Owners = {}
        for layer in self.layers:
            for parameter in layer.split_parameters():
                owners.setdefault(parameter, layer)
        follow_gamma(optimizer, owners)


def _without_numpy(value: Any) -> Any:
    """A copy with Python's numbers and lists in place of NumPy's, which `torch.load` refuses."""
    if type(value) in (list, tuple):
        return type(value)(_without_numpy(item) for item in value)
    if type(value) is dict:
        return {_without_numpy(key): _without_numpy(item) for key, item in value.items()}
    if isinstance(value, (np.generic, np.ndarray)):
        return value.tolist()
    return value
