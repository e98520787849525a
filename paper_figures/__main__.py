"""Redraw every figure (PDF and PNG) and table (Markdown and LaTeX) from the results files."""

import argparse
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from experiments import NAMES, RESULTS, module_name, script_path
from tel_triton.bench.results import read
from tel_triton.plot_style import STYLE

from .summaries import SUMMARIES
from .table_files import copy_into_docs, write_table

FOLDER = Path(__file__).parent
DOCS = FOLDER.parent / "docs"
NAMES_WITH_MODULE = [name for name in NAMES if script_path(FOLDER, name).is_file()]
DRAWABLE = sorted({*NAMES_WITH_MODULE, *SUMMARIES})

# The drawing functions that a module may define, and what each adds to the file's name.
FIGURE_SUFFIXES = {"draw": "", "draw_details": "_details"}


def main(argv: list[str] | None = None) -> None:
    """Run the command.

    Args:
        argv: The arguments after `python -m paper_figures`. None takes them from `sys.argv`.
    """
    parser = _make_parser()
    args = parser.parse_args(argv)
    results = args.results or RESULTS
    out = args.out or args.results or FOLDER

    # If the folder has no results at all, ask for them all, so that the error below names one.
    names_with_results = [name for name in DRAWABLE if (results / f"{name}.csv").is_file()]
    names = args.names or names_with_results or DRAWABLE
    for name in names:
        if name not in DRAWABLE:
            parser.error(f"NAME must be one of {', '.join(DRAWABLE)}; got {name!r}")
        if name not in names_with_results:
            command = f"python -m experiments {name} --out {results}"
            parser.error(f"{results} has no {name}.csv. Make it: {command}")

    for name in names:
        redraw(name, results, out)


def redraw(name: str, results: Path, out: Path) -> None:
    """Write one experiment's figures and tables.

    Redrawing the committed results in place also updates the tables that the docs quote.

    Args:
        name: One of `DRAWABLE`.
        results: The folder that holds NAME.csv.
        out: The files go to its folders `figures` and `tables`.
    """
    frame = read(results / f"{name}.csv")
    (out / "figures").mkdir(parents=True, exist_ok=True)
    (out / "tables").mkdir(parents=True, exist_ok=True)

    if name in SUMMARIES:
        tables = {name: SUMMARIES[name](frame).reset_index()}
    else:
        module = import_module(module_name(FOLDER, name))
        tables = module.tables(frame) if hasattr(module, "tables") else {}
        for function, suffix in FIGURE_SUFFIXES.items():
            if hasattr(module, function):
                picture = out / "figures" / f"{name}{suffix}.png"
                _write_figure(getattr(module, function), frame, picture)

    for title, table in tables.items():
        markdown_file = out / "tables" / f"{title}.md"
        write_table(table, markdown_file)
        if results == RESULTS and out == FOLDER:
            copy_into_docs(markdown_file, DOCS)


def _write_figure(
    draw: Callable[[pd.DataFrame], Figure], frame: pd.DataFrame, picture: Path
) -> None:
    with matplotlib.rc_context(STYLE):
        figure = draw(frame)
        figure.savefig(picture)
        # Without a date, the same results give the same file.
        figure.savefig(picture.with_suffix(".pdf"), metadata={"CreationDate": None})
    print(f"wrote {picture}")


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m paper_figures", description=__doc__)
    names_help = f"{', '.join(DRAWABLE)} (default: all with results)"
    parser.add_argument("names", nargs="*", metavar="NAME", help=names_help)
    parser.add_argument("--results", type=Path, help="default: experiments/results")
    parser.add_argument(
        "--out", type=Path, help="default: the folder of --results, or else paper_figures"
    )
    return parser


if __name__ == "__main__":
    main()
