"""The estimators follow scikit-learn's conventions, and keep apart from PyTorch's global state."""

import pickle
import random
import re

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.datasets import load_wine
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)
from table_cases import QUICK, WINE_X, WINE_Y

from tel_triton.sklearn import TELClassifier, TELRegressor


@parametrize_with_checks([TELClassifier(**QUICK), TELRegressor(**QUICK)])
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


@pytest.mark.parametrize("cls", [TELClassifier, TELRegressor])
def test_column_name_conventions(cls):
    check_dataframe_column_names_consistency(cls.__name__, cls(**QUICK))


@pytest.mark.parametrize("cls", [TELClassifier, TELRegressor])
def test_the_docstring_lists_every_parameter_and_fitted_attribute(cls):
    model = cls(**QUICK).fit(*load_wine(return_X_y=True, as_frame=True))
    public_attributes = {name for name in vars(model) if not name.startswith("_")}
    documented = set(re.findall(r"^ +([a-z_]+): ", cls.__doc__, re.MULTILINE))
    assert documented == public_attributes


def test_grid_search_over_a_pipeline_survives_pickling():
    pipeline = make_pipeline(StandardScaler(), TELClassifier(**QUICK))
    grid = {"telclassifier__num_trees": [1, 17], "telclassifier__init": ["random", "greedy"]}
    search = GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(WINE_X, WINE_Y)
    assert search.cv_results_["mean_test_score"].min() > 0.8
    restored = pickle.loads(pickle.dumps(search))
    np.testing.assert_array_equal(restored.predict_proba(WINE_X), search.predict_proba(WINE_X))


def test_a_pickle_names_only_the_modules_of_the_stored_format():
    # Protocol 0 writes names as lines of text.
    stored = pickle.dumps(TELClassifier(**QUICK).fit(WINE_X, WINE_Y), protocol=0)
    assert set(re.findall(rb"tel_triton\.((?:sklearn|interpret)[\w.]*)", stored)) == {
        b"sklearn.classifier",
        b"sklearn.prediction",
        b"sklearn.table",
        b"interpret.census",
        b"interpret.terms",
    }


def test_the_layer_computes_the_decision_function():
    model = TELClassifier(**QUICK).fit(WINE_X, WINE_Y)
    output = model.layer_(model.encode(WINE_X)).detach()
    np.testing.assert_allclose(output, model.decision_function(WINE_X))


@pytest.mark.parametrize("init", ["random", "greedy"])
@pytest.mark.parametrize("random_state", [None, 0])
def test_global_random_states_are_left_alone(init, random_state):
    def global_states():
        states = (random.getstate(), np.random.get_state(), torch.get_rng_state().tolist())
        return pickle.dumps(states)

    before = global_states()
    model = TELClassifier(**QUICK, init=init, random_state=random_state).fit(WINE_X, WINE_Y)
    model.prune(WINE_X, WINE_Y).explain(WINE_X[0])
    assert global_states() == before


@pytest.mark.parametrize(
    "mode",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
    ],
)
def test_the_callers_torch_modes_do_not_reach_the_model(mode):
    model = TELClassifier(**QUICK)
    expected = clone(model).fit(WINE_X, WINE_Y)
    with mode():
        model.fit(WINE_X, WINE_Y)
        assert (model.predict_proba(WINE_X) == expected.predict_proba(WINE_X)).all()
        pruned = model.prune(WINE_X, WINE_Y)
        assert pruned.export_text() == expected.prune(WINE_X, WINE_Y).export_text()
        assert str(model.explain(WINE_X[0])) == str(expected.explain(WINE_X[0]))
