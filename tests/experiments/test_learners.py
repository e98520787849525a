"""How each model's parameters are counted."""

import pytest
import torch

pytest.importorskip("optuna")
pytest.importorskip("xgboost")

from experiments import data
from experiments.learners import LEARNERS, Fold, fit_tel
from tel_triton.datasets import Examples

CPU = torch.device("cpu")
FEATURES = 30
CLASSES = 2


@pytest.mark.parametrize(
    ("model", "settings", "parameters"),
    [
        ("xgboost", {"trees": 3, "depth": 1}, 3 * (2 + 2)),
        ("cart", {"depth": 1, "min_samples_leaf": 1}, 2 + 2),
        ("logistic_regression", {"l2": 1.0}, FEATURES + 1),
    ],
)
def test_the_baselines_parameters_are_counted(model, settings, parameters):
    x, y = data.load_pmlb("heart_c")
    fold = Fold(Examples(x / x.std(axis=0), y), validation=None, seed=0, device=CPU)
    assert LEARNERS[model](fold, **settings).parameters == parameters


@pytest.mark.parametrize(("split_l1", "weights_per_split"), [(0.0, FEATURES), (5.0, 1)])
def test_under_the_l1_penalty_only_nonzero_parameters_count(split_l1, weights_per_split):
    training, _ = data.standardised("heart_c", seed=0)
    fold = Fold(training, validation=None, seed=0, device=CPU)
    layer = {"trees": 1, "depth": 2, "routing": "smooth_step", "gamma": 1.0}
    fitted = fit_tel(fold, **layer, epochs=2, batch_size=64, learning_rate=0.05, split_l1=split_l1)

    # The tree has three splits, each with a bias, and four leaves.
    assert fitted.parameters == 3 * (weights_per_split + 1) + 4 * CLASSES
