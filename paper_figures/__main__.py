"""Redraw every figure (PDF and PNG) and table (Markdown and LaTeX) from the experiments' results."""

import argparse
from importlib import import_module
from pathlib import Path

import matplotlib
import pandas as pd

from experiments import NAMES, RESULTS
from tel_triton.style import STYLE

from .markup import latex, markdown


def redraw(name: str, results: Path, out: Path) -> None:
    module, frame = import_module(f"paper_figures.{name}"), pd.read_csv(results / f"{name}.csv")
    for folder in ("figures", "tables"):
        (out / folder).mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context(STYLE):
        figure = module.draw(frame)
        figure.savefig(out / "figures" / f"{name}.png")
        # With no date in it, the same results give the same file.
        figure.savefig(out / "figures" / f"{name}.pdf", metadata={"CreationDate": None})
    for title, table in (module.tables(frame) if hasattr(module, "tables") else {}).items():
        (out / "tables" / f"{title}.md").write_text(markdown(table), encoding="utf-8")
        (out / "tables" / f"{title}.tex").write_text(latex(table), encoding="utf-8")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m paper_figures", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(NAMES)} (default: all)")
    parser.add_argument("--results", type=Path, help="default: experiments/results")
    parser.add_argument("--out", type=Path, help="default: the folder of --results, or else paper_figures")
    args = parser.parse_args(argv)
    names, results = args.names or NAMES, args.results or RESULTS
    out = args.out or args.results or Path(__file__).parent
    for name in names:
        if name not in NAMES:
            parser.error(f"NAME must be one of {', '.join(NAMES)}; got {name!r}")
        if not (results / f"{name}.csv").is_file():
            parser.error(f"{results} has no {name}.csv. Make it: python -m experiments {name} --out {results}")
    for name in names:
        redraw(name, results, out)
        print(f"drew {out / 'figures' / name}.png")


if __name__ == "__main__":
    main()
