"""`tel-triton speed`: train on real data, then measure the trained layer against depth and against gamma."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler
from torch import Tensor
from tqdm import tqdm

from ..datasets import load_pmlb
from ..layer import TreeEnsemble
from . import environment, speed_figure
from .measure import BASELINES, Case, measure

TREES, BATCH, LEARNING_RATE = 10, 256, 0.01


class Settings(NamedTuple):
    depths: tuple[int, ...]  # at gamma 1
    gammas: tuple[float, ...]
    gamma_depth: int
    steps: int  # of training; not epochs, so that a larger data set takes no longer
    baselines: tuple[str, ...]
    budget: float  # seconds of timing for each number
    most_seconds: float  # for one forward and backward pass


FULL = Settings((2, 4, 6, 8, 10, 12, 14, 16), (0.01, 0.03, 0.1, 0.3, 1, 3, 10), 10, 200, BASELINES, 0.5, 5)
QUICK = Settings((2, 5, 8, 11), (0.01, 0.1, 1, 10), 7, 50, ("dense_eager",), 0.05, 1)
SMOKE = Settings((2, 3), (0.1, 1), 2, 3, ("dense_eager",), 0.01, 5)


class Data(NamedTuple):
    x_train: Tensor
    x_test: Tensor
    y_train: Tensor
    y_test: Tensor


def run(out: Path, settings: Settings, dataset: str = "digits") -> pd.DataFrame:
    """Write speed.csv and speed.png to `out`, and print the table."""
    device = environment.timing_device()
    data, facts = load(dataset, device), environment.describe(device)
    out.mkdir(parents=True, exist_ok=True)
    print(
        f"{dataset}: {'Triton kernels' if device.type == 'cuda' else 'no GPU, so the CPU backend'} on {facts['device']}"
    )
    points = [("depth", depth, 1.0) for depth in settings.depths]
    points += [("gamma", settings.gamma_depth, gamma) for gamma in settings.gammas]
    rows: list[dict[str, Any]] = []
    for sweep, depth, gamma in (progress := tqdm(points, unit="model")):
        progress.set_description(f"depth {depth}, gamma {gamma:g}")
        rows += measure_point(data, settings, sweep, depth, gamma)
        frame = pd.DataFrame(rows).assign(dataset=dataset, **facts)
        frame.to_csv(out / "speed.csv", index=False, float_format="%.5g")
    print(_table(frame))
    speed_figure.draw(frame).savefig(out / "speed.png", dpi=200)
    print(f"Wrote {out / 'speed.csv'} and {out / 'speed.png'}")
    if ((frame.status == "inaccurate") & ~frame.method.isin(BASELINES)).any():
        raise ArithmeticError("the layer disagreed with the float64 reference; see the rows marked inaccurate")
    return frame


def load(dataset: str, device: torch.device) -> Data:
    x, y = load_digits(return_X_y=True) if dataset == "digits" else load_pmlb(dataset)
    if not np.issubdtype(y.dtype, np.integer):
        raise ValueError(f"dataset must be for classification, but {dataset} is for regression")
    x_train, x_test, y_train, y_test = train_test_split(x, y, test_size=0.3, stratify=y, random_state=0)
    scaler = StandardScaler().fit(x_train)
    features = (torch.tensor(scaler.transform(part), dtype=torch.float32, device=device) for part in (x_train, x_test))
    return Data(*features, *(torch.tensor(part, dtype=torch.long, device=device) for part in (y_train, y_test)))


def _train(data: Data, depth: int, gamma: float, routing: str, steps: int) -> TreeEnsemble:
    """Every gamma starts from gamma 1's weights and learning rate. Scaled with gamma, they would undo it."""
    torch.manual_seed(0)
    layer = TreeEnsemble(data.x_train.shape[1], int(data.y_train.max()) + 1, TREES, depth, routing=routing)
    layer.to(data.x_train.device)
    optimizer = torch.optim.Adam(layer.param_groups(LEARNING_RATE), fused=True)
    layer.gamma = gamma
    for batch in torch.randint(len(data.x_train), (steps, BATCH)).to(data.x_train.device):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(layer(data.x_train[batch]), data.y_train[batch]).backward()
        optimizer.step()
    optimizer.zero_grad()
    return layer


@torch.no_grad()
def _accuracy(layer: TreeEnsemble, data: Data) -> float:
    return (layer(data.x_test).argmax(1) == data.y_test).double().mean().item()


def measure_point(data: Data, settings: Settings, sweep: str, depth: int, gamma: float) -> Iterator[dict[str, Any]]:
    layer = _train(data, depth, gamma, "smooth_step", settings.steps)
    accuracy = {"auto": _accuracy(layer, data)}
    if sweep == "gamma":
        accuracy["logistic"] = _accuracy(_train(data, depth, gamma, "logistic", settings.steps), data)
    x = data.x_train[torch.arange(BATCH) % len(data.x_train)]
    leaves = layer.sparsity_report(x).reached_leaves
    point = {"sweep": sweep, "rows": BATCH, "features": x.shape[1], "outputs": layer.out_features}
    point |= {"trees": TREES, "depth": depth, "gamma": gamma}
    # Logistic routing costs the same on any weights, so it is timed on these too.
    assert layer.split_bias is not None
    case = Case([x, layer.split_weight, layer.leaf_weight, layer.split_bias], gamma)
    names, steps = ("auto", "logistic", *settings.baselines), ("forward", "forward_backward")
    for row in measure(case, names, steps, settings.budget, settings.most_seconds):
        computed = leaves if row["method"] == "auto" else 2**depth
        yield point | row | {"leaves": computed, "test_accuracy": accuracy.get(row["method"])}


def _table(frame: pd.DataFrame) -> str:
    point = ["sweep", "depth", "gamma"]
    shown = frame[(frame.status != "ok") | ((frame.step == "forward_backward") & (frame["mode"] == "eager"))]
    cells = shown.assign(cell=shown.median_ms.map("{:.2f}".format).where(shown.status == "ok", shown.status))
    table = cells.pivot(index=point, columns="method", values="cell").rename(columns={"auto": "smooth_step"})
    times = shown.pivot(index=point, columns="method", values="median_ms")
    table["speed-up"] = (times.filter(like="dense").min(axis=1) / times.auto).map("{:.1f}×".format, na_action="ignore")
    ours = shown[shown.method == "auto"].set_index(point)
    table = table.assign(
        leaves=ours.leaves.round(1), peak_mb=ours.peak_mb.round(1), accuracy=ours.test_accuracy.round(3)
    )
    return f"Forward and backward in ms; the last four columns are smooth-step's\n{table.to_string(na_rep='-')}"
