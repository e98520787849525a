"""LazyAdam against AdamW, with each implementation of the rows' update."""

import copy
import io
from importlib import import_module

import numpy as np
import pytest
import torch
from cases import DEVICE, assert_close
from torch import nn
from torch.optim import AdamW, lr_scheduler

import tel_triton as tel
from tel_triton import optimizer as lazy

OPTIONS = {"lr": 0.05, "betas": (0.8, 0.999), "eps": 1e-3, "weight_decay": 0.3}


@pytest.fixture(
    params=[
        "cpu.adam",
        "optimizer",
        pytest.param("kernels.adam", marks=pytest.mark.kernels, id="triton"),
    ]
)
def device(request, monkeypatch):
    """Of the test's parameters, whose rows this implementation updates."""
    update, calls = import_module(f"tel_triton.{request.param}").update_rows, []
    monkeypatch.setattr(lazy, "row_update_for", lambda parameter: calls.append(1) or update)
    yield DEVICE if request.param == "kernels.adam" else "cpu"
    assert calls


def take_steps(kind, start, gradients, **options):
    parameter = nn.Parameter(start.clone())
    optimizer = kind([parameter], **OPTIONS | options)
    for parameter.grad in gradients:
        optimizer.step()
    return parameter


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.float64, 1e-13)])
@pytest.mark.parametrize(("shape", "sparse_dim"), [((3, 7, 5), 2), ((3, 500), 2), ((4, 1100), 1)])
def test_it_is_adamw_when_every_row_is_touched(device, shape, sparse_dim, dtype, tolerance):
    start, *gradients = torch.randn(6, *shape, dtype=dtype, device=device)
    got = take_steps(tel.LazyAdam, start, [each.to_sparse(sparse_dim) for each in gradients])
    assert_close(
        [got], [take_steps(AdamW, start.double(), [each.double() for each in gradients])], tolerance
    )


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.0, 0.0)])
def test_each_row_takes_adamws_steps_on_its_own_gradients(device, betas):
    start, *gradients = torch.randn(9, 2, 4, 3, device=device)
    touched = torch.rand(8, 2, 4, device=device) < 0.5
    touched[:, 0, 0], touched[:-1, 1, 1], touched[-1, 1, 1], touched[3] = False, False, True, False
    sparse = [
        (gradient * mask[..., None]).to_sparse(2)
        for gradient, mask in zip(gradients, touched, strict=True)
    ]
    got = take_steps(tel.LazyAdam, start, sparse, betas=betas)
    for row in np.ndindex(2, 4):
        own = [
            gradient[row] for gradient, mask in zip(gradients, touched, strict=True) if mask[row]
        ]
        assert_close([got[row]], [take_steps(AdamW, start[row], own, betas=betas)], 1e-5)


def test_repeated_rows_strided_parameters_and_dense_steps_between(device):
    start, *gradients = torch.randn(6, 3, 4, 2, device=device).mT
    halves = (gradients[1] / 2).to_sparse(2)
    repeated = torch.sparse_coo_tensor(
        halves.indices().repeat(1, 2),
        halves.values().repeat(2, 1),
        halves.shape,
        check_invariants=True,
    )
    mixed = [
        gradients[0].contiguous(),
        repeated,
        gradients[2],
        gradients[3].to_sparse(1),
        gradients[4].to_sparse(),
    ]
    assert_close(
        [take_steps(tel.LazyAdam, start, mixed)], [take_steps(AdamW, start, gradients)], 1e-6
    )


@pytest.mark.parametrize(
    "device",
    ["optimizer", pytest.param("kernels.adam", marks=pytest.mark.kernels, id="triton")],
    indirect=True,
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(device, dtype):
    start, *gradients = torch.randn(3, 2, 9, 4, device=device).to(dtype)
    got = take_steps(tel.LazyAdam, start, [each.to_sparse(2) for each in gradients], lr=0.5)
    expected = take_steps(AdamW, start.double(), [each.double() for each in gradients], lr=0.5)
    assert_close([got], [expected], 2 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_dense_gradients_take_adamws_steps(dtype):
    start, *gradients = torch.randn(4, 5, 3, dtype=dtype)
    torch.testing.assert_close(
        take_steps(tel.LazyAdam, start, gradients), take_steps(AdamW, start, gradients)
    )


class Training:
    def __init__(self, gamma=1.0, dtype=torch.float64):
        torch.manual_seed(0)
        head = tel.TreeEnsemble(4, 2, 2, 7, gamma=gamma, sparse_grad=True, dtype=dtype)
        self.model = nn.Sequential(nn.Embedding(50, 4, sparse=True), nn.Linear(4, 4), head).to(
            dtype
        )
        self.optimizer = tel.LazyAdam(
            tel.param_groups(self.model, 0.02, weight_decay=0.1), eps=np.float64(1e-30)
        )
        rates = [group["lr"] for group in self.optimizer.param_groups]
        self.schedulers = [
            lr_scheduler.OneCycleLR(self.optimizer, rates, 10),
            tel.GammaScheduler(self.model, gamma / 2, 6, self.optimizer),
        ]
        self.parts = [self.model, self.optimizer, *self.schedulers]

    def run(self, steps, scaler=None):
        scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
        for step in steps:
            self.optimizer.zero_grad()
            scaler.scale((self.model(torch.arange(step, step + 9)) - 1).square().mean()).backward()
            scaler.step(self.optimizer)
            scaler.update()
            for scheduler in self.schedulers:
                scheduler.step()
        return self.model(torch.arange(50))


def test_with_param_groups_and_schedulers_training_is_the_same_at_any_gamma():
    expected = Training().run(range(6))
    assert_close([Training(0.01).run(range(6))], [expected], 1e-9)
    assert expected[:14].mean() > Training().run([])[:14].mean() + 0.05


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_resumed_run_goes_on_as_it_would_have(dtype):
    first, resumed = Training(dtype=dtype), Training(dtype=dtype)
    first.run(range(3))
    first.optimizer.state[first.model[2].leaf_weight]["step"] += 1000  # which bfloat16 would round
    torch.save([part.state_dict() for part in first.parts], file := io.BytesIO())
    for part, state in zip(resumed.parts, torch.load(io.BytesIO(file.getvalue())), strict=True):
        part.load_state_dict(state)
    assert torch.equal(resumed.run(range(3, 6)), first.run(range(3, 6)))
    torch.testing.assert_close(
        resumed.optimizer.state_dict()["state"], first.optimizer.state_dict()["state"]
    )


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_a_grad_scaler_changes_nothing_but_skips_an_overflow():
    scaled, plain = Training(dtype=torch.float32), Training(dtype=torch.float32)
    before = scaled.run(range(4), torch.amp.GradScaler("cpu"))
    assert_close([before], [plain.run(range(4))], 1e-5)
    weights = copy.deepcopy(list(scaled.model.parameters()))
    scaled.run([4], torch.amp.GradScaler("cpu", init_scale=torch.inf))
    assert_close(scaled.model.parameters(), weights, 0)


def test_a_closure_and_a_step_between_forward_and_backward():
    layer, x = tel.TreeEnsemble(3, 2, sparse_grad=True), torch.randn(5, 3)
    optimizer, stale = tel.LazyAdam(layer.parameters()), layer(x).sum()
    assert optimizer.step(lambda: layer(x).sum().backward() or 7) == 7
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_bad_arguments_and_another_models_state_are_named():
    layer, other = (
        tel.TreeEnsemble(3, 2, sparse_grad=True),
        tel.TreeEnsemble(2, 2, sparse_grad=True),
    )
    for name, value in {"lr": -1, "eps": torch.nan, "weight_decay": -1, "betas": (0.9, 1)}.items():
        with pytest.raises(ValueError, match=f"^{name} must"):
            tel.LazyAdam(layer.parameters(), **{name: value})
    optimizers = [tel.LazyAdam(each.parameters()) for each in (layer, other)]
    for each in (layer, other):
        each(torch.randn(5, each.in_features)).sum().backward()
    optimizers[1].step()
    optimizers[0].load_state_dict(optimizers[1].state_dict())
    with pytest.raises(ValueError, match=r"state has shape \[10, 15, 2\]"):
        optimizers[0].step()
