"""A small CNN under a dense head, a TEL head, and a head with TEL as its hidden layer.

Each head is tuned for validation loss. "tel_small" is a TEL head tuned under a limit: the whole network may
have an eighth of the parameters of the tuned dense one.
"""

from collections.abc import Iterator
from functools import partial

import torch
from optuna.distributions import FloatDistribution as Float
from optuna.distributions import IntDistribution as Int
from torch import nn

import tel_triton as tel

from . import data
from .budgets import Budget
from .data import Rows
from .run import Row, Run
from .training import count_parameters, outputs, train
from .tuning import Space, tune, tuning_columns

HEADS = ("dense", "tel", "tel_hidden", "tel_small")  # "dense" first: it sets the limit
SHRINK = 8
BATCH_SIZE = 128


def space(head: str, budget: Budget) -> Space:
    shared = {"learning_rate": Float(budget.min_learning_rate, 0.03, log=True), "dropout": Float(0, 0.5)}
    trees = {
        "trees": Int(4, 64, log=True),
        "depth": Int(2, 4),  # with 64 trees, 960 hyperplanes: about as many as the widest dense head
        # Adam moves a logit in proportion to its hundreds of inputs, so the band must be wider than on a
        # table. Fashion-MNIST's validation loss was 0.44 at gamma 0.2, 0.36 at 1 and 0.34 at 5.
        "gamma": Float(10 * budget.min_gamma, 100, log=True),
        "split_l2": Float(1e-6, 1e-2, log=True),
    }
    return (
        shared
        | {
            "dense": {"width": Int(32, 1024, log=True), "hidden_dropout": Float(0, 0.5)},
            "tel": trees,
            "tel_hidden": trees | {"width": Int(16, 64, log=True), "hidden_dropout": Float(0, 0.5)},
            "tel_small": trees | {"trees": 64},
        }[head]
    )


def build(head: str, settings: Row, rows: Rows, channels: tuple[int, int]) -> nn.Module:
    body = nn.Sequential()
    for inputs, width in zip((rows.x.shape[1], channels[0]), channels, strict=True):
        body.extend([nn.Conv2d(inputs, width, 3), nn.MaxPool2d(2), nn.ReLU()])
    features = body(torch.as_tensor(rows.x[:1])).numel()
    body.extend([nn.Flatten(), nn.BatchNorm1d(features), nn.Dropout(settings["dropout"])])

    width = settings.get("width", rows.classes)
    if head == "dense":
        body.append(nn.Linear(features, width))
    else:
        ensemble = partial(
            tel.TreeEnsemble, features, width, depth=settings["depth"], gamma=settings["gamma"]
        )
        trees = settings["trees"]
        if "max_parameters" in settings:
            room = settings["max_parameters"] - count_parameters(body)
            trees = max(1, min(trees, room // count_parameters(ensemble(1))))
        body.append(ensemble(trees))
    if "width" in settings:
        body.extend([nn.ReLU(), nn.Dropout(settings["hidden_dropout"]), nn.Linear(width, rows.classes)])
    return body


def fit_and_score(run: Run, head: str, rows: Rows, held_out: Rows, epochs: int, settings: Row) -> Row:
    model = build(head, settings, rows, run.budget.channels)
    # Channels-last took 8 ms a step on one CPU core, against 14 ms.
    model.to(run.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimiser = {name: settings[name] for name in ("learning_rate", "split_l2") if name in settings}
    train(model, rows, epochs=epochs, batch_size=BATCH_SIZE, **optimiser)
    logits, y = outputs(model, held_out.x).cpu(), torch.as_tensor(held_out.y)
    loss = nn.functional.cross_entropy(logits, y).item()
    accuracy = (logits.argmax(1) == y).double().mean().item()
    return {"score": -loss, "loss": loss, "accuracy": accuracy, "parameters": count_parameters(model)}


def measure(run: Run) -> Iterator[Row]:
    budget, limit = run.budget, {}
    for dataset, head in run.grid(budget.image_sets, HEADS):
        rows, test = data.images(dataset, budget.max_images)
        tuning_rows, validation = rows.at_most(budget.cnn_tuning_images).divide(0.2, seed=0)
        cell: Row = {
            "dataset": dataset,
            "head": head,
            "channels": str(budget.channels),
            "batch_size": BATCH_SIZE,
        }
        tuning: Row = {"tuning_rows": len(tuning_rows.y), "tuning_epochs": budget.cnn_tuning_epochs}
        validate = partial(fit_and_score, run, head, tuning_rows, validation, budget.cnn_tuning_epochs)
        search = space(head, budget) | (limit if head == "tel_small" else {})
        best = tune(run, search, validate, seed=0, **cell, **tuning)
        if head == "dense":
            limit = {"max_parameters": best["parameters"] // SHRINK}

        final = partial(fit_and_score, run, head, rows, test, budget.cnn_epochs, best["settings"])
        for seed in range(budget.seeds):
            row = run.once(
                final, seed=seed, train_rows=len(rows.y), epochs=budget.cnn_epochs, **cell, **best["settings"]
            )
            del row["score"]
            yield row | tuning | tuning_columns(run, best)
