"""Columns with more categories than get an indicator."""

import re

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from table_cases import EIGHT_TREES

from tel_triton.sklearn import TELClassifier, TELRegressor


def shops(num_rows, num_shops):
    """A table of shops and sizes, and a random value of each row's shop."""
    rng = np.random.default_rng(0)
    shop = rng.integers(num_shops, size=num_rows)
    X = pd.DataFrame({"shop": [f"shop {i}" for i in shop], "size": rng.normal(size=num_rows)})
    return X, rng.normal(size=num_shops)[shop]


def root_threshold(model, subject):
    return float(re.match(rf"{re.escape(subject)} [≤≥] ([\d.]+)", model.export_text())[1])


@pytest.mark.parametrize("num_trees", [1, 8])
def test_a_thousand_categories_all_count(num_trees):
    X, shop_value = shops(8000, 1000)
    y = 500 + shop_value
    model = TELRegressor(**EIGHT_TREES).set_params(num_trees=num_trees).fit(X[:6000], y[:6000])
    # The 256 shops that have indicators hold only about a quarter of the new rows.
    assert model.score(X[6000:], y[6000:]) > 0.75
    assert model.feature_importances_[0] > 0.9
    assert model.export_text() == model.export_text(X[:6000], y[:6000])
    assert model.explain(X.iloc[0]).output == pytest.approx(model.predict(X[:1])[0])


def test_a_rule_shows_a_target_encoding_in_the_targets_units():
    X, shop_value = shops(3000, 300)
    options = {"num_trees": 1, "depth": 1, "max_steps": 60, "sparsity": 0.3}
    regressor = TELRegressor(**options).fit(X, np.where(shop_value > 0, 600, 500))
    assert 520 < root_threshold(regressor, "[mean y by shop]") < 580
    classifier = TELClassifier(**options).fit(X, np.where(shop_value > 0, "up", "down"))
    assert 0.2 < root_threshold(classifier, "[share of up by shop]") < 0.8


def test_a_row_does_not_see_its_own_target_in_training():
    X, _ = shops(3000, 700)
    y = X["size"] + np.random.default_rng(1).logistic(size=3000) > 0
    model = TELClassifier(**EIGHT_TREES).fit(X[:2000], y[:2000])
    best_auc = roc_auc_score(y[2000:], X["size"][2000:])
    assert roc_auc_score(y[2000:], model.decision_function(X[2000:])) > best_auc - 0.02
    # The true odds give a loss of 0.6, so a much lower one would be a leak.
    assert min(model.validation_loss_.values()) > 0.57
