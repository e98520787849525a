"""Made-up tables with what PMLB's lack: noise columns, sharp thresholds, many categories and skewed targets."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from numpy import ndarray
from numpy.random import Generator

Signal = tuple[pd.DataFrame, ndarray]  # the rows, and what they say of the target


def make(name: str, seed: int) -> tuple[pd.DataFrame, ndarray]:
    """X and y. Whole numbers in y are classes."""
    signal, rows, target = TABLES[name]
    rng = np.random.default_rng(seed)
    X, score = signal(rng, rows)
    return X.rename(columns=str), target(rng, (score - score.mean()) / score.std())


def noise_columns(rng: Generator, rows: int, columns: int = 80) -> Signal:
    x = rng.random((rows, columns))
    return pd.DataFrame(x), 2 * np.sin(np.pi * x[:, 0] * x[:, 1]) + 4 * (
        x[:, 2] - 0.5
    ) ** 2 + 2 * x[:, 3] + x[:, 4]


def boxes(rng: Generator, rows: int) -> Signal:
    """Twenty rules, each of one to three thresholds, on half of the columns."""
    x, score = rng.random((rows, 20)), np.zeros(rows)
    for size in rng.integers(1, 4, 20):
        sides = (x[:, rng.choice(10, size, replace=False)] > rng.uniform(0.2, 0.8, size)) ^ (
            rng.random(size) < 0.5
        )
        score += rng.normal() * sides.all(1)
    return pd.DataFrame(-np.log(x)), score


def categories(rng: Generator, rows: int) -> Signal:
    """A few levels of each column are common, and most are rare."""
    X = pd.DataFrame(rng.normal(size=(rows, 4)))
    effects = [X[0].to_numpy(), np.abs(X[1].to_numpy())]
    for levels in (5, 30, 200, 1500, 600):
        level = (levels * rng.random(rows) ** 2).astype(int)
        X[f"one of {levels}"] = pd.Categorical([f"level {i}" for i in level])
        effects.append(rng.normal(size=levels)[level])
    return X, sum(effects[:-1]) + effects[0] * effects[2] / 2


def places(rng: Generator, rows: int) -> Signal:
    """Prices on a map, with towns of many sizes."""
    x, towns = rng.random((rows, 8)), rng.random((30, 2))
    distance = np.linalg.norm(x[:, None, :2] - towns, axis=2) / rng.uniform(0.03, 0.15, len(towns))
    return pd.DataFrame(x), np.exp(-(distance**2)) @ rng.normal(size=len(towns)) + x[:, 2] + x[
        :, 3
    ] ** 3


def hours(rng: Generator, rows: int) -> Signal:
    """Demand by the hour, with another daily shape at weekends."""
    hour, weekday, day, weather = (
        *rng.integers([24, 7, 730], size=(rows, 3)).T,
        rng.normal(size=(rows, 5)),
    )
    shapes = np.exp(np.cumsum(rng.normal(0, 0.4, (2, 24)), axis=1))
    season = (1 + day / 730) * (2 + np.sin(day / 58)) * (2 + np.tanh(weather[:, 0]))
    return pd.DataFrame(np.column_stack([hour, weekday, day, weather])), shapes[
        weekday // 5, hour
    ] * season


def amounts(rng: Generator, rows: int) -> Signal:
    """Long-tailed columns, many of them mostly zero, that act through their ratios."""
    x = rng.lognormal(0, 1.5, (rows, 15)) * (rng.random((rows, 15)) < np.linspace(1, 0.2, 15))
    size = np.log(x + 0.05)
    return pd.DataFrame(x), np.tanh(size[:, 0] - size[:, 1]) * 2 + size[:, 2] * (
        x[:, 8] > 0
    ) + size[:, 12] / 2


def classes(rng: Generator, score: ndarray) -> ndarray:
    return (3 * score + rng.logistic(size=len(score)) > 1).astype(int)


def grades(rng: Generator, score: ndarray) -> ndarray:
    return np.digitize(4 * score + rng.logistic(size=len(score)), [-3, 0, 4])


def normal(rng: Generator, score: ndarray) -> ndarray:
    return score + 0.2 * rng.normal(size=len(score))


def skewed(rng: Generator, score: ndarray) -> ndarray:
    return np.exp(0.8 * normal(rng, score))


def claims(rng: Generator, score: ndarray) -> ndarray:
    return rng.gamma(rng.poisson(np.exp(0.8 * score) / 2))


TABLES: dict[
    str, tuple[Callable[[Generator, int], Signal], int, Callable[[Generator, ndarray], ndarray]]
] = {
    "noise_classes": (noise_columns, 2000, classes),
    "noise_normal": (noise_columns, 2000, normal),
    "wide_classes": (lambda rng, rows: noise_columns(rng, rows, 300), 800, classes),
    "boxes_grades": (boxes, 4000, grades),
    "boxes_normal": (boxes, 4000, normal),
    "categories_classes": (categories, 6000, classes),
    "categories_skewed": (categories, 6000, skewed),
    "places_normal": (places, 8000, normal),
    "hours_normal": (hours, 6000, normal),
    "amounts_skewed": (amounts, 4000, skewed),
    "amounts_claims": (amounts, 4000, claims),
}
