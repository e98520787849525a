"""Columns of numbers that hold outliers or codes."""

import numpy as np
import pytest
from sklearn.tree import DecisionTreeRegressor
from table_cases import no_warnings

from tel_triton.sklearn import TELClassifier, TELRegressor


def test_integer_codes_act_as_categories():
    rng = np.random.default_rng(0)
    codes = rng.integers(50, size=2000)
    x = np.column_stack([codes, rng.random(2000)])
    y = rng.normal(size=50)[codes] + 0.1 * rng.normal(size=2000)
    model = TELRegressor(8, 2, max_steps=150, learning_rate=0.03).fit(x[:1000], y[:1000])
    assert model.score(x[1000:], y[1000:]) > 0.95


def test_one_outlier_does_not_flatten_its_column():
    x = np.random.default_rng(0).normal(size=(400, 2))
    y = x[:, 0] > 0.3
    x[y.argmax(), 0] = 1e12
    model = TELClassifier(1, 1, max_steps=100).fit(x, y)
    assert model.score(x, y) > 0.97
    assert np.isfinite(model.predict_proba([[1e308, -1e308]])).all()


# Each of these takes a normal and a uniform draw for every row, and returns a column and a label.


def a_code_in_few_rows(normal, uniform):
    is_code = uniform < 0.06
    return np.where(is_code, -9999, normal), (normal > 0.3) & ~is_code


def a_code_in_most_rows(normal, uniform):
    is_code = uniform < 0.7
    return np.where(is_code, -9999, normal), (normal > 0.3) & ~is_code


def two_codes(normal, uniform):
    is_low = uniform < 0.1
    is_high = uniform > 0.9
    return np.select([is_low, is_high], [-999, 1e9], normal), (normal > 0) & ~is_low & ~is_high


def a_signal_among_the_outliers(normal, uniform):
    is_outlier = uniform < 0.04
    return np.where(is_outlier, 1e6 + 1e5 * normal, normal), is_outlier & (normal > 0)


def a_long_tail(normal, uniform):
    return np.exp(5 * normal), normal > 1.9


def two_units(normal, uniform):
    return np.where(uniform < 0.5, 1e3, 1) * (10 + normal), normal > 0


@no_warnings
@pytest.mark.parametrize("num_trees", [1, 8])
@pytest.mark.parametrize(
    "make_column",
    [
        a_code_in_few_rows,
        a_code_in_most_rows,
        two_codes,
        a_signal_among_the_outliers,
        a_long_tail,
        two_units,
    ],
)
def test_outliers_do_not_hide_the_signal(make_column, num_trees):
    rng = np.random.default_rng(0)
    column, label = make_column(rng.normal(size=2000), rng.random(2000))
    x = np.column_stack([column, rng.random(2000)])
    y = label + 0.03 * rng.normal(size=2000)

    def score(model):
        return model.fit(x[:1000], y[:1000]).score(x[1000:], y[1000:])

    cart = DecisionTreeRegressor(max_depth=3, random_state=0)
    assert score(TELRegressor(num_trees, 3, max_steps=800)) > score(cart) - 0.1
