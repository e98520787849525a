"""Run the experiments, and write one CSV file for each. An interrupted run resumes."""

import argparse
import sys
from importlib import import_module
from pathlib import Path

import torch

from tel_triton.bench.environment import default_device
from tel_triton.datasets import DataError

from . import FOLDER, NAMES, RESULTS, TIMINGS, module_name
from .budgets import BUDGETS
from .run import Run


def main(argv: list[str] | None = None) -> None:
    """Run the command.

    Args:
        argv: The arguments after `python -m experiments`. None takes them from `sys.argv`.
    """
    args = _parse_arguments(argv)

    # Import everything before any work, so that a missing package does not stop the run midway.
    try:
        runs = _make_runs(args)
        scripts = [import_module(module_name(FOLDER, run.name)) for run in runs]
    except ModuleNotFoundError as error:
        sys.exit(f"{error}. Install the experiments' packages: pip install -e '.[experiments]'")

    if args.fresh:
        for run in runs:
            run.forget()

    try:
        for run, script in zip(runs, scripts, strict=True):
            rows = script.measure(run)
            file = run.save({"budget": args.budget} | row for row in rows)
            print(f"{run.name}: wrote {file}, reusing {run.reused_trials} finished trials")
    except DataError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("Interrupted. Run the command again, without --fresh, to resume.")


def _parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m experiments", description=__doc__)
    known_names = ", ".join(NAMES)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{known_names} (default: all)")
    parser.add_argument("--budget", choices=BUDGETS, default="standard", help="default: standard")
    parser.add_argument(
        "--out", type=Path, help="default: experiments/results if standard, else out/BUDGET"
    )
    parser.add_argument(
        "--device", choices=("cpu", "cuda"), help="default: the GPU if there is one"
    )
    parser.add_argument(
        "--fresh", action="store_true", help="forget finished trials, as to time them again"
    )
    parser.add_argument(
        "--jobs", type=int, default=1, help="processes of one thread each; timings run alone"
    )
    args = parser.parse_args(argv)

    if args.jobs < 1:
        parser.error(f"--jobs must be at least 1, got {args.jobs}")
    for name in args.names:
        if name not in NAMES:
            parser.error(f"NAME must be one of {known_names}; got {name!r}")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and PyTorch finds none")
    return args


def _make_runs(args: argparse.Namespace) -> list[Run]:
    """A run for each experiment named, once even if it is named twice."""
    # Only the standard budget replaces the committed results.
    default_out = RESULTS if args.budget == "standard" else Path("out", args.budget)
    out = args.out or default_out
    device = torch.device(args.device or default_device())

    runs = []
    for name in dict.fromkeys(args.names or NAMES):
        jobs = 1 if name in TIMINGS else args.jobs
        runs.append(Run(name, BUDGETS[args.budget], device, out, jobs))
    return runs


if __name__ == "__main__":
    main()
