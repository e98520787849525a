"""That the timings measure what they name."""

import pytest
import torch

from experiments import data
from experiments.budgets import STANDARD
from experiments.builtin.timing import speed, training_time
from experiments.training import outputs, train_epochs
from tel_triton import LazyAdam
from tel_triton.bench import speed as speed_command


def test_each_repeat_of_the_speed_command_has_a_process_of_its_own(smoke, tmp_path, monkeypatch):
    # The other baseline takes long to compile.
    monkeypatch.setitem(speed.REPEATED, "rivals", ("dense_eager",))
    one_point = speed_command.SMOKE._replace(depths=(2,), gammas=())
    monkeypatch.setattr(speed_command, "SMOKE", one_point)
    # Without this function, the command can run only in a process that imports it afresh.
    monkeypatch.delattr(speed_command, "run")

    results = smoke("speed", tmp_path, speed_processes=2)
    # On a busy machine, a call may be too slow to be timed in eights.
    timed = results.query("status == 'ok' and method == 'auto' and step != 'eight_calls'")
    assert timed.groupby("process").step.nunique().to_dict() == {0: 3, 1: 2}


def test_the_routing_that_is_timed_is_the_one_named(called_routings):
    shape = {"trees": 1, "depth": 2, "gamma": 1.0}
    recipe = {"epochs": 1, "batch_size": 256, "learning_rate": 0.1}
    training_time.trial(torch.device("cpu"), "vehicle", 0, method="logistic", **shape, **recipe)
    assert called_routings == {"logistic"}


def test_a_timed_run_has_its_target_and_its_leaves():
    def run(**arm):
        shape = {"trees": 4, "depth": 6, "gamma": 1.0}
        # Steering lags while new splits grow fast, so the run has a few hundred steps.
        recipe = {"epochs": 50, "batch_size": 64, "learning_rate": 0.003}
        cpu = torch.device("cpu")
        row = training_time.trial(cpu, "heart_c", 0, method="smooth_step", **shape, **recipe, **arm)
        return row["reached_leaves"]

    assert run(target_leaves=2) == pytest.approx(2, rel=0.2)
    assert run(target_leaves=16) == pytest.approx(16, rel=0.2)
    assert run(is_hierarchical=True) != run()


@pytest.mark.parametrize("depth", STANDARD.timing_depths + STANDARD.timing_extra_depths)
def test_logistic_routing_tries_whatever_a_target_does(depth):
    arms = training_time.arms(depth, STANDARD)
    with_target = {(arm.learning_rate, arm.is_hierarchical) for arm in arms if arm.target_leaves}
    logistic = {
        (arm.learning_rate, arm.is_hierarchical) for arm in arms if arm.method == "logistic"
    }
    assert with_target == logistic != set()


def trained_outputs(method, adam):
    """A method's outputs for the test rows, after ten steps."""
    training, test = data.standardised("vehicle", seed=0)
    model = training_time.build(method, training, seed=0, trees=2, depth=3, gamma=1.0)
    train_epochs(model, training, epochs=5, batch_size=64, learning_rate=0.003, adam=adam)
    return outputs(model, test.x)


def test_the_compiled_baseline_trains_the_layers_model(monkeypatch):
    compiled_calls = 0

    def count_calls(function, **options):
        def counted(*tensors):
            nonlocal compiled_calls
            compiled_calls += 1
            return function(*tensors)

        return counted

    monkeypatch.setattr(torch, "compile", count_calls)
    expected = trained_outputs("smooth_step", torch.optim.Adam)
    actual = trained_outputs("dense_compiled", torch.optim.Adam)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-3)
    assert compiled_calls == 10


def test_row_sparse_gradients_train_the_layers_model():
    expected = trained_outputs("smooth_step", torch.optim.Adam)
    actual = trained_outputs("sparse_grad", LazyAdam)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-3)

    # Adam's refusal shows that the gradients really are row-sparse.
    with pytest.raises(RuntimeError, match="sparse"):
        trained_outputs("sparse_grad", torch.optim.Adam)
