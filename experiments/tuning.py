"""Hyperparameter search with Optuna. Nothing here is given a test row."""

import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import optuna
from optuna.distributions import BaseDistribution

from .run import Row, Run

# Settings by name. An Optuna distribution is tuned, and any other value is fixed.
Space = dict[str, Any]

# Half of a search's rounds are drawn at random, up to this many, before earlier scores guide it.
MAX_RANDOM_ROUNDS = 10

optuna.logging.set_verbosity(optuna.logging.WARNING)


def tune(
    run: Run, space: Space, validate: Callable[[Row], Row], *, seed: int, **labels: Any
) -> Row:
    """Search for the best settings, in `run.budget.rounds` trials.

    The sampler is seeded, so a resumed search makes the same proposals and finds them finished.

    Args:
        run: Stores each round as a trial.
        space: What to search.
        validate: From settings to a row with a "score" to maximise, and a "loss" to break ties.
        seed: Seeds the sampler and each trial.
        **labels: What tells this search from the run's others. "dataset" is required.

    Returns:
        The best trial's row, which has its "settings". "cost" holds the whole search's "rounds"
        and "tuning_cpu_seconds".
    """
    rounds = run.budget.rounds
    study = _new_study(rounds, labels["dataset"], seed)
    tuned = {name: value for name, value in space.items() if isinstance(value, BaseDistribution)}

    trials = []
    for number in range(rounds):
        proposal = study.ask(tuned)
        settings = space | proposal.params
        validation = partial(validate, settings)
        trial = run.once(validation, seed=seed, round=number, settings=settings, **labels)
        study.tell(proposal, trial["score"])
        trials.append(trial)

    best = max(trials, key=lambda trial: (trial["score"], -trial["loss"]))
    cpu_seconds = sum(trial["cpu_seconds"] for trial in trials)
    return best | {"cost": {"rounds": rounds, "tuning_cpu_seconds": cpu_seconds}}


def _new_study(rounds: int, dataset: str, seed: int) -> optuna.Study:
    # If data sets shared their first proposals, one unlucky draw would hurt a model on all of them.
    sampler_seed = zlib.crc32(f"{dataset} {seed}".encode())
    random_rounds = min(MAX_RANDOM_ROUNDS, rounds // 2)
    sampler = optuna.samplers.TPESampler(n_startup_trials=random_rounds, seed=sampler_seed)
    return optuna.create_study(direction="maximize", sampler=sampler)
