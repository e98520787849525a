"""Generated tables with what PMLB lacks: noise columns, thresholds, many categories and skew.

A table is made in two steps. A *signal* draws the columns, and computes from them a score for each
row. A *target* then draws y from the standardised score. The order of the draws defines the tables,
so changing it changes the results.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy import ndarray
from numpy.random import Generator

# The columns [rows, columns], and the score [rows].
Signal = tuple[pd.DataFrame, ndarray]


class Recipe(NamedTuple):
    """How a table is made: `signal(rng, rows)`, and then `target(rng, score)`."""

    signal: Callable[[Generator, int], Signal]
    rows: int
    target: Callable[[Generator, ndarray], ndarray]


def make(name: str, seed: int) -> tuple[pd.DataFrame, ndarray]:
    """Generate a table.

    Args:
        name: A key of `TABLES`.
        seed: Seeds every draw.

    Returns:
        X [rows, columns], and y [rows]. An integer y holds classes.
    """
    recipe = TABLES[name]
    rng = np.random.default_rng(seed)
    X, score = recipe.signal(rng, recipe.rows)
    standardised_score = (score - score.mean()) / score.std()
    return X.rename(columns=str), recipe.target(rng, standardised_score)


# Signals


def noise_columns(rng: Generator, rows: int, columns: int = 80) -> Signal:
    """A smooth function of five columns. All the others are noise."""
    x = rng.random((rows, columns))
    interaction = 2 * np.sin(np.pi * x[:, 0] * x[:, 1])
    parabola = 4 * (x[:, 2] - 0.5) ** 2
    score = interaction + parabola + 2 * x[:, 3] + x[:, 4]
    return pd.DataFrame(x), score


def boxes(rng: Generator, rows: int) -> Signal:
    """A sum of twenty rules, each of one to three thresholds, on ten of twenty columns."""
    x = rng.random((rows, 20))
    score = np.zeros(rows)
    for conditions in rng.integers(1, 4, size=20):
        columns = rng.choice(10, conditions, replace=False)
        thresholds = rng.uniform(0.2, 0.8, conditions)
        is_flipped = rng.random(conditions) < 0.5
        is_met = (x[:, columns] > thresholds) ^ is_flipped
        score[is_met.all(axis=1)] += rng.normal()
    return pd.DataFrame(-np.log(x)), score


def categories(rng: Generator, rows: int) -> Signal:
    """Four numeric and five categorical columns. A few levels are common, and most are rare."""
    X = pd.DataFrame(rng.normal(size=(rows, 4)))
    linear = X[0].to_numpy()
    folded = np.abs(X[1].to_numpy())

    category_scores = []
    for levels in (5, 30, 200, 1500, 600):
        level_of_row = (levels * rng.random(rows) ** 2).astype(int)
        X[f"one of {levels}"] = pd.Categorical([f"level {level}" for level in level_of_row])
        score_of_level = rng.normal(size=levels)
        category_scores.append(score_of_level[level_of_row])

    # The last categorical column is noise.
    additive = sum([linear, folded, *category_scores[:-1]])
    interaction = linear * category_scores[0] / 2
    return X, additive + interaction


def places(rng: Generator, rows: int) -> Signal:
    """Prices on a map with thirty towns of many sizes. The first two columns are the position."""
    x = rng.random((rows, 8))
    centres = rng.random((30, 2))
    radii = rng.uniform(0.03, 0.15, len(centres))
    town_prices = rng.normal(size=len(centres))

    distance = np.linalg.norm(x[:, None, :2] - centres, axis=2) / radii
    nearness = np.exp(-(distance**2))
    score = nearness @ town_prices + x[:, 2] + x[:, 3] ** 3
    return pd.DataFrame(x), score


def hours(rng: Generator, rows: int) -> Signal:
    """Demand by the hour over two years, with another daily profile at weekends."""
    hour, weekday, day = rng.integers([24, 7, 730], size=(rows, 3)).T
    weather = rng.normal(size=(rows, 5))
    hourly_changes = rng.normal(0, 0.4, (2, 24))
    working_profile, weekend_profile = np.exp(np.cumsum(hourly_changes, axis=1))

    profile = np.where(weekday >= 5, weekend_profile[hour], working_profile[hour])
    trend = 1 + day / 730
    season = 2 + np.sin(day / 58)
    weather_factor = 2 + np.tanh(weather[:, 0])
    daily_level = trend * season * weather_factor
    x = np.column_stack([hour, weekday, day, weather])
    return pd.DataFrame(x), profile * daily_level


def amounts(rng: Generator, rows: int) -> Signal:
    """Long-tailed columns, many of them mostly zero, that act through their ratios."""
    columns = 15
    magnitudes = rng.lognormal(0, 1.5, (rows, columns))
    is_nonzero = rng.random((rows, columns)) < np.linspace(1, 0.2, columns)
    x = np.where(is_nonzero, magnitudes, 0.0)

    log_x = np.log(x + 0.05)
    ratio = np.tanh(log_x[:, 0] - log_x[:, 1]) * 2
    conditional = np.where(x[:, 8] > 0, log_x[:, 2], 0.0)
    return pd.DataFrame(x), ratio + conditional + log_x[:, 12] / 2


# Targets


def classes(rng: Generator, score: ndarray) -> ndarray:
    """Two classes."""
    latent = 3 * score + rng.logistic(size=len(score))
    return (latent > 1).astype(int)


def grades(rng: Generator, score: ndarray) -> ndarray:
    """Four ordered classes."""
    latent = 4 * score + rng.logistic(size=len(score))
    return np.digitize(latent, [-3, 0, 4])


def normal(rng: Generator, score: ndarray) -> ndarray:
    """The score, with normal noise."""
    return score + 0.2 * rng.normal(size=len(score))


def skewed(rng: Generator, score: ndarray) -> ndarray:
    """A positive target with a long tail."""
    return np.exp(0.8 * normal(rng, score))


def claims(rng: Generator, score: ndarray) -> ndarray:
    """The total of a random number of insurance claims, which is often zero."""
    counts = rng.poisson(np.exp(0.8 * score) / 2)
    return rng.gamma(counts)


TABLES = {
    "noise_classes": Recipe(noise_columns, 2000, classes),
    "noise_normal": Recipe(noise_columns, 2000, normal),
    "wide_classes": Recipe(partial(noise_columns, columns=300), 800, classes),
    "boxes_grades": Recipe(boxes, 4000, grades),
    "boxes_normal": Recipe(boxes, 4000, normal),
    "categories_classes": Recipe(categories, 6000, classes),
    "categories_skewed": Recipe(categories, 6000, skewed),
    "places_normal": Recipe(places, 8000, normal),
    "hours_normal": Recipe(hours, 6000, normal),
    "amounts_skewed": Recipe(amounts, 4000, skewed),
    "amounts_claims": Recipe(amounts, 4000, claims),
}
