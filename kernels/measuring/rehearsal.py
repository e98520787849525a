"""A *rehearsal* runs the Triton backends at tiny sizes with no GPU.

The kernels run in Triton's interpreter or under an emulator. The times mean nothing, so every file
of a rehearsal has `LABEL` in place of the device's name.
"""

from pathlib import Path

import torch

from tel_triton import TreeEnsemble
from tel_triton.bench import environment, results
from tel_triton.bench.cli.errors import CommandError

LABEL = "No GPU (a rehearsal, not a timing)"
# For each command's option --rehearse.
HELP = "the GPU's plan, tiny, under TRITON_INTERPRET=1 or an emulator"


def pick_device(is_rehearsal: bool) -> torch.device:
    """Return the CPU for a rehearsal, and otherwise the GPU if there is one."""
    return torch.device("cpu") if is_rehearsal else environment.timing_device()


def check_triton_runs(is_rehearsal: bool) -> None:
    """Raise a `CommandError` unless there is a GPU, or for a rehearsal, something in its place."""
    if not is_rehearsal:
        if not torch.cuda.is_available():
            raise CommandError("PyTorch sees no GPU; use --rehearse to try this without one")
        return
    # Only a real launch shows whether there is an interpreter or an emulator.
    try:
        TreeEnsemble(1, 1, 1, 1, backend="triton_sparse")(torch.ones(1, 1))
    except ValueError as error:
        raise CommandError(f"--rehearse: {error}") from error


def check_can_record(path: Path, is_rehearsal: bool) -> None:
    """Raise a `CommandError` now, if `record` would raise one after the work."""
    device_name = LABEL if is_rehearsal else environment.device_name(environment.timing_device())
    results.check_can_continue(path, device_name)


def record(path: Path, rows: list[results.Row], is_rehearsal: bool, key: list[str]) -> None:
    """Add rows to a results file as `results.write` does, and label a rehearsal's."""
    if is_rehearsal:
        rows = [row | {"device": LABEL} for row in rows]
    results.write(path, rows, pick_device(is_rehearsal), key=key)
