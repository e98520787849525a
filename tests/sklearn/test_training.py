"""Early stopping, the penalties, the input noise, the device and the progress bar."""

import io
import sys

import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss
from table_cases import QUICK, WINE_X, WINE_Y, survey

from tel_triton.sklearn import TELClassifier, TELRegressor, training


def test_training_stops_early_on_noise_and_keeps_its_best_step():
    rng = np.random.default_rng(0)
    model = TELClassifier(16, 2, patience=60).fit(rng.random((300, 8)), rng.integers(2, size=300))
    assert model.n_iter_ <= 120
    assert model.best_step_ == min(model.validation_loss_, key=model.validation_loss_.get)
    assert np.abs(model.predict_proba(rng.random((300, 8))) - 0.5).mean() < 0.06


def test_without_validation_training_takes_every_step():
    model = TELClassifier(**QUICK, validation_fraction=0, patience=1).fit(WINE_X, WINE_Y)
    assert model.n_iter_ == 40
    assert model.best_step_ == 40
    assert model.validation_loss_ == {}


def test_hardness_keeps_a_single_trees_leaves_near_the_means_of_their_rows():
    # A linear target is best fitted by blending two extreme leaves, neither of which is like a row.
    x = np.random.default_rng(0).normal(size=(500, 2))

    def largest_leaf(**options):
        model = TELRegressor(1, 1, max_steps=500, **options).fit(x, x[:, 0])
        return model.layer_.leaf_weight.abs().max()

    # The means of the target's two halves are ±0.8.
    assert largest_leaf() < 1.0
    assert largest_leaf(hardness=0) > 2


@pytest.mark.parametrize(("num_trees", "sparsity"), [(1, 0), (1, 0.1), (8, 0)])
def test_the_fitted_trees_keep_a_target_for_the_leaves(num_trees, sparsity):
    options = {"sparsity": sparsity, "max_steps": 150, "validation_fraction": 0}
    model = TELClassifier(num_trees, 3, target_leaves=3, **options).fit(WINE_X, WINE_Y)
    x = model.encode(WINE_X)
    assert model.layer_.sparsity_report(x).reached_leaves == pytest.approx(3, rel=0.2)
    assert model.score(WINE_X, WINE_Y) > 0.9

    # The fitted layer is an ordinary one, which a call does not steer.
    np.testing.assert_allclose(model.layer_(x).detach(), model.decision_function(WINE_X), atol=1e-9)
    assert model.layer_.gamma == 1


def test_a_targets_gradient_is_that_of_the_same_trees_at_a_gamma_of_one(monkeypatch):
    step = training._Trainer.step
    gradients = []

    def first_step(trainer, *arguments):
        layer = trainer.layer
        gamma = 4.0 if layer.target_leaves else 1.0
        layer.gamma = gamma
        layer.split_weight.detach().mul_(gamma)
        layer.split_bias.detach().mul_(gamma)
        step(trainer, *arguments)
        assert (layer.gamma != gamma) == bool(layer.target_leaves)
        gradients.append(layer.split_weight.grad * gamma)

    monkeypatch.setattr(training._Trainer, "step", first_step)
    for target in (None, 1.5):
        TELClassifier(1, 3, target_leaves=target, max_steps=1).fit(WINE_X, WINE_Y)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(("num_trees", "seed"), [(1, 0), (8, 0), (8, 2), (8, 3)])
def test_sparsity_drops_the_useless_columns(num_trees, seed):
    x = np.random.default_rng(0).normal(size=(600, 12))
    y = x[:, 0] + x[:, 1] > 0
    model = TELClassifier(num_trees, 1, encoding="linear", max_steps=300, random_state=seed)

    model.fit(x, y)
    assert model.layer_.split_weight[..., 2:].count_nonzero() > 2 * num_trees
    model.set_params(sparsity=0.1).fit(x, y)
    assert model.layer_.split_weight[..., 2:].count_nonzero() == 0
    assert model.score(x, y) > 0.95


def test_input_noise_does_not_blur_an_exact_rule():
    x = np.random.default_rng(0).integers(3, size=(2000, 5))
    y = (x[:, 0] + x[:, 1] * x[:, 2] + (x[:, 3] > x[:, 4])).clip(max=3)
    model = TELClassifier(16, 3, learning_rate=0.02, max_steps=400).fit(x[:1500], y[:1500])
    # The loss is 0.06 if the noise never fades.
    assert log_loss(y[1500:], model.predict_proba(x[1500:])) < 0.035


@pytest.mark.gpu
@pytest.mark.parametrize("num_trees", [1, 16])
def test_training_uses_the_gpu_and_leaves_the_model_on_the_cpu(num_trees):
    torch.cuda.reset_peak_memory_stats()
    model = TELClassifier(num_trees, sparsity=0.01, device="cuda").fit(WINE_X, WINE_Y)
    assert torch.cuda.max_memory_allocated() > torch.cuda.memory_allocated()
    assert model.layer_.split_weight.is_cpu
    assert model.score(WINE_X, WINE_Y) > 0.9


@pytest.mark.parametrize(
    ("verbose", "is_terminal", "quiet_seconds", "is_shown"),
    [
        ("auto", True, 0, True),
        ("auto", True, 1e6, False),
        ("auto", False, 0, False),
        (False, True, 0, False),
        (True, False, 1e6, True),
    ],
)
def test_a_long_fit_shows_progress_on_a_terminal(
    verbose, is_terminal, quiet_seconds, is_shown, monkeypatch
):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(training, "QUIET_SECONDS", quiet_seconds)
    x, y = survey(50, seed=0)
    TELClassifier(2, 1, max_steps=5, verbose=verbose).fit(x, y)
    assert bool(stream.getvalue()) == is_shown
