"""A fitted estimator comes back whole from every common way of saving or copying it."""

import copy
import datetime
import io
import pickle
from decimal import Decimal
from pathlib import Path

import cloudpickle
import joblib
import numpy as np
import pandas as pd
import pytest
import skops.io
import torch
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from table_cases import QUICK, WINE_X, WINE_Y

from tel_triton import Routing
from tel_triton.sklearn import TELClassifier, TELRegressor

RELEASED = Path(__file__).parents[1] / "released"


def through_skops(model):
    return skops.io.loads(skops.io.dumps(model), trusted=[TELClassifier, TELRegressor])


def through_joblib(model):
    file = io.BytesIO()
    joblib.dump(model, file)
    file.seek(0)
    return joblib.load(file)


def through_cloudpickle(model):
    return cloudpickle.loads(cloudpickle.dumps(model))


PICKLERS = [through_joblib, through_cloudpickle, copy.deepcopy]


def assert_same(restored, model, X):
    method = "predict_proba" if hasattr(model, "classes_") else "predict"
    np.testing.assert_array_equal(getattr(restored, method)(X), getattr(model, method)(X))
    np.testing.assert_array_equal(restored.predict(X), model.predict(X))
    np.testing.assert_array_equal(restored.feature_importances_, model.feature_importances_)
    assert restored.export_text(tree=0) == model.export_text(tree=0)
    assert str(restored.explain(X[:1])) == str(model.explain(X[:1]))
    assert restored.validation_loss_ == model.validation_loss_


@pytest.mark.parametrize("round_trip", [through_skops, *PICKLERS])
def test_a_model_of_a_mixed_table_comes_back(patients, patient_model, round_trip):
    table, y = patients
    # Predicting fills the caches, which must not get in the way.
    patient_model.predict(table)
    restored = round_trip(patient_model)
    assert_same(restored, patient_model, table)
    assert_same(round_trip(restored.prune(table, y)), patient_model.prune(table, y), table)


@pytest.mark.parametrize("num_trees", [1, 4])
def test_skops_stores_a_regressor_of_several_targets_with_target_encodings(num_trees):
    town = np.arange(600) % 50
    X = pd.DataFrame({"town": [f"town {i}" for i in town], "row": np.arange(600.0) % 7})
    y = pd.DataFrame({"price": np.sin(town), "rent": X.row})
    model = TELRegressor(**QUICK, encoding="piecewise").set_params(num_trees=num_trees).fit(X, y)
    assert any(term.kind == "effect" for term in model._terms)
    assert_same(through_skops(model), model, X)


@pytest.mark.parametrize(
    "categories",
    [
        [False, True],
        [0.1, 2.5],
        [1, "one"],
        [Decimal("1.5"), Decimal("2.5")],
        [datetime.date(2024, 1, 1), datetime.date(2025, 1, 1)],
        pd.to_datetime(["2024-01-01", "2025-01-01"]),
        pd.to_datetime(["2024-01-01", "2025-01-01"]).tz_localize("Europe/Paris"),
        pd.to_timedelta(["-1h", "3 days 1ns"]),
        pd.period_range("2024-01", periods=2, freq="M"),
        pd.interval_range(0, 2),
    ],
)
def test_skops_stores_categories_of_any_type(categories):
    y = np.arange(40) % 2
    X = pd.DataFrame({"kind": pd.Categorical.from_codes(y, categories)})
    model = TELRegressor(1, 1, max_steps=1).fit(X, y)
    model.predict(X)
    stored = skops.io.dumps(model)
    restored = skops.io.loads(stored, trusted=skops.io.get_untrusted_types(data=stored))
    assert_same(restored, model, X)


def test_skops_stores_a_pipeline_whether_fitted_or_not():
    pipeline = make_pipeline(StandardScaler(), TELClassifier(**QUICK))
    from_unfitted = through_skops(pipeline).fit(WINE_X, WINE_Y)
    expected = pipeline.fit(WINE_X, WINE_Y).predict_proba(WINE_X)
    np.testing.assert_array_equal(from_unfitted.predict_proba(WINE_X), expected)
    np.testing.assert_array_equal(through_skops(pipeline).predict_proba(WINE_X), expected)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize("name", ["classifier", "regressor", "tree"])
@pytest.mark.parametrize("release", ["0.1.0", "4a6d887"])
def test_skops_stores_a_model_from_a_released_pickle(release, name):
    model = pickle.loads((RELEASED / release / f"{name}.pkl").read_bytes())
    assert_same(through_skops(model), model, pd.read_csv(RELEASED / release / "table.csv"))


def test_skops_keeps_changes_to_the_layer():
    model = TELClassifier(**QUICK).fit(WINE_X, WINE_Y)
    model.layer_.gamma = 0.3
    model.layer_.routing = Routing.named("logistic")
    torch.nn.utils.parametrizations.weight_norm(model.layer_, "leaf_weight")
    with torch.inference_mode():
        restored = through_skops(model)
    np.testing.assert_array_equal(restored.predict_proba(WINE_X), model.predict_proba(WINE_X))
    restored.layer_(restored.encode(WINE_X)).sum().backward()
    assert restored.layer_.leaf_weight.grad.any()


@pytest.mark.parametrize("round_trip", PICKLERS)
def test_a_pickle_keeps_the_layer_itself(round_trip):
    model = TELClassifier(**QUICK).fit(WINE_X, WINE_Y)
    model.layer_.note = "reviewed"
    restored = round_trip(model)
    assert restored.layer_ is not model.layer_
    assert restored.layer_.note == "reviewed"


def test_joblib_can_map_a_model_read_only(tmp_path, patients, patient_model):
    table, _ = patients
    joblib.dump(patient_model, tmp_path / "model")
    assert_same(joblib.load(tmp_path / "model", mmap_mode="r"), patient_model, table)
