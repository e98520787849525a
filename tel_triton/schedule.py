"""Annealing gamma during training."""

from typing import Any

import torch
from torch import nn

from .checks import check_count, check_gamma
from .layer import TreeEnsemble


class GammaScheduler:
    """Takes gamma from its present value to `final_gamma`, by the same factor at each of `total_steps` steps.

    It serves every TreeEnsemble in `model`, and is used as a learning-rate scheduler is: call `step()` after
    the optimiser's, and save `state_dict()` with checkpoints. Override `get_gamma` for another curve.
    """

    def __init__(self, model: nn.Module, final_gamma: float, total_steps: int) -> None:
        check_gamma(final_gamma, torch.device("cpu"))
        check_count("total_steps", total_steps)
        self.layers = [module for module in model.modules() if isinstance(module, TreeEnsemble)]
        if not self.layers:
            raise ValueError(f"model must hold a TreeEnsemble, got {type(model).__name__} with none")
        self.base_gammas = [layer.gamma for layer in self.layers]
        self.final_gamma, self.total_steps, self.last_step = float(final_gamma), total_steps, 0

    def get_gamma(self, base_gamma: float, step: int) -> float:
        if step >= self.total_steps:
            return self.final_gamma
        return base_gamma * (self.final_gamma / base_gamma) ** (step / self.total_steps)

    def get_last_gamma(self) -> list[float]:
        """Each layer's gamma. Unlike `layer.gamma`, this does not wait for the GPU."""
        return [self.get_gamma(base_gamma, self.last_step) for base_gamma in self.base_gammas]

    def step(self) -> None:
        self.last_step += 1
        self._set_gammas()

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "layers"}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if len(state["base_gammas"]) != len(self.layers):
            raise ValueError(f"state must be for {len(self.layers)} layers, got one for {len(state['base_gammas'])}")
        vars(self).update(state)
        self._set_gammas()

    def _set_gammas(self) -> None:
        for layer, gamma in zip(self.layers, self.get_last_gamma(), strict=True):
            layer.gamma = gamma
