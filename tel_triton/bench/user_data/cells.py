"""Reading a file's header and cells. Text stays text, so that "3.10" is not yet a number."""

import csv
import re
from difflib import get_close_matches
from pathlib import Path
from typing import Any
from unicodedata import normalize

import pandas as pd

from ..cli.errors import CommandError, blaming

SEPARATORS = (",", ";", "\t", "|")
# The header is looked for in this many lines, since a title may stand above it.
HEADER_LINES = 20
LISTED_NAMES = 10
PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
# What pandas and R call a saved index once they have read it again.
INDEX_NAME = re.compile(r"Unnamed: 0(\.\d+)*|\.\.\.1")
# What `reset_index` calls them. These could be anyone's names.
RESET_INDEX_NAMES = ("index", "level_0")
TOTAL_LABEL = re.compile(r"(grand |sub)?(totals?|sum|average|mean):?", re.IGNORECASE)
# A cell of the line under a Markdown table's header.
RULE = re.compile(r":?-{3,}:?")


def read_cells(path: Path, target: str) -> tuple[pd.DataFrame, pd.Series]:
    """Read a file of delimited UTF-8 text, which may be compressed, or a Parquet file.

    Args:
        path: The file.
        target: The name of the column to predict. The header is the first line that has it.

    Returns:
        The other columns, and the target's. The index is each row's number in a spreadsheet. Empty
        rows, empty columns and a saved index are left out.

    Raises:
        CommandError: The file is not a table with that column.
        OSError: It cannot be opened.
    """
    target = _tidy(target)
    with blaming(path, "read"):
        if path.suffix.lower() in PARQUET_SUFFIXES:
            cells = _read_parquet(path)
        else:
            cells = _read_delimited(path, target)

    names = list(cells)
    target_name = _find_name(target, names)
    if target_name is None:
        raise _no_such_column(path, target, names)
    if cells.empty:
        raise CommandError(f"{path} has a header, but no rows")
    if cells.columns.has_duplicates:
        repeated = cells.columns[cells.columns.duplicated()][0]
        raise CommandError(f"{path} has several columns named {repeated!r}; rename all but one")

    target_cells = cells.pop(target_name)
    # In a file that is sorted by its target, the rows' numbers would give that away.
    indices = [name for name in cells if _is_saved_index(cells[name], is_first=name == names[0])]
    return cells.drop(columns=indices), target_cells


def _is_saved_index(cells: pd.Series, is_first: bool) -> bool:
    if cells.name in RESET_INDEX_NAMES:
        return cells.is_unique and bool(cells.astype(str).str.isdecimal().all())
    return is_first if cells.name == "" else bool(INDEX_NAME.fullmatch(str(cells.name)))


def _read_parquet(path: Path) -> pd.DataFrame:
    cells = pd.read_parquet(path)
    # An index with a name was a column, and is one in a CSV file of the same frame.
    named_levels = [name for name in cells.index.names if name is not None and name not in cells]
    if named_levels:
        cells = cells.reset_index(named_levels)
    cells.index = pd.RangeIndex(1, len(cells) + 1)
    return cells.rename(columns=_tidy)


def _read_delimited(path: Path, target: str) -> pd.DataFrame:
    separator, skipped = _find_header(path, target)
    try:
        lines = _read_lines(path, separator, skiprows=skipped)
    except (pd.errors.ParserError, csv.Error) as error:
        raise CommandError(
            f"cannot read {path}: {error}. Each row needs a cell for each name in the header, and "
            f"a cell that holds {separator!r} needs a quote at both ends"
        ) from error
    lines.index += skipped + 1

    # A cell that is empty is "", and one that a short line lacks is NaN.
    is_absent = lines.isna()
    lines = lines.fillna("").apply(lambda column: column.str.strip().str.normalize("NFC"))
    is_filled = lines != ""
    header = lines.iloc[0]
    # Files that were joined repeat their header.
    is_row = is_filled.any(axis="columns") & (lines != header).any(axis="columns")
    # Markdown draws a line under it.
    if len(lines) > 1 and all(RULE.fullmatch(cell) for cell in lines.iloc[1] if cell):
        is_row.iloc[1] = False
    is_column = is_filled.any(axis="index")

    is_short = is_row & is_absent.loc[:, is_column].any(axis="columns")
    if is_short.any():
        raise CommandError(
            f"row {is_short.idxmax()} of {path} has fewer cells than the header; "
            "complete it, or delete it if it is a note"
        )
    cells = lines.loc[is_row, is_column]
    cells.columns = [_tidy(name) for name in header[is_column]]
    _refuse_totals(path, cells)
    return cells


def _read_lines(path: Path, separator: str, **options: Any) -> pd.DataFrame:
    try:
        # Only the Python engine tells a short line from one with empty cells.
        return pd.read_csv(
            path,
            sep=separator,
            header=None,
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            encoding="utf-8-sig",
            engine="python",
            **options,
        )
    except UnicodeError as error:
        raise CommandError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from error


def _find_header(path: Path, target: str) -> tuple[str, int]:
    """The separator with which a line names the target, and the number of lines above that one."""
    widest: list[str] = []
    widest_line = 0
    for skipped in range(HEADER_LINES):
        splits = {mark: _names_in_line(path, mark, skipped) for mark in SEPARATORS}
        for separator, names in splits.items():
            if len(names) < 2 or not _find_name(target, names):
                continue
            if len(names) > len(widest):
                return separator, skipped
            raise CommandError(
                f"--target: {path} has {target!r} in row {skipped + 1}, but row {widest_line} is "
                "as wide, so it is taken for the header. Name one of its columns, or delete it"
            )
        names = max(splits.values(), key=len)
        if len(names) > len(widest):
            widest = names
            widest_line = skipped + 1
    if len(widest) < 2:
        raise CommandError(
            f"{path} is not a table: it needs a header with several names, separated by commas, "
            "semicolons, tabs or bars"
        )
    raise _no_such_column(path, target, widest)


def _names_in_line(path: Path, separator: str, skipped: int) -> list[str]:
    try:
        line = _read_lines(path, separator, skiprows=skipped, nrows=1, on_bad_lines="skip")
    except (pd.errors.EmptyDataError, pd.errors.ParserError, csv.Error):
        return []
    names = [_tidy(cell) for cell in line.fillna("").to_numpy().ravel()]
    return [name for name in names if name]


def _refuse_totals(path: Path, cells: pd.DataFrame) -> None:
    if cells.empty:
        return
    for index, cell in enumerate(cells.iloc[-1]):
        # A label that other rows have too is an ordinary one.
        if TOTAL_LABEL.fullmatch(cell) and (cells.iloc[:, index] == cell).sum() == 1:
            raise CommandError(f"row {cells.index[-1]} of {path} holds totals; delete it")


def _find_name(target: str, names: list[str]) -> str | None:
    """The target's name, or else the only one that differs from it just in case."""
    if target in names:
        return target
    matches = [name for name in names if name.casefold() == target.casefold()]
    return matches[0] if len(matches) == 1 else None


def _tidy(name: object) -> str:
    """A name as it would be typed: on one line, and with its accents composed."""
    return " ".join(normalize("NFC", str(name)).split())


def _no_such_column(path: Path, target: str, names: list[str]) -> CommandError:
    problem = f"--target: {path} has no column {target!r}"
    by_folded_name = {name.casefold(): name for name in names}
    if close := get_close_matches(target.casefold(), by_folded_name, n=1):
        return CommandError(f"{problem}; did you mean {by_folded_name[close[0]]!r}?")
    listed = ", ".join(map(repr, names[:LISTED_NAMES]))
    if len(names) > LISTED_NAMES:
        listed += f", ..., {names[-1]!r}"
    return CommandError(f"{problem}. It needs a header that names it, and its header is {listed}")
