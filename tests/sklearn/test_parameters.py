"""The parameters' defaults and limits, and what "auto" chooses."""

import numpy as np
import pytest
import torch
from sklearn.exceptions import NotFittedError
from table_cases import QUICK, WINE_X, WINE_Y, visits

from tel_triton.sklearn import TELClassifier, TELRegressor, base


def wine_logits(**options):
    return TELClassifier(**QUICK, **options).fit(WINE_X, WINE_Y).decision_function(WINE_X)


def test_both_estimators_have_the_same_defaults():
    assert TELClassifier().get_params() == TELRegressor().get_params() | {"class_weight": None}


def test_a_batch_is_no_larger_than_the_table():
    np.testing.assert_array_equal(wine_logits(batch_size=10**9), wine_logits(batch_size=256))


def test_the_seed_decides_the_model():
    first = wine_logits(random_state=1)
    assert (first == wine_logits(random_state=1)).all()
    assert (first != wine_logits(random_state=2)).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"depth": 25}, "depth"),
        ({"depth": 24}, "lower depth"),
        ({"sparsity": np.nan}, "sparsity"),
        ({"batch_size": 0}, "batch_size"),
        ({"depth": 2, "target_leaves": 4}, "target_leaves"),
        ({"init": "forest"}, "init"),
        ({"class_weight": "equal"}, "class_weight"),
        ({"device": "gpu"}, "device"),
        ({"learning_rate": 1e37}, "learning_rate"),
        ({"class_weight": {0: -1}}, "class_weight"),
        ({"class_weight": {"0": 2}}, "class_weight names"),
        ({"class_weight": {0: 0, 1: 0}}, "two classes"),
    ],
)
def test_bad_settings_are_named_and_leave_no_model(options, message):
    model = TELClassifier(**QUICK).fit(WINE_X, WINE_Y)
    with pytest.raises(ValueError, match=message):
        model.set_params(**options).fit(WINE_X, WINE_Y)
    with pytest.raises(NotFittedError):
        model.predict(WINE_X)


@pytest.mark.parametrize(
    ("options", "has_gpu", "expected"),
    [
        ({}, True, "cpu"),
        ({"depth": 11}, True, "cuda"),
        ({"depth": 11}, False, "cpu"),
        ({"device": "cuda"}, True, "cuda"),
    ],
)
def test_auto_takes_the_gpu_only_for_a_large_step(options, has_gpu, expected, monkeypatch):
    def report_device(layer, objective, settings, device, rng):
        raise InterruptedError(device.type)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    monkeypatch.setattr(base, "train", report_device)
    x, y, _ = visits(20, seed=0)
    with pytest.raises(InterruptedError, match=expected):
        TELClassifier(**options).fit(x, y)
