"""The network of both CNN experiments: two convolutions and a head.

The settings say what the head is:

    dropout: Before the head.
    trees, depth, gamma: If present, the head's first layer is a `TreeEnsemble`, and else linear.
    width, hidden_dropout: If present, that layer is a hidden one, with `width` outputs.
    layers: The number of hidden layers, which is 1 by default.
    max_parameters: If present, `size_within_limit` chooses the trees or the width.
"""

from bisect import bisect_right

import numpy as np
import torch
from torch import Tensor, nn

import tel_triton as tel
from experiments.run import Row, Run
from experiments.training import accuracy, count_parameters, train_epochs
from tel_triton.datasets import Examples

BATCH_SIZE = 128
# The numbers of trees or units that a small head may have.
SMALL_HEAD_SIZES = range(1, 256)


def build(settings: Row, training: Examples, channels: tuple[int, int]) -> nn.Module:
    """Make an untrained network.

    Args:
        settings: As at the top of this file.
        training: Images [rows, channels, height, width], which give the input and output sizes.
        channels: The output channels of the two convolutions.
    """
    model = nn.Sequential()
    in_channels = training.x.shape[1]
    for out_channels in channels:
        model.extend([nn.Conv2d(in_channels, out_channels, 3), nn.MaxPool2d(2), nn.ReLU()])
        in_channels = out_channels

    one_image = torch.as_tensor(training.x[:1])
    features = model(one_image).numel()
    model.extend([nn.Flatten(), nn.BatchNorm1d(features), nn.Dropout(settings["dropout"])])
    model.extend(_head(settings, features, training.classes))
    return model


def size_within_limit(settings: Row, training: Examples, channels: tuple[int, int]) -> Row:
    """Find the largest head that keeps the network within `settings["max_parameters"]`.

    The arguments are those of `build`.

    Returns:
        The setting "trees" or "width", which is at least 1. It is empty if there is no limit.
    """
    if "max_parameters" not in settings:
        return {}
    name = "trees" if "depth" in settings else "width"

    def parameters_at(size: int) -> int:
        return count_parameters(build(settings | {name: size}, training, channels))

    # The sizes start at 1, so the number of them that fit is also the largest that fits.
    largest = bisect_right(SMALL_HEAD_SIZES, settings["max_parameters"], key=parameters_at)
    return {name: max(1, largest)}


def fit(run: Run, training: Examples, epochs: int, settings: Row) -> nn.Module:
    """Build a network and train it, at the settings' "learning_rate" and any "split_l2"."""
    model = build(settings, training, run.budget.channels)
    # On one CPU core, a step took 8 ms with channels last, against 14 ms.
    model.to(run.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    train_epochs(
        model,
        training,
        epochs=epochs,
        batch_size=BATCH_SIZE,
        learning_rate=settings["learning_rate"],
        split_l2=settings.get("split_l2", 0.0),
    )
    return model


def scores(logits: Tensor, y: np.ndarray) -> Row:
    """The "loss" and "accuracy" of logits [rows, classes] on the CPU, against labels [rows]."""
    loss = nn.functional.cross_entropy(logits, torch.as_tensor(y))
    return {"loss": loss.item(), "accuracy": accuracy(y, logits.numpy())}


def _head(settings: Row, features: int, classes: int) -> list[nn.Module]:
    width = settings.get("width", classes)
    layers: list[nn.Module] = []
    if "trees" in settings:
        trees = settings["trees"]
        depth = settings["depth"]
        layers.append(tel.TreeEnsemble(features, width, trees, depth, gamma=settings["gamma"]))
    else:
        layers.append(nn.Linear(features, width))

    if "width" in settings:
        further_hidden_layers = settings.get("layers", 1) - 1
        for units in [width] * further_hidden_layers + [classes]:
            layers += [nn.ReLU(), nn.Dropout(settings["hidden_dropout"]), nn.Linear(width, units)]
    return layers
