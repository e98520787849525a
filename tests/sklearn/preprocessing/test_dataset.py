"""Weights, copies of a row, and the order of the rows."""

import numpy as np
import pytest
from sklearn.metrics import log_loss
from table_cases import QUICK, WINE_X, WINE_Y, survey, visits

from tel_triton.sklearn import TELClassifier


@pytest.mark.parametrize("init", ["random", "greedy"])
def test_weights_act_as_copies_in_any_order(init):
    rng = np.random.default_rng(0)
    x = np.where(rng.random(WINE_X.shape) < 0.1, np.nan, WINE_X)
    weight = rng.integers(4, size=len(x))
    copies = rng.permutation(np.repeat(np.arange(len(x)), weight))
    model = TELClassifier(**QUICK, init=init, class_weight="balanced").set_params(num_trees=16)
    expected = model.fit(x[copies], WINE_Y[copies]).predict_proba(x)
    np.testing.assert_array_equal(model.fit(x, WINE_Y, weight).predict_proba(x), expected)


def test_only_the_ratios_of_weights_count():
    x, y = survey(200, seed=0)
    weight = np.random.default_rng(0).integers(500, 1500, 200)
    model = TELClassifier(4, 2, max_steps=40)
    expected = model.fit(x, y, weight).predict_proba(x)
    np.testing.assert_array_equal(model.fit(x, y, weight / 1024).predict_proba(x), expected)


@pytest.mark.parametrize("form", ["weights", "copies", "bootstrap"])
def test_weights_and_copies_do_not_leak_into_validation(form):
    x, y = survey(500, seed=0)
    x_new, y_new = survey(4000, seed=1)

    def loss(rows, weight=None):
        model = TELClassifier(8, 3, learning_rate=0.02, max_steps=400, patience=100)
        model.fit(x[rows], y[rows], weight)
        return log_loss(y_new, model.predict_proba(x_new))

    rng = np.random.default_rng(2)
    each_once = np.arange(500)
    rows_by_form = {
        "weights": each_once,
        "copies": np.tile(each_once, 10),
        "bootstrap": rng.integers(500, size=3000),
    }
    weight = rng.integers(500, 1500, 500) if form == "weights" else None
    assert loss(rows_by_form[form], weight) < loss(each_once) + 0.03


def test_a_serial_number_does_not_hide_copies():
    def numbered_copies(num_subjects, seed):
        x, y, _ = visits(num_subjects, seed)
        first_visits = x[::8].repeat(8, axis=0)
        serial_number = np.arange(len(x)) % 1200
        return np.column_stack([serial_number, first_visits]), y

    model = TELClassifier(max_steps=400).fit(*numbered_copies(150, seed=0))
    x_new, y_new = numbered_copies(500, seed=1)
    # A guess of one half has the loss 0.693.
    assert log_loss(y_new, model.predict_proba(x_new)) < 0.69


def test_repeated_rows_of_a_coarse_table_are_learnt():
    # If all equal rows were held out together, validation would have only unseen categories.
    x = np.repeat([f"code {i}" for i in range(40)], 20)[:, None]
    y = np.repeat(np.random.default_rng(0).integers(2, size=40), 20)
    assert TELClassifier(**QUICK).fit(x, y).score(x, y) == 1
