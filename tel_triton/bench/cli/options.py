"""The options that commands share, and refusing sizes that cannot fit in memory."""

import argparse
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from decimal import Decimal
from typing import Any

import psutil
import torch

from ...checks import MAX_DEPTH, check_count, check_gamma
from .errors import CommandError


def read_count(text: str) -> int:
    """An option's type: a positive integer."""
    with _keeping_reason():
        count = int(text)
        # argparse puts the option's name before the message, so "it" has something to refer to.
        check_count("it", count)
    return count


def read_depth(text: str) -> int:
    """An option's type: a tree's depth."""
    with _keeping_reason():
        depth = int(text)
        check_count("it", depth, MAX_DEPTH)
    return depth


def read_gamma(text: str) -> float:
    """An option's type: a gamma."""
    with _keeping_reason():
        gamma = float(text)
        check_gamma(gamma, torch.device("cpu"))
    return gamma


def list_of(read: Callable[[str], Any]) -> Callable[[str], tuple[Any, ...]]:
    """An option's type: values separated by commas or spaces, sorted and without repeats."""

    def read_list(text: str) -> tuple[Any, ...]:
        values = {read(word) for word in text.replace(",", " ").split()}
        return tuple(sorted(values))

    return read_list


def add_file_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that say how to read `--dataset FILE`. Each is None unless it is given."""
    parser.add_argument(
        "--target", default=None, metavar="COLUMN", help="the column of FILE to predict"
    )
    parser.add_argument(
        "--task",
        default=None,
        choices=("classification", "regression"),
        help="default: classification, if the target holds labels or a few whole numbers",
    )
    parser.add_argument(
        "--decimal",
        default=None,
        choices=(".", ","),
        metavar="MARK",
        help="'.' or ',': the decimal mark of numbers that FILE leaves in doubt, such as 58.550",
    )


def check_file_options(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    """Exit if one of `add_file_options` is given without the others that it needs."""
    if args.target is not None and not getattr(args, "dataset", None):
        parser.error("--target needs --dataset FILE")
    if args.target is None and (args.task or args.decimal):
        parser.error("--task and --decimal need --dataset FILE and --target COLUMN")


def available_bytes(device: torch.device) -> int:
    """Return the most memory that a command could get on the device."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().available


def check_memory(needed_bytes: int, device: torch.device, options: str) -> None:
    """Refuse sizes before they are allocated. On a CPU, the system might kill the process instead.

    Args:
        needed_bytes: An estimate of what the sizes take.
        device: Where they would go.
        options: The options that set them, as in "--rows 100".

    Raises:
        CommandError: The device has less memory than that.
    """
    available = available_bytes(device)
    if needed_bytes > available:
        # An option's integer may be too large for a float.
        needed_gb = Decimal(needed_bytes) / 10**9
        raise CommandError(
            f"{options} is too large: it needs about {needed_gb:.3g} GB of memory, "
            f"and {available / 1e9:.3g} GB is available"
        )


@contextmanager
def _keeping_reason() -> Iterator[None]:
    """argparse shows the message of an ArgumentTypeError, but drops that of a ValueError."""
    try:
        yield
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
