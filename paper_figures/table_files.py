"""Writing a table as Markdown and LaTeX, and updating the copies of it in the docs."""

import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from tel_triton.bench.cli import files
from tel_triton.bench.cli.errors import blaming
from tel_triton.bench.results import markdown

SIGNIFICANT_DIGITS = 5
LATEX_SYMBOLS = str.maketrans(
    {"±": r"$\pm$", "×": r"$\times$", "−": "$-$", "<": "$<$", ">": "$>$", "|": "$|$"}
)
# At the start of a row, LaTeX would take these for options of the line break before it.
LATEX_OPTION = re.compile(r"^(?=[\[*])", re.MULTILINE)
# An underscore inside a word is plain already.
MARKDOWN_MARKUP = re.compile(r"[\\`*<>\[\]$&~]|(?<![^\W_])_|_(?![^\W_])")


def write_table(table: pd.DataFrame, markdown_file: Path, plain_texts: Iterable[str] = ()) -> None:
    """Write the table, without its index, to `markdown_file` and to a .tex file beside it.

    Cells are Markdown, except for the `plain_texts` in them, such as the name of a user's file.
    """
    escaped = table
    for text in plain_texts:
        escape = partial(_escape_markdown, text)
        escaped = escaped.map(escape).rename(columns=escape)
    markdown_file.write_text(markdown(escaped, SIGNIFICANT_DIGITS), encoding="utf-8")
    markdown_file.with_suffix(".tex").write_text(latex(table), encoding="utf-8")


def latex(table: pd.DataFrame) -> str:
    """The table for LaTeX's booktabs package, with all but the first column aligned right."""
    alignment = "l" + "r" * (len(table.columns) - 1)
    text = table.to_latex(
        index=False,
        escape=True,
        column_format=alignment,
        na_rep="",
        float_format=f"%.{SIGNIFICANT_DIGITS}g",
    )
    return LATEX_OPTION.sub("{}", text.translate(LATEX_SYMBOLS))


def copy_into_docs(markdown_file: Path, docs: Path) -> None:
    """Replace the table under each line `<!-- copied from paper_figures/tables/NAME.md -->`.

    Args:
        markdown_file: The table, NAME.md.
        docs: The folder of the pages.
    """
    marker = f"<!-- copied from paper_figures/tables/{markdown_file.name} -->\n"
    marker_and_table = re.compile(re.escape(marker) + r"(\|.*\n)*")
    replacement = marker + markdown_file.read_text(encoding="utf-8")
    for page in docs.glob("*.md"):
        with blaming(page, "read"):
            text = page.read_text(encoding="utf-8")
        if marker in text:
            # Given a string in place of a function, `sub` would read its backslashes as escapes.
            files.write_text(page, marker_and_table.sub(lambda _: replacement, text))
            print(f"wrote {page}")


def _escape_markdown(text: str, cell: Any) -> Any:
    if not isinstance(cell, str):
        return cell
    return cell.replace(text, MARKDOWN_MARKUP.sub(r"\\\g<0>", text))
