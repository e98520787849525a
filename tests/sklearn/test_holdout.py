"""The validation rows, whether drawn or given, stop the training as new rows would."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.datasets import make_friedman1
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from table_cases import visits

from tel_triton.sklearn import TELClassifier, TELRegressor
from tel_triton.sklearn.holdout import hold_out, hold_out_groups
from tel_triton.sklearn.preprocessing.dataset import canonical_dataset

# Just under the log loss of a guess of one half.
LOSS_OF_GUESSING = 0.69


def test_groups_keep_a_subjects_visits_together():
    x, y, subject = visits(150, seed=0)
    x_new, y_new, _ = visits(500, seed=1)

    def loss(groups):
        model = TELClassifier(max_steps=400).fit(x, y, groups=groups)
        return log_loss(y_new, model.predict_proba(x_new))

    assert loss([f"subject {i}" for i in subject]) < LOSS_OF_GUESSING < loss(None)


@pytest.mark.parametrize("num_groups", [None, 2, 7, 50])
def test_a_group_is_held_out_whole(num_groups):
    rng = np.random.default_rng(0)
    # There are three copies of 100 rows, half of which are in each class.
    original = np.arange(300) % 100
    x = rng.random((100, 5))[original]
    y = (original // 50)[:, None]
    groups = None if num_groups is None else original % num_groups
    dataset = canonical_dataset(x, y, np.ones(300), groups)
    classes = dataset.y[:, 0]
    is_held_out = hold_out(dataset.group, classes, num_members=5, fraction=0.2, rng=rng)

    assert dataset.weight.tolist() == [3] * 100
    for group in dataset.group:
        assert len(np.unique(is_held_out[dataset.group == group], axis=0)) == 1
    assert is_held_out.any(0).all()
    assert not is_held_out.all(0).any()
    if num_groups is None:
        assert is_held_out.sum(1).tolist() == [1] * 100
        assert (classes @ is_held_out).tolist() == [10] * 5


def sites(shares, num_rows):
    """Each row's site, in a random order, with these shares of the rows."""
    site = np.searchsorted(np.cumsum(shares) / np.sum(shares), np.arange(0.5, num_rows) / num_rows)
    return np.random.default_rng(0).permutation(site)


@pytest.mark.parametrize("difference", ["none", "offset", "calibration", "towns", "only towns"])
def test_a_large_site_beside_a_small_one_costs_no_accuracy(difference):
    x, y = make_friedman1(2000, noise=1, random_state=0)
    site = sites([97, 3], len(y))
    X = pd.DataFrame(x)
    town = np.arange(len(y)) % 100
    town_effect = 5 * np.sin(town)
    if difference == "offset":
        X[10] = site
        y = y + 15 * site
    elif difference == "calibration":
        X = X.add(0.7 * site, axis=0)
    elif difference == "towns":
        X[10] = [f"town {i}" for i in town]
        y = y + town_effect
    elif difference == "only towns":
        X = pd.DataFrame({0: [f"town {i}" for i in town]})
        y = town_effect

    def score(groups):
        model = TELRegressor(40, 2, max_steps=100, learning_rate=0.03)
        return model.fit(X[:1000], y[:1000], groups=groups).score(X[1000:], y[1000:])

    assert score(site[:1000]) > score(None) - 0.03


@pytest.mark.parametrize("num_members", [1, 2, 5])
@pytest.mark.parametrize(
    "shares", [[70, 30], [51, 49], [45, 45, 4, 3, 3], [60] + [1] * 40, [40, 35] + [1] * 25]
)
def test_uneven_groups_leave_enough_rows_to_fit_and_to_validate(shares, num_members):
    group = sites(shares, 1000)
    for seed in range(10):
        rng = np.random.default_rng(seed)
        is_held_out = hold_out_groups(group, 0 * group, np.ones(1000), num_members, 0.2, rng)
        assert is_held_out.mean(0).max() <= 0.5
        assert is_held_out.any(1).mean() >= 0.1
        assert num_members == 1 or not is_held_out.all(1).any()
        # No group is divided.
        assert len(np.unique(np.column_stack([group, is_held_out]), axis=0)) == len(shares)


def test_a_group_that_has_most_of_a_class_is_always_fitted():
    group = np.arange(1000) // 100
    classes = ((np.arange(1000) < 90) | (np.arange(1000) % 100 == 0)).astype(int)
    is_held_out = hold_out_groups(group, classes, np.ones(1000), 5, 0.2, np.random.default_rng(0))
    assert (is_held_out.any(1) == (group > 0)).all()


def test_two_sites_are_validated_even_if_each_has_most_of_a_class():
    group = np.arange(1000) // 500
    classes = np.where(np.arange(1000) % 10 == 0, 1 - group, group)
    is_held_out = hold_out_groups(group, classes, np.ones(1000), 5, 0.2, np.random.default_rng(0))
    assert is_held_out.any()


@pytest.mark.parametrize("num_trees", [1, 16])
def test_given_validation_rows_stop_the_training_and_are_not_fitted(num_trees):
    x = np.random.default_rng(0).normal(size=(400, 3))
    y = 50 + 10 * x[:, 0]

    def fit(X_val, y_val):
        model = TELRegressor(num_trees, 2, init="random", hardness=0, max_steps=100, patience=100)
        return model.fit(x[:300], y[:300], X_val=X_val, y_val=y_val)

    model = fit(x[300:], y[300:])
    predictions = model.predict(x)
    relative_error = np.mean((predictions - y)[300:] ** 2) / y[:300].var()
    assert model.best_step_ == 100
    assert model.validation_loss_[100] == pytest.approx(relative_error, abs=2e-3)

    with_other_rows = fit(x[350:], y[350:] + 0.1)
    np.testing.assert_array_equal(with_other_rows.predict(x), predictions)
    with_opposite_targets = fit(x[300:], 100 - y[300:])
    assert with_opposite_targets.best_step_ == 0


def test_pipelines_and_searches_pass_on_groups_and_validation_rows():
    x, y, subject = visits(40, seed=0)
    x_val, y_val, _ = visits(10, seed=1)
    # With this shift, rows that the scaler has not transformed lie far outside the others.
    x = x + 100
    x_val = x_val + 100
    scaler = StandardScaler().fit(x)
    alone = TELClassifier(4, 2, max_steps=20)
    steps = [("scale", StandardScaler()), ("tel", sklearn.clone(alone))]
    grid = {"tel__depth": [2]}

    with pytest.warns(UserWarning, match="transform_input"):
        Pipeline(steps).fit(x, y, tel__X_val=x_val, tel__y_val=y_val)

    with sklearn.config_context(enable_metadata_routing=True):
        search = GridSearchCV(Pipeline(steps), grid, cv=GroupKFold(2)).fit(x, y, groups=subject)
    alone.fit(scaler.transform(x), y, groups=subject)
    assert search.best_estimator_["tel"].validation_loss_ == alone.validation_loss_

    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = Pipeline(steps, transform_input=["X_val"])
        search = GridSearchCV(pipeline, grid, cv=2, error_score="raise")
        search.fit(x, y, X_val=x_val, y_val=y_val)
    alone.fit(scaler.transform(x), y, X_val=scaler.transform(x_val), y_val=y_val)
    assert search.best_estimator_["tel"].validation_loss_ == alone.validation_loss_
