"""The one line with which a command ends when its input, its disk or its memory is at fault.

Any other exception is a bug, and keeps its traceback. Under `python -X dev`, these do too.
"""

import sys
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from pathlib import Path

import torch

# What a shell reports for a command that Ctrl-C ended.
INTERRUPTED_STATUS = 130
MOST_CAUSE_CHARACTERS = 200


class CommandError(ValueError):
    """Something that a command's user can put right. The message names the path or option."""


@contextmanager
def reporting(
    program: str,
    *,
    also: tuple[type[Exception], ...] = (),
    status: int = 1,
    if_interrupted: str = "interrupted",
) -> Iterator[None]:
    """Decorate a command's `main`, so that an expected failure prints one line and exits.

    Args:
        program: The name that starts the line.
        also: Further exceptions whose messages this command writes for its user.
        status: The exit status after a failure.
        if_interrupted: The line after Ctrl-C.
    """
    try:
        yield
    except KeyboardInterrupt:
        print(f"{program}: {if_interrupted}", file=sys.stderr)
        raise SystemExit(INTERRUPTED_STATUS) from None
    except Exception as error:
        # A pool of processes breaks when the system kills one of them for its memory.
        is_expected = isinstance(error, (CommandError, OSError, BrokenExecutor, *also))
        if sys.flags.dev_mode or not (is_expected or is_out_of_memory(error)):
            raise
        print(f"{program}: {_describe(error)}", file=sys.stderr)
        raise SystemExit(status) from error


@contextmanager
def blaming(path: Path | str, action: str = "use") -> Iterator[None]:
    """Report a failure in the block as a fault of the file whose contents it works on.

    A file that has lost a column, or has text in place of a number, can raise almost anything.

    Args:
        path: The file.
        action: The verb in "cannot use PATH".
    """
    try:
        yield
    except CommandError:
        raise
    except Exception as error:
        # An error of the system's has a number, and may be about a file that is being written.
        if isinstance(error, OSError) and error.errno:
            raise
        cause = f"{type(error).__name__}: {error}"[:MOST_CAUSE_CHARACTERS]
        raise CommandError(f"cannot {action} {path}, which may be damaged ({cause})") from error


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an allocation failed. On a CPU, PyTorch raises a plain RuntimeError."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)


def _describe(error: Exception) -> str:
    text = str(error)
    if isinstance(error, OSError) and error.filename:
        text = f"{error.filename}: {error.strerror}"
    elif is_out_of_memory(error):
        text = f"out of memory. {text}"
    return " ".join(text.splitlines()).strip()
