"""The encoded features let a model learn thresholds and missing values, and ignore noise."""

import numpy as np
import pytest
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from table_cases import EIGHT_TREES, QUICK, no_warnings

from tel_triton.sklearn import TELClassifier, TELRegressor


def test_sharp_thresholds_are_found():
    x = np.random.default_rng(0).lognormal(size=(2000, 4))
    y = (x[:, 0] > 1.3) & (x[:, 1] < 2.1)
    model = TELClassifier(**QUICK).fit(x[:1000], y[:1000])
    assert model.score(x[1000:], y[1000:]) > 0.99


def test_the_model_is_unsure_where_no_row_places_a_threshold():
    x = np.random.default_rng(0).random((3000, 2))
    # The threshold in column 1 matters only where column 0 is high. Remove the rows near it there.
    x = x[(x[:, 0] < 0.9) | (abs(x[:, 1] - 0.5) > 0.05)]
    y = (x[:, 0] > 0.9) & (x[:, 1] > 0.5)
    model = TELClassifier(**EIGHT_TREES).set_params(max_steps=200).fit(x, y)

    across_the_threshold = [[0.95, value] for value in np.linspace(0.44, 0.56, 25)]
    probability = model.predict_proba(across_the_threshold)[:, 1]
    assert probability[0] < 0.05
    assert probability[-1] > 0.95
    assert np.diff(probability).max() < 0.3


def test_columns_of_noise_cost_little():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1600, 200))
    y = np.abs(x[:, 150]) + x[:, 199] + 0.2 * rng.normal(size=1600)
    model = TELRegressor(**EIGHT_TREES).fit(x[:600], y[:600])
    assert model.score(x[600:], y[600:]) > 0.88


def test_columns_that_act_only_together_are_still_found():
    x = np.random.default_rng(0).normal(size=(3000, 12))
    y = 2 * x[:, 0] + np.sign(x[:, 1] * x[:, 2])
    model = TELRegressor(16, 3, learning_rate=0.01, max_steps=500).fit(x[:2000], y[:2000])
    # Without the product, R² is 0.8.
    assert model.score(x[2000:], y[2000:]) > 0.93


@no_warnings
@pytest.mark.parametrize("num_trees", [1, 4])
def test_routing_informative_missing_values_beats_filling_in_the_mean(num_trees):
    # The high counts are missing, and the mean that would fill them in is the commonest low count.
    count = np.tile([1.0, 2.0, 2.0, 3.0, 9.0], 200)
    y = count > 3
    x = np.column_stack([np.where(y, np.nan, count), np.random.default_rng(0).random(1000)])
    routed = TELClassifier(num_trees, 1, max_steps=100)
    filled = make_pipeline(SimpleImputer(), TELClassifier(num_trees, 1, max_steps=100))
    assert routed.fit(x[:500], y[:500]).score(x[500:], y[500:]) == 1
    assert filled.fit(x[:500], y[:500]).score(x[500:], y[500:]) < 0.9


@no_warnings
def test_each_split_learns_its_own_direction_for_a_missing_value():
    rng = np.random.default_rng(0)
    group = rng.integers(2, size=900)
    value = rng.normal(size=900)
    is_missing = rng.random(900) < 0.3
    x = np.column_stack([group, np.where(is_missing, np.nan, value)])
    # A missing value acts as a high one in group 1, and as a low one in group 0.
    y = 10 * group + np.where(is_missing, group == 1, value > 0)
    model = TELRegressor(1, 2, max_steps=400).fit(x, y)
    rows = [[0, np.nan], [0, -1], [0, 1], [1, np.nan], [1, -1], [1, 1]]
    np.testing.assert_allclose(model.predict(rows), [0, 0, 1, 11, 10, 11], atol=0.1)
