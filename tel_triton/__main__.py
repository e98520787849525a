"""The command line, `tel-triton`. Its one command is `speed`, which `bench.speed` implements."""

import argparse
from pathlib import Path

from .bench.cli.errors import reporting
from .bench.cli.options import (
    add_file_options,
    check_file_options,
    list_of,
    read_count,
    read_depth,
    read_gamma,
)
from .bench.methods import PRECISIONS
from .dispatch import BACKENDS


@reporting("tel-triton", also=(ValueError, ArithmeticError))
def main(argv: list[str] | None = None) -> None:
    """Run the command line.

    Args:
        argv: The arguments after the program's name. The default is the process's own.
    """
    parser = _build_parser()
    args = parser.parse_args(argv)
    check_file_options(parser, args)
    options = vars(args)

    # These come after parsing, so that --help does not wait for scikit-learn and Matplotlib.
    from .bench import speed
    from .bench.user_data.table import load_table

    target = options.pop("target")
    task = options.pop("task")
    decimal = options.pop("decimal")
    if target is not None:
        table = load_table(Path(options["dataset"]), target, task, decimal)
        print(table.describe())
        options["dataset"] = table

    out = options.pop("out")
    is_quick = options.pop("quick")
    if not is_quick:
        preset = speed.FULL
    elif options["check_only"]:
        preset = speed.QUICK_CHECK
    else:
        preset = speed.QUICK

    # Each option that remains is a field of the settings.
    speed.run(out, preset._replace(**options))


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tel-triton", description="The Tree Ensemble Layer on Triton kernels."
    )
    commands = parser.add_subparsers(required=True)
    summary = (
        "train the layer, and measure its time, memory and leaves reached against depth and gamma"
    )
    # With SUPPRESS, an option that is not given is absent, and the preset's value stays.
    speed = commands.add_parser(
        "speed", help=summary, description=summary, argument_default=argparse.SUPPRESS
    )
    _add_speed_options(speed)
    return parser


def _add_speed_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--quick",
        action="store_true",
        default=False,
        help="fewer points and no compiled baseline: under a minute",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("out"),
        metavar="DIR",
        help="for speed.csv and the figures (default: out)",
    )
    parser.add_argument(
        "--dataset",
        metavar="NAME|FILE",
        help="digits (the default), random, a PMLB classification set, or with --target your file",
    )
    add_file_options(parser)
    parser.add_argument(
        "--rows",
        type=read_count,
        metavar="B",
        help="of the batch that is timed (default: 8192 on a GPU, else 256)",
    )
    parser.add_argument(
        "--trees", type=read_count, metavar="T", help="default: 32 on a GPU, else 10"
    )
    parser.add_argument(
        "--features", type=read_count, metavar="P", help="with --dataset random (default: 64)"
    )
    parser.add_argument(
        "--outputs", type=read_count, metavar="K", help="with --dataset random (default: 10)"
    )
    parser.add_argument(
        "--depths",
        type=list_of(read_depth),
        metavar="2,4,8",
        help="the sweep at gamma 1; '' for none",
    )
    parser.add_argument(
        "--gammas",
        type=list_of(read_gamma),
        metavar="0.1,1,10",
        help="the sweep at depth D; '' for none",
    )
    parser.add_argument("--gamma-depth", type=read_depth, metavar="D", help="default: 10")
    parser.add_argument("--dtype", choices=PRECISIONS, help="default: float32")
    parser.add_argument("--backend", choices=BACKENDS, help="default: auto")

    untimed = parser.add_mutually_exclusive_group()
    untimed.add_argument(
        "--check-only",
        action="store_true",
        default=False,
        help="train and compare with float64; time nothing",
    )
    untimed.add_argument(
        "--only-compile",
        action="store_true",
        help="fill the cache of the layer's kernels; time nothing",
    )


if __name__ == "__main__":
    main()
