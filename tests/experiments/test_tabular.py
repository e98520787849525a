"""The protocol for tables."""

import pytest

pytest.importorskip("optuna")
pytest.importorskip("xgboost")

from experiments import data
from experiments.tabular import tune_and_test
from tel_triton.datasets import Examples


@pytest.mark.parametrize("model", ["tel", "xgboost", "logistic_regression", "cart"])
def test_models_learn_and_test_rows_change_only_the_test_score(model, new_run, monkeypatch):
    run = new_run("honest", max_epochs=50)
    honest = tune_and_test(run, model, "heart_c", seed=0)

    training, test = data.table("heart_c", 0, run.budget.max_rows)
    spoiled_test = Examples(-100 * test.x, test.y)
    monkeypatch.setattr(data, "table", lambda *_: (training, spoiled_test))
    spoiled = tune_and_test(new_run("spoiled", max_epochs=50), model, "heart_c", seed=0)

    assert honest["test_auc"] > 0.85
    changed = {column for column in honest if honest[column] != spoiled[column]}
    assert changed - {"cpu_seconds", "tuning_cpu_seconds"} == {"test_auc"}


def test_the_routing_that_is_tuned_is_the_one_named(called_routings, new_run):
    tune_and_test(new_run(), "tel", "vehicle", seed=0, routing="logistic", trees=1, depth=2)
    assert called_routings == {"logistic"}
