"""A rehearsal runs the Triton backends at tiny sizes with no GPU: in Triton's interpreter, or under an emulator.

As a script, this rehearses the main job, `tel-triton speed`, and writes that job's files to OUT.
"""

import argparse
from pathlib import Path

import torch

from tel_triton.bench import environment, measure, results

LABEL = "No GPU (a rehearsal, not a timing)"  # in place of the device's name, in every file
HELP = "the GPU's plan, tiny, under TRITON_INTERPRET=1 or an emulator"


def pick_device(is_rehearsal: bool) -> torch.device:
    return torch.device("cpu") if is_rehearsal else environment.timing_device()


def record(path: Path, rows: list[results.Row], is_rehearsal: bool, key: list[str]) -> None:
    labelled = [row | {"device": LABEL} if is_rehearsal else row for row in rows]
    results.write(path, labelled, pick_device(is_rehearsal), key=key)


def main(argv: list[str] | None = None) -> None:
    from tel_triton.bench import (
        speed,  # the other scripts import this module, and need not wait for scikit-learn
    )

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--dtype", choices=measure.TOLERANCES, default="float32")
    parser.add_argument(
        "--only-compile", action="store_true", help="fill Triton's cache; time nothing"
    )
    options = parser.parse_args(argv)
    settings = speed.SMOKE._replace(
        depths=(2,),
        gammas=(1,),
        gamma_depth=2,
        rows=4,
        trees=1,
        seconds_each=0,
        most_seconds=float("inf"),
        dtype=options.dtype,
        backend="triton",
        only_compile=options.only_compile,
        rehearsal_label=LABEL,
    )
    speed.run(options.out, settings)


if __name__ == "__main__":
    main()
