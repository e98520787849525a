"""What a measurement was made on."""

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

# A history without this commit is not the project's. A machine that is sent the files alone may start one of its own.
FIRST_COMMIT = "32d085c1376142a3280de8758875f1471fba5b32"


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def timing_device() -> torch.device:
    """The default device, unless Triton would interpret its kernels."""
    device = default_device()
    if device.type == "cuda" and HAS_TRITON and import_module("triton").knobs.runtime.interpret:
        raise ValueError(
            "TRITON_INTERPRET is set, and the interpreter's times mean nothing; unset it"
        )
    return device


def describe(device: torch.device) -> dict[str, str]:
    """The columns that every results file carries."""
    return {
        "device": device_name(device),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": metadata.version("triton") if HAS_TRITON else "none",
        "numba": numba.__version__,
        "commit": _commit(),
        "source": _source(),
    }


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        name = re.findall(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())[0]
    threads = torch.get_num_threads()
    return f"{name} (CPU, {threads} thread{'s' * (threads > 1)})"


@cache
def _source() -> str:
    """It is read once, since a file that is edited during a run is not the code that runs."""
    return provenance.source_hash()


@cache
def _commit() -> str:
    """HEAD, with "-modified" if the code differs from it, or "unknown" if HEAD cannot be shown to be the project's."""
    history = provenance.git_lines("rev-list", "HEAD")
    if FIRST_COMMIT not in history:
        return "unknown"
    head = history[0]
    label = head[: provenance.HASH_DIGITS]
    changed_scripts = provenance.git_lines("diff", "--name-only", head, "--", "*.py")
    if changed_scripts or provenance.source_hash_at(head) != _source():
        return f"{label}-modified"
    return label
