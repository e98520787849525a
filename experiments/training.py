"""The paper's training, by epochs, and the scores of every model."""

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
    """Minimise cross-entropy with Adam.

    All parameters share one learning rate. `TreeEnsemble.param_groups` would cancel gamma's effect, which
    is what these experiments vary. With `anneal`, the rate falls to zero along a cosine. After each step,
    all but the largest of a split's weights move towards zero by `split_l1` times the rate.
    """
    x, y = examples.to(_device(model))
    splits = [value for name, value in model.named_parameters() if name.endswith("split_weight")]
    others = [
        value for name, value in model.named_parameters() if not name.endswith("split_weight")
    ]
    groups: list[dict[str, Any]] = [
        {"params": splits, "weight_decay": split_l2},
        {"params": others},
    ]
    optimizer = adam(groups, learning_rate)
    steps_per_epoch = ceil(len(y) / batch_size)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * steps_per_epoch)

    def after_step() -> None:
        for weight in splits if split_l1 else ():
            shrink_splits(weight, split_l1 * optimizer.param_groups[0]["lr"])
        if anneal:
            schedule.step()

    for _ in range(epochs):
        # Batches of nearly equal size: batch normalisation cannot take a last batch of one row.
        batches = torch.randperm(len(y), device=y.device).tensor_split(steps_per_epoch)
        train(model, x, y, optimizer, batches, after_step=after_step)
        after_epoch()


@torch.no_grad()
def outputs(model: nn.Module, x: np.ndarray) -> Tensor:
    model.eval()
    return torch.cat([model(batch.to(_device(model))) for batch in torch.as_tensor(x).split(512)])


def probabilities(model: nn.Module, x: np.ndarray) -> np.ndarray:
    # In float32, confident predictions round to 1, and the ties lower the AUC.
    return outputs(model, x).double().softmax(1).cpu().numpy()


def auc(y: np.ndarray, probability: np.ndarray) -> float:
    """The mean over classes of the area under the ROC curve of one class against the rest."""
    return float(roc_auc_score(np.eye(probability.shape[1])[y], probability))


def accuracy(y: np.ndarray, probability: np.ndarray) -> float:
    return float(np.mean(probability.argmax(1) == y))


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def _device(model: nn.Module) -> torch.device:
    return next(model.parameters()).device
