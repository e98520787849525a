"""The rows that a measurement gives, and the speed-ups that are worked out from them."""

from itertools import count, product
from types import SimpleNamespace
from unittest.mock import Mock

import pandas as pd
import pytest
import torch
from cases import DEVICE

from tel_triton.bench import baseline, measure, timing
from tel_triton.bench.methods import EIGHT_CALLS, STEPS, Method


def statuses(case, names, most_seconds=60):
    rows = measure.measure(case, names, ["forward"], seconds_each=0, most_seconds=most_seconds)
    return {row["method"]: row["status"] for row in rows}


def test_what_cannot_be_timed_is_marked(make_case):
    case = make_case()
    names = ["reference", "dense_eager"]
    assert statuses(case, names) == {"reference": "ok", "dense_eager": "ok"}
    assert statuses(case, names, most_seconds=0) == {"reference": "ok", "dense_eager": "too slow"}

    huge = make_case(rows=10**6, features=1, outputs=1, trees=10, depth=14)
    assert statuses(huge, ["dense_eager"]) == {"dense_eager": "too large"}


@pytest.mark.parametrize(
    "first_failing_call", [1, 2, 5], ids=["at once", "at its peak memory", "among its times"]
)
def test_a_cell_that_raises_loses_only_itself(make_case, monkeypatch, first_failing_call):
    dense = baseline.dense
    forward_calls = count(1)

    def fails_in_the_forward_step(*tensors, gamma):
        if not torch.is_grad_enabled() and next(forward_calls) >= first_failing_call:
            raise KeyError("no such tile")
        return dense(*tensors, gamma)

    monkeypatch.setattr(baseline, "dense", fails_in_the_forward_step)
    rows = measure.measure(make_case(), ["reference", "dense_eager"], STEPS, seconds_each=0)
    frame = pd.DataFrame(rows)

    assert len(frame) == 6 * len(timing.modes(torch.device(DEVICE)))
    is_lost = (frame.method == "dense_eager") & (frame.step == "forward")
    assert set(frame.status[is_lost]) == {"failed"}
    assert set(frame.reason[is_lost]) == {"KeyError: 'no such tile'"}
    assert (frame.median_ms > 0).equals(~is_lost)


def test_a_graphs_row_has_the_graphs_time_and_memory(make_case, monkeypatch):
    replays = []
    graph = SimpleNamespace(replay=lambda: replays.append("replayed"))

    def as_cuda_graph(call):
        return timing.Replay(graph, pool_bytes=123_000_000, call=call)

    monkeypatch.setattr(timing, "modes", lambda device: ("eager", "graph"))
    monkeypatch.setattr(timing, "as_cuda_graph", as_cuda_graph)
    eager, replayed = measure.measure(make_case(), ["reference"], ["forward"], seconds_each=0)

    assert eager["mode"] == "eager"
    assert eager["peak_mb"] < 1
    assert replayed["mode"] == "graph"
    assert replayed["peak_mb"] == 123
    assert replays


def test_each_row_has_its_own_cells_figures(make_case, monkeypatch):
    """A call returns a number that stands for its ms and its MB. A graph's is a tenth of that."""
    names = ["reference", "dense_eager", "sparse_grad"]
    case = make_case()._replace(backend="reference")
    warmed_up = set()

    def cost(name, step):
        return 10 * (1 + names.index(name)) + STEPS.index(step)

    def call_for(method, step):
        def call():
            warmed_up.add(call)
            return cost(method.name, step)

        return call

    def as_cuda_graph(call):
        def replay():
            return call() / 10

        replay.pool_bytes = 1e6 * replay()
        return replay

    def peak_bytes(call, device):
        assert device == case.x.device
        # Otherwise the optimiser's state would count as the step's memory.
        assert call in warmed_up
        return 1e6 * call()

    def quartiles(calls, device, seconds_each):
        assert device == case.x.device
        assert seconds_each == 0.25
        medians = {name: call() / 1000 for name, call in calls.items()}
        return {name: [median / 2, median, 2 * median] for name, median in medians.items()}

    monkeypatch.setattr(Method, "call", call_for)
    monkeypatch.setattr(timing, "modes", lambda device: ("eager", "graph"))
    monkeypatch.setattr(timing, "as_cuda_graph", as_cuda_graph)
    monkeypatch.setattr(timing, "peak_bytes", peak_bytes)
    monkeypatch.setattr(timing, "quartiles", quartiles)
    rows = list(measure.measure(case, names, STEPS, seconds_each=0.25, most_seconds=600))

    cells = list(product(["reference", "dense_eager"], STEPS, ["eager", "graph"]))
    cells.append(("sparse_grad", "training_step", "eager"))
    assert sorted((row["method"], row["step"], row["mode"]) for row in rows) == sorted(cells)
    for row in rows:
        expected = cost(row["method"], row["step"])
        if row["mode"] == "graph":
            expected /= 10
        figures = [row["q1_ms"], row["median_ms"], row["q3_ms"], row["peak_mb"]]
        assert figures == pytest.approx([expected / 2, expected, 2 * expected, expected])


def test_eight_calls_give_eight_sets_of_gradients_by_one_backward(make_case, monkeypatch):
    method = Method(make_case(), "reference")
    expected = method.forward_backward()
    grad = Mock(wraps=torch.autograd.grad)
    monkeypatch.setattr(torch.autograd, "grad", grad)
    torch.testing.assert_close(method.call(EIGHT_CALLS)(), expected * 8)
    assert grad.call_count == 1


def test_eight_calls_are_eager_and_timed_per_call_and_leave_out_a_slow_method(
    make_case, monkeypatch
):
    seconds = {"reference": 0.004, "logistic": 0.004, "mlp": 0.008, "dense_eager": 0.016}

    def quartiles(calls, device, seconds_each):
        return {name: [seconds[name]] * 3 for name in calls}

    monkeypatch.setattr(timing, "modes", lambda device: ("eager", "graph"))
    monkeypatch.setattr(timing, "as_cuda_graph", lambda call: timing.Replay(None, 0, call))
    monkeypatch.setattr(timing, "quartiles", quartiles)
    case = make_case()._replace(backend="reference")
    rows = measure.measure(case, list(seconds), ["forward_backward", EIGHT_CALLS], 0, 600)
    frame = pd.DataFrame(rows)
    cells = frame[frame.step == EIGHT_CALLS][["method", "mode", "median_ms"]]
    assert cells.to_numpy().tolist() == [["reference", "eager", 0.5], ["mlp", "eager", 1]]


def test_the_speed_up_is_over_the_faster_baseline_in_the_same_mode():
    times = {
        "eager": {"auto": 4, "dense_compiled": 40, "dense_eager": 20, "logistic": 1, "mlp": 2},
        "graph": {"auto": 1, "dense_compiled": 10, "dense_eager": 30, "logistic": 1, "mlp": 3},
    }
    rows = []
    for mode, by_method in times.items():
        cell = {"depth": 2, "step": "forward", "mode": mode}
        rows += [cell | {"method": method, "median_ms": ms} for method, ms in by_method.items()]
    layer = measure.with_speed_up(pd.DataFrame(rows), ["depth"]).query("method == 'auto'")
    assert layer.speed_up.tolist() == [5, 10]
    assert layer.mlp_speed_up.tolist() == [0.5, 3]


def test_the_speed_up_is_over_the_baseline_of_the_same_case_and_step():
    baseline_times = {
        (2, "forward"): 6,
        (2, "forward_backward"): 20,
        (8, "forward"): 50,
        (8, "forward_backward"): 90,
    }
    rows = []
    for (depth, step), ms in baseline_times.items():
        cell = {"depth": depth, "step": step, "mode": "graph"}
        rows.append(cell | {"method": "auto", "q1_ms": 1, "median_ms": 2, "q3_ms": 4})
        rows.append(cell | {"method": "dense_compiled", "q1_ms": 1, "median_ms": ms, "q3_ms": 100})
        rows.append(cell | {"method": "dense_eager", "status": "failed"})
    # This case has no baseline.
    rows.append({"depth": 16, "step": "forward", "mode": "graph", "method": "auto", "median_ms": 2})

    layer = measure.with_speed_up(pd.DataFrame(rows), ["depth"]).query("method == 'auto'")
    assert layer.baseline_ms.tolist()[:4] == [6, 20, 50, 90]
    assert layer.speed_up.tolist()[:4] == [3, 10, 25, 45]
    assert pd.isna(layer.speed_up.iloc[4])


def test_graphs_are_the_main_mode_wherever_there_are_any():
    assert measure.main_mode(pd.DataFrame({"mode": ["eager", "graph"]})) == "graph"
    assert measure.main_mode(pd.DataFrame({"mode": ["eager"]})) == "eager"


@pytest.mark.parametrize("status", ["failed", "inaccurate"])
def test_only_the_layers_failures_are_faults(status):
    assert measure.is_fault({"method": "auto", "status": status})
    assert not measure.is_fault({"method": "dense_compiled", "status": status})
    assert not measure.is_fault({"method": "auto", "status": "too large"})
