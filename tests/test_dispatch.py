"""Which backend a call takes, and on which devices. Fake tensors stand for a GPU's."""

import warnings
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from cases import assert_close, exact, make, needs_triton
from torch._subclasses.fake_tensor import FakeTensorMode

import tel_triton as tel
from tel_triton import checks, dispatch, optimizer, reference
from tel_triton._ops import operators
from tel_triton.kernels import runtime
from tel_triton.problem import NeedsGrad, Problem

GPU = torch.device("cuda", 0)
SHAPE = (4, 3, 2, 2, 2)
WEIGHTS = ["split_weight", "leaf_weight", "split_bias"]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def fake_mode():
    with FakeTensorMode() as mode:
        yield mode


def fake_tensors(device=GPU, dtype=torch.float32):
    """x, split_weight, leaf_weight and split_bias."""
    return [
        torch.empty(shape, device=device, dtype=dtype)
        for shape in ((4, 3), (2, 3, 3), (2, 4, 2), (2, 3))
    ]


@pytest.fixture
def taken(monkeypatch):
    """The backend of every call that reaches the operator or the reference. Neither is run."""
    names = []

    def operator(x, *arguments):
        names.append(arguments[-2])
        return x, None, None

    def plain_pytorch(problem):
        names.append("reference")
        return problem.x

    monkeypatch.setattr(dispatch, "HAS_TRITON", True)
    monkeypatch.setattr(operators, "forward_op", operator)
    monkeypatch.setattr(reference, "tree_ensemble", plain_pytorch)
    return names


@pytest.fixture
def triton(monkeypatch):
    """A machine with GPUs. Loading a kernel notes its device in `loads`, and raises `errors[device]` if it is set."""
    machine = SimpleNamespace(errors={}, loads=[], current=None)

    def select(device):
        machine.current = device
        return nullcontext()

    def load_a_kernel():
        machine.loads.append(machine.current)
        if machine.current in machine.errors:
            raise machine.errors[machine.current]

    # Only `dispatch` sees the GPUs, since the rest of PyTorch would try to use them.
    cuda = SimpleNamespace(is_available=lambda: True, device=select)
    monkeypatch.setattr(dispatch, "torch", SimpleNamespace(cuda=cuda, float64=torch.float64))
    monkeypatch.setattr(dispatch, "HAS_TRITON", True)
    monkeypatch.setattr(
        runtime, "device", SimpleNamespace(load_a_kernel=load_a_kernel), raising=False
    )
    dispatch._try_triton.cache_clear()
    yield machine
    dispatch._try_triton.cache_clear()


# The choice of backend.


@pytest.mark.parametrize("dtype", checks.FLOATS)
@pytest.mark.parametrize("routing", ["smooth_step", "logistic", "hard"])
def test_auto_leaves_the_choice_of_algorithm_to_triton_on_a_gpu(fake_mode, taken, routing, dtype):
    tel.tree_ensemble(*fake_tensors(dtype=dtype), routing=routing)
    assert taken == ["triton"]


@pytest.mark.parametrize("backend", ["triton", "triton_dense", "triton_sparse", "reference"])
def test_a_named_backend_is_taken_on_a_gpu(fake_mode, taken, backend):
    tel.tree_ensemble(*fake_tensors(), backend=backend)
    assert taken == [backend]


def test_auto_takes_the_reference_on_a_gpu_without_triton(fake_mode, taken, monkeypatch):
    monkeypatch.setattr(dispatch, "HAS_TRITON", False)
    tel.tree_ensemble(*fake_tensors())
    assert taken == ["reference"]


@needs_triton
def test_each_name_has_its_own_devices_kernels():
    for name in ("triton", "triton_dense", "triton_sparse"):
        assert dispatch._module(name).__name__ == "tel_triton.kernels.backend"
    for name in ("auto", "cpu", "cpu_dense"):
        assert dispatch._module(name).__name__ == "tel_triton.cpu.backend"


@pytest.mark.parametrize("leading", [(4,), (2, 2)])
@pytest.mark.parametrize("sparse_grad", [False, True])
@pytest.mark.parametrize(
    "backend", ["auto", "cpu", "cpu_dense", "triton", "triton_dense", "triton_sparse"]
)
def test_a_layer_passes_its_backend_and_its_memo_on(monkeypatch, backend, sparse_grad, leading):
    calls = []

    def forward(problem, name, keep):
        calls.append(("forward", name, keep))
        return problem.x.new_zeros(problem.output_shape), (
            problem.copy_of_gamma(),
            torch.tensor([7]),
        )

    def backward(problem, name, saved, grad_y, needs_grad):
        calls.append(("backward", name, int(saved[1])))
        return dispatch.Gradients(None, *(torch.ones_like(weight) for weight in problem.inputs[1:]))

    monkeypatch.setattr(dispatch, "HAS_TRITON", True)
    monkeypatch.setitem(
        dispatch.BACKENDS, backend, SimpleNamespace(forward=forward, backward=backward)
    )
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


# Triton is installed, but cannot run.


def test_where_triton_runs_it_is_tried_once(fake_mode, taken, triton):
    with warnings.catch_warnings(action="error"):
        for _ in range(2):
            tel.tree_ensemble(*fake_tensors())
    assert taken == ["triton", "triton"]
    assert triton.loads == [GPU]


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
    fake_mode, taken, triton, error, cause
):
    triton.errors[GPU] = error
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            tel.tree_ensemble(*fake_tensors())
        assert optimizer.row_update_for(torch.empty(4, device=GPU)) is optimizer.update_rows
    assert taken == ["reference", "reference"]
    (message,) = (str(warning.message) for warning in caught)
    assert message.startswith(f"Triton cannot run on cuda:0 ({cause}")
    assert "\n" not in message


def test_each_gpu_is_tried_apart(triton):
    old_gpu = torch.device("cuda", 1)
    triton.errors[old_gpu] = RuntimeError("needs sm_70")
    with pytest.warns(UserWarning, match="cannot run on cuda:1"):
        assert not dispatch.triton_runs_on(old_gpu)
    assert dispatch.triton_runs_on(GPU)


@needs_triton
def test_lazy_adam_takes_its_kernel_where_triton_runs(fake_mode):
    update = optimizer.row_update_for(torch.empty(4, device=GPU))
    assert update.__module__ == "tel_triton.kernels.adam"


def test_a_full_gpu_does_not_count_against_triton(fake_mode, taken, triton):
    triton.errors[GPU] = RuntimeError("Triton Error [CUDA]: out of memory")
    with pytest.raises(RuntimeError, match="out of memory"):
        tel.tree_ensemble(*fake_tensors())
    triton.errors.clear()
    tel.tree_ensemble(*fake_tensors())
    assert taken == ["triton"]


def test_compiled_code_falls_back_within_one_graph(triton, monkeypatch):
    """The tensors are real, and `resolve` is told that they are on a GPU."""
    triton.errors[GPU] = RuntimeError("Failed to find C compiler.")
    resolve = dispatch.resolve
    on_gpu = SimpleNamespace(is_cpu=False, is_cuda=True, device=GPU)
    monkeypatch.setattr(dispatch, "resolve", lambda name, x: resolve(name, on_gpu))
    graphs = []

    def keep(graph, _inputs):
        graphs.append(graph.code)
        return graph

    @torch.compile(backend=keep, fullgraph=True)
    def twice(*tensors):
        return tel.tree_ensemble(*tensors) + tel.tree_ensemble(*tensors)

    tensors = make(*SHAPE)
    with pytest.warns(UserWarning, match="Failed to find C compiler"):
        y = twice(*tensors)
    assert_close([y / 2], exact(tensors)[:1])
    (code,) = graphs
    assert "forward_with_memo" not in code
    assert triton.loads == [GPU]


def test_asking_about_a_capture_does_not_break_compiled_code():
    on_gpu = SimpleNamespace(is_cuda=True)

    @torch.compile(backend="eager", fullgraph=True)
    def step(x):
        return x - 1 if checks.is_capturing(on_gpu) else x + 1

    assert step(torch.zeros(())) == 1


# Tensors on two devices.


def stored(kind, layer):
    x = torch.randn(4, 3, device=layer.leaf_weight.device)
    if kind == "traced":
        return torch.jit.trace(layer, x)
    return torch.export.export(layer, (x,)).module()


def error_of(call):
    """TorchScript wraps any error in a RuntimeError."""
    with pytest.raises((ValueError, RuntimeError)) as caught:
        call()
    return str(caught.value)


@pytest.mark.filterwarnings("ignore:`torch.jit.trace")
@pytest.mark.parametrize(
    ("device", "other"), [("cpu", "meta"), pytest.param("cuda", "cpu", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("kind", ["traced", "exported"])
@pytest.mark.parametrize("name", WEIGHTS)
def test_a_stored_program_refuses_a_weight_on_another_device(name, kind, device, other):
    layer = tel.TreeEnsemble(3, 2, 2, 2, device=device)
    program = stored(kind, layer)
    x = torch.randn(4, 3, device=device)
    for _ in range(3):  # on a GPU, later calls replay the launches with nothing but new addresses
        program(x)
    moved = torch.nn.Parameter(getattr(layer, name).detach().to(other))
    setattr(layer, name, moved)
    setattr(program, name, moved)
    eager_error = error_of(lambda: layer(x))
    assert eager_error.startswith(f"{name} must be on the device of x")
    assert eager_error in error_of(lambda: program(x))


@pytest.fixture
def no_backend(monkeypatch):
    monkeypatch.setattr(dispatch, "forward", lambda *_: pytest.fail("reached the kernels"))
    monkeypatch.setattr(dispatch, "backward", lambda *_: pytest.fail("reached the kernels"))
    monkeypatch.setattr(dispatch, "has_fixed_memo", lambda _: True)


def operator_arguments(backend, **moved):
    """The arguments of the forward and the backward operator, on a GPU but for those that are `moved`."""
    tensors = dict(zip(["x", *WEIGHTS], fake_tensors(), strict=True))
    tensors["gamma"] = torch.empty((), device=GPU)
    tensors["tape"] = torch.empty(8, dtype=torch.uint8, device=GPU)
    tensors["grad_y"] = torch.empty(4, 2, device=GPU)
    for name, device in moved.items():
        tensors[name] = torch.empty_like(tensors[name], device=device)
    *inputs, tape, grad_y = tensors.values()
    shared = (*inputs, "smooth_step", True, torch.float32, backend)
    return (*shared, 0), (*shared, tape, grad_y, True, True, True, True)


@pytest.mark.parametrize("name", [*WEIGHTS, "gamma", "tape", "grad_y"])
def test_the_operators_give_the_kernels_no_tensor_of_another_device(fake_mode, no_backend, name):
    """Real tensors run the operators' bodies, where fake ones would only get their shapes."""
    forward, backward = operator_arguments("triton", **{name: "meta" if name == "gamma" else "cpu"})
    calls = [(operators._backward, backward), (operators._backward_shapes, backward)]
    if name not in ("tape", "grad_y"):
        calls += [(operators._forward, forward), (operators._forward_shapes, forward)]
    for body, arguments in calls:
        with pytest.raises(ValueError, match=f"{name} must be on .*cuda:0"):
            body(*arguments)


@pytest.mark.parametrize("backend", ["auto", "cpu", "cpu_dense"])
def test_a_program_traced_on_the_cpu_does_not_read_a_gpus_addresses(fake_mode, no_backend, backend):
    forward, backward = operator_arguments(backend)
    for body, arguments in (
        (operators._forward, forward),
        (operators._forward_shapes, forward),
        (operators._backward, backward),
    ):
        with pytest.raises(ValueError, match="traced with tensors on the CPU, and got x on cuda:0"):
            body(*arguments)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_eager_backward_refuses_a_weight_that_has_moved(fake_mode, no_backend, is_sparse):
    x, *_ = fake_tensors()
    _, *weights = fake_tensors("cpu")
    problem = Problem(x, *weights, 1.0, tel.Routing.named("smooth_step"), True, torch.float32)
    grad_y = torch.empty(4, 2, device=GPU)
    with pytest.raises(
        ValueError, match="split_weight must be on the device of x, cuda:0, got cpu"
    ):
        operators._run_backward(
            problem, "triton", (), grad_y, NeedsGrad(True, True, True, True), is_sparse
        )


@pytest.mark.gpu
def test_a_layer_that_moves_between_forward_and_backward_is_refused():
    layer = tel.TreeEnsemble(3, 2, 2, 2, device="cuda")
    loss = layer(torch.randn(4, 3, device="cuda")).sum()
    layer.cpu()
    with pytest.raises(ValueError, match="split_weight must be on the device of x"):
        loss.backward()
