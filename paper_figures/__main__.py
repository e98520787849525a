"""Redraw every figure (PDF and PNG) and table (Markdown and LaTeX) from the results files.

With no --results, an experiment that has been run into out/standard is drawn there. Any other is
redrawn from its committed results, into paper_figures and the docs.
"""

import argparse
import shlex
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from experiments import NAMES, RESULTS, default_out, module_name, script_path
from tel_triton.bench.cli import files
from tel_triton.bench.cli.errors import CommandError, blaming, reporting
from tel_triton.bench.results import for_matplotlib, read
from tel_triton.plot_style import STYLE

from .summaries import SUMMARIES
from .table_files import copy_into_docs, write_table

PROGRAM = "python -m paper_figures"
FOLDER = Path(__file__).parent
DOCS = FOLDER.parent / "docs"
NAMES_WITH_MODULE = [name for name in NAMES if script_path(FOLDER, name).is_file()]
DRAWABLE = sorted({*NAMES_WITH_MODULE, *SUMMARIES})

# The drawing functions that a module may define, and what each adds to the file's name.
FIGURE_SUFFIXES = {"draw": "", "draw_details": "_details"}


@reporting(PROGRAM)
def main(argv: list[str] | None = None) -> None:
    """Run the command.

    Args:
        argv: The arguments after `python -m paper_figures`. None takes them from `sys.argv`.
    """
    parser = _make_parser()
    args = parser.parse_args(argv)
    for name in args.names:
        if name not in DRAWABLE:
            parser.error(f"NAME must be one of {', '.join(DRAWABLE)}; got {name!r}")
    if args.results and not args.results.is_dir():
        raise CommandError(f"--results must be a folder, and {args.results} is not one")

    folders = {name: args.results or _default_results(name) for name in DRAWABLE}
    names_with_results = [name for name in DRAWABLE if (folders[name] / f"{name}.csv").exists()]
    # If the folder has no results at all, ask for them all, so that the error below names one.
    names = args.names or names_with_results or DRAWABLE
    outs = {name: args.out or _default_figures(folders[name]) for name in names}

    for name in names:
        if name not in names_with_results:
            results = args.results or default_out()
            command = f"python -m experiments {name} --out {shlex.quote(str(results))}"
            raise CommandError(f"{results} has no {name}.csv. Make it: {command}")
        # Reading takes no time beside drawing, so a damaged file is found before any is drawn.
        read(folders[name] / f"{name}.csv")
    for out in set(outs.values()):
        files.check_folder(out)

    for name in names:
        written = redraw(name, folders[name], outs[name])
        print(f"from {folders[name] / name}.csv, wrote {', '.join(map(str, written))}")


def redraw(name: str, results: Path, out: Path) -> list[Path]:
    """Write one experiment's figures and tables: all of them, or after a failure none.

    Redrawing the committed results in place also updates the tables that the docs quote.

    Args:
        name: One of `DRAWABLE`.
        results: The folder that holds NAME.csv.
        out: The files go to its folders `figures` and `tables`.

    Returns:
        The figures and tables.
    """
    results_file = results / f"{name}.csv"
    frame = read(results_file)
    # This is outside the block below, since a script that cannot be imported is no fault of a file.
    module = None if name in SUMMARIES else import_module(module_name(FOLDER, name))

    with files.drafting(out) as drafts, blaming(results_file, "draw"):
        (drafts / "figures").mkdir()
        (drafts / "tables").mkdir()
        if module is None:
            tables = {name: SUMMARIES[name](frame).reset_index()}
        else:
            tables = module.tables(frame) if hasattr(module, "tables") else {}
        file_names = frame.dataset.unique() if "dataset_sha256" in frame else ()
        for title, table in tables.items():
            write_table(table, drafts / "tables" / f"{title}.md", file_names)
        for function, suffix in FIGURE_SUFFIXES.items():
            if hasattr(module, function):
                picture = drafts / "figures" / f"{name}{suffix}.png"
                _write_figure(getattr(module, function), frame, picture)
        written = sorted(out / file.relative_to(drafts) for file in drafts.glob("*/*"))

    if _is_same_folder(results, RESULTS) and _is_same_folder(out, FOLDER):
        for title in tables:
            copy_into_docs(out / "tables" / f"{title}.md", DOCS)
    return written


def _default_results(name: str) -> Path:
    """The folder that `python -m experiments NAME` wrote to, if it has run."""
    if (default_out() / f"{name}.csv").exists():
        return default_out()
    return RESULTS


def _default_figures(results: Path) -> Path:
    """Only the committed results are drawn over the committed figures."""
    return FOLDER if _is_same_folder(results, RESULTS) else results


def _is_same_folder(first: Path, second: Path) -> bool:
    return first.resolve() == second.resolve()


def _write_figure(
    draw: Callable[[pd.DataFrame], Figure], frame: pd.DataFrame, picture: Path
) -> None:
    with matplotlib.rc_context(STYLE):
        figure = draw(for_matplotlib(frame))
        figure.savefig(picture)
        # Without a date, the same results give the same file.
        figure.savefig(picture.with_suffix(".pdf"), metadata={"CreationDate": None})


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=PROGRAM, description=__doc__)
    names_help = f"{', '.join(DRAWABLE)} (default: all with results)"
    parser.add_argument("names", nargs="*", metavar="NAME", help=names_help)
    parser.add_argument(
        "--results",
        type=Path,
        help="default: out/standard if it has NAME.csv, else experiments/results",
    )
    parser.add_argument(
        "--out",
        type=Path,
        help="default: the results' folder, or paper_figures for the committed ones",
    )
    return parser


if __name__ == "__main__":
    main()
