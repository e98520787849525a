"""A *rehearsal* runs the Triton backends at tiny sizes with no GPU.

The kernels run in Triton's interpreter or under an emulator. The times mean nothing, so every file
of a rehearsal has `LABEL` in place of the device's name.
"""

from pathlib import Path

import torch

from tel_triton.bench import environment, results

LABEL = "No GPU (a rehearsal, not a timing)"
# For each command's option --rehearse.
HELP = "the GPU's plan, tiny, under TRITON_INTERPRET=1 or an emulator"


def pick_device(is_rehearsal: bool) -> torch.device:
    """Return the CPU for a rehearsal, and otherwise the GPU if there is one."""
    return torch.device("cpu") if is_rehearsal else environment.timing_device()


def record(path: Path, rows: list[results.Row], is_rehearsal: bool, key: list[str]) -> None:
    """Add rows to a results file as `results.write` does, and label a rehearsal's."""
    if is_rehearsal:
        rows = [row | {"device": LABEL} for row in rows]
    results.write(path, rows, pick_device(is_rehearsal), key=key)
