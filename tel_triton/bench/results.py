"""Results files, and tables as Markdown.

A results file is CSV in long format. Each measurement has a line, with its own columns first and
then those of `environment.describe`.
"""

import csv
import io
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, Any

import pandas as pd
import torch

from . import environment
from .cli import files
from .cli.errors import CommandError, blaming

# One line of a results file, by column.
Row = dict[str, Any]

# Read as numbers, the version 3.10 would become 3.1, and a commit such as 1234e56 a float.
TEXT_COLUMNS = ("python", "torch", "triton", "numba", "commit", "source_hash")
# These hold a user's text, and a hash.
TABLE_COLUMNS = ("dataset", "target_column", "dataset_sha256")
# The significant digits that a file keeps of each float.
STORED_DIGITS = 7


def write(
    path: Path, rows: Iterable[Row], device: torch.device, *, key: Sequence[str] = ()
) -> pd.DataFrame:
    """Write a results file. It is replaced in one step, so an interruption leaves it as it was.

    Args:
        path: The CSV file. Its folder is made if need be.
        rows: The measurements. Each gains the columns of the environment that it lacks.
        device: The device that they were made on.
        key: Columns that identify a measurement. With a key, the file's earlier rows stay, except
            those that equal a new row in these columns. Without one, no earlier row stays.

    Returns:
        The whole file, as `read` gives it.

    Raises:
        CommandError: There are no rows, the file cannot be written, or its earlier rows are damaged
            or from another device.
    """
    description = environment.describe(device)
    lines = [_with_defaults(row, description) for row in rows]
    if not lines:
        raise CommandError(f"there are no rows to write to {path}")

    # Keys are compared as text, since one such as gamma = 1/3 is rounded in the file.
    table = pd.DataFrame(lines, dtype=object).map(text, digits=STORED_DIGITS)
    if key and path.exists():
        table = _append_to_earlier_rows(path, table, key)
    own_columns = [name for name in table if name not in description]
    environment_columns = [name for name in table if name in description]

    with files.drafting(path.parent) as drafts:
        table[own_columns + environment_columns].to_csv(drafts / path.name, index=False)
    return read(path)


def check_can_continue(path: Path, device_name: str) -> None:
    """Check, before the work, that `write` with a key could add this device's rows to a file.

    Raises:
        CommandError: The file cannot be written, is damaged, or is from another device.
    """
    files.check_folder(path.parent, [path.name])
    if path.exists():
        _read_earlier_rows(path, device_name)


def read(file: Path | zipfile.Path | IO[str]) -> pd.DataFrame:
    """Read a results file. Only an empty cell is a missing value, since "None" may be a setting.

    Raises:
        CommandError: The file is not a whole table.
    """
    text_types = dict.fromkeys(TEXT_COLUMNS + TABLE_COLUMNS, str)
    return _read_table(file, dtype=text_types, keep_default_na=False, na_values="")


def read_as_text(file: Path | zipfile.Path) -> pd.DataFrame:
    """Read a results file with every cell as text, so that copying it changes no digit."""
    return _read_table(file, dtype=str, na_filter=False)


def for_matplotlib(frame: pd.DataFrame) -> pd.DataFrame:
    """Escape the data sets' names, in which Matplotlib would read "$a$" as a formula."""
    if "dataset" not in frame:
        return frame
    return frame.assign(dataset=frame.dataset.str.replace("$", r"\$", regex=False))


def markdown(table: pd.DataFrame, digits: int = 3) -> str:
    """Format a table as Markdown.

    Args:
        table: Its first column names the rows and is aligned left. Its index is left out.
        digits: The significant digits that floats keep.

    Returns:
        The lines of the table, each ending in a newline.
    """
    alignments = ["---"] + ["---:"] * (len(table.columns) - 1)
    lines = []
    for values in (table.columns, alignments, *table.itertuples(index=False)):
        cells = [_escape(text(value, digits)) for value in values]
        lines.append(f"| {' | '.join(cells)} |\n")
    return "".join(lines)


def text(value: Any, digits: int) -> str:
    """Format one cell. A float keeps `digits` significant digits, and a missing value is empty."""
    # For a list or a tuple, isna gives an array.
    if pd.isna(value) is True:
        return ""
    if isinstance(value, float):
        # Going back to a float gives 1230, where the format alone gives 1.23e+03.
        rounded = float(f"{value:.{digits}g}")
        return repr(rounded).removesuffix(".0")
    return str(value)


def _with_defaults(row: Row, defaults: Row) -> Row:
    """The row's own columns keep their values and their order."""
    return row | {name: value for name, value in defaults.items() if name not in row}


def _read_table(file: Path | zipfile.Path | IO[str], **options: Any) -> pd.DataFrame:
    with blaming(str(file), "read"):
        if isinstance(file, Path | zipfile.Path):
            contents = file.read_text(encoding="utf-8")
        else:
            contents = file.read()

        # pandas would fill a line that was cut short with missing values.
        lines = [cells for cells in csv.reader(io.StringIO(contents)) if cells]
        if len(lines) < 2:
            raise CommandError(f"{file} is damaged: it has no rows of results")
        for number, cells in enumerate(lines):
            if len(cells) != len(lines[0]):
                raise CommandError(
                    f"{file} is damaged: row {number} has {len(cells)} cells, "
                    f"and the header has {len(lines[0])}"
                )
        return pd.read_csv(io.StringIO(contents), **options)


def _read_earlier_rows(path: Path, device_name: str) -> pd.DataFrame:
    earlier = read_as_text(path)
    if "device" not in earlier:
        raise CommandError(f"{path} is not a results file: it has no column device")
    earlier_device = earlier.device[0]
    if earlier_device != device_name:
        raise CommandError(
            f"{path} holds results from {earlier_device}; give {device_name} a folder of its own"
        )
    return earlier


def _append_to_earlier_rows(path: Path, table: pd.DataFrame, key: Sequence[str]) -> pd.DataFrame:
    """The rows of the file that `table` does not replace, followed by `table`, all as text."""
    earlier = _read_earlier_rows(path, table.device[0])

    def keys_of(rows: pd.DataFrame) -> pd.MultiIndex:
        return pd.MultiIndex.from_frame(rows.reindex(columns=key, fill_value=""))

    is_replaced = keys_of(earlier).isin(keys_of(table))
    return pd.concat([earlier[~is_replaced], table])


def _escape(cell: str) -> str:
    """A bar or a newline would end a Markdown cell."""
    return cell.replace("|", r"\|").replace("\n", " ")
