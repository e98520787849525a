"""The public data sets, divided into training and test rows.

Only the training rows are ever divided further, so no choice can depend on the test rows.
"""

from functools import cache
from math import ceil

import numpy as np
from sklearn.model_selection import StratifiedKFold

from tel_triton.datasets import Examples, load_images, load_pmlb, standardise

FOLDS = 5
MAX_PIXEL = np.float32(255)


@cache
def table(dataset: str, seed: int, max_rows: int | None = None) -> tuple[Examples, Examples]:
    """Load a PMLB table, and hold out 30% of its rows.

    Args:
        dataset: The table's name in PMLB.
        seed: Picks the test rows.
        max_rows: Cuts the table before it is divided.

    Returns:
        The training rows and the test rows. They are cached, so do not change them in place.
    """
    return load_pmlb(dataset).at_most(max_rows).divide(seed)


def standardised(dataset: str, seed: int) -> tuple[Examples, Examples]:
    """`table(dataset, seed)`, scaled by the training rows' means and standard deviations."""
    return standardise(*table(dataset, seed))


def images(dataset: str, max_rows: int | None = None) -> tuple[Examples, Examples]:
    """Load an image set.

    Args:
        dataset: One of `tel_triton.datasets.IMAGE_SETS`.
        max_rows: Cuts each of the two parts.

    Returns:
        The set's own training and test parts. x is [rows, channels, height, width], in [0, 1].
    """

    def prepare(part: Examples) -> Examples:
        x, y = part.at_most(max_rows)
        return Examples(x / MAX_PIXEL, y)

    training, test = load_images(dataset)
    return prepare(training), prepare(test)


def folds(training: Examples, validation_rows: int | None) -> list[tuple[Examples, Examples]]:
    """Divide the training rows into five stratified folds, and keep as many as are needed.

    One fold of a small table is too noisy to tune on, and five of a large one take needless time.

    Args:
        training: The rows to divide.
        validation_rows: How many rows the kept folds should hold out in all. None keeps all five.

    Returns:
        For each kept fold, the rows to fit and the rows to validate on.
    """
    splitter = StratifiedKFold(FOLDS, shuffle=True, random_state=0)
    pairs = [
        (training.take(fitting), training.take(validation))
        for fitting, validation in splitter.split(training.x, training.y)
    ]
    if validation_rows is None:
        return pairs
    needed = ceil(FOLDS * validation_rows / len(training.y))
    return pairs[:needed]
