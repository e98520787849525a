"""Annealing gamma during training."""

from typing import Any

import numpy as np
from torch import nn
from torch.optim import Optimizer

from .checks import check_count, is_capturing
from .groups import follow_gamma, layers_of
from .layer import fixed_gamma


class GammaScheduler:
    """Takes gamma from its present value to `final_gamma`, by the same factor at each of `total_steps` steps.

    It serves every TreeEnsemble in `model`, and is used as a learning-rate scheduler is: call `step()` after
    the optimiser's, and save `state_dict()` with checkpoints. Override `get_gamma` for another curve.

    Given the `optimizer`, the splits' learning rate follows gamma. The factor is applied within each of the
    optimiser's steps, on top of a group's "lr", which is left to you and to any learning-rate scheduler.
    """

    def __init__(
        self,
        model: nn.Module,
        final_gamma: float,
        total_steps: int,
        optimizer: Optimizer | None = None,
    ) -> None:
        check_count("total_steps", total_steps)
        self.final_gamma, self.total_steps, self.last_step = (
            fixed_gamma(final_gamma),
            int(total_steps),
            0,
        )
        self.layers, self.optimizer = layers_of(model), optimizer
        if not self.layers:
            raise ValueError(
                f"model must hold a TreeEnsemble, got {type(model).__name__} with none"
            )
        self.base_gammas = [layer.gamma for layer in self.layers]
        if optimizer is not None:
            self._set_gammas(
                self.base_gammas
            )  # a loader may have filled the buffer without telling the layer
            follow_gamma(optimizer, self.layers)

    def get_gamma(self, base_gamma: float, step: int) -> float:
        if step >= self.total_steps:
            return self.final_gamma
        return base_gamma * (self.final_gamma / base_gamma) ** (step / self.total_steps)

    def get_last_gamma(self) -> list[float]:
        """Each layer's gamma. Unlike `layer.gamma`, this does not wait for the GPU."""
        return [
            float(self.get_gamma(base_gamma, self.last_step)) for base_gamma in self.base_gammas
        ]

    def step(self) -> None:
        if is_capturing(self.layers[0].gamma_value):
            raise RuntimeError(
                "call GammaScheduler.step() outside the CUDA graph: every replay would set one gamma"
            )
        self.last_step += 1
        self._set_gammas(self.get_last_gamma())

    def state_dict(self) -> dict[str, Any]:
        """A subclass's attributes are included."""
        return {
            name: _plain(value)
            for name, value in vars(self).items()
            if name not in ("layers", "optimizer")
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if len(state["base_gammas"]) != len(self.layers):
            raise ValueError(
                f"state must be for {len(self.layers)} layers, got one for {len(state['base_gammas'])}"
            )
        vars(self).update(state)
        self._set_gammas(self.get_last_gamma())

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"optimizer": None} | state)
        if self.optimizer is not None:  # a copied or pickled optimiser has lost its hooks
            follow_gamma(self.optimizer, self.layers)

    def _set_gammas(self, gammas: list[float]) -> None:
        for layer, gamma in zip(self.layers, gammas, strict=True):
            layer.gamma = gamma


def _plain(value: Any) -> Any:
    """A copy with Python's numbers in place of NumPy's, which `torch.load` refuses."""
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    if type(value) is dict:
        return {_plain(key): _plain(each) for key, each in value.items()}
    return value.tolist() if isinstance(value, (np.generic, np.ndarray)) else value
