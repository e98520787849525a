"""The estimators predict by interpolating between knots, and must give what their layer gives."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch

from tel_triton.cpu import piecewise
from tel_triton.sklearn import TELClassifier, TELRegressor


def table(rows, seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "smooth": rng.normal(size=rows),
            "wild": np.where(rng.random(rows) < 0.1, -9999, rng.random(rows)),
            "late": 1e9 + rng.random(rows),
            "huge": 1e303 * rng.normal(size=rows),
            "ward": rng.integers(12, size=rows).astype(float),
            "constant": 1.0,
            "kind": rng.choice(["a", "b", "c"], rows),
            "town": [f"town {i}" for i in rng.integers(80, size=rows)],
        }
    )
    y = np.column_stack([3 * (X.smooth > 0.3) + X.ward * 7 % 5, X.wild.clip(0) + (X.kind == "a")])
    return X.mask(rng.random(X.shape) < 0.05), y


def hard_rows(model):
    """More than a slab: ordinary rows, then values on, beside and far beyond every term's ends."""
    X, rng = table(piecewise.SLAB + 300, 1)[0], np.random.default_rng(2)
    for index, name in enumerate(X.columns[:5]):
        ends = np.array(
            [end for term in model._terms if term.column == index for end in (term.low, term.high)]
        )
        ends = np.append(ends[np.isfinite(ends)], [0, -1, 0.5, 1e7, -1e12, 1.7e308, -1.7e308])
        X.loc[700:, name] = rng.choice(
            [*ends, *np.nextafter(ends, np.inf), *np.nextafter(ends, -np.inf)], len(X) - 700
        )
    X.loc[::9, "kind"] = "new"
    return X


@pytest.mark.parametrize(("trees", "depth"), [(1, 1), (1, 3), (3, 4), (2, 6), (2, 7)])
def test_predictions_are_the_layers_in_any_batch(trees, depth, monkeypatch):
    model = TELRegressor(trees, depth, max_steps=20, learning_rate=0.03).fit(*table(600, 0))
    X, calls, forward = hard_rows(model), [], piecewise.forward
    monkeypatch.setattr(
        piecewise, "forward", lambda *arguments: calls.append(1) or forward(*arguments)
    )
    together = model.predict(X)
    assert bool(calls) == (depth <= 6)
    model.layer_.backend = "reference"
    np.testing.assert_allclose(together, model.layer_(model.encode(X)).detach(), rtol=0, atol=1e-9)
    for rows in (slice(0, 1), slice(1100, 1101), slice(5, 42), slice(None, None, -1)):
        np.testing.assert_array_equal(model.predict(X[rows]), together[rows])


@pytest.mark.parametrize("classes", [2, 5, 19])
def test_probabilities_are_the_same_in_any_batch(classes):
    X = np.random.default_rng(0).normal(size=(3000, 3))
    model = TELClassifier(2, 2, max_steps=5).fit(X, X[:, 0].argsort().argsort() % classes)
    together = model.predict_proba(X)
    np.testing.assert_allclose(np.log(together), model.predict_log_proba(X), atol=1e-12)
    for rows in (slice(0, 1), slice(2999, None), slice(5, 42), slice(None, None, -1)):
        np.testing.assert_array_equal(model.predict_proba(X[rows]), together[rows])


def test_threads_do_not_change_a_prediction(monkeypatch):
    model, X = TELRegressor(3, 2, max_steps=5).fit(*table(600, 0)), table(2500, 1)[0]
    outputs = []
    for parts in (1, 3):
        monkeypatch.setattr(piecewise.threads, "count", lambda *_, parts=parts: parts)
        outputs.append(model.predict(X))
    np.testing.assert_array_equal(*outputs)


def test_predictions_follow_changes_to_the_layer():
    X, y = table(600, 0)
    model = TELRegressor(3, 2, max_steps=5).fit(X, y)
    before, stored = model.predict(X), len(pickle.dumps(model._predictor))
    assert stored < len(pickle.dumps(model._terms)) + 200
    model.layer_.split_weight.data.mul_(-3)
    model.layer_.gamma, model.layer_.routing = 0.5, "logistic"
    np.testing.assert_allclose(model.predict(X), model.layer_(model.encode(X)).detach(), rtol=1e-9)
    assert abs(model.predict(X) - before).max() > 1e-3
    model.layer_.split_weight = torch.nn.Parameter(model.layer_.split_weight[..., 1:])
    with pytest.raises(ValueError, match="inputs"):
        model.predict(X)
