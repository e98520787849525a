"""Weights of any size and any spread give a model that follows them."""

import numpy as np
import pytest
from sklearn.datasets import make_friedman1
from table_cases import no_warnings

from tel_triton.sklearn import TELClassifier, TELRegressor

X, Y = make_friedman1(600, noise=1, random_state=0)
X_NEW, Y_NEW = make_friedman1(1000, noise=1, random_state=1)
ROW = np.arange(len(Y))

one_tree_or_several = pytest.mark.parametrize("num_trees", [1, 8])


def fit(num_trees, weight, x=X, y=Y, cls=TELRegressor, **options):
    model = cls(num_trees, 3, max_steps=60, learning_rate=0.03, device="cpu", **options)
    return model.fit(x, y, weight)


@no_warnings
@one_tree_or_several
@pytest.mark.parametrize("cls", [TELRegressor, TELClassifier])
@pytest.mark.parametrize("powers", [20, 300])
def test_weights_may_span_many_powers_of_ten(num_trees, cls, powers):
    rng = np.random.default_rng(0)
    weight = 10 ** rng.uniform(-powers, powers, len(Y))
    # The last column is target-encoded in an ensemble.
    x = np.column_stack([X.astype(object), [f"town {i % 40}" for i in ROW]])
    y = Y if cls is TELRegressor else Y > 14
    model = fit(num_trees, weight, x, y, cls)
    assert np.isfinite(model.predict(x)).all()
    assert model.feature_importances_.sum() == pytest.approx(1)
    assert "nan" not in model.export_text(tree=0)


@no_warnings
@pytest.mark.parametrize(
    ("num_trees", "num_heavy", "heavy"), [(1, 1, 1e300), (8, 1, 1e6), (8, 1, 1e300), (8, 3, 1e20)]
)
def test_a_few_heavy_rows_leave_the_others_learnt(num_trees, num_heavy, heavy):
    model = fit(num_trees, np.where(np.arange(len(Y)) < num_heavy, heavy, 1))
    assert model.score(X_NEW, Y_NEW) > fit(num_trees, None).score(X_NEW, Y_NEW) - 0.1


@no_warnings
@one_tree_or_several
@pytest.mark.parametrize("light", [1e-20, 1e-300])
def test_rows_of_next_to_no_weight_do_not_count(num_trees, light):
    is_wrong = ROW >= 300
    model = fit(num_trees, np.where(is_wrong, light, 1), y=np.where(is_wrong, -1000, Y))
    without_them = fit(num_trees, None, X[:300], Y[:300])
    assert model.score(X_NEW, Y_NEW) > without_them.score(X_NEW, Y_NEW) - 0.1


@no_warnings
@one_tree_or_several
@pytest.mark.parametrize("weight", [1e308, 1e-320])
def test_weights_may_lie_at_the_ends_of_the_floats(num_trees, weight):
    expected = fit(num_trees, None).predict(X)
    np.testing.assert_array_equal(fit(num_trees, np.full(len(Y), weight)).predict(X), expected)


@no_warnings
@one_tree_or_several
def test_class_weights_may_span_many_powers_of_ten(num_trees):
    y = ROW % 3
    class_weight = {0: 1e308, 1: 1e308, 2: 1e-10}
    model = fit(num_trees, None, y=y, cls=TELClassifier, class_weight=class_weight)
    assert model.predict_proba(X).mean(0) == pytest.approx([0.5, 0.5, 0], abs=0.06)


def test_heavy_rows_with_equal_inputs_keep_their_ratio():
    x = np.vstack([X[:1], X])
    y = np.concatenate([[0, 20], Y[1:]])
    weight = np.concatenate([[1e9, 9e9], np.ones(len(Y) - 1)])
    model = fit(8, weight, x, y, validation_fraction=0)
    assert model.predict(X[:1]) == pytest.approx(18, abs=1)
    # The counts beside the rules are of the weights as they were given.
    assert model._census.support[0].sum() == pytest.approx(weight.sum())
