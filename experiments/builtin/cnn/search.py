"""Tuning a CNN's head. A head is tuned once, and then trained from each seed."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from optuna.distributions import FloatDistribution as Float
from optuna.distributions import IntDistribution as Int

from experiments import data
from experiments.budgets import Budget
from experiments.run import Row, Run
from experiments.training import count_parameters, outputs
from experiments.tuning import Space, tune
from tel_triton.datasets import Examples

from . import network

VALIDATION_SHARE = 0.2


class TunedHead(NamedTuple):
    """The outcome of a search.

    Attributes:
        best: The best round's row, with its "settings", "loss" and "score".
        labels: The settings under which to store a final training run.
        cost: The columns that describe the search.
    """

    best: Row
    labels: Row
    cost: Row


def head_space(head: str, budget: Budget, max_parameters: int = 0) -> Space:
    """The search space of a head.

    Args:
        head: "dense", "tel", "tel_hidden", "tel_small" or "dense_small".
        budget: Gives the lower ends of the learning rate and of gamma.
        max_parameters: The limit on the whole network, under a small head.
    """
    shared: Space = {
        "learning_rate": Float(budget.min_learning_rate, 0.03, log=True),
        "dropout": Float(0, 0.5),
    }
    hidden: Space = {"hidden_dropout": Float(0, 0.5)}
    tree: Space = {
        # 64 trees of depth 4 have 960 hyperplanes, about as many as the widest dense head.
        "depth": Int(2, 4),
        # Adam moves a logit in proportion to its hundreds of inputs, so the band must be wider than
        # on a table. Fashion-MNIST's validation loss is 0.44 at gamma 0.2, 0.36 at 1 and 0.34 at 5.
        "gamma": Float(10 * budget.min_gamma, 100, log=True),
        "split_l2": Float(1e-6, 1e-2, log=True),
    }
    trees: Space = {"trees": Int(4, 64, log=True)}
    limit: Space = {"max_parameters": max_parameters}
    heads: dict[str, Space] = {
        "dense": hidden | {"width": Int(32, 1024, log=True)},
        "tel": tree | trees,
        "tel_hidden": tree | hidden | trees | {"width": Int(16, 64, log=True)},
        "tel_small": tree | limit,
        "dense_small": hidden | limit,
    }
    return shared | heads[head]


def fit_and_score(
    run: Run, training: Examples, held_out: Examples, epochs: int, settings: Row
) -> Row:
    """Train a network on `training`, and score it on `held_out`.

    Returns:
        "loss", "accuracy", "parameters", and a "score" that is minus the loss. For a small head,
        also the "trees" or "width" that it was given.
    """
    size = network.size_within_limit(settings, training, run.budget.channels)
    model = network.fit(run, training, epochs, settings | size)
    logits = outputs(model, held_out.x).cpu()
    scores = network.scores(logits, held_out.y)
    return size | scores | {"score": -scores["loss"], "parameters": count_parameters(model)}


def tune_head(
    run: Run, dataset: str, head: str, space: Space, validate: Callable[..., Row]
) -> TunedHead:
    """Search for a head's settings, on a part of the training images.

    Args:
        run: Stores each round as a trial.
        dataset: The image set.
        head: The head's name in the results.
        space: What to search.
        validate: Takes the arguments of `fit_and_score`, and returns a "score" and a "loss".
    """
    budget = run.budget
    training, _ = data.images(dataset, budget.max_images)
    tuning_images = training.at_most(budget.cnn_tuning_images)
    fitting, validation = tuning_images.divide(seed=0, held_out=VALIDATION_SHARE)

    labels: Row = {
        "dataset": dataset,
        "head": head,
        "channels": str(budget.channels),
        "batch_size": network.BATCH_SIZE,
        "train_rows": len(training.y),
    }
    search_size: Row = {"tuning_rows": len(fitting.y), "tuning_epochs": budget.cnn_tuning_epochs}
    validate_settings = partial(validate, run, fitting, validation, budget.cnn_tuning_epochs)
    best = tune(run, space, validate_settings, seed=0, **labels, **search_size)

    final_labels = labels | {"epochs": budget.cnn_epochs} | best["settings"]
    return TunedHead(best, final_labels, cost=search_size | best["cost"])
