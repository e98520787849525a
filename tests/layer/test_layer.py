"""The module: its initialisation, training, gamma, and everything that saves or loads it."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from cases import DEVICE, assert_close
from sklearn.datasets import load_digits
from torch import nn

import tel_triton as tel

HERE = Path(__file__).parents[1]


def train(layer, x, y, optimizer, steps=60):
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(layer(x), y).backward()
        optimizer.step()


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("gamma", [1e-4, 1, 100])
def test_trains_at_any_gamma(gamma, bias):
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    x, y = ((x - x.mean(0)) / (x.std(0) + 1e-9)).float().to(DEVICE), y.to(DEVICE)
    layer = tel.TreeEnsemble(64, 10, gamma=gamma, bias=bias, device=DEVICE)
    train(layer, x[::2], y[::2], torch.optim.Adam(layer.param_groups(0.02)))
    assert (layer(x[1::2]).argmax(1) == y[1::2]).float().mean() > 0.92


@pytest.mark.parametrize("features", [2, 2000])
def test_trains_at_any_width(features):
    y = torch.arange(400) % 2
    x = torch.randn(400, features) + (2 * y[:, None] - 1) * 3 / features**0.5
    x /= x.std(0)
    layer = tel.TreeEnsemble(features, 2)
    train(layer, x[:300], y[:300], torch.optim.Adam(layer.param_groups(0.01)), 30)
    assert (layer(x[300:]).argmax(1) == y[300:]).float().mean() > 0.85


@pytest.mark.parametrize(
    ("optimizer", "adaptive"), [(torch.optim.Adam, True), (torch.optim.SGD, False)]
)
def test_param_groups_make_training_the_same_at_any_gamma(optimizer, adaptive):
    x, y, outputs = torch.randn(50, 5, dtype=torch.float64), torch.arange(50) % 3, []
    for gamma in (1, 0.01):
        torch.manual_seed(0)
        layer = tel.TreeEnsemble(5, 3, gamma=gamma, dtype=torch.float64)
        options = {"eps": 1e-20} if adaptive else {}
        train(layer, x, y, optimizer(layer.param_groups(0.05, adaptive=adaptive), **options), 5)
        outputs.append(layer(x))
    assert_close(outputs[:1], outputs[1:], 1e-6)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("depth", [10, 14])
def test_deep_trees_start_sparse_and_differ(depth, bias):
    layer, x = (
        tel.TreeEnsemble(20, 1, depth=depth, gamma=0.1, bias=bias, sum_trees=False),
        torch.randn(100, 20),
    )
    assert 16 < layer.sparsity_report(x).reached_leaves < 200
    assert layer(x).squeeze(-1).T.corrcoef().triu(1).abs().max() < 0.9


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"depth": 25}, ValueError, "depth must be from 1 to 24, got 25"),
        ({"depth": 2.0}, TypeError, "depth must be an integer, got 2.0"),
        ({"num_trees": 0}, ValueError, "num_trees must be at least 1, got 0"),
        ({"gamma": 0, "depth": 24, "num_trees": 10**6}, ValueError, "gamma must be from"),
        ({"routing": "soft"}, ValueError, "routing must be one of"),
        ({"backend": "gpu"}, ValueError, "backend must be one of"),
        ({"dtype": torch.long}, TypeError, "dtype must be float16"),
    ],
)
def test_bad_arguments_are_named(changes, kind, message):
    with pytest.raises(kind, match=message):
        tel.TreeEnsemble(3, 2, **changes)


def test_a_bad_gamma_is_refused_and_the_old_one_kept():
    layer = tel.TreeEnsemble(3, 2, gamma=0.3)
    for gamma in (-1.0, nn.Parameter(torch.tensor(0.5))):
        with pytest.raises(ValueError, match="gamma must"):
            layer.gamma = gamma
    assert layer.gamma == 0.3


@pytest.mark.parametrize(
    "cast", [nn.Module.half, nn.Module.bfloat16, lambda model: model.to(DEVICE, torch.float16)]
)
def test_casting_does_not_round_gamma(cast):
    layer = cast(nn.Sequential(tel.TreeEnsemble(3, 2, gamma=1e-4)))[0]
    assert layer.split_weight.itemsize == 2
    assert layer.gamma == 1e-4
    assert layer.gamma_value.device == layer.split_weight.device


def from_state_dict(layer):
    other = tel.TreeEnsemble(3, 2)
    other.load_state_dict(layer.state_dict())
    return other


def from_meta(layer):
    with torch.device("meta"):
        other = tel.TreeEnsemble(3, 2, gamma=0.2)
        assert other(torch.empty(7, 3)).shape == (7, 2)
    assert other.to_empty(device="cpu").gamma == 0.2
    other.load_state_dict(layer.state_dict())
    return other


@pytest.mark.parametrize(
    "duplicate",
    [from_state_dict, from_meta, copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))],
)
def test_copies_give_the_same_outputs(duplicate):
    layer, x = tel.TreeEnsemble(3, 2), torch.randn(7, 3)
    layer.gamma = 0.3
    other, expected = duplicate(layer), layer(x)
    layer.gamma = 5
    assert other.gamma == 0.3
    assert torch.equal(other(x), expected)


def test_the_stored_checkpoint_still_loads():
    """This file must never be regenerated: it stands for the checkpoints that users have."""
    stored = torch.load(HERE / "checkpoint_v1.pt")
    layer = tel.TreeEnsemble(5, 2, num_trees=3, depth=3)
    layer.load_state_dict(stored["state_dict"])
    assert layer.gamma == 0.7
    assert_close([layer(stored["x"])], [stored["y"]], 1e-6)


def test_keras_weights_give_the_keras_output():
    data = np.load(HERE / "vectors" / "keras_layer.npz")
    weights = [data[f"w{i}"] for i in range(7)]
    layer = tel.TreeEnsemble.from_keras_weights(weights)
    assert layer.gamma == pytest.approx(1 / weights[-1].item())
    assert_close([layer(torch.tensor(data["x"]))], [torch.tensor(data["output"])], 2e-5)
    for broken in (
        weights[:-1],
        weights[1:],
        [],
        [weights[1], weights[0], weights[-1]],
        [*weights[:-1], 0.0],
    ):
        with pytest.raises(ValueError, match="weights must be"):
            tel.TreeEnsemble.from_keras_weights(broken)
