"""`tel-triton speed`: train the layer, then measure it against depth and against gamma.

There are two *sweeps*: over depth at gamma 1, and over gamma at one depth. At each *point* of a
sweep, a new layer is trained, and every method is checked and timed on its weights.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import torch
from tqdm import tqdm

from ..diagnostics.sparsity import reached_leaves
from ..layer import TreeEnsemble
from . import environment, measure, results, speed_models, speed_summary
from .cli import files
from .cli.errors import CommandError
from .methods import BASELINES, EIGHT_CALLS, MLP, STEPS, VARIANTS, Case, precision
from .results import Row
from .speed_models import Data
from .user_data.table import UserTable

# By type of device. With fewer rows and trees, a GPU would be left waiting for Python.
DEFAULT_ROWS = {"cpu": 256, "cuda": 8192}
DEFAULT_TREES = {"cpu": 10, "cuda": 32}
# A GPU's times vary little, so it needs fewer runs of each cell than a CPU does.
MOST_GPU_SECONDS_EACH = 0.03


class Settings(NamedTuple):
    """What one run of the command measures. Start from a preset, such as `FULL`.

    Attributes:
        depths: The sweep over depth, at gamma 1.
        gammas: The sweep over gamma, at `gamma_depth`.
        gamma_depth: The depth of that sweep.
        batches: Training steps. Epochs would make a larger data set take longer.
        rivals: The methods that are measured beside `backend`.
        seconds_each: About how long to run each cell for.
        most_seconds: A rival whose forward and backward pass takes longer is not timed.
        steps: The steps to time. Only the sweep over depth has `EIGHT_CALLS`.
        dataset: "digits", "random", a PMLB classification set, or a user's table.
        rows: The size of the batch that is timed; 0 gives the device's default.
        trees: 0 gives the device's default.
        features: For the data set "random"; 0 gives the data set's own.
        outputs: Likewise.
        dtype: One of `methods.PRECISIONS`, for the baselines too.
        backend: The layer's backend.
        check_only: Compare with float64, and time nothing.
        only_compile: Run each of the layer's kernels, so that a later run finds them in Triton's
            cache, and time nothing.
        rehearsal_label: If it is set, Triton's kernels may be timed with no GPU, and the files
            give this label in place of the device's name.
    """

    depths: tuple[int, ...]
    gammas: tuple[float, ...]
    gamma_depth: int
    batches: int
    rivals: tuple[str, ...]
    seconds_each: float
    most_seconds: float
    steps: tuple[str, ...] = (*STEPS, EIGHT_CALLS)
    dataset: str | UserTable = "digits"
    rows: int = 0
    trees: int = 0
    features: int = 0
    outputs: int = 0
    dtype: str = "float32"
    backend: str = "auto"
    check_only: bool = False
    only_compile: bool = False
    rehearsal_label: str = ""

    @property
    def is_timed(self) -> bool:
        """Whether the run takes any times."""
        return not (self.check_only or self.only_compile)


FULL = Settings(
    depths=(2, 4, 6, 8, 10, 12, 14, 16),
    gammas=(0.01, 0.03, 0.1, 0.3, 1, 3, 10),
    gamma_depth=10,
    batches=200,
    rivals=(*VARIANTS, *BASELINES),
    seconds_each=0.25,
    most_seconds=2,
)
QUICK = Settings(
    depths=(2, 5, 8, 11),
    gammas=(0.01, 0.1, 1, 10),
    gamma_depth=7,
    batches=50,
    rivals=(*VARIANTS, "dense_eager", MLP),
    seconds_each=0.05,
    most_seconds=1,
)
# Just enough to run all the code, for tests and rehearsals.
SMOKE = Settings(
    depths=(2, 3),
    gammas=(0.1, 1),
    gamma_depth=2,
    batches=3,
    rivals=(*VARIANTS, "dense_eager", MLP),
    seconds_each=0.01,
    most_seconds=5,
)
# Two shapes and one routing, since without a GPU each compilation and each launch takes seconds.
QUICK_CHECK = Settings(
    depths=(3,),
    gammas=(0.1, 10),
    gamma_depth=7,
    batches=10,
    rivals=(),
    seconds_each=0,
    most_seconds=0,
    check_only=True,
)


class Point(NamedTuple):
    """One layer to train and measure. `sweep` is "depth" or "gamma"."""

    sweep: str
    depth: int
    gamma: float


def for_device(settings: Settings, device_type: str) -> Settings:
    """Return the settings with the sizes, and time for each cell, that suit "cpu" or "cuda"."""
    seconds_each = settings.seconds_each
    if device_type == "cuda":
        seconds_each = min(seconds_each, MOST_GPU_SECONDS_EACH)
    return settings._replace(
        rows=settings.rows or DEFAULT_ROWS[device_type],
        trees=settings.trees or DEFAULT_TREES[device_type],
        seconds_each=seconds_each,
    )


def run(out: Path, settings: Settings) -> pd.DataFrame:
    """Measure every point, print the results, and write them to a folder.

    The results file is current after each point. An interruption still draws what is done.

    Args:
        out: The folder for speed.csv and its two figures. A run that times nothing writes
            check.csv or compile.csv instead.
        settings: What to measure.

    Returns:
        The results file's table.

    Raises:
        ValueError: The settings cannot be run here. The message names the command's option.
        ArithmeticError: The layer raised or was inaccurate somewhere, or could not run at all.
    """
    device = _choose_device(settings)
    settings = for_device(settings, device.type)
    points = _points(settings)
    data = speed_models.load_data(
        settings.dataset, settings.rows, settings.features, settings.outputs, device
    )
    least_depth = min(point.depth for point in points)
    speed_models.check_sizes(data, rows=settings.rows, trees=settings.trees, depth=least_depth)
    path = out / _file_name(settings)
    _check_out(path, settings)

    device_name = settings.rehearsal_label or environment.device_name(device)
    if isinstance(settings.dataset, UserTable):
        data_columns = settings.dataset.result_columns
    else:
        data_columns = {"dataset": settings.dataset}
    name = data_columns["dataset"]
    print(f"{name}, {settings.dtype}, backend {settings.backend}, on {device_name}")
    run_columns = {
        **data_columns,
        "dtype": settings.dtype,
        "rows": settings.rows,
        "trees": settings.trees,
        "features": data.features,
        "outputs": data.outputs,
        "device": device_name,
    }

    rows: list[Row] = []
    progress = tqdm(points, unit="model")
    try:
        for point in progress:
            progress.set_description(f"depth {point.depth}, gamma {point.gamma:g}")
            for row in _measure_point(data, settings, point):
                rows.append(point._asdict() | run_columns | row)
            if _has_results(rows):
                results.write(path, rows, device)
    finally:
        # This runs after Ctrl-C too.
        if _has_results(rows):
            frame = results.write(path, rows, device)
            speed_summary.present(frame, path)

    if not _has_results(rows):
        raise CommandError(
            f"--rows {settings.rows} with --trees {settings.trees} is too large: "
            "every point ran out of memory"
        )
    layer_statuses = [row["status"] for row in rows if row["method"] == settings.backend]
    if any(measure.is_fault(row) for row in rows) or "ok" not in layer_statuses:
        raise ArithmeticError(
            f"the layer failed, or disagreed with float64; see the column status in {path}"
        )
    return frame


def _choose_device(settings: Settings) -> torch.device:
    """The device for the settings' backend, once it is known that the backend can run there."""
    if settings.backend.startswith("cpu"):
        device = torch.device("cpu")
    else:
        device = environment.timing_device()

    # With no GPU, the kernels can run only in Triton's interpreter or under an emulator.
    is_emulated = settings.backend.startswith("triton") and device.type == "cpu"
    if is_emulated and settings.is_timed and not settings.rehearsal_label:
        raise ValueError(
            f"--backend {settings.backend} can be timed only on a GPU; "
            "without one, add --check-only"
        )
    if settings.dtype == "tf32" and device.type == "cpu" and not is_emulated:
        raise ValueError("--dtype tf32 needs a GPU")

    # A call with no rows checks the backend and compiles nothing. Only a real launch shows whether
    # there is an interpreter or an emulator, so that takes one row.
    rows = 1 if is_emulated else 0
    try:
        layer = TreeEnsemble(1, 1, 1, 1, backend=settings.backend, device=device)
        layer(torch.ones(rows, 1).to(device))
    except ValueError as error:
        # The layer's message starts with "backend", which is the option's name too.
        raise ValueError(f"--{error}") from error
    return device


def _points(settings: Settings) -> list[Point]:
    points = [Point("depth", depth, 1.0) for depth in settings.depths]
    points += [Point("gamma", settings.gamma_depth, gamma) for gamma in settings.gammas]
    if not points:
        raise ValueError("--depths and --gammas are both empty")
    return points


def _file_name(settings: Settings) -> str:
    if settings.only_compile:
        return "compile.csv"
    if settings.check_only:
        return "check.csv"
    return "speed.csv"


def _check_out(path: Path, settings: Settings) -> None:
    names = [path.name]
    if settings.is_timed:
        names += [speed_summary.MAIN_FIGURE, speed_summary.DETAILS_FIGURE]
    try:
        files.check_folder(path.parent, names)
    except CommandError as error:
        raise CommandError(f"--out: {error}") from error


def _has_results(rows: list[Row]) -> bool:
    """Rows that say only that nothing fitted must not replace an earlier run's."""
    return any(row["status"] != "too large" for row in rows)


def _measure_point(data: Data, settings: Settings, point: Point) -> Iterator[Row]:
    """Train the point's layer, and yield the rows of every method on its weights."""
    with precision(settings.dtype) as dtype:
        with measure.recording_failure({"method": settings.backend}) as failure:
            layer, score = _train(data, settings, point, "smooth_step")
            case, leaves = _case_of(layer, data, settings, point, dtype)
        if "status" in failure:
            yield failure
            return

        # By method. One that has no "leaves" here visits every leaf.
        model_columns = {
            settings.backend: {"leaves": leaves, data.score_column: score},
            "sparse_grad": {"leaves": leaves},
            MLP: {"leaves": math.nan},
        }
        # Logistic routing costs the same on any weights, so it is timed on the smooth-step layer's.
        # It is trained only for its score, which the sweep over gamma shows.
        if point.sweep == "gamma" and "logistic" in settings.rivals:
            with measure.recording_failure({"method": "logistic"}) as failure:
                logistic_score = _train(data, settings, point, "logistic")[1]
                model_columns["logistic"] = {data.score_column: logistic_score}
            if "status" in failure:
                yield failure

        steps = [step for step in settings.steps if step != EIGHT_CALLS or point.sweep == "depth"]
        for row in _measure_case(case, settings._replace(steps=tuple(steps))):
            yield row | {"leaves": 2**point.depth} | model_columns.get(row["method"], {})


def _train(
    data: Data, settings: Settings, point: Point, routing: str
) -> tuple[TreeEnsemble, float]:
    return speed_models.train_layer(
        data,
        trees=settings.trees,
        depth=point.depth,
        gamma=point.gamma,
        routing=routing,
        backend=settings.backend,
        batches=settings.batches,
    )


def _case_of(
    layer: TreeEnsemble, data: Data, settings: Settings, point: Point, dtype: torch.dtype
) -> tuple[Case, float]:
    """The layer's weights with a batch of training rows, and the mean leaves that a row reaches."""
    assert layer.split_bias is not None
    # A data set with too few rows is repeated to fill the batch.
    x = data.x_train[torch.arange(settings.rows) % len(data.x_train)]
    leaves = reached_leaves(x, layer.split_weight, layer.split_bias, gamma=point.gamma)
    tensors = [
        tensor.detach().to(dtype)
        for tensor in (x, layer.split_weight, layer.leaf_weight, layer.split_bias)
    ]
    return Case(tensors, point.gamma, settings.backend), leaves.double().mean().item()


def _measure_case(case: Case, settings: Settings) -> Iterator[Row]:
    """A run that times nothing leaves out the baselines."""
    names = [settings.backend, *settings.rivals]
    if settings.is_timed:
        yield from measure.measure(
            case, names, settings.steps, settings.seconds_each, settings.most_seconds
        )
        return
    for name in names:
        if name in BASELINES:
            continue
        if settings.only_compile:
            yield measure.compile_steps(case, name, settings.steps)
        else:
            yield measure.check(case, name)
