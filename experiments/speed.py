"""`tel-triton speed`, in several fresh processes, since times differ more between processes than within one."""

from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

from tel_triton.bench import speed
from tel_triton.bench.environment import default_device, device_name
from tel_triton.bench.measure import BASELINES

from .run import Row, Run

REPEATED = {
    "rivals": ("sparse_grad", *BASELINES),
    "steps": ("forward_backward", "training_step"),
}  # the main figure


def measure(run: Run) -> Iterator[Row]:
    device = device_name(default_device())  # the command takes the GPU if there is one
    for process in range(run.budget.speed_processes):
        settings = getattr(speed, run.budget.speed)._replace(**REPEATED if process else {})
        yield run.once(
            partial(_in_new_process, settings),
            device=device,
            preset=run.budget.speed,
            process=process,
        )


def _in_new_process(settings: speed.Settings) -> list[Row]:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_rows, settings).result()


def _rows(settings: speed.Settings) -> list[Row]:
    # The command rewrites its file as it goes, so an interrupted one must not be near the old results.
    with TemporaryDirectory() as scratch, redirect_stdout(None):
        return speed.run(Path(scratch), settings).to_dict("records")
