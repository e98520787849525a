"""Step time and memory against depth and gamma: `tel-triton speed`, which takes the GPU if there is one."""

from collections.abc import Iterator
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory

from tel_triton.bench import speed
from tel_triton.bench.environment import default_device, device_name

from .run import Row, Run


def measure(run: Run) -> Iterator[Row]:
    def trial() -> list[Row]:
        # The command rewrites its file as it goes, so an interrupted one must not be near the old results.
        with TemporaryDirectory() as scratch, redirect_stdout(StringIO()):
            return speed.run(Path(scratch), getattr(speed, run.budget.speed)).to_dict("records")

    yield run.once(trial, device=device_name(default_device()), preset=run.budget.speed)
