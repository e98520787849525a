"""`LazyAdam` against AdamW, with each implementation of the update of rows."""

import copy
from importlib import import_module
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from cases import DEVICE, assert_close
from torch import nn
from torch.optim import AdamW, lr_scheduler

import tel_triton as tel
from tests.layer.helpers import through_a_file

OPTIONS = {"lr": 0.05, "betas": (0.8, 0.999), "eps": 1e-3, "weight_decay": 0.3}

# The modules that have an `update_rows`.
NUMBA = pytest.param("cpu.adam", id="numba")
PYTORCH = pytest.param("optimizer", id="pytorch")
TRITON = pytest.param("kernels.adam", marks=pytest.mark.kernels, id="triton")


@pytest.fixture(params=[NUMBA, PYTORCH, TRITON])
def device(request, monkeypatch):
    """Make one implementation update every row, and return the device that it runs on."""
    module = import_module(f"tel_triton.{request.param}")
    choose_update = Mock(return_value=module.update_rows)
    monkeypatch.setattr("tel_triton.optimizer.row_update_for", choose_update)
    yield DEVICE if request.param == "kernels.adam" else "cpu"
    assert choose_update.called


def take_steps(optimizer_class, start, gradients, **options):
    """The value of a parameter after one step for each gradient."""
    parameter = nn.Parameter(start.clone())
    optimizer = optimizer_class([parameter], **(OPTIONS | options))
    for gradient in gradients:
        parameter.grad = gradient
        optimizer.step()
    return parameter


def start_and_gradients(steps, shape, **options):
    """A random parameter, and a list of random gradients for it."""
    values = torch.randn(1 + steps, *shape, **options)
    return values[0], list(values[1:])


def adamw_in_float64(start, gradients, **options):
    doubles = [gradient.double() for gradient in gradients]
    return take_steps(AdamW, start.double(), doubles, **options)


# Single parameters.


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_dense_gradients_take_adamws_steps(dtype):
    start, gradients = start_and_gradients(3, (5, 3), dtype=dtype)
    result = take_steps(tel.LazyAdam, start, gradients)
    torch.testing.assert_close(result, take_steps(AdamW, start, gradients))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.float64, 1e-13)])
@pytest.mark.parametrize(("shape", "sparse_dim"), [((3, 7, 5), 2), ((3, 500), 2), ((4, 1100), 1)])
def test_it_is_adamw_when_every_row_is_touched(device, shape, sparse_dim, dtype, tolerance):
    start, gradients = start_and_gradients(5, shape, dtype=dtype, device=device)
    sparse_gradients = [gradient.to_sparse(sparse_dim) for gradient in gradients]
    result = take_steps(tel.LazyAdam, start, sparse_gradients)
    assert_close([result], [adamw_in_float64(start, gradients)], tolerance)


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.0, 0.0)])
def test_each_row_takes_adamws_steps_on_its_own_gradients(device, betas):
    start, gradients = start_and_gradients(8, (2, 4, 3), device=device)
    # Whether each step touches each row. One row is never touched, one only by the last step, and
    # one step touches none.
    is_touched = torch.rand(8, 2, 4, device=device) < 0.5
    is_touched[:, 0, 0] = False
    is_touched[:, 1, 1] = False
    is_touched[-1, 1, 1] = True
    is_touched[3] = False
    steps = list(zip(gradients, is_touched, strict=True))

    sparse_gradients = [gradient.where(mask[..., None], 0).to_sparse(2) for gradient, mask in steps]
    result = take_steps(tel.LazyAdam, start, sparse_gradients, betas=betas)
    for row in np.ndindex(2, 4):
        own_gradients = [gradient[row] for gradient, mask in steps if mask[row]]
        expected = take_steps(AdamW, start[row], own_gradients, betas=betas)
        assert_close([result[row]], [expected], 1e-5)


def with_each_row_twice(gradient):
    """An equal sparse gradient that is not coalesced."""
    half = (gradient / 2).to_sparse(2)
    indices = half.indices().repeat(1, 2)
    values = half.values().repeat(2, 1)
    return torch.sparse_coo_tensor(indices, values, half.shape, check_invariants=True)


def test_a_strided_parameter_takes_gradients_in_any_mix_of_layouts(device):
    start, gradients = start_and_gradients(5, (3, 4, 2), device=device)
    start = start.mT
    gradients = [gradient.mT for gradient in gradients]
    mixed = [
        gradients[0].contiguous(),
        with_each_row_twice(gradients[1]),
        gradients[2],
        gradients[3].to_sparse(1),
        gradients[4].to_sparse(3),
    ]
    result = take_steps(tel.LazyAdam, start, mixed)
    assert_close([result], [take_steps(AdamW, start, gradients)], 1e-6)


@pytest.mark.parametrize("device", [PYTORCH, TRITON], indirect=True)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(device, dtype):
    start, gradients = start_and_gradients(2, (2, 9, 4), device=device)
    start = start.to(dtype)
    gradients = [gradient.to(dtype) for gradient in gradients]
    sparse_gradients = [gradient.to_sparse(2) for gradient in gradients]
    result = take_steps(tel.LazyAdam, start, sparse_gradients, lr=0.5)
    expected = adamw_in_float64(start, gradients, lr=0.5)
    assert_close([result], [expected], 2 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("device", [PYTORCH, TRITON], indirect=True)
def test_float16_gradients_whose_squares_would_underflow(device):
    start, gradients = start_and_gradients(3, (2, 9, 4), device=device)
    start = torch.zeros_like(start, dtype=torch.float16)
    gradients = [(1e-4 * gradient).half() for gradient in gradients]
    sparse_gradients = [gradient.to_sparse(2) for gradient in gradients]
    result = take_steps(tel.LazyAdam, start, sparse_gradients, eps=1e-8)
    expected = adamw_in_float64(start, gradients, eps=1e-8)
    assert_close([result], [expected], 2 * torch.finfo(torch.float16).eps)


# Whole models.

VOCABULARY = 50
BATCH_SIZE = 9


class Training:
    """A model with dense and sparse gradients, under schedules of both the rate and gamma."""

    def __init__(self, gamma=1.0, dtype=torch.float64):
        torch.manual_seed(0)
        self.head = tel.TreeEnsemble(
            4, 2, num_trees=2, depth=7, gamma=gamma, sparse_grad=True, dtype=dtype
        )
        embedding = nn.Embedding(VOCABULARY, 4, sparse=True)
        self.model = nn.Sequential(embedding, nn.Linear(4, 4), self.head).to(dtype)

        groups = tel.param_groups(self.model, 0.02, weight_decay=0.1)
        self.optimizer = tel.LazyAdam(groups, eps=np.float64(1e-30))
        rates = [group["lr"] for group in self.optimizer.param_groups]
        self.schedulers = [
            lr_scheduler.OneCycleLR(self.optimizer, rates, 10),
            tel.GammaScheduler(self.model, gamma / 2, 6, self.optimizer),
        ]
        self.parts = [self.model, self.optimizer, *self.schedulers]

    def run(self, steps, scaler=None):
        """Train the outputs towards 1 for these step numbers, and return every token's output."""
        if scaler is None:
            scaler = torch.amp.GradScaler("cpu", enabled=False)
        for step in steps:
            tokens = torch.arange(step, step + BATCH_SIZE)
            self.optimizer.zero_grad()
            loss = (self.model(tokens) - 1).square().mean()
            scaler.scale(loss).backward()
            scaler.step(self.optimizer)
            scaler.update()
            for scheduler in self.schedulers:
                scheduler.step()
        return self.model(torch.arange(VOCABULARY))


def test_with_param_groups_and_schedulers_training_is_the_same_at_any_gamma():
    trained = Training(gamma=1.0).run(range(6))
    assert_close([Training(gamma=0.01).run(range(6))], [trained], 1e-9)

    untrained = Training().run([])
    seen_tokens = slice(5 + BATCH_SIZE)
    assert trained[seen_tokens].mean() > untrained[seen_tokens].mean() + 0.05


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_resumed_run_goes_on_as_it_would_have(dtype):
    first = Training(dtype=dtype)
    resumed = Training(dtype=dtype)
    first.run(range(3))
    # bfloat16 would round counts of this size.
    first.optimizer.state[first.head.leaf_weight]["step"] += 1000

    states = through_a_file([part.state_dict() for part in first.parts])
    for part, state in zip(resumed.parts, states, strict=True):
        part.load_state_dict(state)
    assert torch.equal(resumed.run(range(3, 6)), first.run(range(3, 6)))
    torch.testing.assert_close(
        resumed.optimizer.state_dict()["state"], first.optimizer.state_dict()["state"]
    )


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_a_grad_scaler_changes_nothing_but_skips_an_overflow():
    scaled = Training(dtype=torch.float32)
    plain = Training(dtype=torch.float32)
    output = scaled.run(range(4), torch.amp.GradScaler("cpu"))
    assert_close([output], [plain.run(range(4))], 1e-5)

    weights_before = copy.deepcopy(list(scaled.model.parameters()))
    scaled.run([4], torch.amp.GradScaler("cpu", init_scale=torch.inf))
    assert_close(scaled.model.parameters(), weights_before, 0)


def test_a_step_calls_its_closure_and_makes_an_earlier_forward_stale():
    layer = tel.TreeEnsemble(3, 2, sparse_grad=True)
    optimizer = tel.LazyAdam(layer.parameters())
    x = torch.randn(5, 3)
    earlier_loss = layer(x).sum()

    def closure():
        layer(x).sum().backward()
        return 7

    assert optimizer.step(closure) == 7
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        earlier_loss.backward()


# Errors.


@pytest.mark.parametrize(
    ("name", "value"), [("lr", -1), ("eps", torch.nan), ("weight_decay", -1), ("betas", (0.9, 1))]
)
def test_bad_arguments_are_named(name, value):
    layer = tel.TreeEnsemble(3, 2, sparse_grad=True)
    with pytest.raises(ValueError, match=f"^{name} must"):
        tel.LazyAdam(layer.parameters(), **{name: value})


def test_the_state_of_a_model_of_another_shape_is_refused():
    def optimizer_with_gradients(features):
        layer = tel.TreeEnsemble(features, 2, sparse_grad=True)
        layer(torch.randn(5, features)).sum().backward()
        return tel.LazyAdam(layer.parameters())

    other = optimizer_with_gradients(features=2)
    other.step()
    optimizer = optimizer_with_gradients(features=3)
    optimizer.load_state_dict(other.state_dict())
    with pytest.raises(ValueError, match=r"state has shape \[10, 15, 2\]"):
        optimizer.step()
