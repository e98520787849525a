"""Held-out quality against depth and training time, with and without `init_from_data`, beside an MLP.

Trees take a fixed number of sparse steps. The MLP trains for as long as the placed trees of each depth took.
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
from tel_triton.bench.training import cross_entropy, train
from tel_triton.datasets import Examples, standardise

from . import data
from .run import Results, Row, Run
from .training import accuracy, outputs, probabilities

TREES, STEPS, LEARNING_RATE = 4, 400, 0.015
MLP_WIDTH, MLP_BATCH_SIZE = 128, 1024


class Recipe(NamedTuple):
    """The MLP's settings were the best of about five, on a part of the training rows."""

    batch_size: int
    mlp_rate: float
    frequency: float  # of the MLP's Fourier features, without which it fits no detail; 0 for none


RECIPES = {"photograph": Recipe(4096, 0.02, 20), "sleep": Recipe(1024, 0.03, 0)}


class FourierFeatures(nn.Linear):
    def __init__(self, features: int, frequency: float) -> None:
        super().__init__(features, MLP_WIDTH)
        nn.init.normal_(self.weight, std=frequency)
        nn.init.uniform_(self.bias, -pi, pi)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).sin()


@cache
def load(dataset: str, seed: int) -> tuple[Examples, Examples]:
    """The photograph's rows are its pixels, from position to colour, in [0, 1] less the training pixels' mean."""
    if dataset != "photograph":
        return data.standardised(dataset, seed)
    image = load_sample_image("china.jpg") / np.float32(255)
    position = np.indices(image.shape[:2], np.float32).reshape(2, -1).T
    training, test = standardise(*Examples(position, image.reshape(-1, 3)).divide(seed))
    return training._replace(y=training.y - training.y.mean(0)), test._replace(
        y=test.y - training.y.mean(0)
    )


def clock(device: torch.device) -> float:
    """On a CPU it counts this process's work alone, over all its threads."""
    if device.type == "cpu":
        return time.process_time()
    torch.cuda.synchronize(device)
    return time.perf_counter()


def fit(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    groups: list[Row],
    batch_size: int,
    progress: Callable[[int], float],
) -> int:
    """Train on a cosine schedule until `progress(steps)` reaches 1, and return the steps."""
    optimizer, steps, rates = tel.LazyAdam(groups), 0, [group["lr"] for group in groups]

    def batches() -> Iterator[Tensor]:
        nonlocal steps
        while (done := progress(steps)) < 1:
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate * (1 + cos(pi * done)) / 2
            yield torch.randint(len(x), (batch_size,)).to(x.device)
            steps += 1

    train(
        model,
        x,
        y,
        optimizer,
        batches(),
        loss=squared_error if y.is_floating_point() else cross_entropy,
    )
    return steps


def squared_error(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return nn.functional.mse_loss(model(x), y)


def width_of(examples: Examples) -> int:
    return examples.classes if examples.has_classes else examples.y.shape[1]


def quality(model: nn.Module, examples: Examples) -> float:
    """Accuracy, or the peak signal-to-noise ratio in dB."""
    if examples.has_classes:
        return accuracy(examples.y, probabilities(model, examples.x))
    return float(
        -10 * np.log10(np.square(outputs(model, examples.x).cpu().numpy() - examples.y).mean())
    )


def trees(device: torch.device, dataset: str, seed: int, depth: int, model: str, steps: int) -> Row:
    (training, test), recipe = load(dataset, seed), RECIPES[dataset]
    x, y = training.to(device)

    def fitted(steps: int) -> tel.TreeEnsemble:
        layer = tel.TreeEnsemble(
            x.shape[1], width_of(training), TREES, depth, sparse_grad=True, device=device
        )
        if model == "placed":
            layer.init_from_data(x)
        fit(
            layer,
            x,
            y,
            tel.param_groups(layer, LEARNING_RATE),
            recipe.batch_size,
            lambda step: step / steps,
        )
        return layer

    fitted(2)  # untimed, to compile
    start = clock(device)
    layer = fitted(steps)
    seconds, report = clock(device) - start, layer.sparsity_report(x)
    return {
        "seconds": seconds,
        "test_quality": quality(layer, test),
        "training_quality": quality(layer, training),
        "reached_leaves": report.reached_leaves,
        "used_leaves": 1 - report.unused_leaves / report.rows_per_leaf.numel(),
    }


def mlp(device: torch.device, dataset: str, seed: int, seconds: float) -> Row:
    (training, test), recipe = load(dataset, seed), RECIPES[dataset]
    (x, y), features = training.to(device), training.x.shape[1]
    first = (
        [FourierFeatures(features, recipe.frequency)]
        if recipe.frequency
        else [nn.Linear(features, MLP_WIDTH), nn.ReLU()]
    )
    rest = nn.Linear(MLP_WIDTH, MLP_WIDTH), nn.ReLU(), nn.Linear(MLP_WIDTH, width_of(training))
    model, start = nn.Sequential(*first, *rest).to(device), clock(device)
    groups = tel.param_groups(model, recipe.mlp_rate)
    steps = fit(model, x, y, groups, MLP_BATCH_SIZE, lambda _: (clock(device) - start) / seconds)
    return {
        "steps": steps,
        "test_quality": quality(model, test),
        "training_quality": quality(model, training),
    }


def measure(run: Run) -> Results:
    budget, steps = run.budget, run.budget.max_steps or STEPS
    for seed, dataset, depth in run.grid(
        range(budget.variant_seeds), RECIPES, budget.scaling_depths
    ):
        point: Row = {"dataset": dataset, "seed": seed, "depth": depth}
        for model in ("random", "placed"):
            settings: Row = point | {"model": model, "steps": steps}
            yield (row := run.once(partial(trees, run.device, **settings), **settings))
        yield run.once(
            partial(mlp, run.device, dataset, seed, row["seconds"]),
            **point,
            model="mlp",
            seconds=row["seconds"],
        )
