"""Redraw every figure (PDF and PNG) and table (Markdown and LaTeX) from the experiments' results."""

import argparse
import re
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import matplotlib
import pandas as pd

from experiments import NAMES, RESULTS
from tel_triton.bench.results import markdown, read
from tel_triton.plot_style import STYLE

from .summaries import SUMMARIES

DRAWABLE = sorted({*SUMMARIES, *(name for name in NAMES if find_spec(f"paper_figures.{name}"))})
FOLDER = Path(__file__).parent
DIGITS = 5
LATEX_SYMBOLS = str.maketrans({"±": r"$\pm$", "×": r"$\times$", "−": "$-$", "<": "$<$"})


def redraw(name: str, results: Path, out: Path) -> None:
    frame = read(results / f"{name}.csv")
    for folder in ("figures", "tables"):
        (out / folder).mkdir(parents=True, exist_ok=True)
    if name in SUMMARIES:
        tables = {name: SUMMARIES[name](frame).reset_index()}
    else:
        module = import_module(f"paper_figures.{name}")
        tables = module.tables(frame) if hasattr(module, "tables") else {}
        for suffix in (suffix for suffix in ("", "_details") if hasattr(module, f"draw{suffix}")):
            with matplotlib.rc_context(STYLE):
                figure = getattr(module, f"draw{suffix}")(frame)
                figure.savefig(picture := out / "figures" / f"{name}{suffix}.png")
                # With no date in it, the same results give the same file.
                figure.savefig(picture.with_suffix(".pdf"), metadata={"CreationDate": None})
            print(f"wrote {picture}")
    for title, table in tables.items():
        (page := out / "tables" / f"{title}.md").write_text(
            markdown(table, DIGITS), encoding="utf-8"
        )
        page.with_suffix(".tex").write_text(latex(table), encoding="utf-8")
        print(f"wrote {page}")
        if (results, out) == (RESULTS, FOLDER):
            copy_into_docs(page, FOLDER.parent / "docs")


def copy_into_docs(table: Path, docs: Path) -> None:
    """Replace the table under each line `<!-- copied from paper_figures/tables/NAME.md -->`."""
    quote = re.compile(rf"(?<=<!-- copied from paper_figures/tables/{table.name} -->\n)(\|.*\n)*")
    for page in docs.glob("*.md"):
        if quote.search(text := page.read_text(encoding="utf-8")):
            page.write_text(
                quote.sub(lambda _: table.read_text(encoding="utf-8"), text), encoding="utf-8"
            )
            print(f"wrote {page}")


def latex(table: pd.DataFrame) -> str:
    """For the booktabs package."""
    columns = "l".ljust(table.shape[1], "r")
    text = table.to_latex(
        index=False, escape=True, column_format=columns, na_rep="", float_format=f"%.{DIGITS}g"
    )
    return text.translate(LATEX_SYMBOLS)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m paper_figures", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help=f"{', '.join(DRAWABLE)} (default: all with results)",
    )
    parser.add_argument("--results", type=Path, help="default: experiments/results")
    parser.add_argument(
        "--out", type=Path, help="default: the folder of --results, or else paper_figures"
    )
    args = parser.parse_args(argv)
    results, out = args.results or RESULTS, args.out or args.results or FOLDER
    present = [name for name in DRAWABLE if (results / f"{name}.csv").is_file()]
    names = args.names or present or DRAWABLE
    for name in names:
        if name not in DRAWABLE:
            parser.error(f"NAME must be one of {', '.join(DRAWABLE)}; got {name!r}")
        if name not in present:
            parser.error(
                f"{results} has no {name}.csv. Make it: python -m experiments {name} --out {results}"
            )
    for name in names:
        redraw(name, results, out)


if __name__ == "__main__":
    main()
