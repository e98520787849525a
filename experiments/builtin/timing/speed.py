"""How long does one step take, against depth and against gamma?

Protocol: run `tel-triton speed` in several fresh processes, since times differ more between
processes than within one. The first process measures everything. The others repeat only what the
main figure shows.

Columns: those of `tel-triton speed` (see docs/benchmarks.md), and:
    preset: The name of its settings.
    process: The process's number, from 0.
"""

from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

from experiments.run import Results, Row, Run
from tel_triton.bench import speed
from tel_triton.bench.environment import default_device, describe, device_name
from tel_triton.bench.methods import BASELINES
from tel_triton.bench.user_data.table import ANY_TARGET

TARGETS = ANY_TARGET

# The part of the settings that the main figure needs.
REPEATED = {
    "rivals": ("sparse_grad", *BASELINES),
    "steps": ("forward_backward", "training_step"),
}


def measure(run: Run) -> Results:
    """Run each process as one trial."""
    # The command takes the GPU if there is one, whatever the run's device is.
    device = device_name(default_device())
    preset = run.budget.speed
    table_key: Row = {"dataset": run.budget.own_table} if run.user_table else {}
    for process in range(run.budget.speed_processes):
        settings = getattr(speed, preset)
        if run.user_table:
            settings = settings._replace(dataset=run.user_table)
        if process > 0:
            settings = settings._replace(**REPEATED)
        trial = partial(_run_in_new_process, settings)
        yield run.once(trial, device=device, preset=preset, process=process, **table_key)


def _run_in_new_process(settings: speed.Settings) -> list[Row]:
    with ProcessPoolExecutor(max_workers=1, mp_context=get_context("spawn")) as pool:
        return pool.submit(_run_command, settings).result()


def _run_command(settings: speed.Settings) -> list[Row]:
    # The command rewrites its file as it goes. In the results folder, an interruption would leave
    # a partial file in place of the earlier results.
    with TemporaryDirectory() as scratch, redirect_stdout(None):
        frame = speed.run(Path(scratch), settings)
    # The run adds the environment's columns itself.
    return frame.drop(columns=list(describe(default_device()))).to_dict("records")
