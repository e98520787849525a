"""Hyperparameter search with Optuna. Nothing here is given a test row."""

import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import optuna
from optuna.distributions import BaseDistribution

from .run import Row, Run

# A distribution is tuned; any other value is held fixed.
Space = dict[str, Any]

optuna.logging.set_verbosity(optuna.logging.WARNING)


def tune(
    run: Run, space: Space, validate: Callable[[Row], Row], *, seed: int, **labels: Any
) -> Row:
    """The trial with the highest "score", or of equals the lowest "loss", with the whole search's "cost".

    The sampler is seeded, so a resumed search makes the same proposals and finds them already finished.
    """
    rounds = run.budget.rounds
    # Data sets must not share their first proposals, or one unlucky draw would count against a model on all.
    sampler_seed = zlib.crc32(f"{labels['dataset']} {seed}".encode())
    sampler = optuna.samplers.TPESampler(n_startup_trials=min(10, rounds // 2), seed=sampler_seed)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    tuned = {name: value for name, value in space.items() if isinstance(value, BaseDistribution)}
    trials = []
    for number in range(rounds):
        proposal = study.ask(tuned)
        settings = space | proposal.params
        trials.append(
            run.once(
                partial(validate, settings), seed=seed, round=number, settings=settings, **labels
            )
        )
        study.tell(proposal, trials[-1]["score"])
    best = max(trials, key=lambda trial: (trial["score"], -trial["loss"]))
    return best | {
        "cost": {
            "rounds": rounds,
            "tuning_cpu_seconds": sum(trial["cpu_seconds"] for trial in trials),
        }
    }
