"""Each method does the work that its name and its step's name promise, and no more."""

from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from cases import assert_close, exact
from torch.utils._python_dispatch import TorchDispatchMode

import tel_triton as tel
from tel_triton.bench import baseline, measure, methods, timing
from tel_triton.bench.methods import DENSE_BASELINES, STEPS, Method, precision


@pytest.fixture
def compiled_runs(monkeypatch):
    """A record of each run of a graph that torch.compile made.

    The graphs run as they were traced, so that the tests need no C++ compiler.
    """
    runs = []
    real_compile = torch.compile

    def compile_and_record(function, **options):
        def backend(graph, _example_inputs):
            def run(*inputs):
                runs.append(SimpleNamespace(code=graph.code, options=options))
                return graph(*inputs)

            return run

        return real_compile(function, **(options | {"backend": backend}))

    monkeypatch.setattr(torch, "compile", compile_and_record)
    methods._compiled_baseline.cache_clear()
    yield runs
    methods._compiled_baseline.cache_clear()


class OperatorLog(TorchDispatchMode):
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
    """By method, the operators of each call that is timed, in order. Nothing is really timed."""
    logs = {}

    def quartiles(calls, device, seconds_each):
        for name, call in calls.items():
            with OperatorLog() as log:
                call()
            logs.setdefault(name, []).append(log)
        return {name: [1, 2, 3] for name in calls}

    monkeypatch.setattr(timing, "quartiles", quartiles)
    monkeypatch.setattr(timing, "modes", lambda device: ("eager",))
    return logs


def test_tf32_lasts_only_as_long_as_its_block():
    with precision("tf32") as dtype:
        assert dtype == torch.float32
        assert torch.get_float32_matmul_precision() == "high"
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.mark.parametrize("name", ["auto", "logistic", *DENSE_BASELINES])
def test_the_steps_give_the_cases_output_and_every_gradient(make_case, compiled_runs, name):
    case = make_case(gamma=0.7)
    method = Method(case, name)
    routing = "logistic" if name == "logistic" else "smooth_step"
    y, *gradients = exact(case.tensors, gamma=0.7, routing=routing, grad_y=method.grad_y)
    if name in DENSE_BASELINES:
        gradients = baseline.arrange(*gradients)
    # A kernel may skip work whose gradient is zero, which would flatter its time.
    assert all(gradient.norm() > 0 for gradient in gradients)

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
def test_a_method_calls_the_layer_with_its_own_options(make_case, monkeypatch, name, expected):
    calls = []

    def spy(*_tensors, gamma, backend, routing, sparse_grad):
        calls.append((backend, routing, sparse_grad))

    monkeypatch.setattr(methods, "tree_ensemble", spy)
    Method(make_case()._replace(backend="cpu_dense"), name).forward()
    assert calls == [expected]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_training_step_runs_adam_and_keeps_the_routing(make_case, monkeypatch, dtype):
    case = make_case(dtype=dtype)
    adam_step = torch.optim.Adam.step
    updated_weights = []

    def spy(optimizer):
        weights = optimizer.param_groups[0]["params"]
        assert all(weight.grad is not None for weight in weights)
        updated_weights.append(weights)
        adam_step(optimizer)

    training_step = Method(case, "reference").call("training_step")
    monkeypatch.setattr(torch.optim.Adam, "step", spy)
    training_step()
    training_step()

    assert len(updated_weights) == 2
    for weight, original in zip(updated_weights[-1], case.tensors[1:], strict=True):
        assert weight.grad is None
        assert torch.equal(weight, original)


def test_sparse_grads_training_step_gives_lazy_adam_row_sparse_gradients(make_case, monkeypatch):
    layouts = []

    def spy(optimizer):
        layouts.extend(weight.grad.layout for weight in optimizer.param_groups[0]["params"])

    training_step = Method(make_case(), "sparse_grad").call("training_step")
    monkeypatch.setattr(tel.LazyAdam, "step", spy)
    training_step()
    assert layouts == [torch.sparse_coo] * 3


@pytest.mark.parametrize(
    ("name", "dtype", "setting"),
    [
        ("float32", torch.float32, "highest"),
        ("tf32", torch.float32, "high"),
        ("bfloat16", torch.bfloat16, "highest"),
        ("float16", torch.float16, "highest"),
    ],
)
def test_the_layer_and_the_baseline_are_timed_in_the_named_precision(
    make_case, timed_operators, monkeypatch, name, dtype, setting
):
    layer_precisions = set()

    def spy(*tensors, **options):
        for tensor in tensors:
            layer_precisions.add((tensor.dtype, torch.get_float32_matmul_precision()))
        return tel.tree_ensemble(*tensors, **options)

    monkeypatch.setattr(methods, "tree_ensemble", spy)
    # The named precision must override whichever setting was in force before it.
    opposite = "float32" if name == "tf32" else "tf32"
    with precision(opposite), precision(name) as named_dtype:
        case = make_case(dtype=named_dtype)
        names = ["dense_eager", "reference"]
        rows = list(measure.measure(case, names, STEPS, seconds_each=0, most_seconds=600))

    assert [row["status"] for row in rows] == ["ok"] * 6
    assert layer_precisions == {(dtype, setting)}
    for log in timed_operators["dense_eager"]:
        assert log.precisions == {(dtype, setting)}


@pytest.mark.parametrize("step", STEPS)
def test_the_compiled_baseline_is_one_graph_for_the_default_compiler(
    make_case, compiled_runs, step
):
    Method(make_case(), "dense_eager").call(step)()
    assert compiled_runs == []

    Method(make_case(), "dense_compiled").call(step)()
    (run,) = compiled_runs
    # It has both the first product and the last.
    assert "addmm" in run.code
    assert " @ " in run.code
    assert run.options == {"dynamic": False, "fullgraph": True}


def test_the_baseline_is_compiled_anew_for_every_case_of_a_sweep(make_case, compiled_runs):
    """Past its limit, PyTorch would refuse to compile the function again."""
    cases = [
        make_case(rows=8, depth=1),
        make_case(rows=8, depth=2),
        make_case(rows=9, depth=2),
        make_case(rows=9, depth=2, dtype=torch.bfloat16),
    ]
    with torch._dynamo.config.patch(recompile_limit=1):
        for case in cases:
            Method(case, "dense_compiled").forward()
    assert len(compiled_runs) == len(cases)


def test_the_baseline_does_no_more_work_than_it_must(make_case, timed_operators):
    """Its weights are arranged, and made contiguous, before the timing."""
    case = make_case()
    assert all(tensor.is_contiguous() for tensor in Method(case, "dense_eager").tensors)

    list(measure.measure(case, ["dense_eager"], STEPS, seconds_each=0))
    counts_by_step = [log.counts for log in timed_operators["dense_eager"]]
    assert [counts["mm"] + counts["addmm"] for counts in counts_by_step] == [2, 6, 6]
    assert [counts["_fused_adam_"] for counts in counts_by_step] == [0, 0, 1]
    for counts in counts_by_step:
        assert not {"index", "_to_copy", "_local_scalar_dense"} & set(counts)


def test_the_mlp_has_the_layers_sizes_and_about_its_parameters(make_case):
    case = make_case(trees=3, depth=6)
    layer = Method(case, "reference")
    mlp = Method(case, "mlp")
    assert mlp.forward().shape == layer.forward().shape

    layer_count, mlp_count = (sum(map(torch.numel, each.tensors[1:])) for each in (layer, mlp))
    assert layer_count <= mlp_count < layer_count * (1 + 2**-6)
    assert all(gradient.norm() > 0 for gradient in mlp.forward_backward())


def test_the_baseline_runs_only_where_it_fits(make_case, monkeypatch):
    case = make_case(rows=8, trees=3, depth=4)
    on_cpu = case._replace(tensors=[tensor.cpu() for tensor in case.tensors])
    needed_bytes = methods.DENSE_NUMBERS_PER_LEAF * torch.float32.itemsize * 8 * 3 * 2**4

    monkeypatch.setattr(methods, "BASELINE_CPU_BYTES", needed_bytes)
    assert measure.check(on_cpu, "dense_eager")["status"] == "ok"
    monkeypatch.setattr(methods, "BASELINE_CPU_BYTES", needed_bytes - 1)
    assert measure.check(on_cpu, "dense_eager")["status"] == "too large"
