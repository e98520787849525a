"""Tables as LaTeX, and the copies of tables in the docs."""

import re

import pandas as pd

from paper_figures.__main__ import DOCS, FOLDER
from paper_figures.table_files import copy_into_docs, latex

# A marker and the table under it. Without "copied from", a page may quote only some of the lines.
QUOTED_TABLE = re.compile(r"<!-- (?:copied from )?paper_figures/tables/(\S+) -->\n((?:\|.*\n)+)")

PAGE = """\
<!-- copied from paper_figures/tables/a.md -->
{table}
Text.

<!-- paper_figures/tables/a.md -->
| old |
"""


def test_the_docs_quote_the_tables_as_they_are():
    text = "".join(page.read_text(encoding="utf-8") for page in DOCS.glob("*.md"))
    quotes = QUOTED_TABLE.findall(text)
    assert {"speed.md", "cnn_head.md"} <= {name for name, _ in quotes}
    for name, quote in quotes:
        table = (FOLDER / "tables" / name).read_text(encoding="utf-8")
        assert set(quote.splitlines()) <= set(table.splitlines()), name


def test_a_copied_table_is_replaced_and_nothing_else(tmp_path):
    docs = tmp_path / "docs"
    docs.mkdir()
    page = docs / "page.md"
    page.write_text(PAGE.format(table="| old |\n| older |\n"))
    new_table = "| new \\| one |\n"
    (tmp_path / "a.md").write_text(new_table)

    copy_into_docs(tmp_path / "a.md", docs)
    assert page.read_text() == PAGE.format(table=new_table)


def test_latex_escapes_what_the_tables_hold():
    table = pd.DataFrame({"Data set": ["heart_c & #2"], "Loss (%)": ["−7 ± 1"], "Saving": ["8×"]})
    lines = latex(table).splitlines()
    assert lines[0] == r"\begin{tabular}{lrr}"
    assert lines[2] == r"Data set & Loss (\%) & Saving \\"
    assert lines[4] == r"heart\_c \& \#2 & $-$7 $\pm$ 1 & 8$\times$ \\"
