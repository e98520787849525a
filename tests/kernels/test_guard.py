"""The check on the compiler, with a kernel made wrong."""

import warnings

import pytest
import torch
from cases import DEVICE, assert_accurate, assert_close, exact, make
from torch.autograd.functional import jacobian

import tel_triton as tel

pytest.importorskip("triton")
from tel_triton.kernels import guard
from tel_triton.kernels.dense import launcher
from tel_triton.kernels.runtime import replay

pytestmark = pytest.mark.kernels


@pytest.fixture(autouse=True)
def _unchecked(monkeypatch):
    for name, value in {
        "INTERPRETED": False,
        "_passed": set(),
        "_failed": set(),
        "ROWS": 9,
    }.items():
        monkeypatch.setattr(guard, name, value)
    guard._warn_once.cache_clear()


@pytest.mark.emulated
def test_right_kernels_are_checked_once_and_in_silence(monkeypatch):
    state, checks, fault = torch.get_rng_state(), [], guard._result_fault
    monkeypatch.setattr(guard, "_result_fault", lambda *args: checks.append(args) or fault(*args))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for rows, trees in [(5, 2), (7, 3)]:
            assert_accurate(make(rows, 4, 2, trees, 5), "triton")
    assert len(checks) == 2  # forward and backward
    assert torch.equal(state, torch.get_rng_state())


def test_the_first_backward_may_be_batched():
    x, *weights = (tensor.to(DEVICE) for tensor in make(5, 4, 2, 2, 5))
    found, right = (
        jacobian(
            lambda x, name=name: tel.tree_ensemble(x, *weights, backend=name)[0], x, vectorize=True
        )
        for name in ("triton", "reference")
    )
    assert_close([found], [right])


def blocks_launched(launches):
    return [name for name, *_ in launches if name.startswith("dense")]


def test_a_check_that_a_capture_prevents_is_made_by_a_later_call(monkeypatch, launches):
    tensors = make(5, 4, 2, 2, 5)
    with monkeypatch.context() as capture:
        capture.setattr(guard, "is_capturing", lambda _: True)
        with pytest.warns(UserWarning, match="Run one step before the capture"):
            y = tel.tree_ensemble(*(tensor.to(DEVICE) for tensor in tensors), backend="triton")
    assert_close([y], exact(tensors)[:1])
    assert blocks_launched(launches) == []

    assert_accurate(tensors, "triton")
    assert blocks_launched(launches) == ["dense_forward_kernel", "dense_backward_kernel"]


def test_a_backward_outside_the_capture_finds_its_tape_written(monkeypatch, deterministic):
    tensors = make(5, 4, 2, 2, 5)
    inputs = [tensor.to(DEVICE).detach().requires_grad_() for tensor in tensors]
    with monkeypatch.context() as capture:
        capture.setattr(guard, "is_capturing", lambda _: True)
        with pytest.warns(UserWarning, match="Run one step before the capture"):
            y = tel.tree_ensemble(*inputs, backend="triton")
    gradients = torch.autograd.grad(y.sum(), inputs)
    assert_close([y, *gradients], exact(tensors, grad_y=torch.ones(5, 2)))


def test_a_kernel_that_does_not_compile_gives_a_warning_and_the_right_result(monkeypatch):
    launch = launcher.launch

    def refused(kernel, *args, **named):
        if "MERGE" in named and replay._collected.get() is None:
            raise RuntimeError("PassManager::run failed")
        launch(kernel, *args, **named)

    monkeypatch.setattr(launcher, "launch", refused)
    with pytest.warns(UserWarning, match="do not compile .* PassManager::run failed") as caught:
        assert_accurate(make(5, 4, 2, 2, 5), "triton")
    assert len(caught) == 1


@pytest.mark.parametrize("formula", ["SPLIT", "MERGE"])  # the second is in backward alone
def test_a_wrong_kernel_gives_a_warning_and_the_right_result(formula, monkeypatch):
    launch, wrong = launcher.launch, []

    def miscompiled(kernel, *args, **named):
        if formula in named:
            named[formula] = named[formula].replace("subtract", "add")
            wrong.append(kernel)
        launch(kernel, *args, **named)

    monkeypatch.setattr(launcher, "launch", miscompiled)
    with pytest.warns(UserWarning, match="tensor-core kernels are wrong") as caught:
        assert_accurate(make(5, 4, 2, 2, 5), "triton")
        assert_accurate(make(7, 4, 2, 3, 5), "triton")
    assert len(caught) == 1
    assert len(wrong) == 2  # once to compile it, and once to check it
