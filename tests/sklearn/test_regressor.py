"""The regressor's accuracy, and its targets."""

import numpy as np
import pytest
from sklearn.datasets import make_friedman1
from sklearn.ensemble import HistGradientBoostingRegressor
from table_cases import AMOUNT, QUICK, WINE_X, no_warnings, payments

from tel_triton.sklearn import TELRegressor


def test_the_default_regressor_beats_boosting():
    x, y = make_friedman1(1000, noise=1, random_state=0)

    def score(model):
        return model.fit(x[::2], y[::2]).score(x[1::2], y[1::2])

    assert score(TELRegressor()) > score(HistGradientBoostingRegressor())


@pytest.mark.parametrize("num_trees", [1, 4])
@pytest.mark.parametrize(("unit", "offset"), [(1e-200, 0), (1e200, 0), (1, 1e9)])
def test_units_do_not_matter(num_trees, unit, offset):
    x, y = make_friedman1(200, 5, random_state=0)
    model = TELRegressor(**QUICK).set_params(num_trees=num_trees, max_steps=10)
    expected = model.fit(x, y).predict(x)
    rescaled_x = x * unit + offset
    predictions = model.fit(rescaled_x, y * unit + offset).predict(rescaled_x)
    np.testing.assert_allclose((predictions - offset) / unit, expected, atol=1e-3)


@pytest.mark.parametrize("num_trees", [1, 4])
def test_a_constant_target_is_predicted_exactly(num_trees):
    model = TELRegressor(**QUICK).set_params(num_trees=num_trees)
    model.fit(WINE_X, np.full(len(WINE_X), 0.1))
    assert model.predict(WINE_X) == pytest.approx(0.1, abs=1e-12)
    assert not model.feature_importances_.any()


@pytest.mark.parametrize("num_trees", [1, 4])
def test_a_constant_table_gives_the_mean(num_trees):
    model = TELRegressor(**QUICK).set_params(num_trees=num_trees)
    model.fit(np.ones((90, 2)), np.arange(90) % 2)
    assert model.predict([[1, 1]]) == pytest.approx(0.5, abs=0.1)


@no_warnings
def test_a_target_that_is_no_number_is_refused():
    with pytest.raises(ValueError, match="y must hold numbers, got '-'"):
        TELRegressor().fit(payments(), ["-", *map(str, AMOUNT[1:])])


@no_warnings
def test_targets_in_another_order_are_refused():
    X = payments()
    with pytest.raises(ValueError, match="y_val must have the columns"):
        TELRegressor().fit(X, X[["amount", "noise"]], X_val=X, y_val=X[["noise", "amount"]])
