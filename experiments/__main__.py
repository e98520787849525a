"""Run the experiments, and write one CSV file for each. An interrupted run resumes."""

import argparse
import shlex
import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import ModuleType

import torch
from joblib.parallel import LokyBackend, get_active_backend

from tel_triton.bench.cli.errors import CommandError, reporting
from tel_triton.bench.cli.options import (
    add_file_options,
    check_file_options,
    check_memory,
    read_count,
)
from tel_triton.bench.environment import default_device
from tel_triton.bench.user_data.table import UserTable, load_table

from . import (
    DEFAULT_BUDGET,
    FOLDER,
    NAMES,
    ONE_THREAD_TIMINGS,
    TIMINGS,
    default_out,
    module_name,
    own_table,
)
from .budgets import BUDGETS
from .builtin.language.sizes import SIZES
from .run import Run
from .text import read_text

PROGRAM = "python -m experiments"
HOW_TO_RESUME = "interrupted. Run the command again, without --fresh, to resume."
# About what a process takes once it has imported PyTorch.
PROCESS_BYTES = 250 * 10**6


@reporting(PROGRAM, if_interrupted=HOW_TO_RESUME)
def main(argv: list[str] | None = None) -> None:
    """Run the command.

    Args:
        argv: The arguments after `python -m experiments`. None takes them from `sys.argv`.
    """
    args = _parse_arguments(argv)
    out = args.out or default_out(args.budget)
    _check_jobs(args.jobs)

    # Import everything before any work, so that a missing package does not stop the run midway.
    try:
        scripts = {name: import_module(module_name(FOLDER, name)) for name in args.names or NAMES}
        table = _load_table(args)
        names = _names_that_take(table, scripts, args) if table else list(scripts)
        runs = _make_runs(names, args, out, table)
    except ModuleNotFoundError as error:
        sys.exit(f"{error}. Install the experiments' packages: pip install -e '.[experiments]'")

    for run in runs:
        run.check_files()
    for run in runs:
        if args.fresh:
            run.forget()
        run.check_trials()

    for run in runs:
        rows = scripts[run.name].measure(run)
        file = run.save({"budget": args.budget} | row for row in rows)
        print(f"{run.name}: wrote {file}, reusing {run.reused_trials} finished trials")
    drawing = shlex.join(["python", "-m", "paper_figures", *args.names, "--results", str(out)])
    print(f"To draw: {drawing}")


def _parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog=PROGRAM, description=__doc__)
    known_names = ", ".join(NAMES)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{known_names} (default: all)")
    parser.add_argument(
        "--budget", choices=BUDGETS, default=DEFAULT_BUDGET, help="default: %(default)s"
    )
    parser.add_argument(
        "--out",
        type=Path,
        help="default: out/BUDGET; experiments/results replaces the committed ones",
    )
    parser.add_argument(
        "--device", choices=("cpu", "cuda"), help="default: the GPU if there is one"
    )
    parser.add_argument(
        "--fresh", action="store_true", help="forget finished trials, as to time them again"
    )
    parser.add_argument(
        "--jobs", type=read_count, default=1, help="processes of one thread each; timings run alone"
    )
    parser.add_argument(
        "--dataset", type=Path, metavar="FILE", help="your own table, in place of the public ones"
    )
    add_file_options(parser)
    parser.add_argument(
        "--text",
        type=Path,
        metavar="FILE",
        help="for transformer: a UTF-8 text, in place of Python's standard library",
    )
    parser.add_argument(
        "--sizes", choices=SIZES, help="for transformer; default: cpu or gpu, as the device is"
    )
    args = parser.parse_args(argv)
    check_file_options(parser, args)
    if args.dataset and args.target is None:
        parser.error("--dataset FILE needs --target COLUMN")
    if (args.text or args.sizes) and args.names != ["transformer"]:
        parser.error("--text and --sizes need the NAME transformer, and no other")

    for name in args.names:
        if name not in NAMES:
            parser.error(f"NAME must be one of {known_names}; got {name!r}")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and PyTorch finds none")
    return args


def _check_jobs(jobs: int) -> None:
    # Another backend's processes may be on other machines.
    backend, _ = get_active_backend()
    if jobs > 1 and isinstance(backend, LokyBackend):
        check_memory(jobs * PROCESS_BYTES, torch.device("cpu"), f"--jobs {jobs}")


def _load_table(args: argparse.Namespace) -> UserTable | None:
    if not args.dataset:
        return None
    table = load_table(args.dataset, args.target, args.task, args.decimal)
    print(table.describe())
    return table


def _names_that_take(
    table: UserTable, scripts: dict[str, ModuleType], args: argparse.Namespace
) -> list[str]:
    """An experiment that cannot take the table is refused if it was named, and else skipped."""
    names = []
    for name, script in scripts.items():
        refusal = own_table.refusal(name, script, table)
        if refusal is None:
            names.append(name)
        elif args.names:
            raise CommandError(refusal)
        else:
            print(f"skipped: {refusal}")
    own_table.check_classes(table)
    return names


def _make_runs(
    names: list[str], args: argparse.Namespace, out: Path, table: UserTable | None
) -> list[Run]:
    budget = BUDGETS[args.budget]
    if table:
        budget = own_table.budget_for(table, budget)
    if args.sizes:
        budget = replace(budget, transformer_sizes=args.sizes)
    text = read_text(args.text) if args.text else None
    device = torch.device(args.device or default_device())

    runs = []
    for name in names:
        is_timed_on_gpu = name in ONE_THREAD_TIMINGS and device.type == "cuda"
        jobs = 1 if name in TIMINGS or is_timed_on_gpu else args.jobs
        runs.append(Run(name, budget, device, out, jobs, table, text))
    return runs


if __name__ == "__main__":
    main()
