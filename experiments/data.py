"""The public data sets and a user's own table, divided into training and test rows.

Only the training rows are ever divided further, so no choice can depend on the test rows.
"""

from functools import cache
from math import ceil

import numpy as np
import pandas as pd
from sklearn.model_selection import StratifiedKFold

from tel_triton.bench.user_data.encoding import encode
from tel_triton.bench.user_data.table import UserTable
from tel_triton.datasets import Examples, load_images, load_pmlb, standardise

FOLDS = 5
MAX_PIXEL = np.float32(255)

# The users' tables that this process can load, by `key_of`.
_user_tables: dict[str, Examples] = {}


def key_of(user_table: UserTable) -> str:
    """What trials call a user's table. It depends on the content alone, as their results do."""
    return f"sha256:{user_table.sha256}"


def register(user_table: UserTable) -> None:
    """Let this process load a user's table by its key, as it loads a PMLB table by its name."""
    _user_tables[key_of(user_table)] = user_table.examples


@cache
def table(dataset: str, seed: int, max_rows: int | None = None) -> tuple[Examples, Examples]:
    """Load a table, and hold out 30% of its rows.

    Args:
        dataset: The table's name in PMLB, or the key of a user's table, whose x is a DataFrame.
        seed: Picks the test rows.
        max_rows: Cuts the table before it is divided.

    Returns:
        The training rows and the test rows. They are cached, so do not change them in place.
    """
    examples = _user_tables[dataset] if dataset in _user_tables else load_pmlb(dataset)
    return examples.at_most(max_rows).divide(seed)


def standardised(dataset: str, seed: int) -> tuple[Examples, Examples]:
    """`table(dataset, seed)`, as a layer's inputs."""
    return as_inputs(*table(dataset, seed))


def as_inputs(training: Examples, test: Examples) -> tuple[Examples, Examples]:
    """Scale two parts of a table, and encode any labels, by the statistics of the first alone."""
    if isinstance(training.x, pd.DataFrame):
        return encode(training, test)
    return standardise(training, test)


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
