"""The device to measure on, and the description of it and the software that results record."""

import platform
import re
from contextlib import suppress
from functools import cache
from importlib import import_module, metadata
from pathlib import Path

import numba
import torch

from ..dispatch import HAS_TRITON
from . import provenance
from .cli.errors import CommandError

# A history that lacks this commit is not the project's. A machine that is sent only the files may
# start a Git history of its own, whose commits would mean nothing to a reader.
FIRST_COMMIT = "32d085c1376142a3280de8758875f1471fba5b32"


def default_device() -> torch.device:
    """Return the GPU if PyTorch sees one, and otherwise the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def timing_device() -> torch.device:
    """Return the default device, after checking that times taken on it would be meaningful.

    Raises:
        CommandError: The device is a GPU, but Triton would run its kernels in the interpreter.
    """
    device = default_device()
    if device.type == "cuda" and HAS_TRITON and import_module("triton").knobs.runtime.interpret:
        raise CommandError(
            "TRITON_INTERPRET is set, and the interpreter's times mean nothing; unset it"
        )
    return device


def describe(device: torch.device) -> dict[str, str]:
    """Return the columns of every results file: device, versions, commit and source hash."""
    return {
        "device": device_name(device),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": metadata.version("triton") if HAS_TRITON else "none",
        "numba": numba.__version__,
        "commit": _commit(),
        "source_hash": _source_hash(),
    }


def device_name(device: torch.device) -> str:
    """Return a GPU's model, or a CPU's with its threads, as in "AMD EPYC (CPU, 2 threads)"."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = torch.get_num_threads()
    noun = "threads" if threads > 1 else "thread"
    return f"{_processor_name()} (CPU, {threads} {noun})"


def _processor_name() -> str:
    # On Linux, the platform module gives only the architecture.
    with suppress(OSError):
        model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
        if model:
            return model[1]
    return platform.processor() or platform.machine()


@cache
def _source_hash() -> str:
    """The source is hashed once, since a file edited during a run is not the code that runs."""
    return provenance.source_hash()


@cache
def _commit() -> str:
    """HEAD, with "-modified" if the code differs, or "unknown" outside the project's history."""
    history = provenance.git_lines("rev-list", "HEAD")
    if FIRST_COMMIT not in history:
        return "unknown"
    head = history[0]
    label = head[: provenance.HASH_DIGITS]
    changed_scripts = provenance.git_lines("diff", "--name-only", head, "--", "*.py")
    if changed_scripts or provenance.source_hash_at(head) != _source_hash():
        return f"{label}-modified"
    return label
