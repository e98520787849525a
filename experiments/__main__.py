"""Run the experiments, and write one CSV file for each. An interrupted run resumes."""

import argparse
import sys
from importlib import import_module
from pathlib import Path

import torch

from tel_triton.bench.environment import default_device
from tel_triton.datasets import DataError

from . import NAMES, RESULTS, TIMINGS
from .budgets import BUDGETS
from .run import Run


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m experiments", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"{', '.join(NAMES)} (default: all)"
    )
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
    if unknown := [name for name in args.names if name not in NAMES]:
        parser.error(f"NAME must be one of {', '.join(NAMES)}; got {unknown[0]!r}")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and PyTorch finds none")
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    out = args.out or (RESULTS if args.budget == "standard" else Path("out", args.budget))
    device = torch.device(args.device or default_device())
    try:  # all before any work, so that a missing package does not stop the run an hour in
        jobs = {name: 1 if name in TIMINGS else args.jobs for name in args.names or NAMES}
        runs = [Run(name, BUDGETS[args.budget], device, out, jobs[name]) for name in jobs]
        scripts = [import_module(f"experiments.{run.name}") for run in runs]
    except ModuleNotFoundError as error:
        sys.exit(f"{error}. Install the experiments' packages: pip install -e '.[experiments]'")
    if args.fresh:
        for run in runs:
            run.forget()
    try:
        for run, script in zip(runs, scripts, strict=True):
            file = run.save({"budget": args.budget} | row for row in script.measure(run))
            print(f"{run.name}: wrote {file}, reusing {run.reused_trials} finished trials")
    except DataError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("Interrupted. Run the command again, without --fresh, to resume.")


if __name__ == "__main__":
    main()
