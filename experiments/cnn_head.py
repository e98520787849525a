"""A small CNN under a dense head, a TEL head, and a head with TEL as its hidden layer.

Each head is tuned for validation loss, which ignores size. So a "small" head of each kind is also tuned, with
as many units or trees as leave the network an eighth of the size of the tuned dense one (and at least one).
"""

from bisect import bisect_right
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from optuna.distributions import FloatDistribution as Float
from optuna.distributions import IntDistribution as Int
from torch import Tensor, nn

import tel_triton as tel
from tel_triton.datasets import Examples

from . import data
from .budgets import Budget
from .run import Results, Row, Run
from .training import accuracy, count_parameters, outputs, train_epochs
from .tuning import Space, tune

HEADS = (
    "dense",
    "tel",
    "tel_hidden",
    "tel_small",
    "dense_small",
)  # "dense" first: it sets the limit
SHRINK = 8
BATCH_SIZE = 128


def space(head: str, budget: Budget, max_parameters: int) -> Space:
    shared: Space = {
        "learning_rate": Float(budget.min_learning_rate, 0.03, log=True),
        "dropout": Float(0, 0.5),
    }
    hidden: Space = {"hidden_dropout": Float(0, 0.5)}
    tree: Space = {
        "depth": Int(
            2, 4
        ),  # with 64 trees, 960 hyperplanes: about as many as the widest dense head
        # Adam moves a logit in proportion to its hundreds of inputs, so the band must be wider than on a
        # table: Fashion-MNIST's validation loss is 0.44 at gamma 0.2, 0.36 at 1 and 0.34 at 5.
        "gamma": Float(10 * budget.min_gamma, 100, log=True),
        "split_l2": Float(1e-6, 1e-2, log=True),
    }
    heads: dict[str, Space] = {
        "dense": hidden | {"width": Int(32, 1024, log=True)},
        "tel": tree | {"trees": Int(4, 64, log=True)},
        "tel_hidden": tree
        | hidden
        | {"trees": Int(4, 64, log=True), "width": Int(16, 64, log=True)},
        "tel_small": tree | {"max_parameters": max_parameters},
        "dense_small": hidden | {"max_parameters": max_parameters},
    }
    return shared | heads[head]


def build(settings: Row, training: Examples, channels: tuple[int, int]) -> nn.Module:
    model = nn.Sequential()
    for inputs, width in zip((training.x.shape[1], channels[0]), channels, strict=True):
        model.extend([nn.Conv2d(inputs, width, 3), nn.MaxPool2d(2), nn.ReLU()])
    features = model(torch.as_tensor(training.x[:1])).numel()
    model.extend([nn.Flatten(), nn.BatchNorm1d(features), nn.Dropout(settings["dropout"])])

    width = settings.get("width", training.classes)
    if "trees" in settings:
        model.append(
            tel.TreeEnsemble(
                features, width, settings["trees"], settings["depth"], gamma=settings["gamma"]
            )
        )
    else:
        model.append(nn.Linear(features, width))
    if "width" in settings:
        for units in [width] * (settings.get("layers", 1) - 1) + [training.classes]:
            model.extend(
                [nn.ReLU(), nn.Dropout(settings["hidden_dropout"]), nn.Linear(width, units)]
            )
    return model


def size_within_limit(settings: Row, training: Examples, channels: tuple[int, int]) -> Row:
    """A small head's trees or width; nothing for the others."""
    if "max_parameters" not in settings:
        return {}
    name = "trees" if "depth" in settings else "width"

    def parameters(size: int) -> int:
        return count_parameters(build(settings | {name: size}, training, channels))

    return {name: max(1, bisect_right(range(1, 256), settings["max_parameters"], key=parameters))}


def fit(run: Run, training: Examples, epochs: int, settings: Row) -> nn.Module:
    model = build(settings, training, run.budget.channels)
    # Channels-last took 8 ms a step on one CPU core, against 14 ms.
    model.to(run.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    recipe = {name: settings[name] for name in ("learning_rate", "split_l2") if name in settings}
    train_epochs(model, training, epochs=epochs, batch_size=BATCH_SIZE, **recipe)
    return model


def scores(logits: Tensor, y: np.ndarray) -> Row:
    loss = nn.functional.cross_entropy(logits, torch.as_tensor(y)).item()
    return {"loss": loss, "accuracy": accuracy(y, logits.numpy())}


def fit_and_score(
    run: Run, training: Examples, held_out: Examples, epochs: int, settings: Row
) -> Row:
    size = size_within_limit(settings, training, run.budget.channels)
    model = fit(run, training, epochs, settings | size)
    scored = scores(outputs(model, held_out.x).cpu(), held_out.y)
    return size | scored | {"score": -scored["loss"], "parameters": count_parameters(model)}


def tune_head(
    run: Run, dataset: str, head: str, search: Space, validate: Callable[..., Row]
) -> tuple[Row, Row]:
    """The best of the trials `validate(run, fitting, validation, epochs, settings)`, and what labels its results."""
    budget = run.budget
    training, _ = data.images(dataset, budget.max_images)
    fitting, validation = training.at_most(budget.cnn_tuning_images).divide(seed=0, held_out=0.2)
    labels: Row = {
        "dataset": dataset,
        "head": head,
        "channels": str(budget.channels),
        "batch_size": BATCH_SIZE,
    }
    labels["train_rows"] = len(training.y)
    tuning: Row = {"tuning_rows": len(fitting.y), "tuning_epochs": budget.cnn_tuning_epochs}
    trial = partial(validate, run, fitting, validation, budget.cnn_tuning_epochs)
    best = tune(run, search, trial, seed=0, **labels, **tuning)
    return best | {"cost": tuning | best["cost"]}, labels | {"epochs": budget.cnn_epochs} | best[
        "settings"
    ]


def task(run: Run, dataset: str, head: str, max_parameters: int) -> Results:
    budget = run.budget
    best, labels = tune_head(run, dataset, head, space(head, budget, max_parameters), fit_and_score)
    final = partial(
        fit_and_score,
        run,
        *data.images(dataset, budget.max_images),
        budget.cnn_epochs,
        best["settings"],
    )
    for seed in range(budget.seeds):
        row = run.once(final, seed=seed, **labels)
        del row["score"]
        yield row | {"validation_loss": best["loss"]} | best["cost"]


def measure(run: Run) -> Results:
    for dataset in run.budget.image_sets:
        yield from (dense := list(run.each(task, [dataset], HEADS[:1], [0])))
        yield from run.each(task, [dataset], HEADS[1:], [dense[0]["parameters"] // SHRINK])
