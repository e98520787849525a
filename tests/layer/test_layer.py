"""Building and training a `TreeEnsemble`."""

import pytest
import torch
from cases import DEVICE, assert_close
from sklearn.datasets import load_digits

import tel_triton as tel
from tests.layer.helpers import accuracy, train_classifier


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"depth": 25}, ValueError, "depth must be from 1 to 24, got 25"),
        ({"depth": 2.0}, TypeError, "depth must be an integer, got 2.0"),
        ({"num_trees": 0}, ValueError, "num_trees must be at least 1, got 0"),
        # The check must come before the weights are allocated.
        ({"gamma": 0, "depth": 24, "num_trees": 10**6}, ValueError, "gamma must be from"),
        ({"routing": "soft"}, ValueError, "routing must be one of"),
        ({"backend": "gpu"}, ValueError, "backend must be one of"),
        ({"dtype": torch.long}, TypeError, "dtype must be float16"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        tel.TreeEnsemble(3, 2, **options)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("gamma", [1e-4, 1, 100])
def test_it_trains_at_any_gamma(gamma, bias):
    pixels, labels = load_digits(return_X_y=True)
    x = torch.tensor(pixels)
    x = (x - x.mean(0)) / (x.std(0) + 1e-9)
    x = x.to(DEVICE, torch.float32)
    y = torch.tensor(labels, device=DEVICE)

    layer = tel.TreeEnsemble(64, 10, gamma=gamma, bias=bias, device=DEVICE)
    optimizer = torch.optim.Adam(layer.param_groups(0.02))
    train_classifier(layer, optimizer, x[::2], y[::2], steps=60)
    assert accuracy(layer, x[1::2], y[1::2]) > 0.92


@pytest.mark.parametrize("features", [2, 2000])
def test_it_trains_at_any_width(features):
    # Two clusters, whose centres are 6 apart at any width.
    y = torch.arange(400) % 2
    centres = (2 * y[:, None] - 1) * 3 / features**0.5
    x = torch.randn(400, features) + centres
    x /= x.std(0)

    layer = tel.TreeEnsemble(features, 2)
    optimizer = torch.optim.Adam(layer.param_groups(0.01))
    train_classifier(layer, optimizer, x[:300], y[:300], steps=30)
    assert accuracy(layer, x[300:], y[300:]) > 0.85


@pytest.mark.parametrize(
    ("optimizer_class", "adaptive", "options"),
    [(torch.optim.Adam, True, {"eps": 1e-20}), (torch.optim.SGD, False, {})],
    ids=["Adam", "SGD"],
)
def test_param_groups_make_training_the_same_at_any_gamma(optimizer_class, adaptive, options):
    x = torch.randn(50, 5, dtype=torch.float64)
    y = torch.arange(50) % 3

    def output_after_training(gamma):
        torch.manual_seed(0)
        layer = tel.TreeEnsemble(5, 3, gamma=gamma, dtype=torch.float64)
        optimizer = optimizer_class(layer.param_groups(0.05, adaptive=adaptive), **options)
        train_classifier(layer, optimizer, x, y, steps=5)
        return layer(x)

    assert_close([output_after_training(1)], [output_after_training(0.01)], 1e-6)
