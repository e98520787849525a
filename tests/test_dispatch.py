"""Which backend a call takes. Fake tensors stand in for tensors on a GPU."""

import warnings
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from cases import ROUTINGS, assert_close, exact, make, needs_triton
from torch._subclasses.fake_tensor import FakeTensorMode

import tel_triton as tel
from tel_triton import checks, dispatch, optimizer, reference
from tel_triton._ops import operators
from tel_triton.cpu import backend as cpu_backend
from tel_triton.kernels import runtime
from tel_triton.problem import Gradients

GPU = torch.device("cuda", 0)
CPU_NAMES = ["auto", "cpu", "cpu_dense"]
TRITON_NAMES = ["triton", "triton_dense", "triton_sparse"]


@pytest.fixture
def fake_mode():
    with FakeTensorMode():
        yield


def gpu_tensors(dtype=torch.float32):
    """x, split_weight, leaf_weight and split_bias. Call this under `fake_mode`."""
    shapes = [(4, 3), (2, 3, 3), (2, 4, 2), (2, 3)]
    return [torch.empty(shape, device=GPU, dtype=dtype) for shape in shapes]


@pytest.fixture
def backends_taken(monkeypatch):
    """The backend of every call that reaches the operator or the reference. Neither is run."""
    names = []

    def forward_op(x, *arguments):
        backend, _keep = arguments[-2:]
        names.append(backend)
        return x, None, None

    def by_reference(problem):
        names.append("reference")
        return problem.x

    monkeypatch.setattr(dispatch, "HAS_TRITON", True)
    monkeypatch.setattr(operators, "forward_op", forward_op)
    monkeypatch.setattr(reference, "tree_ensemble", by_reference)
    return names


@pytest.fixture
def machine(monkeypatch):
    """A machine with Triton and GPUs.

    Loading a kernel adds its device to `machine.loads`, and raises `machine.errors[device]` if that
    is set.
    """
    machine = SimpleNamespace(errors={}, loads=[], current_device=None)

    def select_device(device):
        machine.current_device = device
        return nullcontext()

    def load_a_kernel():
        machine.loads.append(machine.current_device)
        if machine.current_device in machine.errors:
            raise machine.errors[machine.current_device]

    # Only `dispatch` sees the GPUs, since the rest of PyTorch would try to use them.
    cuda = SimpleNamespace(is_available=lambda: True, device=select_device)
    monkeypatch.setattr(dispatch, "torch", SimpleNamespace(cuda=cuda, float64=torch.float64))
    monkeypatch.setattr(dispatch, "HAS_TRITON", True)
    device_module = SimpleNamespace(load_a_kernel=load_a_kernel)
    monkeypatch.setattr(runtime, "device", device_module, raising=False)
    dispatch._try_triton.cache_clear()
    yield machine
    dispatch._try_triton.cache_clear()


# The choice of backend.


@pytest.mark.parametrize("dtype", checks.FLOATS)
@pytest.mark.parametrize("routing", ROUTINGS)
def test_auto_takes_triton_on_a_gpu(fake_mode, backends_taken, routing, dtype):
    tel.tree_ensemble(*gpu_tensors(dtype), routing=routing)
    assert backends_taken == ["triton"]


@pytest.mark.parametrize("backend", [*TRITON_NAMES, "reference"])
def test_a_named_backend_is_taken_on_a_gpu(fake_mode, backends_taken, backend):
    tel.tree_ensemble(*gpu_tensors(), backend=backend)
    assert backends_taken == [backend]


def test_auto_takes_the_reference_on_a_gpu_without_triton(fake_mode, backends_taken, monkeypatch):
    monkeypatch.setattr(dispatch, "HAS_TRITON", False)
    tel.tree_ensemble(*gpu_tensors())
    assert backends_taken == ["reference"]


@needs_triton
def test_each_name_loads_the_kernels_for_its_device():
    for name in TRITON_NAMES:
        assert dispatch._load(name).__name__ == "tel_triton.kernels.backend"
    for name in CPU_NAMES:
        assert dispatch._load(name).__name__ == "tel_triton.cpu.backend"


@needs_triton
def test_a_named_backend_that_cannot_run_raises_and_does_not_fall_back(monkeypatch):
    with pytest.raises(TypeError, match="'triton_dense' takes float16, bfloat16 or float32"):
        tel.tree_ensemble(*make(2, 2, 2, 2, 2, dtype=torch.float64), backend="triton_dense")

    tensors = make(5, 3, 2, 4, 2)
    # Import the kernels before patching, or they would keep the patched value.
    pytest.importorskip("tel_triton.kernels.backend")
    monkeypatch.setattr("tel_triton.kernels.runtime.device.INTERPRETED", False)
    with pytest.raises(ValueError, match="needs tensors on a GPU, or TRITON_INTERPRET=1"):
        tel.tree_ensemble(*tensors, backend="triton")

    monkeypatch.setattr(dispatch, "HAS_TRITON", False)
    with pytest.raises(ValueError, match="needs Triton, which is not installed"):
        tel.tree_ensemble(*tensors, backend="triton")


USES_OF_A_LAYER = {
    "backward": lambda layer, x: layer(x).sum().backward(),
    "func.grad": lambda layer, x: torch.func.grad(lambda x: layer(x).sum())(x),
    "export": lambda layer, x: torch.export.export(layer, (x,)).module()(x),
    "entropy": lambda layer, x: layer.routing_entropy(x).backward(),
    "report": lambda layer, x: layer.sparsity_report(x),
    "leaves": lambda layer, x: tel.reached_leaves(x, layer.split_weight, backend=layer.backend),
}


@pytest.mark.parametrize("use", USES_OF_A_LAYER.values(), ids=USES_OF_A_LAYER)
@pytest.mark.parametrize("backend", ["cpu", "cpu_dense", "reference"])
def test_only_the_named_backend_runs(backend, use, monkeypatch):
    names_seen = set()
    original_reference = reference.tree_ensemble

    def recorded(function):
        def call(problem, name, *arguments):
            names_seen.add(name)
            return function(problem, name, *arguments)

        return call

    def recorded_reference(problem):
        names_seen.add("reference")
        return original_reference(problem)

    monkeypatch.setattr(cpu_backend, "forward", recorded(cpu_backend.forward))
    monkeypatch.setattr(cpu_backend, "backward", recorded(cpu_backend.backward))
    monkeypatch.setattr(reference, "tree_ensemble", recorded_reference)
    use(tel.TreeEnsemble(3, 2, 2, 2, backend=backend), torch.randn(4, 3))
    assert names_seen == {backend}


@pytest.mark.parametrize("leading", [(4,), (2, 2)])
@pytest.mark.parametrize("sparse_grad", [False, True])
@pytest.mark.parametrize("backend", [*CPU_NAMES, *TRITON_NAMES])
def test_a_backend_gets_its_name_and_its_saved_tensors(monkeypatch, backend, sparse_grad, leading):
    calls = []

    def forward(problem, name, keep):
        calls.append(("forward", name, keep))
        saved = (problem.copy_of_gamma(), torch.tensor([7]))
        return problem.x.new_zeros(problem.output_shape), saved

    def backward(problem, name, saved, grad_y, needs_grad):
        calls.append(("backward", name, int(saved[1])))
        return Gradients(None, *map(torch.ones_like, problem.inputs[1:]))

    stub = SimpleNamespace(forward=forward, backward=backward)
    monkeypatch.setattr(dispatch, "HAS_TRITON", True)
    monkeypatch.setitem(dispatch.BACKENDS, backend, stub)
    layer = tel.TreeEnsemble(3, 2, 2, 2, backend=backend, sparse_grad=sparse_grad)
    x = torch.randn(*leading, 3)
    layer(x).sum().backward()
    with torch.no_grad():
        layer(x)
    assert calls == [
        ("forward", backend, True),
        ("backward", backend, 7),
        ("forward", backend, False),
    ]
    assert layer.leaf_weight.grad.is_sparse == sparse_grad


# Finding out whether Triton can run.


def test_where_triton_runs_it_is_tried_once(fake_mode, backends_taken, machine):
    with warnings.catch_warnings(action="error"):
        for _ in range(2):
            tel.tree_ensemble(*gpu_tensors())
    assert backends_taken == ["triton", "triton"]
    assert machine.loads == [GPU]


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (RuntimeError("Failed to find C compiler."), "RuntimeError: Failed to find C compiler."),
        (
            ValueError("PTX:\nptxas error: needs sm_70\n.reg .b32 r;"),
            "ValueError: ptxas error: needs sm_70",
        ),
        (ImportError(), "ImportError"),
    ],
)
def test_where_triton_cannot_run_auto_warns_once_and_takes_the_reference(
    fake_mode, backends_taken, machine, error, cause
):
    machine.errors[GPU] = error
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            tel.tree_ensemble(*gpu_tensors())
        assert optimizer.row_update_for(torch.empty(4, device=GPU)) is optimizer.update_rows
    assert backends_taken == ["reference", "reference"]
    (warning,) = caught
    message = str(warning.message)
    assert message.startswith(f"Triton cannot run on cuda:0 ({cause}")
    assert "\n" not in message


def test_each_gpu_is_tried_separately(machine):
    old_gpu = torch.device("cuda", 1)
    machine.errors[old_gpu] = RuntimeError("needs sm_70")
    with pytest.warns(UserWarning, match="cannot run on cuda:1"):
        assert not dispatch.triton_runs_on(old_gpu)
    assert dispatch.triton_runs_on(GPU)


@needs_triton
def test_lazy_adam_takes_its_kernel_where_triton_runs(fake_mode):
    update = optimizer.row_update_for(torch.empty(4, device=GPU))
    assert update.__module__ == "tel_triton.kernels.adam"


def test_triton_is_tried_again_after_running_out_of_memory(fake_mode, backends_taken, machine):
    machine.errors[GPU] = RuntimeError("Triton Error [CUDA]: out of memory")
    with pytest.raises(RuntimeError, match="out of memory"):
        tel.tree_ensemble(*gpu_tensors())
    machine.errors.clear()
    tel.tree_ensemble(*gpu_tensors())
    assert backends_taken == ["triton"]


def test_compiled_code_falls_back_within_one_graph(machine, monkeypatch):
    # The tensors are real and on the CPU, and `resolve` is told that they are on a GPU.
    machine.errors[GPU] = RuntimeError("Failed to find C compiler.")
    resolve = dispatch.resolve
    on_gpu = SimpleNamespace(is_cpu=False, is_cuda=True, device=GPU)
    monkeypatch.setattr(dispatch, "resolve", lambda name, x: resolve(name, on_gpu))
    graphs = []

    def record_graph(graph, _inputs):
        graphs.append(graph.code)
        return graph

    def twice(*tensors):
        return tel.tree_ensemble(*tensors) + tel.tree_ensemble(*tensors)

    torch.compiler.reset()
    compiled = torch.compile(twice, backend=record_graph, fullgraph=True)
    tensors = make(4, 3, 2, 2, 2)
    with pytest.warns(UserWarning, match="Failed to find C compiler"):
        y = compiled(*tensors)
    assert_close([y / 2], exact(tensors)[:1])
    (code,) = graphs
    assert "forward_with_memo" not in code
    assert machine.loads == [GPU]
