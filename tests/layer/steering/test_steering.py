"""`target_leaves`: how well gamma holds it, when gamma stays still, and what it costs."""

import copy
import math
import pickle

import pytest
import torch
from cases import BACKENDS, DEVICE, assert_close, device_of
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import tel_triton as tel
from tel_triton._layer.steering import engines
from tests.layer.helpers import steered_layer, through_a_file, train_classifier


def mean_leaves(layer, x):
    counts = tel.reached_leaves(x, layer.split_weight, layer.split_bias, gamma=layer.gamma)
    return counts.float().mean().item()


def steer(layer, x, steps, batch_size=256):
    """Gamma after each of some forward passes on random batches."""
    gammas = []
    for batch in torch.randint(len(x), (steps, batch_size)):
        layer(x[batch])
        gammas.append(layer.gamma)
    return gammas


def make_rows(rows=40):
    return torch.randn(rows, 3, device=DEVICE)


# A backend for each way of counting and moving: by Numba, by Triton, and by PyTorch's operators.
each_engine = pytest.mark.parametrize(
    "backend",
    [
        "cpu",
        pytest.param("triton", marks=[pytest.mark.kernels, pytest.mark.emulated]),
        "reference",
    ],
)


# Accuracy and stability.

DEPTHS_AND_TARGETS = [(4, 1.5), (4, 8), (7, 64), (10, 12), (16, 1.5), (16, 64)]


@pytest.mark.parametrize(("depth", "target"), DEPTHS_AND_TARGETS)
def test_a_new_layer_starts_near_its_target(depth, target):
    layer = tel.TreeEnsemble(32, 1, 2 if depth == 16 else 100, depth, target_leaves=target, gamma=3)
    tolerance = 0.5 if depth == 16 else 0.2
    assert mean_leaves(layer, torch.randn(200, 32)) == pytest.approx(target, rel=tolerance)


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
@pytest.mark.parametrize(("depth", "target"), DEPTHS_AND_TARGETS)
def test_gamma_settles_at_the_target(depth, target, scale):
    # Without a bias, small rows reach every leaf, which takes too long in the deepest trees.
    has_bias = scale >= 1 or depth == 16
    layer = tel.TreeEnsemble(16, 1, 2, depth, bias=has_bias, target_leaves=target)
    x = scale * (torch.randn(1000, 16) + 1)
    steer(layer, x, steps=90)
    for _ in range(3):
        gammas = steer(layer, x, steps=5)
        assert mean_leaves(layer, x) == pytest.approx(target, rel=0.2)
        assert max(gammas) < 1.15 * min(gammas)


@pytest.mark.parametrize("lr", [0.003, 0.1])
def test_the_target_holds_while_the_splits_train(lr):
    layer = tel.TreeEnsemble(8, 2, num_trees=4, depth=8, target_leaves=12)
    x = torch.randn(256, 8)
    y = (x[:, 0] * x[:, 1] > 0).long()
    optimizer = torch.optim.Adam(tel.param_groups(layer, lr))
    for target in (12, 3):
        layer.target_leaves = target
        train_classifier(layer, optimizer, x, y, steps=60)
        assert mean_leaves(layer, x) == pytest.approx(target, rel=0.2)


def test_the_target_holds_where_placed_branches_end_early():
    x = 100 * torch.randn(200, 8) + 300
    layer = tel.TreeEnsemble(8, 1, num_trees=2, depth=14, target_leaves=64).init_from_data(x)
    for _ in range(50):
        layer(x)
    for _ in range(5):
        layer(x)
        assert mean_leaves(layer, x) == pytest.approx(64, rel=0.2)


def test_the_sample_meets_every_position_of_a_sequence():
    positions = torch.arange(64).repeat(16)
    stride = engines._sample_stride(len(positions), products_per_row=1)
    assert stride > 1
    assert len(positions[::stride].unique()) == 64


@each_engine
@pytest.mark.parametrize("rows_of_zeros", [2, 6])
def test_gamma_does_not_chase_a_target_that_it_cannot_reach(rows_of_zeros, backend):
    layer = steered_layer(device_of(backend), bias=False, backend=backend)
    x = torch.randn(6, 3, device=device_of(backend))
    x[:rows_of_zeros] = 0
    layer(x)
    assert layer.gamma == 2


@each_engine
def test_a_bad_batch_leaves_gamma_still(backend):
    layer = steered_layer(device_of(backend), backend=backend)
    layer.split_weight.data[:, 0] = torch.tensor([1.0, -1.0, 1.0])
    x = torch.randn(4, 3, device=device_of(backend))
    for value in (math.nan, math.inf):
        layer(torch.cat([x, torch.full_like(x[:1], value)]))
    layer(x[:0])
    with pytest.raises(ValueError, match="x must have shape"):
        layer(x[:, :2])
    assert layer.gamma == 2
    layer(x)
    assert 1 < layer.gamma < 2


@each_engine
def test_gamma_stays_in_its_range(backend):
    layer = tel.TreeEnsemble(3, 1, 2, gamma=9e11, target_leaves=4, backend=backend)
    layer.to(device_of(backend))(1e10 * torch.randn(4, 3, device=device_of(backend)))
    assert layer.gamma == 1e12


# When gamma moves.


def in_eval_mode(layer, x):
    layer.eval()(x)


def with_frozen_splits(layer, x):
    for parameter in layer.split_parameters():
        parameter.requires_grad_(False)
    layer(x)


def with_routing(routing):
    def run(layer, x):
        layer.routing = routing
        layer(x)

    return run


STILL = {
    "eval": in_eval_mode,
    "no_grad": lambda layer, x: torch.no_grad()(layer)(x),
    "inference_mode": lambda layer, x: torch.inference_mode()(layer)(x),
    "frozen": with_frozen_splits,
    "hard": with_routing("hard"),
    "logistic": with_routing("logistic"),
    "grad": lambda layer, x: torch.func.grad(lambda x: layer(x).sum())(x),
    "vmap": lambda layer, x: torch.func.vmap(layer)(x),
    "export": lambda layer, x: torch.export.export(layer, (x,)).module()(x),
    "trace": lambda layer, x: torch.jit.trace(layer, x)(x),
    "make_fx": lambda layer, x: make_fx(layer)(x)(x),
    "penalty": lambda layer, x: layer.routing_entropy(x).backward(),
    "report": lambda layer, x: layer.sparsity_report(x),
}


@pytest.mark.parametrize("name", STILL)
def test_gamma_stays_still(name):
    layer = steered_layer(DEVICE)
    STILL[name](layer, make_rows())
    assert layer.gamma == 2


def gamma_after_a_pass(layer, x):
    layer(x).sum().backward()
    return layer.gamma


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_backend_moves_gamma_alike(backend):
    x = torch.randn(10, 3)
    expected = gamma_after_a_pass(steered_layer("cpu", backend="reference"), x)
    layer = steered_layer("cpu", backend=backend).to(device_of(backend))
    assert gamma_after_a_pass(layer, x.to(device_of(backend))) == pytest.approx(expected)


class Subclass(torch.Tensor):
    pass


@each_engine
def test_the_layout_and_the_class_of_x_do_not_change_the_move(backend, monkeypatch):
    monkeypatch.setattr(engines, "MAX_SAMPLE_ROWS", 2)
    x = torch.randn(2, 4, 3, device=device_of(backend))
    expected = gamma_after_a_pass(steered_layer("cpu", backend="reference"), x.cpu())
    for form in (x, x.mT.contiguous().mT, x.as_subclass(Subclass)):
        layer = steered_layer("cpu", backend=backend).to(x.device)
        layer(form)
        assert layer.gamma == pytest.approx(expected)


def test_autocast_and_half_precision_move_gamma_alike():
    x = make_rows()
    expected = gamma_after_a_pass(steered_layer(DEVICE), x)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert gamma_after_a_pass(steered_layer(DEVICE), x) == expected

    layer = steered_layer(DEVICE).half()
    # FSDP's mixed precision rounds a buffer in this way.
    layer.gamma_value.data = layer.gamma_value.half()
    assert gamma_after_a_pass(layer, x.half()) == pytest.approx(expected, rel=0.01)
    assert layer.gamma_value.dtype == torch.float64


# The layer's state.


def test_a_resumed_run_equals_an_unbroken_one():
    x = torch.randn(50, 3)
    y = torch.randint(3, (50,))
    layers = [steered_layer("cpu") for _ in range(2)]
    optimizers = [torch.optim.Adam(tel.param_groups(layer, 0.01)) for layer in layers]
    random_state = torch.get_rng_state()

    train_classifier(layers[0], optimizers[0], x, y, steps=3)
    layers[1].load_state_dict(through_a_file(layers[0].state_dict()))
    optimizers[1].load_state_dict(through_a_file(optimizers[0].state_dict()))
    for layer, optimizer in zip(layers, optimizers, strict=True):
        train_classifier(layer, optimizer, x, y, steps=3)

    assert_close(layers[1].state_dict().values(), layers[0].state_dict().values(), 0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert list(layers[0].state_dict()) == list(tel.TreeEnsemble(3, 3).state_dict())


def test_casts_and_copies_keep_the_steered_gamma_and_setting_it_restarts():
    layer = steered_layer(DEVICE)
    x = make_rows()
    gamma = gamma_after_a_pass(layer, x)
    for other in (copy.deepcopy(layer).half(), pickle.loads(pickle.dumps(layer))):
        assert (other.gamma, other.target_leaves) == (gamma, 2)
    assert "target_leaves=2" in repr(layer)

    layer.gamma = 2.0
    assert gamma_after_a_pass(layer, x) == gamma
    layer.target_leaves = None
    assert gamma_after_a_pass(layer, x) == gamma


def test_a_layer_that_was_pickled_without_the_attribute_has_no_target():
    layer = steered_layer(DEVICE)
    del vars(layer)["_target_leaves"]
    loaded = pickle.loads(pickle.dumps(layer))
    assert loaded.target_leaves is None
    assert gamma_after_a_pass(loaded, make_rows()) == 2


@pytest.mark.parametrize("target", [1, 16, -2, math.nan, math.inf, True, "4"])
def test_a_bad_target_is_refused(target):
    with pytest.raises((TypeError, ValueError), match="target_leaves must be"):
        tel.TreeEnsemble(3, 1, depth=4, target_leaves=target)


# The cost.


class Operators(TorchDispatchMode):
    """Lists the operators that are not views."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view:
            self.calls.append(operator.name())
        return operator(*args, **(kwargs or {}))


@pytest.mark.kernels
def test_steering_adds_two_kernels_and_a_copy_and_reads_nothing_on_the_host(monkeypatch):
    operators = Operators()

    # The interpreter would add operators of its own, so the kernels are listed and not run.
    def list_launch(kernel, _grid):
        return lambda *_, **__: operators.calls.append(kernel.fn.__name__)

    monkeypatch.setattr("triton.runtime.jit.KernelInterface.__getitem__", list_launch)
    # No other test has this shape, so nothing is replayed.
    layer = tel.TreeEnsemble(11, 1, 1, 2, target_leaves=2, backend="triton_sparse", device=DEVICE)
    x = torch.randn(37, 11, device=DEVICE)
    with operators:
        layer(x)
    main_pass = operators.calls.index("tel_triton::forward_with_memo")
    added = ["aten::clone", "aten::new_empty", "tally_kernel", "move_gamma_kernel"]
    assert operators.calls[:main_pass] == added
