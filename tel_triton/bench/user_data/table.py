"""A user's file as examples, with the hash by which the journal knows it."""

import hashlib
import sys
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from ...datasets import Examples
from ...sklearn.preprocessing.column_types import MIN_IDENTIFIER_ROWS, MOSTLY_SINGLETONS
from ..cli.errors import CommandError
from .cells import LISTED_NAMES, read_cells
from .target import read_target
from .values import read_values

# Fewer rows cannot be divided into training, validation and test rows.
MIN_ROWS = 10

# The kinds of target. A message may end in one, as in "it takes two classes".
TWO_CLASSES = "two classes"
MANY_CLASSES = "more than two classes"
NUMBERS = "numbers"
CLASSES = (TWO_CLASSES, MANY_CLASSES)
ANY_TARGET = (*CLASSES, NUMBERS)


class UserTable(NamedTuple):
    """A file that has been read.

    Attributes:
        name: The file's name, without its folder.
        target: The name of the column to predict.
        examples: x is a DataFrame of floats and categoricals, which the estimators take as it is,
            and `encoding.encode` makes a layer's inputs. Its columns are named x0, x1 and so on,
            since other libraries refuse some names.
        class_names: By class index. Empty if the target is numbers.
        sha256: A hash of the examples, so it depends neither on the path nor on the file's format.
    """

    name: str
    target: str
    examples: Examples
    class_names: tuple[str, ...]
    sha256: str

    @property
    def kind(self) -> str:
        """One of `ANY_TARGET`."""
        if not self.class_names:
            return NUMBERS
        return TWO_CLASSES if len(self.class_names) == 2 else MANY_CLASSES

    @property
    def result_columns(self) -> dict[str, str]:
        """What each line of a results file records about the table."""
        return {"dataset": self.name, "target_column": self.target, "dataset_sha256": self.sha256}

    def describe(self) -> str:
        """One line that says how the file was read."""
        x = self.examples.x
        labelled = x.select_dtypes("category").shape[1]
        holds = f"{len(self.class_names)} classes" if self.class_names else NUMBERS
        # A stray label shows here.
        if 0 < len(self.class_names) <= LISTED_NAMES:
            holds += f": {', '.join(map(repr, self.class_names))}"
        return (
            f"{self.name}: {len(x):,} rows, {x.shape[1] - labelled} columns of numbers and "
            f"{labelled} of labels; the target {self.target!r} holds {holds}"
        )


def load_table(
    path: Path, target: str, task: str | None = None, decimal: str | None = None
) -> UserTable:
    """Read a user's file. Warnings about its columns go to stderr.

    Args:
        path: A file for `cells.read_cells`.
        target: The name of the column to predict.
        task: As for `target.read_target`.
        decimal: As for `values.read_values`.

    Raises:
        CommandError: The file cannot be read with certainty, or holds nothing to learn.
    """
    path = path.expanduser()
    if not path.is_file():
        raise CommandError(f"with --target, --dataset must be a file, and {path} is not one")
    cells, target_cells = read_cells(path, target)
    if len(cells) < MIN_ROWS:
        raise CommandError(f"{path} needs at least {MIN_ROWS} rows, and has {len(cells)}")
    try:
        y, class_names = read_target(target_cells, task, decimal)
        x = _read_inputs(cells, decimal)
    except ValueError as error:
        raise CommandError(f"{path}: {error}") from error

    row_hashes = pd.util.hash_pandas_object(x.assign(y=y), index=False)
    sha256 = hashlib.sha256(row_hashes.to_numpy().tobytes() + y.dtype.kind.encode()).hexdigest()
    return UserTable(path.name, str(target_cells.name), Examples(x, y), class_names, sha256)


def _read_inputs(cells: pd.DataFrame, decimal: str | None) -> pd.DataFrame:
    columns: dict[str, pd.Series] = {}
    # In the order of their names, so that the results do not depend on the file's order.
    for name in sorted(cells, key=lambda name: (name.casefold(), name)):
        values, notes = read_values(cells[name], decimal)
        if _counts_rows(values):
            notes.append(
                f"column {name!r} counts the rows. If the file is sorted by its target, it gives "
                "that away, so delete it"
            )
        for note in notes:
            print(f"warning: {note}", file=sys.stderr)
        if _is_informative(values):
            columns[f"x{len(columns)}"] = values
    if not columns:
        raise ValueError("it has no column to learn from: all are constant, or identifiers")
    return pd.DataFrame(columns).reset_index(drop=True)


def _counts_rows(values: pd.Series) -> bool:
    """Such a column may be an identifier or a time step, so it is kept."""
    return values.dtype == float and bool((values.diff().iloc[1:] == 1).all())


def _is_informative(values: pd.Series) -> bool:
    """False for a constant, and for identifiers that the estimators would leave out."""
    if values.nunique(dropna=False) < 2:
        return False
    if not isinstance(values.dtype, pd.CategoricalDtype):
        return True
    counts = values.value_counts()
    are_identifiers = (counts == 1).sum() > MOSTLY_SINGLETONS * counts.sum()
    return not are_identifiers or counts.max() >= MIN_IDENTIFIER_ROWS
