"""Results files, and tables as Markdown.

A results file is CSV in long format: a line for each measurement, with its settings and then its environment.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from . import environment

Row = dict[str, Any]

# Read as numbers, the version 3.10 would become 3.1, and a commit such as 1234e56 a float.
TEXT_COLUMNS = ("python", "torch", "triton", "numba", "commit", "source")


def write(
    path: Path, rows: Iterable[Row], device: torch.device, *, key: Sequence[str] = ()
) -> pd.DataFrame:
    """Write the rows, each with the columns of `device`'s environment that it lacks, and return the file's table.

    With a `key`, the file's earlier rows stay, except those that equal a new row in the `key` columns.
    The file is replaced in one step, so an interruption leaves it as it was.
    """
    facts = environment.describe(device)
    lines = [row | {name: fact for name, fact in facts.items() if name not in row} for row in rows]
    if not lines:
        raise ValueError(f"there are no rows to write to {path}")
    # Rows are compared as text, since a key such as gamma = 1/3 is rounded in the file.
    table = pd.DataFrame(lines, dtype=object).map(text, digits=7)
    if key and path.exists():
        earlier = pd.read_csv(path, dtype=str, na_filter=False)
        if (stored := earlier.device[0]) != table.device[0]:
            raise ValueError(
                f"{path} holds results from {stored}; give {table.device[0]} a folder of its own"
            )
        old, new = (
            pd.MultiIndex.from_frame(part.reindex(columns=key, fill_value=""))
            for part in (earlier, table)
        )
        table = pd.concat([earlier[~old.isin(new)], table])
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".draft")
    table[sorted(table, key=facts.__contains__)].to_csv(draft, index=False)
    return read(draft.replace(path))


def read(path: Path) -> pd.DataFrame:
    """Only an empty cell is missing: "None" may be a setting."""
    return pd.read_csv(
        path, dtype=dict.fromkeys(TEXT_COLUMNS, str), keep_default_na=False, na_values=""
    )


def markdown(table: pd.DataFrame, digits: int = 3) -> str:
    """The first column names the rows, and the index is left out. Floats keep `digits` significant digits."""

    def line(values: Iterable[Any]) -> str:
        cells = (text(value, digits).replace("|", r"\|").replace("\n", " ") for value in values)
        return f"| {' | '.join(cells)} |\n"

    rule = ["---"] + ["---:"] * (table.shape[1] - 1)
    return "".join(map(line, [table.columns, rule, *table.itertuples(index=False)]))


def text(value: Any, digits: int) -> str:
    """A float keeps `digits` significant digits, and a missing value is empty."""
    if pd.isna(value) is True:  # a list or a tuple gives an array
        return ""
    if isinstance(value, float):
        return repr(float(f"{value:.{digits}g}")).removesuffix(
            ".0"
        )  # 1230, where the format alone gives 1.23e+03
    return str(value)
