"""The checks and timings that every benchmark shares."""

from collections import Counter
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from cases import DEVICE, assert_close, exact, make
from torch.utils._python_dispatch import TorchDispatchMode

import tel_triton as tel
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
    [
        ("float32", 1.001),
        ("tf32", 1.02),
        ("bfloat16", 1.06),
        ("float16", 1.02),
        ("bfloat16", torch.nan),
    ],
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
        measure.Case([x, split_weight, leaf_weight, split_bias * 0 - split_weight.sum()], 1e-4),
        "reference",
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


@pytest.mark.parametrize(
    "calls_before", [0, 2, 5], ids=["at once", "at its peak memory", "among its times"]
)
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
        updates.append(
            [(weight, weight.grad is not None) for weight in optimizer.param_groups[0]["params"]]
        )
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
    monkeypatch.setattr(
        timing, "as_cuda_graph", lambda call: timing.Replay(graph, 123_000_000, call)
    )
    eager, replayed = measure.measure(case_of(), ["reference"], ["forward"], 0)
    assert (eager["mode"], replayed["mode"], replayed["peak_mb"]) == ("eager", "graph", 123)
    assert eager["peak_mb"] < 1
    assert replays


def test_the_speed_up_is_over_the_faster_baseline_in_the_same_mode():
    times = {"eager": (4, 40, 20, 1), "graph": (1, 10, 30, 1)}
    frame = pd.DataFrame(
        {"depth": 2, "step": "forward", "mode": mode, "method": method, "median_ms": ms}
        for mode in times
        for method, ms in zip(("auto", *measure.BASELINES, "logistic"), times[mode], strict=True)
    )
    assert measure.with_speed_up(frame, ["depth"]).query("method == 'auto'").speed_up.tolist() == [
        5,
        10,
    ]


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
    rows.append({"depth": 16, "step": "forward", "mode": "graph", "method": "auto", "median_ms": 2})
    ours = measure.with_speed_up(pd.DataFrame(rows), ["depth"]).query("method == 'auto'")
    assert ours.baseline_ms.tolist()[:4] == [6, 20, 50, 90]
    assert ours.speed_up.tolist()[:4] == [3, 10, 25, 45]
    assert pd.isna(ours.speed_up.iloc[4])


def test_graphs_are_the_main_mode_wherever_there_are_any():
    assert measure.main_mode(pd.DataFrame({"mode": ["eager", "graph"]})) == "graph"
    assert measure.main_mode(pd.DataFrame({"mode": ["eager"]})) == "eager"


@pytest.mark.parametrize("status", ["failed", "inaccurate"])
def test_only_the_layers_failures_are_faults(status):
    assert measure.is_fault({"method": "auto", "status": status})
    assert not measure.is_fault({"method": "dense_compiled", "status": status})
    assert not measure.is_fault({"method": "auto", "status": "too large"})


# Each method does the work that its name and its step's name promise.


@pytest.fixture
def compiled_runs(monkeypatch):
    """A record of each run of a graph that torch.compile made. The graphs run as they are, to spare a C++ compiler."""
    runs = []
    real_compile = torch.compile

    def compile_and_record(function, **options):
        def backend(graph, _inputs):
            def run(*inputs):
                runs.append(SimpleNamespace(code=graph.code, inputs=inputs, options=options))
                return graph(*inputs)

            return run

        return real_compile(function, **(options | {"backend": backend}))

    monkeypatch.setattr(torch, "compile", compile_and_record)
    measure._compiled_baseline.cache_clear()
    yield runs
    measure._compiled_baseline.cache_clear()


@pytest.mark.parametrize("step", measure.STEPS)
def test_the_compiled_baseline_is_one_graph_for_the_default_compiler(compiled_runs, step):
    measure.Method(case_of(), "dense_eager").call(step)()
    assert compiled_runs == []
    measure.Method(case_of(), "dense_compiled").call(step)()
    (run,) = compiled_runs
    assert "addmm" in run.code
    assert " @ " in run.code
    assert run.options == {"dynamic": False, "fullgraph": True}


def test_the_baseline_is_compiled_anew_for_every_case_of_a_sweep(compiled_runs):
    """Past its limit, PyTorch would refuse to compile the function again."""
    cases = [case_of((8, 3, 2, 3, 1)), case_of((8, 3, 2, 3, 2)), case_of((9, 3, 2, 3, 2))]
    cases.append(case_of((9, 3, 2, 3, 2), torch.bfloat16))
    with torch._dynamo.config.patch(recompile_limit=1):
        for case in cases:
            measure.Method(case, "dense_compiled").forward()
    assert len(compiled_runs) == len(cases)


@pytest.mark.parametrize("name", ["auto", "logistic", *measure.BASELINES])
def test_the_steps_give_the_cases_output_and_every_gradient(compiled_runs, name):
    case = case_of(gamma=0.7)
    method = measure.Method(case, name)
    routing = "logistic" if name == "logistic" else "smooth_step"
    y, *gradients = exact(case.tensors, gamma=0.7, routing=routing, grad_y=method.grad_y)
    if name in measure.BASELINES:
        gradients = baseline.arrange(*gradients)
    assert all(
        gradient.norm() > 0 for gradient in gradients
    )  # kernels may skip what a zero multiplies
    output = method.call("forward")()
    assert not output.requires_grad
    assert_close([output], [y])
    assert_close(method.call("forward_backward")(), gradients)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("auto", ("auto", "smooth_step", False)),
        ("triton_sparse", ("triton_sparse", "smooth_step", False)),
        ("logistic", ("cpu_dense", "logistic", False)),
        ("sparse_grad", ("cpu_dense", "smooth_step", True)),
    ],
)
def test_a_method_calls_the_layer_with_its_own_settings(monkeypatch, name, expected):
    calls = []

    def spy(*_tensors, gamma, backend, routing, sparse_grad):
        calls.append((backend, routing, sparse_grad))

    monkeypatch.setattr(measure, "tree_ensemble", spy)
    measure.Method(case_of()._replace(backend="cpu_dense"), name).forward()
    assert calls == [expected]


class Operators(TorchDispatchMode):
    """Counts operators, and notes the precision of each matrix product."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()
        self.precisions = set()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **(options or {}))
        name = operator.overloadpacket.__name__
        self.counts[name] += 1
        if name in ("mm", "addmm", "bmm"):
            self.precisions.add((result.dtype, torch.get_float32_matmul_precision()))
        return result


@pytest.fixture
def timed_operators(monkeypatch):
    """The operators of each call that is timed, in order. Nothing is really timed."""
    seen = []

    def quartiles(calls, device, seconds_each):
        for call in calls.values():
            with Operators() as operators:
                call()
            seen.append(operators)
        return {name: [1, 2, 3] for name in calls}

    monkeypatch.setattr(timing, "quartiles", quartiles)
    monkeypatch.setattr(timing, "modes", lambda device: ("eager",))
    return seen


@pytest.mark.parametrize(
    ("name", "dtype", "switch"),
    [
        ("float32", torch.float32, "highest"),
        ("tf32", torch.float32, "high"),
        ("bfloat16", torch.bfloat16, "highest"),
        ("float16", torch.float16, "highest"),
    ],
)
def test_the_layer_and_the_baseline_are_timed_in_the_named_precision(
    timed_operators, monkeypatch, name, dtype, switch
):
    ours = set()

    def spy(*tensors, **options):
        if options.get("sparse_grad") is not None:  # the check's reference is not timed
            ours.update((tensor.dtype, torch.get_float32_matmul_precision()) for tensor in tensors)
        return tel.tree_ensemble(*tensors, **options)

    monkeypatch.setattr(measure, "tree_ensemble", spy)
    with (
        measure.precision("float32" if name == "tf32" else "tf32"),
        measure.precision(name) as given,
    ):
        rows = list(
            measure.measure(
                case_of(dtype=given), ["dense_eager", "reference"], measure.STEPS, 0, 600
            )
        )
    assert [row["status"] for row in rows] == ["ok"] * 6
    assert ours == {(dtype, switch)}
    for operators in timed_operators[::2]:
        assert operators.precisions == {(dtype, switch)}


def test_the_baseline_does_no_more_work_than_it_must(timed_operators):
    """Its weights are arranged, and made contiguous, before the timing."""
    assert all(
        tensor.is_contiguous() for tensor in measure.Method(case_of(), "dense_eager").tensors
    )
    list(measure.measure(case_of(), ["dense_eager"], measure.STEPS, 0))
    products = [operators.counts["mm"] + operators.counts["addmm"] for operators in timed_operators]
    assert products == [2, 6, 6]
    assert [operators.counts["_fused_adam_"] for operators in timed_operators] == [0, 0, 1]
    for operators in timed_operators:
        assert not {"index", "_to_copy", "_local_scalar_dense"} & set(operators.counts)


def test_the_baseline_runs_where_it_fits(monkeypatch):
    case = case_of()
    needed = measure.BASELINE_NUMBERS_PER_LEAF * 4 * 8 * 3 * 2**4
    on_cpu = case._replace(tensors=[tensor.cpu() for tensor in case.tensors])
    monkeypatch.setattr(measure, "BASELINE_CPU_BYTES", needed)
    assert measure.check(on_cpu, "dense_eager")["status"] == "ok"
    monkeypatch.setattr(measure, "BASELINE_CPU_BYTES", needed - 1)
    assert measure.check(on_cpu, "dense_eager")["status"] == "too large"


def test_a_sparse_training_step_has_sparse_gradients_and_lazy_adam(monkeypatch):
    layouts = []

    def spy(optimizer):
        layouts.extend(weight.grad.layout for weight in optimizer.param_groups[0]["params"])

    call = measure.Method(case_of(), "sparse_grad").call("training_step")
    monkeypatch.setattr(tel.LazyAdam, "step", spy)
    call()
    assert layouts == [torch.sparse_coo] * 3


# The check guards the layer as it does the baseline.


@pytest.mark.parametrize("is_output_right", [False, True])
def test_a_wrong_layer_is_never_timed(monkeypatch, is_output_right):
    def wrong(*tensors, backend, **options):
        y = tel.tree_ensemble(*tensors, backend=backend, **options)
        if backend == "reference":
            return y
        if is_output_right:
            return y + 1e-3 * (y - y.detach())
        return y + 1e-3 * y.detach()

    monkeypatch.setattr(measure, "tree_ensemble", wrong)
    (row,) = measure.measure(case_of(), ["auto"], ["forward"], 0)
    assert row["status"] == "inaccurate"
    assert row["error"] == pytest.approx(1e-3, rel=0.05)
    assert "median_ms" not in row


def test_the_check_is_against_float64():
    """In any other dtype, the reference would agree with itself exactly."""
    assert 1e-9 < measure.check(case_of(), "reference")["error"] < 1e-5


# A row holds the figures of its own method, step and mode.


def test_each_row_has_its_own_cells_figures(monkeypatch):
    """A call's result stands for both its time and its memory, and a graph's are a tenth of a call's."""
    names = ["reference", "dense_eager", "sparse_grad"]
    case = case_of()._replace(backend="reference")
    warmed_up = set()

    def cost(name, step):
        return 10 * (1 + names.index(name)) + measure.STEPS.index(step)

    def call_for(method, step):
        name = (
            "sparse_grad"
            if method.is_sparse
            else "dense_eager"
            if method.is_baseline
            else "reference"
        )

        def call():
            warmed_up.add(call)
            return cost(name, step)

        return call

    def as_cuda_graph(call):
        def replay():
            return call() / 10

        replay.pool_bytes = 1e5 * call()
        return replay

    def peak_bytes(call, device):
        assert device == case.tensors[0].device
        assert call in warmed_up  # or the optimiser's state would count as the step's memory
        return 1e6 * call()

    def quartiles(calls, device, seconds_each):
        assert device == case.tensors[0].device
        assert seconds_each == 0.25
        return {name: [call() / 2000, call() / 1000, call() / 500] for name, call in calls.items()}

    monkeypatch.setattr(measure.Method, "call", call_for)
    monkeypatch.setattr(timing, "modes", lambda device: ("eager", "graph"))
    for stand_in in (as_cuda_graph, peak_bytes, quartiles):
        monkeypatch.setattr(timing, stand_in.__name__, stand_in)
    rows = list(measure.measure(case, names, measure.STEPS, 0.25, 600))
    cells = [
        (name, step, mode)
        for name in names[:2]
        for step in measure.STEPS
        for mode in ("eager", "graph")
    ]
    cells.append(("sparse_grad", "training_step", "eager"))
    assert sorted((row["method"], row["step"], row["mode"]) for row in rows) == sorted(cells)
    for row in rows:
        expected = cost(row["method"], row["step"])
        if row["mode"] == "graph":
            expected /= 10
        figures = [row["q1_ms"], row["median_ms"], row["q3_ms"], row["peak_mb"]]
        assert figures == pytest.approx([expected / 2, expected, 2 * expected, expected])
