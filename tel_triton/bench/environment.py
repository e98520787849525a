"""What a measurement was made on."""

import platform
import re
import subprocess
from contextlib import suppress
from functools import cache
from importlib import import_module, metadata
from pathlib import Path

import numba
import torch

from ..dispatch import HAS_TRITON


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def timing_device() -> torch.device:
    """The default device, unless Triton would interpret its kernels."""
    device = default_device()
    if device.type == "cuda" and HAS_TRITON and import_module("triton").knobs.runtime.interpret:
        raise ValueError("TRITON_INTERPRET is set, and the interpreter's times mean nothing; unset it")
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
def _commit() -> str:
    root = Path(__file__).parents[2]
    with suppress(OSError, subprocess.CalledProcessError):
        if (root / ".git").exists():  # an installed copy may lie inside somebody else's repository
            command = ["git", "describe", "--always", "--abbrev=12"]
            commit = subprocess.check_output(command, cwd=root, text=True, stderr=subprocess.DEVNULL).strip()
            is_changed = subprocess.call(["git", "diff", "--quiet", "HEAD", "--", "*.py"], cwd=root)
            return f"{commit}-modified" if is_changed else commit
    return "unknown"
