"""A rehearsal runs the Triton backends at tiny sizes with no GPU: in Triton's interpreter, or under an emulator."""

from pathlib import Path

import torch

from tel_triton.bench import environment, results

LABEL = "No GPU (a rehearsal, not a timing)"  # in place of the device's name, in every file
HELP = "the GPU's plan, tiny, under TRITON_INTERPRET=1 or an emulator"


def pick_device(is_rehearsal: bool) -> torch.device:
    return torch.device("cpu") if is_rehearsal else environment.timing_device()


def record(path: Path, rows: list[results.Row], is_rehearsal: bool, key: list[str]) -> None:
    labelled = [row | {"device": LABEL} if is_rehearsal else row for row in rows]
    results.write(path, labelled, pick_device(is_rehearsal), key=key)
