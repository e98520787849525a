"""The command line."""

import argparse
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(prog="tel-triton", description="The Tree Ensemble Layer on Triton kernels.")
    summary = "train on real data, and measure time, memory and leaves reached against depth and gamma"
    command = parser.add_subparsers(required=True, dest="command").add_parser(
        "speed", help=summary, description=summary
    )
    command.add_argument("--quick", action="store_true", help="fewer points and no compiled baseline: under a minute")
    command.add_argument(
        "--out", type=Path, default=Path("out"), metavar="DIR", help="for speed.csv and speed.png (default: out)"
    )
    command.add_argument(
        "--dataset", default="digits", metavar="NAME", help="digits (the default), or a PMLB classification set"
    )
    arguments = parser.parse_args()

    from .bench import speed  # after parsing, so that --help does not wait for it

    try:
        speed.run(arguments.out, speed.QUICK if arguments.quick else speed.FULL, arguments.dataset)
    except (ValueError, OSError, ArithmeticError) as error:
        parser.exit(1, f"tel-triton: {error}\n")


if __name__ == "__main__":
    main()
