"""The checks and timings that every benchmark shares."""

import time
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from cases import DEVICE, make

from tel_triton.bench import baseline, measure, timing

SHAPE = (8, 3, 2, 3, 4)


def case_of(shape=SHAPE, dtype=torch.float32, gamma=1.0):
    return measure.Case([tensor.to(DEVICE) for tensor in make(*shape, dtype=dtype)], gamma)


def statuses(case, names=("reference", "dense_eager"), most_seconds=60):
    rows = measure.measure(case, names, ["forward"], 0, most_seconds)
    return {row["method"]: row["status"] for row in rows}


def spoil_gradient(monkeypatch, argument, factor):
    """The baseline keeps its output, and one of its gradients is multiplied."""
    right = baseline.dense

    def wrong(*tensors, gamma):
        tensors = list(tensors)
        tensors[argument] = tensors[argument].clone()
        if tensors[argument].requires_grad:
            tensors[argument].register_hook(lambda gradient: gradient * factor)
        return right(*tensors, gamma)

    monkeypatch.setattr(baseline, "dense", wrong)


@pytest.mark.parametrize("argument", range(4))
@pytest.mark.parametrize(
    ("name", "factor"),
    [("float32", 1.001), ("tf32", 1.02), ("bfloat16", 1.06), ("float16", 1.02), ("bfloat16", torch.nan)],
)
def test_a_wrong_gradient_is_never_timed(monkeypatch, name, factor, argument):
    with measure.precision(name) as dtype:
        assert measure.check(case_of(dtype=dtype), "dense_eager")["status"] == "ok"
        spoil_gradient(monkeypatch, argument, factor)
        (row,) = measure.measure(case_of(dtype=dtype), ["dense_eager"], ["forward"], 0)
    assert row["status"] == "inaccurate"
    assert "median_ms" not in row


def test_the_check_samples_rows_from_the_whole_batch(monkeypatch):
    monkeypatch.setitem(measure.REFERENCE_LEAVES, DEVICE, 10 * 3 * 2**4)
    case, right = case_of((100, 3, 2, 3, 4)), baseline.dense
    assert measure.check(case, "dense_eager")["status"] == "ok"
    offset = (torch.arange(100, device=DEVICE) >= 80)[:, None]
    monkeypatch.setattr(baseline, "dense", lambda *tensors, gamma: right(*tensors, gamma) + offset)
    assert measure.check(case, "dense_eager")["status"] == "inaccurate"


def test_the_check_allows_for_rounding_that_gamma_magnifies():
    x, split_weight, leaf_weight, split_bias = case_of((64, 3, 2, 1, 1)).tensors
    x = 1 + 1e-5 * x  # every logit is a small difference of large numbers
    row = measure.check(
        measure.Case([x, split_weight, leaf_weight, split_bias * 0 - split_weight.sum()], 1e-4), "reference"
    )
    assert row["error"] > 1e-4
    assert row["status"] == "ok"


def test_tf32_lasts_only_as_long_as_its_block():
    with measure.precision("tf32") as dtype:
        assert (dtype, torch.get_float32_matmul_precision()) == (torch.float32, "high")
    assert torch.get_float32_matmul_precision() == "highest"


def test_what_cannot_be_timed_is_marked():
    assert statuses(case_of()) == {"reference": "ok", "dense_eager": "ok"}
    assert statuses(case_of(), most_seconds=0) == {"reference": "ok", "dense_eager": "too slow"}
    assert statuses(case_of((10**6, 1, 1, 10, 14)), ["dense_eager"]) == {"dense_eager": "too large"}


@pytest.mark.parametrize("calls_before", [0, 2, 5], ids=["at once", "at its peak memory", "among its times"])
def test_a_cell_that_raises_loses_only_itself(monkeypatch, calls_before):
    right, calls = baseline.dense, []

    def fails_without_gradients(*tensors, gamma):
        if not torch.is_grad_enabled() and len(calls.append(1) or calls) >= calls_before:
            raise KeyError("no such tile")
        return right(*tensors, gamma)

    monkeypatch.setattr(baseline, "dense", fails_without_gradients)
    frame = pd.DataFrame(measure.measure(case_of(), ["reference", "dense_eager"], measure.STEPS, 0))
    is_lost = (frame.method == "dense_eager") & (frame.step == "forward")
    assert len(frame) == 6 * len(timing.modes(torch.device(DEVICE)))
    assert set(zip(frame.status[is_lost], frame.reason[is_lost], strict=True)) == {
        ("failed", "KeyError: 'no such tile'")
    }
    assert (frame.median_ms > 0).equals(~is_lost)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_training_step_runs_adam_and_keeps_the_routing(monkeypatch, dtype):
    case, updates, update = case_of(dtype=dtype), [], torch.optim.Adam.step

    def spy(optimizer):
        updates.append([(weight, weight.grad is not None) for weight in optimizer.param_groups[0]["params"]])
        update(optimizer)

    call = measure.Method(case, "reference").call("training_step")
    monkeypatch.setattr(torch.optim.Adam, "step", spy)
    call(), call()
    assert len(updates) == 2
    for (weight, had_gradient), original in zip(updates[-1], case.tensors[1:], strict=True):
        assert had_gradient
        assert weight.grad is None
        assert torch.equal(weight, original)


def test_a_graph_row_has_the_graphs_time_and_memory(monkeypatch):
    graph = SimpleNamespace(replay=lambda: replays.append(1))
    replays = []
    monkeypatch.setattr(timing, "modes", lambda device: ("eager", "graph"))
    monkeypatch.setattr(timing, "as_cuda_graph", lambda call: timing.Replay(graph, 123_000_000, call))
    eager, replayed = measure.measure(case_of(), ["reference"], ["forward"], 0)
    assert (eager["mode"], replayed["mode"], replayed["peak_mb"]) == ("eager", "graph", 123)
    assert eager["peak_mb"] < 1
    assert replays


@pytest.mark.gpu
def test_a_graph_holds_the_memory_of_its_call():
    assert 4e8 <= timing.as_cuda_graph(lambda: torch.ones(10**8, device="cuda").sum()).pool_bytes < 4.5e8


def test_times_are_for_one_call_and_in_order(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def taking(seconds):
        return lambda: clock.append(clock.pop() + seconds)

    times = timing.quartiles({"short": taking(1e-3), "long": taking(2)}, torch.device("cpu"), 0.1)
    assert times == {"short": pytest.approx([1e-3] * 3), "long": pytest.approx([2] * 3)}


def test_peak_memory_counts_tensors_and_arrays():
    peak = timing.peak_bytes(lambda: (torch.ones(10**6).sum(), torch.ones(10**6).numpy().copy()), torch.device("cpu"))
    assert peak == pytest.approx(8e6, rel=0.05)


def test_the_speed_up_is_over_the_faster_baseline_in_the_same_mode():
    times = {"eager": (4, 40, 20, 1), "graph": (1, 10, 30, 1)}
    frame = pd.DataFrame(
        {"depth": 2, "step": "forward", "mode": mode, "method": method, "median_ms": ms}
        for mode in times
        for method, ms in zip(("auto", *measure.BASELINES, "logistic"), times[mode], strict=True)
    )
    assert measure.with_speed_up(frame, ["depth"]).query("method == 'auto'").speed_up.tolist() == [5, 10]
