"""The command line."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .bench.measure import TOLERANCES
from .checks import MAX_DEPTH, check_count, check_gamma
from .dispatch import BACKENDS


def _count(text: str, most: int | None = None) -> int:
    check_count("it", int(text), most)
    return int(text)


def _gamma(text: str) -> float:
    check_gamma(float(text), torch.device("cpu"))
    return float(text)


def _option(read: Callable[[str], Any], is_list: bool = False) -> Callable[[str], Any]:
    """argparse puts the option's name before the reason, but drops the reason of a plain ValueError."""

    def parse(text: str) -> Any:
        try:
            return (
                tuple(sorted({*map(read, text.replace(",", " ").split())}))
                if is_list
                else read(text)
            )
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return parse


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="tel-triton", description="The Tree Ensemble Layer on Triton kernels."
    )
    summary = (
        "train the layer, and measure its time, memory and leaves reached against depth and gamma"
    )
    command = parser.add_subparsers(required=True).add_parser(
        "speed", help=summary, description=summary, argument_default=argparse.SUPPRESS
    )
    add, count, depth = command.add_argument, _option(_count), partial(_count, most=MAX_DEPTH)
    add(
        "--quick",
        action="store_true",
        default=False,
        help="fewer points and no compiled baseline: under a minute",
    )
    add(
        "--out",
        type=Path,
        default=Path("out"),
        metavar="DIR",
        help="for speed.csv and the figures (default: out)",
    )
    add(
        "--dataset",
        metavar="NAME",
        help="digits (the default), random, or a PMLB classification set",
    )
    add(
        "--rows",
        type=count,
        metavar="B",
        help="of the batch that is timed (default: 8192 on a GPU, else 256)",
    )
    add("--trees", type=count, metavar="T", help="default: 32 on a GPU, else 10")
    add("--features", type=count, metavar="P", help="with --dataset random (default: 64)")
    add("--outputs", type=count, metavar="K", help="with --dataset random (default: 10)")
    add(
        "--depths",
        type=_option(depth, is_list=True),
        metavar="2,4,8",
        help="the sweep at gamma 1; '' for none",
    )
    add(
        "--gammas",
        type=_option(_gamma, is_list=True),
        metavar="0.1,1,10",
        help="the sweep at depth D; '' for none",
    )
    add("--gamma-depth", type=_option(depth), metavar="D", help="default: 10")
    add("--dtype", choices=TOLERANCES, help="default: float32")
    add("--backend", choices=BACKENDS, help="default: auto")
    add_untimed = command.add_mutually_exclusive_group().add_argument
    add_untimed(
        "--check-only",
        action="store_true",
        default=False,
        help="train and compare with float64; time nothing",
    )
    add_untimed(
        "--only-compile",
        action="store_true",
        help="fill the cache of the layer's kernels; time nothing",
    )
    options = vars(parser.parse_args(argv))

    from .bench import (
        speed,  # after parsing, so that --help does not wait for scikit-learn and Matplotlib
    )

    out, is_quick = options.pop("out"), options.pop("quick")
    preset = (
        speed.FULL if not is_quick else speed.QUICK_CHECK if options["check_only"] else speed.QUICK
    )
    try:
        speed.run(out, preset._replace(**options))
    except (ValueError, OSError, ArithmeticError, MemoryError) as error:
        parser.exit(1, f"tel-triton: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "tel-triton: interrupted\n")


if __name__ == "__main__":
    main()
