"""The experiments' tests download nothing: scikit-learn's bundled data stands in for theirs."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_breast_cancer, load_diabetes, load_digits, load_wine

from experiments import data
from experiments.__main__ import main
from experiments.budgets import BUDGETS, SMOKE
from experiments.run import Run
from tel_triton import TreeEnsemble
from tel_triton.datasets import Examples


def stand_in_table(name):
    """The stand-in for heart_c has 30 features and two classes. That for 503_wind has numbers."""
    if name == "503_wind":
        x, y = load_diabetes(return_X_y=True)
        return Examples(x.astype(np.float32), y.astype(np.float32))
    load = load_breast_cancer if name == "heart_c" else load_wine
    x, y = load(return_X_y=True)
    return Examples(x.astype(np.float32), y.astype(np.int64))


def stand_in_images(name):
    digits = load_digits()
    pixels = (15 * digits.images).astype(np.uint8)
    # 8×8 images are too small for two convolutions with pooling.
    enlarged = pixels.repeat(2, axis=1).repeat(2, axis=2)
    x = enlarged[:, None]
    y = digits.target
    return Examples(x[:1000], y[:1000]), Examples(x[1000:], y[1000:])


@pytest.fixture(autouse=True)
def _stand_in_data(monkeypatch):
    monkeypatch.setattr(data, "load_pmlb", stand_in_table)
    monkeypatch.setattr(data, "load_images", stand_in_images)


@pytest.fixture
def smoke(monkeypatch):
    """`smoke(name, out, *flags, **budget)` runs the command, and returns the results file.

    The budget is `smoke`, with these changes. The test is skipped if a package is missing.
    """

    def run_command(name, out, *flags, **budget):
        monkeypatch.setitem(BUDGETS, "smoke", replace(SMOKE, **budget))
        try:
            main([name, "--budget", "smoke", "--device", "cpu", "--out", str(out), *flags])
        except SystemExit as error:
            if "Install the experiments' packages" in str(error):
                pytest.skip(str(error))
            raise
        return pd.read_csv(out / f"{name}.csv")

    return run_command


@pytest.fixture
def new_run(tmp_path):
    """`new_run(name, **budget)` makes a run on the CPU, at `smoke` with these changes."""

    def make(name="notebook", out=tmp_path, **budget):
        return Run(name, replace(SMOKE, **budget), torch.device("cpu"), out)

    return make


@pytest.fixture
def called_routings(monkeypatch):
    """The routings of all the layers that the test calls."""
    routings = set()
    forward = TreeEnsemble.forward

    def recording_forward(layer, x):
        routings.add(layer.routing)
        return forward(layer, x)

    monkeypatch.setattr(TreeEnsemble, "forward", recording_forward)
    return routings
