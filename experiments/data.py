"""The experiments' data. Only the training rows are ever divided further."""

from functools import cache
from math import ceil

import numpy as np
from sklearn.model_selection import StratifiedKFold

from tel_triton.datasets import Examples, load_images, load_pmlb, standardise

FOLDS = 5


@cache
def table(dataset: str, seed: int, max_rows: int | None = None) -> tuple[Examples, Examples]:
    """A PMLB set's training and test rows."""
    return load_pmlb(dataset).at_most(max_rows).divide(seed)


def standardised(dataset: str, seed: int) -> tuple[Examples, Examples]:
    return standardise(*table(dataset, seed))


def images(dataset: str, max_rows: int | None = None) -> tuple[Examples, Examples]:
    """The set's own training and test images, with pixels in [0, 1]."""
    training, test = (part.at_most(max_rows) for part in load_images(dataset))
    return Examples(training.x / np.float32(255), training.y), Examples(
        test.x / np.float32(255), test.y
    )


def folds(training: Examples, validation_rows: int | None) -> list[tuple[Examples, Examples]]:
    """Pairs of fitting and validation rows: of five folds, as many as hold out `validation_rows` in all.

    One fold of a small set is too noisy to tune on, and five of a large one cost more than they tell.
    """
    count = FOLDS if validation_rows is None else ceil(FOLDS * validation_rows / len(training.y))
    indices = StratifiedKFold(FOLDS, shuffle=True, random_state=0).split(*training)
    return [(training.take(fit), training.take(held)) for fit, held in indices][:count]
