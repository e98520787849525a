"""The plain training loop that the benchmarks and the experiments share."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn


def cross_entropy(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """Return the mean cross-entropy of the logits `model(x)` against the class indices `y`."""
    return nn.functional.cross_entropy(model(x), y)


def squared_error(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """The loss for numeric targets, which have the shape of the model's outputs."""
    return nn.functional.mse_loss(model(x), y)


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
    """Take one optimiser step for each batch. No gradient is left on the parameters afterwards.

    Args:
        model: It is put in training mode.
        x: The inputs of all the training rows, [rows, ...].
        y: Their targets, [rows, ...].
        optimizer: It holds the model's parameters.
        batches: For each step, a tensor of indices into `x` and `y`.
        loss: It is called as `loss(model, x[batch], y[batch])`, and returns a scalar.
        after_step: It is called after each step, for example to advance a schedule.

    Example:
        train(model, x, y, optimizer, random_batches(x, steps=200, batch_size=256))
    """
    model.train()
    for batch in batches:
        loss(model, x[batch], y[batch]).backward()
        optimizer.step()
        optimizer.zero_grad()
        after_step()


def random_batches(x: Tensor, steps: int, batch_size: int) -> Tensor:
    """Draw batches of row indices, with replacement.

    The CPU draws them, so that a seed gives the same batches on any device.

    Args:
        x: The rows to draw from, [rows, ...].
        steps: The number of batches.
        batch_size: The number of rows in each.

    Returns:
        [steps, batch_size], on the device of `x`.
    """
    return torch.randint(len(x), (steps, batch_size)).to(x.device)
