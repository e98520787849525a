"""The rows that stop the training say something about new rows. Also where training runs, and what it shows."""

import io
import sys

import numpy as np
import pytest
import sklearn
import torch
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

from tel_triton.sklearn import TELClassifier, TELRegressor, base, training
from tel_triton.sklearn.sample import hold_out, sort_rows

SMALL = {"num_trees": 8, "depth": 3, "learning_rate": 0.02, "max_steps": 400, "patience": 100}


def survey(rows, seed):
    rng = np.random.default_rng(seed)
    x = rng.integers(4, size=(rows, 5))
    return x, rng.logistic(size=rows) < 0.7 * (x[:, 0] - x[:, 1])


def visits(subjects, seed):
    rng, group = np.random.default_rng(seed), np.repeat(np.arange(subjects), 8)
    traits = rng.normal(size=(subjects, 10))
    y = rng.logistic(size=subjects) < traits[:, 0]
    return traits[group] + 0.05 * rng.normal(size=(len(group), 10)), y[group], group


@pytest.mark.parametrize("form", ["weights", "copies", "bootstrap"])
def test_weights_and_copies_do_not_leak(form):
    (x, y), (x_new, y_new), rng = survey(500, 0), survey(4000, 1), np.random.default_rng(2)
    rows = {
        "weights": np.arange(500),
        "copies": np.arange(5000) % 500,
        "bootstrap": rng.integers(500, size=3000),
    }[form]
    weight = rng.integers(500, 1500, 500) if form == "weights" else None
    plain, other = (
        TELClassifier(**SMALL).fit(x, y),
        TELClassifier(**SMALL).fit(x[rows], y[rows], weight),
    )
    assert (
        log_loss(y_new, other.predict_proba(x_new))
        < log_loss(y_new, plain.predict_proba(x_new)) + 0.03
    )


def test_only_the_ratios_of_weights_count():
    (x, y), weight = survey(200, 0), np.random.default_rng(0).integers(500, 1500, 200)
    whole, scaled = (
        TELClassifier(4, 2, max_steps=40).fit(x, y, w).predict_proba(x)
        for w in (weight, weight / 1024)
    )
    np.testing.assert_array_equal(whole, scaled)


def test_groups_keep_a_subjects_visits_together():
    (x, y, group), (x_new, y_new, _) = visits(150, 0), visits(500, 1)
    leaky, safe = (
        TELClassifier(max_steps=400).fit(x, y, groups=g)
        for g in (None, [f"subject {i}" for i in group])
    )
    assert (
        log_loss(y_new, safe.predict_proba(x_new))
        < 0.69
        < log_loss(y_new, leaky.predict_proba(x_new))
    )


def test_a_serial_number_does_not_hide_copies():
    (x, y, _), (x_new, y_new, _) = visits(150, 0), visits(500, 1)
    x, x_new = (
        np.column_stack([np.arange(len(rows)) % 1200, rows[::8].repeat(8, 0)])
        for rows in (x, x_new)
    )
    assert log_loss(y_new, TELClassifier(max_steps=400).fit(x, y).predict_proba(x_new)) < 0.69


def test_a_group_is_one_however_it_is_typed():
    x, y, group = visits(20, 0)
    typed = np.array([[g, str(g), f"{g} "][i % 3] for i, g in enumerate(group.tolist())], object)
    clean, messy = (
        TELClassifier(2, 2, max_steps=20).fit(x, y, groups=g) for g in (group.astype(str), typed)
    )
    assert messy.validation_loss_ == clean.validation_loss_


@pytest.mark.parametrize("groups", [None, 2, 7, 50])
def test_a_block_never_straddles_the_split(groups):
    rng = np.random.default_rng(0)
    x, y = np.tile(rng.random((100, 5)), (3, 1)), np.tile(np.arange(100) // 50, 3)[:, None]
    sample = sort_rows(x, y, np.ones(300), groups and np.arange(300) % 100 % groups)
    held = hold_out(sample, sample.y[:, 0], 5, 0.2, rng)
    assert sample.weight.tolist() == [3] * 100
    assert all(len(np.unique(held[sample.block == block], axis=0)) == 1 for block in sample.block)
    assert held.any(0).all()
    assert not held.all(0).any()
    if groups is None:
        assert held.sum(1).tolist() == [1] * 100
        assert (sample.y[:, 0] @ held).tolist() == [10] * 5


@pytest.mark.parametrize("num_trees", [1, 16])
def test_given_rows_stop_the_training_and_teach_nothing(num_trees):
    x = np.random.default_rng(0).normal(size=(400, 3))
    y, model = (
        50 + 10 * x[:, 0],
        TELRegressor(num_trees, 2, init="random", hardness=0, max_steps=100, patience=100),
    )
    agreeing = model.fit(x[:300], y[:300], X_val=x[300:], y_val=y[300:]).predict(x)
    assert model.best_step_ == 100
    assert model.validation_loss_[100] == pytest.approx(
        np.mean((agreeing - y)[300:] ** 2) / y[:300].var(), abs=2e-3
    )
    np.testing.assert_array_equal(
        model.fit(x[:300], y[:300], X_val=x[350:], y_val=y[350:] + 0.1).predict(x), agreeing
    )
    assert model.fit(x[:300], y[:300], X_val=x[300:], y_val=100 - y[300:]).best_step_ == 0


def test_pipelines_and_searches_pass_them_on():
    (x, y, group), (x_val, y_val, _) = visits(40, 0), visits(10, 1)
    x, x_val, scaler = x + 100, x_val + 100, StandardScaler().fit(x + 100)
    steps = [("scale", StandardScaler()), ("tel", TELClassifier(4, 2, max_steps=20))]
    alone = sklearn.clone(steps[1][1])
    with pytest.warns(UserWarning, match="transform_input"):
        Pipeline(steps).fit(x, y, tel__X_val=x_val, tel__y_val=y_val)
    with sklearn.config_context(enable_metadata_routing=True):
        search = GridSearchCV(Pipeline(steps), {"tel__depth": [2]}, cv=GroupKFold(2)).fit(
            x, y, groups=group
        )
        assert (
            search.best_estimator_[1].validation_loss_
            == alone.fit(scaler.transform(x), y, groups=group).validation_loss_
        )
        search = GridSearchCV(
            Pipeline(steps, transform_input=["X_val"]),
            {"tel__depth": [2]},
            cv=2,
            error_score="raise",
        )
        search.fit(x, y, X_val=x_val, y_val=y_val)
    alone.fit(scaler.transform(x), y, X_val=scaler.transform(x_val), y_val=y_val)
    assert search.best_estimator_[1].validation_loss_ == alone.validation_loss_


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X_val": np.ones((2, 5))}, "together"),
        ({"X_val": np.ones((2, 5)), "y_val": [True]}, "each of the 2 rows"),
        ({"X_val": np.ones((1, 4)), "y_val": [True]}, "4 features"),
        ({"X_val": np.ones((1, 5)), "y_val": ["maybe"]}, "'maybe'"),
        ({"groups": [1, 2]}, "groups must have shape"),
        ({"groups": np.ones(50)}, "two groups"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        TELClassifier().fit(*survey(50, 0), **arguments)


def test_too_many_classes_are_refused_before_the_table_is_read(monkeypatch):
    monkeypatch.delattr(base, "find_columns")
    with pytest.raises(ValueError, match="10,000 classes"):
        TELClassifier().fit(np.zeros((30_000, 2)), np.arange(30_000) % 10_000)


@pytest.mark.parametrize(
    ("options", "has_gpu", "expected"),
    [
        ({}, True, "cpu"),
        ({"depth": 11}, True, "cuda"),
        ({"depth": 11}, False, "cpu"),
        ({"device": "cuda"}, True, "cuda"),
    ],
)
def test_auto_takes_the_gpu_only_for_a_long_step(options, has_gpu, expected, monkeypatch):
    def stop(layer, objective, recipe, device, rng):
        raise InterruptedError(device.type)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    monkeypatch.setattr(base, "train", stop)
    with pytest.raises(InterruptedError, match=expected):
        TELClassifier(**options).fit(*visits(20, 0)[:2])


@pytest.mark.parametrize(
    ("verbose", "is_terminal", "quiet_seconds", "shows"),
    [
        ("auto", True, 0, True),
        ("auto", True, 1e6, False),
        ("auto", False, 0, False),
        (False, True, 0, False),
        (True, False, 1e6, True),
    ],
)
def test_a_long_fit_shows_progress_on_a_terminal(
    verbose, is_terminal, quiet_seconds, shows, monkeypatch
):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(training, "QUIET_SECONDS", quiet_seconds)
    TELClassifier(2, 1, max_steps=5, verbose=verbose).fit(*survey(50, 0))
    assert bool(stream.getvalue()) == shows
