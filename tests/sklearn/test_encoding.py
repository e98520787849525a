"""The terms and emphases that a table gets."""

import re

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from tel_triton.sklearn import TELClassifier, TELRegressor
from tel_triton.sklearn.screening import screen

SMALL = {"num_trees": 8, "depth": 2, "learning_rate": 0.02, "max_steps": 100}


def shops(rows, count, seed=0):
    rng = np.random.default_rng(seed)
    shop = rng.integers(count, size=rows)
    X = pd.DataFrame({"shop": [f"shop {i}" for i in shop], "size": rng.normal(size=rows)})
    return X, rng.normal(size=count)[shop]


@pytest.mark.parametrize("num_trees", [1, 8])
def test_a_thousand_categories_all_count(num_trees):
    X, y = shops(8000, 1000)
    model = TELRegressor(**SMALL | {"num_trees": num_trees}).fit(X[:6000], 500 + y[:6000])
    assert (
        model.score(X[6000:], 500 + y[6000:]) > 0.75
    )  # the 256 commonest hold about a quarter of the new rows
    assert model.feature_importances_[0] > 0.9
    assert model.export_text() == model.export_text(X[:6000], 500 + y[:6000])
    assert model.explain(X.iloc[0]).output == pytest.approx(model.predict(X[:1])[0])


def test_an_effect_reads_in_the_targets_units():
    X, effect = shops(3000, 300)
    rule = (
        TELRegressor(1, 1, max_steps=60, sparsity=0.3)
        .fit(X, 500 + 100 * (effect > 0))
        .export_text()
    )
    assert 520 < float(re.match(r"\[mean y by shop\] [≤≥] ([\d.]+)", rule)[1]) < 580
    rule = (
        TELClassifier(1, 1, max_steps=60, sparsity=0.3)
        .fit(X, np.where(effect > 0, "up", "down"))
        .export_text()
    )
    assert 0.2 < float(re.match(r"\[share of up by shop\] [≤≥] ([\d.]+)", rule)[1]) < 0.8


def test_a_row_does_not_see_its_own_target_in_an_effect():
    X, _ = shops(3000, 700)
    y = X["size"] + np.random.default_rng(1).logistic(size=3000) > 0
    model = TELClassifier(**SMALL).fit(X[:2000], y[:2000])
    assert (
        roc_auc_score(y[2000:], model.decision_function(X[2000:]))
        > roc_auc_score(y[2000:], X["size"][2000:]) - 0.02
    )
    assert min(model.validation_loss_.values()) > 0.57  # the true odds give 0.6


def test_a_step_is_sharp_and_a_slope_is_not():
    rng = np.random.default_rng(0)
    x = rng.random((3000, 6))
    y = (x[:, 0] > 0.37) + 2 * x[:, 1] + 0.2 * rng.normal(size=3000)
    x[::10, 0] = np.nan
    gain, jumps = screen(x, y[:, None], np.ones(3000))
    assert gain[2:].max() < 0.03 * gain[:2].min()
    assert np.mean([jump.is_sharp for jump in jumps if jump.column == 1]) < 0.2
    assert (jumps[0].is_sharp, jumps[0].column) == (True, 0)
    assert [jumps[0].low, jumps[0].high] == pytest.approx([0.37, 0.37], abs=0.005)


def test_the_model_is_unsure_where_no_row_places_a_threshold():
    x = np.random.default_rng(0).random((3000, 2))
    x = x[
        (x[:, 0] < 0.9) | (abs(x[:, 1] - 0.5) > 0.05)
    ]  # only the rows that the threshold is not about lie near it
    model = TELClassifier(**SMALL | {"max_steps": 200}).fit(x, (x[:, 0] > 0.9) & (x[:, 1] > 0.5))
    chance = model.predict_proba([[0.95, value] for value in np.linspace(0.44, 0.56, 25)])[:, 1]
    assert chance[0] < 0.05 < 0.95 < chance[-1]
    assert np.diff(chance).max() < 0.3


def test_columns_of_noise_cost_little():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1600, 200))
    y = np.abs(x[:, 150]) + x[:, 199] + 0.2 * rng.normal(size=1600)
    assert TELRegressor(**SMALL).fit(x[:600], y[:600]).score(x[600:], y[600:]) > 0.88


def test_columns_that_act_only_together_are_still_found():
    x = np.random.default_rng(0).normal(size=(3000, 12))
    y = 2 * x[:, 0] + np.sign(x[:, 1] * x[:, 2])  # without the product, R² is 0.8
    model = TELRegressor(16, 3, learning_rate=0.01, max_steps=500).fit(x[:2000], y[:2000])
    assert model.score(x[2000:], y[2000:]) > 0.93


def test_lost_columns_do_not_blur_an_exact_rule():
    x = np.random.default_rng(0).integers(3, size=(2000, 5))
    y = (x[:, 0] + x[:, 1] * x[:, 2] + (x[:, 3] > x[:, 4])).clip(max=3)
    model = TELClassifier(16, 3, learning_rate=0.02, max_steps=400).fit(x[:1500], y[:1500])
    assert log_loss(y[1500:], model.predict_proba(x[1500:])) < 0.035  # 0.06 if they never fade
