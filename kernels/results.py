"""Results files that grow as measurements finish."""

import os
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from tel_triton.bench import environment

REHEARSAL = "Triton interpreter (a rehearsal, not a timing)"


def pick_device(is_rehearsal: bool) -> torch.device:
    if is_rehearsal:
        os.environ["TRITON_INTERPRET"] = "1"
        return torch.device("cpu")
    return environment.timing_device()


def record(path: Path, rows: list[dict[str, Any]], device: torch.device, is_rehearsal: bool, key: list[str]) -> None:
    """Add the rows, in place of any earlier ones with their values in the `key` columns."""
    frame = pd.DataFrame(rows).assign(**environment.describe(device) | ({"device": REHEARSAL} if is_rehearsal else {}))
    if path.exists():
        earlier = pd.read_csv(path, dtype=dict.fromkeys(environment.describe(device), str))
        if earlier.device[0] != frame.device[0]:
            raise SystemExit(
                f"{path} holds results from {earlier.device[0]}; give {frame.device[0]} a folder of its own"
            )
        frame = pd.concat([earlier[~(earlier[key] == frame[key].iloc[0]).all(axis=1)], frame])
    path.parent.mkdir(parents=True, exist_ok=True)
    frame.to_csv(draft := path.with_suffix(".draft"), index=False, float_format="%.5g")
    draft.replace(path)
