"""Training by epochs, as in the paper, and the scores of a trained model."""

from collections.abc import Callable
from functools import partial
from math import ceil
from typing import Any

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

from tel_triton.bench.training import train
from tel_triton.datasets import Examples
from tel_triton.interpret import shrink_splits

ADAM = partial(torch.optim.Adam, fused=True)
EVALUATION_BATCH_SIZE = 512


def train_epochs(
    model: nn.Module,
    examples: Examples,
    *,
    epochs: int,
    batch_size: int,
    learning_rate: float,
    split_l2: float = 0.0,
    split_l1: float = 0.0,
    anneal: bool = True,
    adam: Callable[..., torch.optim.Optimizer] = ADAM,
    after_epoch: Callable[[], None] = lambda: None,
) -> None:
    """Train a classifier in place, on cross-entropy.

    Args:
        model: From x [rows, ...] to logits [rows, classes].
        examples: The training rows. They are moved to the model's device.
        epochs: Each takes every row once, in a new order.
        batch_size: The most rows in a batch.
        learning_rate: The same for all parameters. `TreeEnsemble.param_groups` is not used, since
            it would cancel the effect of gamma, which these experiments vary.
        split_l2: The weight decay of the split weights.
        split_l1: After each step, all but the largest of a split's weights move towards zero by
            this multiple of the learning rate.
        anneal: Whether the learning rate falls to zero along a cosine.
        adam: Makes the optimiser, from the parameter groups and the learning rate.
        after_epoch: Called after each epoch.
    """
    x, y = examples.to(_device_of(model))
    split_weights, other_parameters = _separate_split_weights(model)
    groups: list[dict[str, Any]] = [
        {"params": split_weights, "weight_decay": split_l2},
        {"params": other_parameters},
    ]
    optimizer = adam(groups, learning_rate)
    steps_per_epoch = ceil(len(y) / batch_size)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * steps_per_epoch)

    def after_step() -> None:
        if split_l1:
            shrinkage = split_l1 * optimizer.param_groups[0]["lr"]
            for weight in split_weights:
                shrink_splits(weight, shrinkage)
        if anneal:
            schedule.step()

    for _ in range(epochs):
        order = torch.randperm(len(y), device=y.device)
        # The batches are nearly equal, since batch normalisation fails on a last batch of one row.
        batches = order.tensor_split(steps_per_epoch)
        train(model, x, y, optimizer, batches, after_step=after_step)
        after_epoch()


@torch.no_grad()
def outputs(model: nn.Module, x: np.ndarray) -> Tensor:
    """The model's outputs for x [rows, ...], on its device. It is left in evaluation mode."""
    model.eval()
    device = _device_of(model)
    batches = torch.as_tensor(x).split(EVALUATION_BATCH_SIZE)
    return torch.cat([model(batch.to(device)) for batch in batches])


def probabilities(model: nn.Module, x: np.ndarray) -> np.ndarray:
    """The softmax of the model's outputs for x [rows, ...], as float64 [rows, classes]."""
    # In float32, confident predictions round to 1, and the ties lower the AUC.
    logits = outputs(model, x).double()
    return logits.softmax(dim=1).cpu().numpy()


def auc(y: np.ndarray, probability: np.ndarray) -> float:
    """The area under the ROC curve of each class against the rest, averaged over the classes.

    Args:
        y: The labels, [rows].
        probability: [rows, classes].
    """
    classes = probability.shape[1]
    one_hot = np.eye(classes)[y]
    return float(roc_auc_score(one_hot, probability))


def accuracy(y: np.ndarray, probability: np.ndarray) -> float:
    """The share of rows whose most probable class is their label.

    Args:
        y: The labels, [rows].
        probability: [rows, classes]. Logits serve as well.
    """
    return float(np.mean(probability.argmax(axis=1) == y))


def count_parameters(model: nn.Module) -> int:
    """How many numbers the model's parameters hold."""
    return sum(parameter.numel() for parameter in model.parameters())


def _separate_split_weights(model: nn.Module) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    """The model's split weights, and its other parameters."""
    split_weights = []
    others = []
    for name, parameter in model.named_parameters():
        if name.endswith("split_weight"):
            split_weights.append(parameter)
        else:
            others.append(parameter)
    return split_weights, others


def _device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device
