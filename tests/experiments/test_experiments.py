"""The smoke budget end to end, and the protocol's promises. scikit-learn's own data stands in for ours."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_breast_cancer, load_diabetes, load_digits, load_wine
from sklearn.dummy import DummyRegressor

import paper_figures.__main__ as figures
from experiments import NAMES, TIMINGS, data, single_tree, speed, training_advice, training_time
from experiments.__main__ import main
from experiments.budgets import BUDGETS, SMOKE
from experiments.estimators import score, tel_estimator
from experiments.run import Run
from experiments.training import accuracy, auc, count_parameters, outputs, train_epochs
from tel_triton import LazyAdam, TreeEnsemble
from tel_triton.datasets import DataError, Examples
from tel_triton.sklearn import TELClassifier

CPU = torch.device("cpu")


def stand_in_table(name):
    x, y = {"heart_c": load_breast_cancer, "503_wind": load_diabetes}.get(name, load_wine)(
        return_X_y=True
    )
    return Examples(x.astype(np.float32), y.astype(np.float32 if name == "503_wind" else np.int64))


def stand_in_images(name):
    digits = load_digits()
    x = (15 * digits.images).astype(np.uint8).repeat(2, 1).repeat(2, 2)[:, None]
    return Examples(x[:1000], digits.target[:1000]), Examples(x[1000:], digits.target[1000:])


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    monkeypatch.setattr(data, "load_pmlb", stand_in_table)
    monkeypatch.setattr(data, "load_images", stand_in_images)


@pytest.fixture
def tuners():
    pytest.importorskip("optuna")
    pytest.importorskip("xgboost")


def smoke(name, out, *flags):
    try:
        main([name, "--budget", "smoke", "--device", "cpu", "--out", str(out), *flags])
    except SystemExit as error:
        if "Install the experiments' packages" in str(error):
            pytest.skip(str(error))
        raise
    return pd.read_csv(out / f"{name}.csv")


@pytest.mark.parametrize("name", NAMES)
def test_smoke_results_say_where_they_came_from_and_can_be_drawn(name, tmp_path, monkeypatch):
    monkeypatch.setitem(BUDGETS, "smoke", replace(SMOKE, seeds=1, rounds=1))
    results = smoke(name, tmp_path)
    assert results[["budget", "device", "torch", "sklearn", "commit"]].notna().all(axis=None)
    if name in figures.DRAWABLE:
        monkeypatch.setattr(
            Figure, "savefig", lambda _, file, **options: file.touch()
        )  # rendering is the slow part
        figures.main([name, "--results", str(tmp_path)])
        assert list(tmp_path.glob(f"*/{name}.*"))


def test_each_repeat_of_the_speed_command_has_a_process_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setitem(BUDGETS, "smoke", replace(SMOKE, speed_processes=2))
    monkeypatch.setitem(
        speed.REPEATED, "rivals", ("dense_eager",)
    )  # compiling the other takes long
    monkeypatch.setattr(speed.speed, "SMOKE", speed.speed.SMOKE._replace(depths=(2,), gammas=()))
    monkeypatch.delattr(speed.speed, "run")  # from this process only
    cells = smoke("speed", tmp_path).query("status == 'ok' and method == 'auto'")
    assert cells.groupby("process").step.nunique().to_dict() == {0: 3, 1: 2}


def test_activations_follow_the_formulas(tmp_path):
    curves = dict(list(smoke("activations", tmp_path).groupby("routing")))
    smooth, logistic = curves["smooth_step"], curves["logistic"]
    u = (smooth.logit + 0.5).clip(0, 1)
    np.testing.assert_allclose(smooth.left, u**2 * (3 - 2 * u), atol=1e-6)
    np.testing.assert_allclose(smooth.slope, 6 * u * (1 - u), atol=1e-6)
    np.testing.assert_allclose(logistic.left, 1 / (1 + np.exp(-6 * logistic.logit)), atol=1e-6)


def test_reached_leaves_fall_with_gamma_and_with_training(tmp_path):
    leaves = smoke("reached_leaves", tmp_path).pivot_table("reached_leaves", "gamma", "epoch")
    assert leaves.iloc[:, -1].is_monotonic_increasing
    assert leaves.loc[0.1].iloc[-1] < leaves.loc[0.1].iloc[0] / 2


@pytest.mark.usefixtures("tuners")
@pytest.mark.parametrize("model", ["tel", "xgboost", "logistic_regression", "cart"])
def test_models_learn_and_test_rows_change_only_the_test_score(model, tmp_path, monkeypatch):
    from experiments.tabular import tune_and_test

    budget = replace(SMOKE, max_epochs=50)
    honest = tune_and_test(Run("a", budget, CPU, tmp_path), model, "heart_c", 0)
    rows, test = data.table("heart_c", 0, budget.max_rows)
    monkeypatch.setattr(data, "table", lambda *_: (rows, Examples(-100 * test.x, test.y)))
    spoiled = tune_and_test(Run("b", budget, CPU, tmp_path), model, "heart_c", 0)
    assert honest["test_auc"] > 0.85
    assert {key for key in honest if honest[key] != spoiled[key] and "seconds" not in key} == {
        "test_auc"
    }


@pytest.mark.usefixtures("tuners")
def test_cnn_tuning_ignores_test_images(tmp_path, monkeypatch):
    monkeypatch.setitem(BUDGETS, "smoke", replace(SMOKE, seeds=1))
    monkeypatch.setattr("experiments.cnn_head.HEADS", ("dense", "tel_small"))
    honest = smoke("cnn_head", tmp_path / "honest")
    rows, test = stand_in_images("mnist")
    monkeypatch.setattr(data, "load_images", lambda _: (rows, Examples(255 - test.x, test.y)))
    spoiled = smoke("cnn_head", tmp_path / "spoiled")
    changed = {column for column in honest if not honest[column].equals(spoiled[column])}
    assert honest.max_parameters[1] == honest.parameters[0] // 8
    assert {"loss"} <= changed <= {"loss", "accuracy", "cpu_seconds", "tuning_cpu_seconds"}


@pytest.mark.usefixtures("tuners")
def test_a_large_head_has_its_layers_and_its_temperature_ignores_test_images(tmp_path, monkeypatch):
    monkeypatch.setitem(BUDGETS, "smoke", replace(SMOKE, seeds=1))
    monkeypatch.setattr("experiments.cnn_calibration.HEADS", ("dense_large",))
    honest = smoke("cnn_calibration", tmp_path / "honest")
    rows, test = stand_in_images("mnist")
    monkeypatch.setattr(data, "load_images", lambda _: (rows, Examples(255 - test.x, test.y)))
    spoiled = smoke("cnn_calibration", tmp_path / "spoiled")
    assert honest.loss[0] != spoiled.loss[0]
    assert honest.temperature[0] == spoiled.temperature[0]
    assert honest.parameters[0] // honest.width[0] ** 2 == honest.layers[0] - 1


@pytest.mark.usefixtures("tuners")
@pytest.mark.parametrize(
    "head", [{"depth": 3, "gamma": 1.0}, {"hidden_dropout": 0.1}], ids=["tel", "dense"]
)
def test_a_small_head_is_the_largest_within_its_limit(head):
    from experiments.cnn_head import build, size_within_limit

    rows, _ = data.images("mnist")
    settings = head | {"dropout": 0.1, "max_parameters": 5000}
    ((name, size),) = size_within_limit(settings, rows, (8, 16)).items()
    fits, larger = (
        count_parameters(build(settings | {name: n}, rows, (8, 16))) for n in (size, size + 1)
    )
    assert fits <= 5000 < larger


@pytest.mark.usefixtures("tuners")
def test_an_interrupted_search_repeats_no_trial_and_ends_the_same(tmp_path):
    from optuna.distributions import FloatDistribution

    from experiments.tuning import tune

    def search(name, tried, stop_at=None):
        def validate(settings):
            if len(tried) == stop_at:
                raise KeyboardInterrupt
            tried.append(settings["a"])
            return {"score": -abs(settings["a"] - 0.3), "loss": 0}

        run = Run("routing_auc", replace(SMOKE, rounds=8), CPU, tmp_path / name)
        return tune(run, {"a": FloatDistribution(0, 1), "b": 5}, validate, seed=0, dataset="any")[
            "settings"
        ]

    unbroken, broken = [], []
    best = search("unbroken", unbroken)
    with pytest.raises(KeyboardInterrupt):
        search(
            "broken", broken, stop_at=6
        )  # past the random rounds, so proposals depend on old scores
    assert (
        search("broken", broken) == best == {"a": min(unbroken, key=lambda a: abs(a - 0.3)), "b": 5}
    )
    assert broken == unbroken
    assert len(set(unbroken)) == 8


@pytest.mark.usefixtures("tuners")
def test_of_equal_scores_the_lowest_loss_wins(tmp_path):
    from experiments.tuning import tune

    scores = iter([{"score": 1, "loss": 2}, {"score": 1, "loss": 1}, {"score": 0, "loss": 0}])
    run = Run("a", replace(SMOKE, rounds=3), CPU, tmp_path)
    assert tune(run, {}, lambda _: next(scores), seed=0, dataset="any")["round"] == 1


def test_a_fresh_run_gives_the_same_numbers(tmp_path):
    first, resumed, fresh = (
        smoke("fractional_tree", tmp_path, *flags) for flags in ((), (), ("--fresh",))
    )
    assert first.equals(resumed)
    assert not first.cpu_seconds.equals(fresh.cpu_seconds)
    np.testing.assert_allclose(first.probability, fresh.probability, rtol=1e-3)


@pytest.mark.parametrize(
    ("failure", "message"),
    [(KeyboardInterrupt(), "resume"), (DataError("Save that file"), "Save that file")],
)
def test_a_stopped_run_says_why_and_keeps_the_old_results(failure, message, tmp_path, monkeypatch):
    def fail(*_):
        raise failure

    (tmp_path / "reached_leaves.csv").write_text("old")
    monkeypatch.setattr(data, "table", fail)
    with pytest.raises(SystemExit, match=message):
        smoke("reached_leaves", tmp_path)
    assert (tmp_path / "reached_leaves.csv").read_text() == "old"


def test_an_unknown_experiment_is_told_the_known_ones(tmp_path, capsys):
    with pytest.raises(SystemExit):
        smoke("cnn", tmp_path)
    assert "cnn_head" in capsys.readouterr().err


@pytest.mark.parametrize(("wanted", "folds"), [(1, 1), (20, 1), (21, 2), (10**6, 5), (None, 5)])
def test_folds_are_stratified_and_hold_out_enough_rows(wanted, folds):
    pairs = data.folds(Examples(np.arange(100)[:, None], np.arange(100) // 90), wanted)
    assert len(pairs) == folds
    for fit, held in pairs:
        assert sorted([*fit.x.flat, *held.x.flat]) == list(range(100))
        assert held.y.sum() == 2


def test_auc_averages_classes_equally():
    y = np.array([0, 0, 1, 2])
    scores = np.array([[0.9, 0.1, 0.4], [0.8, 0.1, 0.3], [0.1, 0.9, 0.2], [0.1, 0.1, 0.1]])
    assert auc(y, scores) == pytest.approx((1 + 1 + 0) / 3)
    assert accuracy(y, scores) == 3 / 4


def test_a_regressor_is_scored_in_its_targets_unit():
    examples = Examples(np.zeros((2, 1)), np.array([1.0, 7]))
    assert score(DummyRegressor().fit(*examples), examples) == {"rmse": 3}


def test_a_single_tree_is_neither_fitted_nor_pruned_on_test_rows(monkeypatch):
    def measure():
        return pd.DataFrame(single_tree.trial(CPU, "heart_c", seed=0, max_steps=20))

    honest, (training, test) = measure(), data.table("heart_c", 0)
    monkeypatch.setattr(data, "table", lambda *_: (training, Examples(test.x, 1 - test.y)))
    spoiled = measure()
    np.testing.assert_allclose(honest.auc, 1 - spoiled.auc, atol=1e-3)
    assert honest.leaves.equals(spoiled.leaves)


def test_every_setting_of_the_advice_trains_another_model():
    def hard_gap(setting):
        torch.manual_seed(0)
        return training_advice.trial(CPU, setting, "vehicle", seed=0, steps=4)["hard_gap"]

    settings = set(training_advice.SETTINGS) - {
        "gamma 0.01"
    }  # which `param_groups` makes the same as gamma 1
    assert len(set(map(hard_gap, settings))) == len(settings)


@pytest.fixture
def routings(monkeypatch):
    """The routing of every layer that is called."""
    seen, forward = set(), TreeEnsemble.forward
    monkeypatch.setattr(
        TreeEnsemble, "forward", lambda layer, x: seen.add(layer.routing) or forward(layer, x)
    )
    return seen


def test_the_routing_that_is_timed_is_the_one_named(routings):
    recipe = {"epochs": 1, "batch_size": 256, "learning_rate": 0.1}
    training_time.trial(
        CPU, "vehicle", seed=0, trees=1, depth=2, gamma=1.0, method="logistic", **recipe
    )
    assert routings == {"logistic"}


def test_the_compiled_baseline_and_the_sparse_step_train_the_layers_model(monkeypatch):
    compiled = []
    monkeypatch.setattr(
        torch, "compile", lambda dense, **_: lambda *tensors: compiled.append(1) or dense(*tensors)
    )
    training, test = data.standardised("vehicle", 0)

    def trained(method, adam):
        model = training_time.build(method, training, 0, trees=2, depth=3, gamma=1.0)
        train_epochs(model, training, epochs=5, batch_size=64, learning_rate=0.003, adam=adam)
        return outputs(model, test.x)

    expected = trained("smooth_step", torch.optim.Adam)
    torch.testing.assert_close(
        trained("dense_compiled", torch.optim.Adam), expected, atol=1e-5, rtol=1e-3
    )
    assert len(compiled) == 10
    torch.testing.assert_close(trained("sparse_grad", LazyAdam), expected, atol=1e-5, rtol=1e-3)
    with pytest.raises(RuntimeError, match="sparse"):
        trained("sparse_grad", torch.optim.Adam)


def test_timings_run_alone_whatever_the_jobs(tmp_path, monkeypatch):
    jobs = {}
    monkeypatch.setattr(Run, "save", lambda run, _: jobs.update({run.name: run.jobs}))
    main(["training_time", "activations", "--jobs", "3", "--out", str(tmp_path)])
    assert jobs == {"training_time": 1, "activations": 3}
    assert set(TIMINGS) <= set(NAMES)


@pytest.mark.usefixtures("tuners")
def test_matched_trees_are_alike_in_size_and_all_grown(tmp_path, monkeypatch):
    from experiments.matched_trees import matching_depth

    assert matching_depth(2, features=13, classes=2) == 4  # 50 parameters, against 22, 46 or 94
    monkeypatch.setitem(BUDGETS, "smoke", replace(SMOKE, rounds=1, compactness_trees=(1, 99)))
    results = smoke("matched_trees", tmp_path).pivot(
        index=["seed", "trees"], columns="model", values="depth"
    )
    assert list(results.index) == [(0, 1), (0, 99), (1, 1), (1, 99)]
    assert list(results.xgboost) == [matching_depth(depth, 30, 2) for depth in results.tel]


@pytest.mark.usefixtures("tuners")
def test_the_penalty_on_splits_leaves_fewer_parameters_to_count():
    from experiments.learners import Fold, fit_tel

    fold = Fold(data.standardised("heart_c", 0)[0], None, 0, CPU)
    fit = partial(
        fit_tel, fold, trees=1, depth=2, routing="smooth_step", gamma=1.0, epochs=2, batch_size=64
    )
    assert fit(learning_rate=0.05, split_l1=0.0).parameters == 3 * (30 + 1) + 4 * 2
    assert fit(learning_rate=0.05, split_l1=5.0).parameters == 3 * (1 + 1) + 4 * 2


@pytest.mark.usefixtures("tuners")
def test_the_temperature_undoes_over_confidence():
    from experiments.cnn_calibration import best_temperature, calibration_error

    y, logits = (
        np.array([0, 0, 0, 1]),
        torch.tensor([[9.0, 1]] * 4).log(),
    )  # 90% sure, and 75% right
    assert calibration_error(logits, y) == pytest.approx(0.15)
    assert best_temperature(logits, y) == pytest.approx(2, rel=1e-3)
    mixed = torch.cat(
        [logits, torch.tensor([[6.0, 4]] * 4).log()]
    )  # too little confidence does not cancel too much
    assert calibration_error(mixed, np.tile(y, 2)) == pytest.approx(0.15)


@pytest.mark.usefixtures("tuners")
def test_the_routing_that_is_tuned_is_the_one_named(routings, tmp_path):
    from experiments.tabular import tune_and_test

    tune_and_test(
        Run("a", SMOKE, CPU, tmp_path), "tel", "vehicle", 0, routing="logistic", trees=1, depth=2
    )
    assert routings == {"logistic"}


def test_only_the_standard_budget_replaces_the_committed_results(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("experiments.__main__.RESULTS", tmp_path / "committed")
    for budget in BUDGETS:
        main(["activations", "--budget", budget])
    written = {file.parent.name: pd.read_csv(file).budget[0] for file in tmp_path.rglob("*.csv")}
    assert written == {"committed": "standard", "smoke": "smoke", "paper": "paper"}


def test_an_epoch_takes_every_row_once_and_outputs_keep_their_order():
    model, seen = torch.nn.Linear(1, 2), []
    hook = model.register_forward_pre_hook(
        lambda module, inputs: seen.append((module.training, inputs[0][:, 0]))
    )
    examples = Examples(np.arange(1100, dtype=np.float32)[:, None], np.arange(1100) % 2)
    train_epochs(
        model, examples, epochs=2, batch_size=500, learning_rate=0.1, after_epoch=model.eval
    )
    hook.remove()
    assert [is_training for is_training, _ in seen] == [True] * 6
    first, second = torch.cat([rows for _, rows in seen]).chunk(2)
    assert sorted(first.tolist()) == sorted(second.tolist()) == list(range(1100)) != first.tolist()
    assert not torch.equal(first, second)
    torch.testing.assert_close(outputs(model, examples.x), model(torch.from_numpy(examples.x)))


@pytest.mark.parametrize(("anneal", "distance"), [(False, 4), (True, 2.5)])
def test_the_learning_rate_falls_along_a_cosine_only_if_asked(anneal, distance):
    # Under a steady gradient, each of Adam's steps is as long as the rate: 1, 0.854, 0.5 and 0.146 on the cosine.
    model = torch.nn.Linear(1, 2)
    start = model.bias[0].item()
    examples = Examples(np.zeros((4, 1), np.float32), np.zeros(4, np.int64))
    train_epochs(model, examples, epochs=2, batch_size=2, learning_rate=1e-3, anneal=anneal)
    assert model.bias[0].item() - start == pytest.approx(1e-3 * distance, rel=1e-2)


@pytest.mark.usefixtures("tuners")
@pytest.mark.parametrize(
    ("mechanism", "chances"),
    [("random", [0.3] * 4), ("value", [0.1, 0.6] * 2), ("outcome", [0.2, 0.2, 0.4, 0.4])],
)
def test_gaps_follow_their_mechanism(mechanism, chances):
    from experiments.missing_values import with_gaps

    kinds = Examples(np.array([[0.0], [1], [0], [1]]).repeat(5000, 1), np.array([0, 0, 1, 1]))
    assert np.isnan(with_gaps(kinds, 0.5, mechanism, seed=0).x).mean(1) == pytest.approx(
        chances, abs=0.02
    )


def test_an_estimator_gets_the_runs_device_and_keeps_its_own_steps_unless_the_budget_cuts_them():
    full, cut = (
        tel_estimator(stand_in_table("heart_c"), CPU, steps, depth=2) for steps in (None, 5)
    )
    assert full.get_params() == TELClassifier(device=CPU, depth=2).get_params()
    assert cut.max_steps == 5


def test_the_penalty_shrinks_split_weights_alone():
    layer = TreeEnsemble(
        3, 2, num_trees=2, depth=2, routing="hard"
    )  # so the loss leaves the splits alone
    weight, bias = layer.split_weight.norm().item(), layer.split_bias.detach().clone()
    rows = Examples(np.ones((9, 3), np.float32), np.arange(9) % 2)
    train_epochs(layer, rows, epochs=20, batch_size=4, learning_rate=0.02, split_l2=1.0)
    assert layer.split_weight.norm() < weight / 2
    assert torch.equal(layer.split_bias, bias)


@pytest.mark.usefixtures("tuners")
@pytest.mark.parametrize(
    ("model", "settings", "parameters"),
    [
        ("xgboost", {"trees": 3, "depth": 1}, 3 * (2 + 2)),
        ("cart", {"depth": 1, "min_samples_leaf": 1}, 2 + 2),
        ("logistic_regression", {"l2": 1.0}, 30 + 1),
    ],
)
def test_parameters_of_the_baselines_are_counted(model, settings, parameters):
    from experiments.learners import LEARNERS, Fold

    x, y = stand_in_table("heart_c")
    assert (
        LEARNERS[model](Fold(Examples(x / x.std(0), y), None, 0, CPU), **settings).parameters
        == parameters
    )
