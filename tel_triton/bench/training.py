"""The training loop of every measurement."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn


def cross_entropy(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return nn.functional.cross_entropy(model(x), y)


def train(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    optimizer: torch.optim.Optimizer,
    batches: Iterable[Tensor],
    *,
    loss: Callable[..., Tensor] = cross_entropy,
    after_step: Callable[[], object] = lambda: None,
) -> None:
    """Take a step on `loss(model, x, y)` for each batch of row numbers. No gradient is left behind."""
    model.train()
    for batch in batches:
        loss(model, x[batch], y[batch]).backward()
        optimizer.step()
        optimizer.zero_grad()
        after_step()


def random_batches(x: Tensor, steps: int, batch_size: int) -> Tensor:
    """Row numbers drawn with replacement. The CPU draws them, so that a seed gives the same ones on any device."""
    return torch.randint(len(x), (steps, batch_size)).to(x.device)
