"""Rehearse `tel-triton speed` on the Triton backend with no GPU, and write its files to OUT.

`run_gpu.py --rehearse` runs this in that command's place. It needs TRITON_INTERPRET=1 or an
emulator, and its times mean nothing.
"""

import argparse
from pathlib import Path

from measuring import rehearsal

from tel_triton.bench import speed
from tel_triton.bench.cli.errors import reporting
from tel_triton.bench.methods import PRECISIONS


@reporting("rehearse_speed.py", also=(ValueError, ArithmeticError))
def main(argv: list[str] | None = None) -> None:
    """Run the command."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--dtype", choices=PRECISIONS, default="float32")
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
        rehearsal_label=rehearsal.LABEL,
    )
    speed.run(options.out, settings)


if __name__ == "__main__":
    main()
