"""`tel-triton speed`: train the layer, then measure it against depth and against gamma."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import psutil
import torch
from sklearn.datasets import load_digits
from torch import Tensor
from tqdm import tqdm

from ..datasets import PMLB_CLASSIFICATION, Examples, load_pmlb, standardise
from ..diagnostics.sparsity import reached_leaves
from ..layer import TreeEnsemble
from . import environment, measure, results, speed_figure
from .results import Row
from .training import random_batches, train

TRAINING_ROWS, LEARNING_RATE = 256, 0.01
DEFAULT_SIZES = {
    "cpu": (256, 10),
    "cuda": (8192, 32),
}  # rows and trees; fewer would leave a GPU waiting for Python
# A GPU's times vary little, so it needs fewer runs of each cell than a CPU does.
MOST_GPU_SECONDS_EACH = 0.05
WEIGHT_COPIES = 15  # the weights and, for each of three methods, a copy, a gradient and Adam's state; and some slack


class Settings(NamedTuple):
    depths: tuple[int, ...]  # at gamma 1
    gammas: tuple[float, ...]
    gamma_depth: int
    batches: int  # of training; not epochs, so that a larger data set takes no longer
    rivals: tuple[str, ...]  # the methods beside the backend
    seconds_each: float
    most_seconds: float
    steps: tuple[str, ...] = measure.STEPS
    dataset: str = "digits"
    rows: int = 0  # here and in the next three, 0 is the device's or the data set's
    trees: int = 0
    features: int = 0
    outputs: int = 0
    dtype: str = "float32"
    backend: str = "auto"
    check_only: bool = False
    only_compile: bool = (
        False  # run each of the layer's kernels, so that a later run finds them in Triton's cache
    )
    rehearsal_label: str = (
        ""  # with one, emulated kernels may be timed, and the files give it in place of the device
    )

    @property
    def is_timed(self) -> bool:
        return not (self.check_only or self.only_compile)


RIVALS = (*measure.VARIANTS, *measure.BASELINES)
FULL = Settings(
    (2, 4, 6, 8, 10, 12, 14, 16), (0.01, 0.03, 0.1, 0.3, 1, 3, 10), 10, 200, RIVALS, 0.25, 2
)
QUICK = Settings(
    (2, 5, 8, 11), (0.01, 0.1, 1, 10), 7, 50, (*measure.VARIANTS, "dense_eager"), 0.05, 1
)
SMOKE = Settings((2, 3), (0.1, 1), 2, 3, (*measure.VARIANTS, "dense_eager"), 0.01, 5)
# Two shapes and one routing, since without a GPU each compilation and each launch takes seconds.
QUICK_CHECK = Settings((3,), (0.1, 10), 7, 10, (), 0, 0, check_only=True)


class Data(NamedTuple):
    x_train: Tensor
    y_train: Tensor
    x_test: Tensor
    y_test: Tensor
    outputs: int


def for_device(settings: Settings, device_type: str) -> Settings:
    """The settings, with the sizes and the time for each cell that suit a "cpu" or a "cuda" device."""
    rows, trees = DEFAULT_SIZES[device_type]
    settings = settings._replace(rows=settings.rows or rows, trees=settings.trees or trees)
    if device_type == "cuda":
        settings = settings._replace(seconds_each=min(settings.seconds_each, MOST_GPU_SECONDS_EACH))
    return settings


def run(out: Path, settings: Settings) -> pd.DataFrame:
    """Print a table, and write to `out` speed.csv and its two figures, or else check.csv or compile.csv."""
    device = _device(settings)
    settings = for_device(settings, device.type)
    points = [("depth", depth, 1.0) for depth in settings.depths]
    points += [("gamma", settings.gamma_depth, gamma) for gamma in settings.gammas]
    if not points:
        raise ValueError("--depths and --gammas are both empty")
    data = _load(settings, device)
    path = out / _file_name(settings)
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(f"--out must be a folder: {error}") from error
    facts = {name: getattr(settings, name) for name in ("dataset", "dtype", "rows", "trees")}
    facts |= {"features": data.x_train.shape[1], "outputs": data.outputs}
    facts["device"] = settings.rehearsal_label or environment.device_name(device)
    print(f"{settings.dataset}, {settings.dtype}, backend {settings.backend}, on {facts['device']}")
    done: list[Row] = []
    try:
        for sweep, depth, gamma in (progress := tqdm(points, unit="model")):
            progress.set_description(f"depth {depth}, gamma {gamma:g}")
            for row in _measure_point(
                data, settings, depth, gamma, trains_logistic=sweep == "gamma"
            ):
                done.append({"sweep": sweep, "depth": depth, "gamma": gamma} | facts | row)
            results.write(path, done, device)
    finally:  # after Ctrl-C too
        if done:
            frame = results.write(path, done, device)
            _present(frame, path)
    ours = [row for row in done if row["method"] == settings.backend]
    if any(map(measure.is_fault, done)) or all(row["status"] != "ok" for row in ours):
        raise ArithmeticError(
            f"the layer failed, or disagreed with float64; see the column status in {path}"
        )
    return frame


def _file_name(settings: Settings) -> str:
    if settings.only_compile:
        return "compile.csv"
    if settings.check_only:
        return "check.csv"
    return "speed.csv"


def _device(settings: Settings) -> torch.device:
    device = (
        torch.device("cpu") if settings.backend.startswith("cpu") else environment.timing_device()
    )
    is_emulated = settings.backend.startswith("triton") and device.type == "cpu"
    if is_emulated and settings.is_timed and not settings.rehearsal_label:
        raise ValueError(
            f"--backend {settings.backend} can be timed only on a GPU; without one, add --check-only"
        )
    if settings.dtype == "tf32" and device.type == "cpu" and not is_emulated:
        raise ValueError("--dtype tf32 needs a GPU")
    try:  # With no rows nothing is compiled, but only a launch shows whether there is an interpreter or an emulator.
        TreeEnsemble(1, 1, 1, 1, backend=settings.backend, device=device)(
            torch.ones(int(is_emulated), 1).to(device)
        )
    except ValueError as error:
        raise ValueError(f"--{error}") from error
    return device


def _load(settings: Settings, device: torch.device) -> Data:
    if settings.dataset == "random":  # the label is the largest of some random linear functions
        generator, features, outputs = (
            np.random.default_rng(0),
            settings.features or 64,
            settings.outputs or 10,
        )
        x = generator.standard_normal((max(4096, 2 * settings.rows), features), np.float32)
        y = (x @ generator.standard_normal((features, max(2, outputs)), np.float32)).argmax(1)
    elif settings.features or settings.outputs:
        raise ValueError(
            f"--features and --outputs need --dataset random; {settings.dataset} has its own"
        )
    elif settings.dataset in (names := ("digits", *PMLB_CLASSIFICATION)):
        x, y = (
            load_digits(return_X_y=True)
            if settings.dataset == "digits"
            else load_pmlb(settings.dataset)
        )
        outputs = int(y.max()) + 1
    else:
        raise ValueError(
            f"--dataset must be one of random, {', '.join(names)}; got {settings.dataset!r}"
        )
    examples = Examples(x.astype(np.float32), y.astype(np.int64))
    training, test = standardise(
        *examples.divide(0, stratify=settings.dataset != "random")
    )  # it has rare classes
    return Data(*training.to(device), *test.to(device), outputs)


def _train(
    data: Data, settings: Settings, depth: int, gamma: float, routing: str
) -> tuple[TreeEnsemble, float]:
    """The layer, in float32 whichever dtype is measured, and its test accuracy.

    Every gamma starts from gamma 1's weights and learning rate. Scaled with gamma, they would undo it.
    """
    device, features = data.x_train.device, data.x_train.shape[1]
    weight_bytes = 4 * settings.trees * 2**depth * (features + data.outputs)
    if device.type == "cpu" and WEIGHT_COPIES * weight_bytes > psutil.virtual_memory().available:
        raise MemoryError  # the system would raise nothing, and kill the process
    torch.manual_seed(0)
    layer = TreeEnsemble(
        features,
        data.outputs,
        settings.trees,
        depth,
        routing=routing,
        backend=settings.backend,
        device=device,
    )
    optimizer = torch.optim.Adam(layer.param_groups(LEARNING_RATE), fused=True)
    layer.gamma = gamma

    # A single output is the log-odds of two classes.
    model = layer if data.outputs > 1 else torch.nn.Sequential(layer, torch.nn.ZeroPad1d((1, 0)))
    train(
        model,
        data.x_train,
        data.y_train,
        optimizer,
        random_batches(data.x_train, settings.batches, TRAINING_ROWS),
    )
    with torch.no_grad():
        return layer, (model(data.x_test).argmax(1) == data.y_test).double().mean().item()


def _measure_point(
    data: Data, settings: Settings, depth: int, gamma: float, trains_logistic: bool
) -> Iterator[Row]:
    with measure.precision(settings.dtype) as dtype:
        with measure.noting_failure({"method": settings.backend}) as failure:
            layer, accuracy = _train(data, settings, depth, gamma, "smooth_step")
            assert layer.split_bias is not None
            x = data.x_train[torch.arange(settings.rows) % len(data.x_train)]
            leaves = (
                reached_leaves(x, layer.split_weight, layer.split_bias, gamma=gamma)
                .double()
                .mean()
                .item()
            )
            tensors = [
                each.detach().to(dtype)
                for each in (x, layer.split_weight, layer.leaf_weight, layer.split_bias)
            ]
        if "status" in failure:
            yield failure
            return
        facts = {settings.backend: {"leaves": leaves, "test_accuracy": accuracy}}
        facts["sparse_grad"] = {"leaves": leaves}
        if trains_logistic and "logistic" in settings.rivals:
            with measure.noting_failure({"method": "logistic"}) as failure:
                facts["logistic"] = {
                    "test_accuracy": _train(data, settings, depth, gamma, "logistic")[1]
                }
            if "status" in failure:
                yield failure
        # Logistic routing costs the same on any weights, so it is timed on these too.
        case, names = (
            measure.Case(tensors, gamma, settings.backend),
            [settings.backend, *settings.rivals],
        )
        own_names = [name for name in names if name not in measure.BASELINES]
        rows: Iterator[Row]
        if settings.only_compile:
            rows = (_compile(case, name, settings.steps) for name in own_names)
        elif settings.check_only:
            rows = (measure.check(case, name) for name in own_names)
        else:
            rows = measure.measure(
                case, names, settings.steps, settings.seconds_each, settings.most_seconds
            )
        for row in rows:
            yield row | {"leaves": 2**depth} | facts.get(row["method"], {})


def _compile(case: measure.Case, name: str, steps: tuple[str, ...]) -> Row:
    with measure.noting_failure({"method": name, "status": "ok"}) as row:
        method = measure.Method(case, name)
        for step in steps:
            method.call(step)()
    return row


def _present(frame: pd.DataFrame, path: Path) -> None:
    point, written = ["sweep", "depth", "gamma"], [path]
    if "median_ms" in frame:
        print(_table(frame))
        for name, draw in (
            ("speed", speed_figure.draw),
            ("speed_details", speed_figure.draw_details),
        ):
            written.append(path.with_name(f"{name}.png"))
            draw(frame).savefig(written[-1], dpi=200)
        frame = frame[frame.status != "ok"].drop(columns=["leaves", "test_accuracy"])
    if len(frame):
        shown = frame.filter(
            [*point, "method", "status", "error", "leaves", "test_accuracy", "reason"]
        )
        print(
            shown.dropna(axis=1, how="all").to_string(
                index=False, na_rep="", float_format="{:.3g}".format
            )
        )
    print("Wrote", ", ".join(map(str, written)))


def _table(frame: pd.DataFrame) -> str:
    ours, tables = (
        speed_figure.compared(frame).rename(columns={"median_ms": "ms", "baseline_ms": "dense_ms"}),
        [],
    )
    for mode, rows in ours.groupby("mode"):
        by_step = rows.pivot(
            index=["sweep", "depth", "gamma"], columns="step", values=["ms", "dense_ms", "speed_up"]
        )
        if mode == "eager" and len(sparse := speed_figure.sparse_steps(frame)):
            by_step["sparse_ms", "training_step"] = sparse.set_index(
                ["sweep", "depth", "gamma"]
            ).median_ms
        text = by_step.swaplevel(axis=1).sort_index(axis=1, level=0, sort_remaining=False)
        tables += [
            f"{speed_figure.MODES[str(mode)]}:",
            text.to_string(na_rep="-", float_format="{:,.2f}".format),
            "",
        ]
    return "\n".join(tables)
