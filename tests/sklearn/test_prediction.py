"""The estimators predict by interpolating between knots, and must give what their layer gives."""

import pickle
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from table_cases import no_warnings

from tel_triton.sklearn import TELClassifier, TELRegressor, piecewise

# The first five columns of `mixed_table` are the numbers that vary.
VARYING_NUMBERS = 5
ORDINARY_ROWS = 700


def mixed_table(num_rows, seed):
    """A table that gets every kind of encoded feature, and two targets."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "smooth": rng.normal(size=num_rows),
            "coded": np.where(rng.random(num_rows) < 0.1, -9999, rng.random(num_rows)),
            "offset": 1e9 + rng.random(num_rows),
            "huge": 1e303 * rng.normal(size=num_rows),
            "ward": rng.integers(12, size=num_rows).astype(float),
            "constant": 1.0,
            "kind": rng.choice(["a", "b", "c"], num_rows),
            "town": [f"town {i}" for i in rng.integers(80, size=num_rows)],
        }
    )
    y = np.column_stack([3 * (X.smooth > 0.3) + X.ward * 7 % 5, X.coded.clip(0) + (X.kind == "a")])
    return X.mask(rng.random(X.shape) < 0.05), y


def difficult_rows(model):
    """More rows than one chunk of the kernel's: ordinary ones, then values at and past all ends."""
    X, _ = mixed_table(piecewise.CHUNK_ROWS + 300, seed=1)
    rng = np.random.default_rng(2)
    for index, name in enumerate(X.columns[:VARYING_NUMBERS]):
        features = [feature for feature in model._terms if feature.column == index]
        ends = np.ravel([(feature.low, feature.high) for feature in features])
        ends = np.append(ends[np.isfinite(ends)], [0, -1, 0.5, 1e7, -1e12, 1.7e308, -1.7e308])
        values = [*ends, *np.nextafter(ends, np.inf), *np.nextafter(ends, -np.inf)]
        X.loc[ORDINARY_ROWS:, name] = rng.choice(values, len(X) - ORDINARY_ROWS)
    X.loc[::9, "kind"] = "new"
    return X


def layer_output(model, X):
    return model.layer_(model.encode(X)).detach()


@pytest.mark.parametrize(("num_trees", "depth"), [(1, 1), (1, 3), (3, 4), (2, 6), (2, 7)])
def test_predictions_equal_the_layers_output_in_any_batch(num_trees, depth):
    model = TELRegressor(num_trees, depth, max_steps=20, learning_rate=0.03)
    model.fit(*mixed_table(600, seed=0))
    X = difficult_rows(model)
    with patch.object(piecewise, "forward", wraps=piecewise.forward) as kernel:
        together = model.predict(X)
    assert kernel.called == (depth <= 6)

    model.layer_.backend = "reference"
    np.testing.assert_allclose(together, layer_output(model, X), rtol=0, atol=1e-9)
    for rows in (slice(0, 1), slice(1100, 1101), slice(5, 42), slice(None, None, -1)):
        np.testing.assert_array_equal(model.predict(X[rows]), together[rows])


@pytest.mark.parametrize("num_classes", [2, 5, 19])
def test_probabilities_are_the_same_in_any_batch(num_classes):
    X = np.random.default_rng(0).normal(size=(3000, 3))
    rank = X[:, 0].argsort().argsort()
    model = TELClassifier(2, 2, max_steps=5).fit(X, rank % num_classes)
    together = model.predict_proba(X)
    np.testing.assert_allclose(np.log(together), model.predict_log_proba(X), atol=1e-12)
    for rows in (slice(0, 1), slice(2999, None), slice(5, 42), slice(None, None, -1)):
        np.testing.assert_array_equal(model.predict_proba(X[rows]), together[rows])


@no_warnings
def test_a_row_with_missing_values_is_predicted_the_same_in_any_batch(patients, patient_model):
    table, _ = patients
    together = patient_model.predict_proba(table)
    has_missing = table.loc[:, "age":"ward"].isna().any(axis=1)
    for row in np.flatnonzero(has_missing)[:20]:
        alone = patient_model.predict_proba(table.iloc[[row]])
        np.testing.assert_array_equal(alone[0], together[row])
    np.testing.assert_array_equal(patient_model.predict_proba(table[::-3]), together[::-3])


def test_threads_do_not_change_a_prediction():
    model = TELRegressor(3, 2, max_steps=5).fit(*mixed_table(600, seed=0))
    X, _ = mixed_table(2500, seed=1)

    def predict(num_threads):
        with patch.object(piecewise.threads, "count", return_value=num_threads):
            return model.predict(X)

    np.testing.assert_array_equal(predict(1), predict(3))


def test_the_cached_knots_are_not_pickled():
    X, y = mixed_table(600, seed=0)
    model = TELRegressor(3, 2, max_steps=5).fit(X, y)
    model.predict(X)
    assert len(pickle.dumps(model._predictor)) < len(pickle.dumps(model._terms)) + 200


def test_predictions_follow_changes_to_the_layer():
    X, y = mixed_table(600, seed=0)
    model = TELRegressor(3, 2, max_steps=5).fit(X, y)
    before = model.predict(X)

    model.layer_.split_weight.data.mul_(-3)
    model.layer_.gamma = 0.5
    model.layer_.routing = "logistic"
    np.testing.assert_allclose(model.predict(X), layer_output(model, X), rtol=1e-9)
    assert abs(model.predict(X) - before).max() > 1e-3

    model.layer_.split_weight = torch.nn.Parameter(model.layer_.split_weight[..., 1:])
    with pytest.raises(ValueError, match="inputs"):
        model.predict(X)
