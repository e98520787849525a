"""Rows for training, validation and testing. Only the training rows are ever divided further."""

from functools import cache
from math import ceil
from typing import NamedTuple, Self

import numpy as np
from sklearn.model_selection import StratifiedKFold, train_test_split

from tel_triton.datasets import load_images, load_pmlb

FOLDS = 5


class Rows(NamedTuple):
    x: np.ndarray
    y: np.ndarray

    @property
    def classes(self) -> int:
        return int(self.y.max()) + 1

    def take(self, index: np.ndarray) -> Self:
        return type(self)(self.x[index], self.y[index])

    def divide(self, held_out: float, seed: int) -> tuple[Self, Self]:
        """The rest, and a stratified share (a float) or number (an int) of the rows."""
        rest, held = train_test_split(np.arange(len(self.y)), test_size=held_out, stratify=self.y, random_state=seed)
        return self.take(rest), self.take(held)

    def at_most(self, rows: int | None) -> Self:
        return self if rows is None or rows >= len(self.y) - self.classes else self.divide(rows, seed=0)[1]


@cache
def table(name: str, split: int, max_rows: int | None = None) -> tuple[Rows, Rows]:
    """A stratified 70/30 split of a PMLB set into training and test rows."""
    return Rows(*load_pmlb(name)).at_most(max_rows).divide(0.3, seed=split)


def images(name: str, max_rows: int | None = None) -> tuple[Rows, Rows]:
    """The set's own training and test images, with pixels in [0, 1]."""
    train, test = (Rows(*part).at_most(max_rows) for part in load_images(name))
    return Rows(train.x / np.float32(255), train.y), Rows(test.x / np.float32(255), test.y)


def folds(train: Rows, validation_rows: int | None) -> list[tuple[Rows, Rows]]:
    """Pairs of fitting and validation rows: of five folds, as many as hold out `validation_rows` in all.

    One fold of a small set is too noisy to tune on, and five of a large one cost more than they tell.
    """
    count = FOLDS if validation_rows is None else ceil(FOLDS * validation_rows / len(train.y))
    indices = StratifiedKFold(FOLDS, shuffle=True, random_state=0).split(train.x, train.y)
    return [(train.take(fit), train.take(held)) for fit, held in indices][:count]
