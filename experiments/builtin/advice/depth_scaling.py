"""When do deeper trees pay, with and without `init_from_data` and a target, beside an MLP?

Protocol: for each seed, data set and depth, train trees for a fixed number of steps with row-sparse
gradients. They start from random splits, or from splits placed by `init_from_data`, and each kind
trains with and without a target for the leaves. Then train an MLP for as long as the slower placed
trees took. The data sets are a photograph, to be learned as a function from position to colour,
and a PMLB table.

Columns, with a line for each seed, data set, depth and model:
    model: A key of `TREE_MODELS`, or "mlp".
    target_leaves: Empty if there is none.
    steps, seconds: How long it trained. Placing the splits is included.
    test_quality, training_quality: Accuracy, or for the photograph the peak signal-to-noise ratio
        in dB.
    reached_leaves: The mean for a training row in a tree.
    used_leaves: The share of the leaves that some training row reaches.
"""

import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from math import cos, pi
from typing import NamedTuple

import numpy as np
import torch
from sklearn.datasets import load_sample_image
from torch import Tensor, nn

import tel_triton as tel
from experiments import data
from experiments.run import Results, Row, Run
from experiments.training import accuracy, outputs, probabilities
from tel_triton.bench.training import cross_entropy, squared_error, train
from tel_triton.bench.user_data.table import CLASSES
from tel_triton.datasets import Examples, standardise

TARGETS = CLASSES

TREES = 4
STEPS = 400
WARM_UP_STEPS = 2
LEARNING_RATE = 0.015
# Of 4, 8 and 16, the least that lost no accuracy on validation rows of the table, at depth 12.
TARGET_LEAVES = 8
MLP_WIDTH = 128
MLP_BATCH_SIZE = 1024


class TreeModel(NamedTuple):
    """Whether `init_from_data` places the splits, and whether the leaves have a target."""

    is_placed: bool
    has_target: bool


TREE_MODELS = {
    "random": TreeModel(is_placed=False, has_target=False),
    "random_target": TreeModel(is_placed=False, has_target=True),
    "placed": TreeModel(is_placed=True, has_target=False),
    "placed_target": TreeModel(is_placed=True, has_target=True),
}


class Recipe(NamedTuple):
    """A data set's settings. The MLP's were the best of about five, on part of the training rows.

    Attributes:
        batch_size: The trees'.
        mlp_rate: The MLP's learning rate.
        frequency: Of the MLP's Fourier features, without which it fits no detail. 0 for none.
    """

    batch_size: int
    mlp_rate: float
    frequency: float


RECIPES = {
    "photograph": Recipe(batch_size=4096, mlp_rate=0.02, frequency=20),
    "sleep": Recipe(batch_size=1024, mlp_rate=0.03, frequency=0),
}


def measure(run: Run) -> Results:
    """Run every model at each seed, data set and depth, in this process."""
    budget = run.budget
    steps = budget.max_steps or STEPS
    seeds = range(budget.variant_seeds)
    datasets = [budget.own_table] if budget.own_table else list(RECIPES)
    for seed, dataset, depth in run.grid(seeds, datasets, budget.scaling_depths):
        point: Row = {"dataset": dataset, "seed": seed, "depth": depth}

        placed_seconds = []
        for model, chosen in TREE_MODELS.items():
            settings: Row = point | {"model": model, "steps": steps}
            row = run.once(partial(tree_trial, run.device, **settings), **settings)
            if chosen.is_placed:
                placed_seconds.append(row["seconds"])
            yield row

        seconds = max(placed_seconds)
        trial = partial(mlp_trial, run.device, dataset, seed, seconds)
        yield run.once(trial, **point, model="mlp", seconds=seconds)


def tree_trial(
    device: torch.device, dataset: str, seed: int, depth: int, model: str, steps: int
) -> Row:
    """Time and score the training of one of `TREE_MODELS`."""
    chosen = TREE_MODELS[model]
    target_leaves = min(TARGET_LEAVES, 2**depth // 2) if chosen.has_target else None
    training, test = _load(dataset, seed)
    x, y = training.to(device)
    features = x.shape[1]
    batch_size = _recipe(dataset).batch_size

    def train_layer(steps: int) -> tel.TreeEnsemble:
        layer = tel.TreeEnsemble(
            features,
            _output_width(training),
            TREES,
            depth,
            target_leaves=target_leaves,
            sparse_grad=True,
            device=device,
        )
        if chosen.is_placed:
            layer.init_from_data(x)
        groups = tel.param_groups(layer, LEARNING_RATE)
        _fit(layer, x, y, groups, batch_size, progress=lambda step: step / steps)
        return layer

    # An untimed run compiles the kernels.
    train_layer(WARM_UP_STEPS)
    start = _clock(device)
    layer = train_layer(steps)
    seconds = _clock(device) - start

    report = layer.sparsity_report(x)
    return {
        "target_leaves": target_leaves,
        "seconds": seconds,
        "test_quality": _quality(layer, test),
        "training_quality": _quality(layer, training),
        "reached_leaves": report.reached_leaves,
        "used_leaves": 1 - report.unused_leaves / report.rows_per_leaf.numel(),
    }


def mlp_trial(device: torch.device, dataset: str, seed: int, seconds: float) -> Row:
    """Train the MLP for this many seconds, and score it."""
    training, test = _load(dataset, seed)
    x, y = training.to(device)
    recipe = _recipe(dataset)
    model = _build_mlp(x.shape[1], _output_width(training), recipe.frequency).to(device)
    start = _clock(device)

    def share_of_time_used(step: int) -> float:
        return (_clock(device) - start) / seconds

    groups = tel.param_groups(model, recipe.mlp_rate)
    steps = _fit(model, x, y, groups, MLP_BATCH_SIZE, progress=share_of_time_used)
    return {
        "steps": steps,
        "test_quality": _quality(model, test),
        "training_quality": _quality(model, training),
    }


class FourierFeatures(nn.Linear):
    """The sines of `MLP_WIDTH` trained projections.

    Args:
        features: The input's width.
        frequency: The standard deviation of the initial weights.
    """

    def __init__(self, features: int, frequency: float) -> None:
        super().__init__(features, MLP_WIDTH)
        nn.init.normal_(self.weight, std=frequency)
        nn.init.uniform_(self.bias, -pi, pi)

    def forward(self, x: Tensor) -> Tensor:
        """From x [rows, features] to [rows, MLP_WIDTH]."""
        return super().forward(x).sin()


def _build_mlp(features: int, output_width: int, frequency: float) -> nn.Module:
    model = nn.Sequential()
    if frequency:
        model.append(FourierFeatures(features, frequency))
    else:
        model.extend([nn.Linear(features, MLP_WIDTH), nn.ReLU()])
    model.extend([nn.Linear(MLP_WIDTH, MLP_WIDTH), nn.ReLU(), nn.Linear(MLP_WIDTH, output_width)])
    return model


def _fit(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    groups: list[Row],
    batch_size: int,
    progress: Callable[[int], float],
) -> int:
    """Train on a cosine schedule until `progress(steps)` reaches 1, and return the steps taken."""
    optimizer = tel.LazyAdam(groups)
    initial_rates = [group["lr"] for group in groups]
    steps = 0

    def batches() -> Iterator[Tensor]:
        nonlocal steps
        while True:
            share_done = progress(steps)
            if share_done >= 1:
                return
            for group, rate in zip(optimizer.param_groups, initial_rates, strict=True):
                group["lr"] = rate * (1 + cos(pi * share_done)) / 2
            yield torch.randint(len(x), (batch_size,)).to(x.device)
            steps += 1

    loss = squared_error if y.is_floating_point() else cross_entropy
    train(model, x, y, optimizer, batches(), loss=loss)
    return steps


def _recipe(dataset: str) -> Recipe:
    """A user's table takes the settings of the PMLB table."""
    return RECIPES.get(dataset, RECIPES["sleep"])


@cache
def _load(dataset: str, seed: int) -> tuple[Examples, Examples]:
    if dataset == "photograph":
        return _load_photograph(seed)
    return data.standardised(dataset, seed)


def _load_photograph(seed: int) -> tuple[Examples, Examples]:
    """A row for each pixel: x is its position, and y its colour less the mean training colour."""
    image = load_sample_image("china.jpg") / data.MAX_PIXEL
    positions = np.indices(image.shape[:2], np.float32).reshape(2, -1).T
    colours = image.reshape(-1, 3)
    training, test = standardise(*Examples(positions, colours).divide(seed))
    mean_colour = training.y.mean(axis=0)
    return Examples(training.x, training.y - mean_colour), Examples(test.x, test.y - mean_colour)


def _output_width(examples: Examples) -> int:
    return examples.classes if examples.has_classes else examples.y.shape[1]


def _quality(model: nn.Module, examples: Examples) -> float:
    """Accuracy, or the peak signal-to-noise ratio in dB of colours whose range is 1."""
    if examples.has_classes:
        return accuracy(examples.y, probabilities(model, examples.x))
    predicted = outputs(model, examples.x).cpu().numpy()
    mean_squared_error = np.square(predicted - examples.y).mean()
    return float(-10 * np.log10(mean_squared_error))


def _clock(device: torch.device) -> float:
    """Seconds: wall time on a GPU, and on a CPU this process's time over all its threads."""
    if device.type == "cpu":
        return time.process_time()
    torch.cuda.synchronize(device)
    return time.perf_counter()
