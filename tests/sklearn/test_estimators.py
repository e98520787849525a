"""The estimators as members of scikit-learn, and their training."""

import pickle
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.datasets import load_wine, make_blobs, make_classification, make_friedman1
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.exceptions import NotFittedError
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)

from tel_triton.sklearn import TELClassifier, TELRegressor

# On the CPU, because a GPU rounds anew each run.
QUICK = {"num_trees": 4, "depth": 2, "max_steps": 40, "learning_rate": 0.03, "device": "cpu"}
WINE = load_wine(return_X_y=True)


@parametrize_with_checks([TELClassifier(**QUICK), TELRegressor(**QUICK)])
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


@pytest.mark.parametrize("cls", [TELClassifier, TELRegressor])
def test_column_name_conventions(cls):
    check_dataframe_column_names_consistency(cls.__name__, cls(**QUICK))


def test_both_estimators_have_the_same_defaults():
    assert TELClassifier().get_params() == TELRegressor().get_params() | {"class_weight": None}


def test_grid_search_over_a_pipeline_survives_pickling():
    pipeline = make_pipeline(StandardScaler(), TELClassifier(**QUICK))
    grid = {"telclassifier__num_trees": [1, 17], "telclassifier__init": ["random", "greedy"]}
    search = GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(*WINE)
    assert search.cv_results_["mean_test_score"].min() > 0.8
    restored = pickle.loads(pickle.dumps(search))
    np.testing.assert_array_equal(restored.predict_proba(WINE[0]), search.predict_proba(WINE[0]))


def test_default_classifier_beats_boosting():
    x, y = make_classification(1600, 10, n_informative=6, random_state=0)
    ours, theirs = (
        roc_auc_score(y[1::2], model.fit(x[::2], y[::2]).decision_function(x[1::2]))
        for model in (TELClassifier(), HistGradientBoostingClassifier())
    )
    assert ours > theirs


def test_default_regressor_beats_boosting():
    x, y = make_friedman1(1000, noise=1, random_state=0)
    ours, theirs = (
        m.fit(x[::2], y[::2]).score(x[1::2], y[1::2])
        for m in (TELRegressor(), HistGradientBoostingRegressor())
    )
    assert ours > theirs


def test_sharp_thresholds_are_found():
    x = np.random.default_rng(0).lognormal(size=(2000, 4))
    y = (x[:, 0] > 1.3) & (x[:, 1] < 2.1)
    assert TELClassifier(**QUICK).fit(x[:1000], y[:1000]).score(x[1000:], y[1000:]) > 0.99


def test_integer_codes_act_as_categories():
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.integers(50, size=2000), rng.random(2000)])
    y = rng.normal(size=50)[x[:, 0].astype(int)] + 0.1 * rng.normal(size=2000)
    model = TELRegressor(8, 2, max_steps=150, learning_rate=0.03).fit(x[:1000], y[:1000])
    assert model.score(x[1000:], y[1000:]) > 0.95


def test_repeated_rows_of_a_coarse_table_are_learnt():
    # Holding out all copies of a row would leave validation nothing but categories it has never seen.
    x = np.repeat([f"code {i}" for i in range(40)], 20)[:, None]
    y = np.repeat(np.random.default_rng(0).integers(2, size=40), 20)
    assert TELClassifier(**QUICK).fit(x, y).score(x, y) == 1


def test_many_classes_with_string_labels():
    x, y = make_blobs(900, 6, centers=30, random_state=0)
    labels = np.char.add("class ", y.astype(str))
    assert (
        TELClassifier(8, 3, max_steps=100).fit(x[::2], labels[::2]).score(x[1::2], labels[1::2])
        > 0.95
    )


def test_training_stops_early_on_noise_and_keeps_its_best_step():
    rng = np.random.default_rng(0)
    model = TELClassifier(16, 2, patience=60).fit(rng.random((300, 8)), rng.integers(2, size=300))
    assert model.n_iter_ <= 120
    assert model.best_step_ == min(model.validation_loss_, key=model.validation_loss_.get)
    assert np.abs(model.predict_proba(rng.random((300, 8))) - 0.5).mean() < 0.06


def test_a_batch_is_no_larger_than_the_table():
    huge, whole = (
        TELClassifier(**QUICK, batch_size=n).fit(*WINE).decision_function(WINE[0])
        for n in (10**9, 256)
    )
    np.testing.assert_array_equal(huge, whole)


def test_without_validation_training_takes_every_step():
    model = TELClassifier(**QUICK, validation_fraction=0, patience=1).fit(*WINE)
    assert (model.n_iter_, model.best_step_, model.validation_loss_) == (40, 40, {})


@pytest.mark.parametrize("num_trees", [1, 4])
@pytest.mark.parametrize(("unit", "offset"), [(1e-200, 0), (1e200, 0), (1, 1e9)])
def test_units_do_not_matter(num_trees, unit, offset):
    x, y = make_friedman1(200, 5, random_state=0)
    model = TELRegressor(**QUICK | {"num_trees": num_trees, "max_steps": 10})
    expected = model.fit(x, y).predict(x)
    moved = model.fit(x * unit + offset, y * unit + offset).predict(x * unit + offset)
    np.testing.assert_allclose((moved - offset) / unit, expected, atol=1e-3)


def test_one_wild_value_does_not_flatten_its_column():
    x = np.random.default_rng(0).normal(size=(400, 2))
    y = x[:, 0] > 0.3
    x[y.argmax(), 0] = 1e12
    model = TELClassifier(1, 1, max_steps=100).fit(x, y)
    assert model.score(x, y) > 0.97
    assert np.isfinite(model.predict_proba([[1e308, -1e308]])).all()


@pytest.mark.parametrize("num_trees", [1, 4])
def test_constant_targets_and_constant_tables(num_trees):
    model = TELRegressor(**QUICK | {"num_trees": num_trees})
    assert model.fit(WINE[0], np.full(178, 0.1)).predict(WINE[0]) == pytest.approx(0.1, abs=1e-12)
    assert not model.feature_importances_.any()
    assert model.fit(np.ones((90, 2)), np.arange(90) % 2).predict([[1, 1]]) == pytest.approx(
        0.5, abs=0.1
    )


@pytest.mark.parametrize("num_trees", [1, 40])
def test_tiny_tables_and_a_class_of_one_row(num_trees):
    x, y = [[0, 0], [0, 1], [1, 0], [1, 1], [5, 5]], ["a", "b", "b", "a", "rare"]
    assert TELClassifier(num_trees).fit(x, y).predict(x).tolist() == y


@pytest.mark.parametrize("init", ["random", "greedy"])
def test_weights_act_as_copies_in_any_order(init):
    rng = np.random.default_rng(0)
    x, y = WINE[0].copy(), WINE[1]
    x[rng.random(x.shape) < 0.1] = np.nan
    weight = rng.integers(4, size=len(y))
    copies = rng.permutation(np.repeat(np.arange(len(y)), weight))
    model = TELClassifier(**QUICK | {"num_trees": 16}, init=init, class_weight="balanced")
    expected = model.fit(x[copies], y[copies]).predict_proba(x)
    np.testing.assert_array_equal(model.fit(x, y, weight).predict_proba(x), expected)


@pytest.mark.parametrize(
    ("class_weight", "rare_weight", "expected"),
    [
        (None, 1, 0.1),
        ("balanced", 1, 0.5),
        ("balanced", 2.5, 0.5),
        ({"rare": 3}, 1, 0.25),
        (None, 4.5, 1 / 3),
    ],
)
def test_weights_set_the_odds(class_weight, rare_weight, expected):
    y = np.array(["rare"] * 100 + ["common"] * 900)
    model = TELClassifier(4, 2, max_steps=60, class_weight=class_weight)
    model.fit(np.zeros((1000, 1)), y, np.where(y == "rare", rare_weight, 1))
    assert model.predict_proba([[0]])[0, 1] == pytest.approx(expected, abs=0.03)


def test_class_weights_may_name_labels_that_look_like_numbers():
    model = TELClassifier(**QUICK, class_weight={"0": 1, "1": 3, "2": 5}).fit(
        np.zeros((400, 1)), ["0", "1"] * 200
    )
    assert model.predict_proba([[0]])[0, 1] == pytest.approx(0.75, abs=0.03)


def test_a_single_trees_leaves_predict_what_their_rows_show():
    # A linear target tempts a tree to blend two extreme leaves, neither of which describes a row.
    x = np.random.default_rng(0).normal(size=(500, 2))

    def largest_leaf(**options):
        return (
            TELRegressor(1, 1, max_steps=500, **options)
            .fit(x, x[:, 0])
            .layer_.leaf_weight.abs()
            .max()
        )

    assert largest_leaf() < 1.0  # the mean of either half is ±0.8
    assert largest_leaf(hardness=0) > 2


@pytest.mark.parametrize(("num_trees", "seed"), [(1, 0), (8, 0), (8, 2), (8, 3)])
def test_sparsity_drops_the_useless_columns(num_trees, seed):
    x = np.random.default_rng(0).normal(size=(600, 12))
    y = x[:, 0] + x[:, 1] > 0
    model = TELClassifier(num_trees, 1, encoding="linear", max_steps=300, random_state=seed)
    assert model.fit(x, y).layer_.split_weight[..., 2:].count_nonzero() > 2 * num_trees
    assert (
        model.set_params(sparsity=0.1).fit(x, y).layer_.split_weight[..., 2:].count_nonzero() == 0
    )
    assert model.score(x, y) > 0.95


@pytest.mark.parametrize("init", ["random", "greedy"])
@pytest.mark.parametrize("random_state", [None, 0])
def test_global_random_states_are_left_alone(init, random_state):
    def states():
        return pickle.dumps(
            (random.getstate(), np.random.get_state(), torch.get_rng_state().tolist())
        )

    before = states()
    model = TELClassifier(**QUICK, init=init, random_state=random_state).fit(*WINE)
    model.prune(*WINE).explain(WINE[0][0])
    assert states() == before


def test_the_seed_decides_the_model():
    first, again, other = (
        TELClassifier(**QUICK, random_state=s).fit(*WINE).decision_function(WINE[0])
        for s in (1, 1, 2)
    )
    assert (first == again).all()
    assert (first != other).all()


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
    expected = clone(model).fit(*WINE)
    with mode():
        assert (model.fit(*WINE).predict_proba(WINE[0]) == expected.predict_proba(WINE[0])).all()
        assert model.prune(*WINE).export_text() == expected.prune(*WINE).export_text()
        assert str(model.explain(WINE[0][0])) == str(expected.explain(WINE[0][0]))


def test_the_layer_computes_the_decision_function():
    model = TELClassifier(**QUICK).fit(*WINE)
    np.testing.assert_allclose(
        model.layer_(model.encode(WINE[0])).detach(), model.decision_function(WINE[0])
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"depth": 25}, "depth"),
        ({"depth": 24}, "lower depth"),
        ({"sparsity": np.nan}, "sparsity"),
        ({"batch_size": 0}, "batch_size"),
        ({"init": "forest"}, "init"),
        ({"class_weight": "equal"}, "class_weight"),
        ({"device": "gpu"}, "device"),
        ({"learning_rate": 1e37}, "learning_rate"),
        ({"class_weight": {0: -1}}, "class_weight"),
        ({"class_weight": {"0": 2}}, "class_weight names"),
        ({"class_weight": {0: 0, 1: 0}}, "two classes"),
    ],
)
def test_bad_settings_are_named_and_leave_no_model(options, message):
    model = TELClassifier(**QUICK).fit(*WINE)
    with pytest.raises(ValueError, match=message):
        model.set_params(**options).fit(*WINE)
    with pytest.raises(NotFittedError):
        model.predict(WINE[0])


@pytest.mark.gpu
@pytest.mark.parametrize("num_trees", [1, 16])
def test_training_uses_the_gpu_and_leaves_the_model_on_the_cpu(num_trees):
    torch.cuda.reset_peak_memory_stats()
    model = TELClassifier(num_trees, sparsity=0.01, device="cuda").fit(*WINE)
    assert torch.cuda.max_memory_allocated() > torch.cuda.memory_allocated()
    assert model.layer_.split_weight.is_cpu
    assert model.score(*WINE) > 0.9


def test_reading_a_layer_loads_no_heavy_library():
    code = "import sys, tel_triton.interpret; print({'sklearn', 'pandas', 'matplotlib'} & set(sys.modules))"
    output = subprocess.check_output(
        [sys.executable, "-c", code], cwd=Path(__file__).parents[2], text=True
    )
    assert output.strip() == "set()"
