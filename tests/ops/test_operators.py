"""The registered operators follow PyTorch's rules, and give no kernel another device's tensor."""

import pytest
import torch
from cases import KERNELS, as_inputs, device_of, make
from torch._subclasses.fake_tensor import FakeTensorMode

import tel_triton as tel
from tel_triton import dispatch
from tel_triton._ops import operators
from tel_triton.problem import NeedsGrad, Problem

WEIGHTS = ["split_weight", "leaf_weight", "split_bias"]


# Deterministic mode fills the unused bytes of a tape, which opcheck compares too.
@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("backend", KERNELS)
def test_opcheck(backend):
    inputs = as_inputs(make(3, 2, 2, 1, 2), backend)
    gamma = torch.tensor(2.0, device=device_of(backend))
    shared = (*inputs, gamma, "smooth_step", True, torch.float32, backend)
    keep = 1
    torch.library.opcheck(operators.forward_op, (*shared, keep))
    if backend == "cpu":
        tape = None
        grad_y = torch.randn(3, 2)
        needs_grad = (True, False, True, True)
        torch.library.opcheck(operators.backward_op, (*shared, tape, grad_y, *needs_grad))


# Real tensors on two devices.


@pytest.mark.filterwarnings("ignore:`torch.jit.trace")
@pytest.mark.parametrize(
    ("device", "other"), [("cpu", "meta"), pytest.param("cuda", "cpu", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("kind", ["traced", "exported"])
@pytest.mark.parametrize("name", WEIGHTS)
def test_a_stored_program_refuses_a_weight_on_another_device(name, kind, device, other):
    layer = tel.TreeEnsemble(3, 2, 2, 2, device=device)
    example = torch.randn(4, 3, device=device)
    if kind == "traced":
        program = torch.jit.trace(layer, example)
    else:
        program = torch.export.export(layer, (example,)).module()

    # On a GPU, calls after the first few replay the launches with nothing new but addresses.
    x = torch.randn(4, 3, device=device)
    for _ in range(3):
        program(x)

    moved = torch.nn.Parameter(getattr(layer, name).detach().to(other))
    setattr(layer, name, moved)
    setattr(program, name, moved)
    with pytest.raises(ValueError, match=f"^{name} must be on the device of x") as eager_error:
        layer(x)
    # TorchScript wraps any error in a RuntimeError.
    with pytest.raises((ValueError, RuntimeError)) as stored_error:
        program(x)
    assert str(eager_error.value) in str(stored_error.value)


@pytest.mark.gpu
def test_a_layer_that_moves_between_forward_and_backward_is_refused():
    layer = tel.TreeEnsemble(3, 2, 2, 2, device="cuda")
    loss = layer(torch.randn(4, 3, device="cuda")).sum()
    layer.cpu()
    with pytest.raises(ValueError, match="split_weight must be on the device of x"):
        loss.backward()


# Fake tensors stand in for a GPU's. An operator would run only its fake on them, so these tests
# call the bodies directly.

SHAPES = {
    "x": (4, 3),
    "split_weight": (2, 3, 3),
    "leaf_weight": (2, 4, 2),
    "split_bias": (2, 3),
    "gamma": (),
    "tape": (8,),
    "grad_y": (4, 2),
}


@pytest.fixture
def fake_gpu(monkeypatch):
    """Make all new tensors fake, and fail the test if a call gets as far as a backend."""
    monkeypatch.setattr(dispatch, "forward", lambda *_: pytest.fail("reached the kernels"))
    monkeypatch.setattr(dispatch, "backward", lambda *_: pytest.fail("reached the kernels"))
    monkeypatch.setattr(dispatch, "has_fixed_tape", lambda _: True)
    with FakeTensorMode():
        yield


def fake_tensors(**devices):
    """The operators' tensors by name, on a GPU unless `devices` names another device for one."""
    tensors = {}
    for name, shape in SHAPES.items():
        dtype = torch.uint8 if name == "tape" else torch.float32
        tensors[name] = torch.empty(shape, dtype=dtype, device=devices.get(name, "cuda:0"))
    return tensors


def operator_arguments(backend, **devices):
    """The arguments of the forward operator, and those of the backward operator."""
    tensors = fake_tensors(**devices)
    tape = tensors.pop("tape")
    grad_y = tensors.pop("grad_y")
    shared = (*tensors.values(), "smooth_step", True, torch.float32, backend)
    return (*shared, operators.NO_TAPE), (*shared, tape, grad_y, True, True, True, True)


@pytest.mark.parametrize("name", [*WEIGHTS, "gamma", "tape", "grad_y"])
def test_the_operators_refuse_a_tensor_on_another_device(fake_gpu, name):
    # Gamma alone is allowed on the CPU.
    other_device = "meta" if name == "gamma" else "cpu"
    forward, backward = operator_arguments("triton", **{name: other_device})
    calls = [(operators.backward_body, backward), (operators.backward_fake, backward)]
    if name not in ("tape", "grad_y"):
        calls += [(operators.forward_body, forward), (operators.forward_fake, forward)]
    for function, arguments in calls:
        with pytest.raises(ValueError, match=f"{name} must be on .*cuda:0"):
            function(*arguments)


@pytest.mark.parametrize("backend", ["auto", "cpu", "cpu_dense"])
def test_a_program_traced_on_the_cpu_refuses_tensors_on_a_gpu(fake_gpu, backend):
    forward, backward = operator_arguments(backend)
    calls = [
        (operators.forward_body, forward),
        (operators.forward_fake, forward),
        (operators.backward_body, backward),
    ]
    for function, arguments in calls:
        with pytest.raises(ValueError, match="traced with tensors on the CPU, and got x on cuda:0"):
            function(*arguments)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_eager_backward_refuses_a_weight_that_has_moved(fake_gpu, is_sparse):
    tensors = fake_tensors(split_weight="cpu", leaf_weight="cpu", split_bias="cpu")
    weights = [tensors[name] for name in WEIGHTS]
    routing = tel.Routing.named("smooth_step")
    problem = Problem(tensors["x"], *weights, 1.0, routing, True, torch.float32)
    needs_grad = NeedsGrad(True, True, True, True)
    message = "split_weight must be on the device of x, cuda:0, got cpu"
    with pytest.raises(ValueError, match=message):
        operators.checked_backward(problem, "triton", (), tensors["grad_y"], needs_grad, is_sparse)
