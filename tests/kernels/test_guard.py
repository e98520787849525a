"""The check that the dense kernels agree with the sparse algorithm, and what follows if not."""

import warnings
from contextlib import contextmanager
from unittest.mock import Mock, patch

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
def _fresh_guard(monkeypatch):
    """Make the guard check even the interpreter, on few rows, and forget its earlier verdicts."""
    monkeypatch.setattr(guard, "INTERPRETED", False)
    monkeypatch.setattr(guard, "ROWS", 9)
    monkeypatch.setattr(guard, "_passed", set())
    monkeypatch.setattr(guard, "_failed", set())
    guard._warn_once.cache_clear()


@contextmanager
def capturing_a_graph():
    """Tell the guard that a CUDA graph is being captured, and expect its warning."""
    with (
        patch.object(guard, "is_capturing", return_value=True),
        pytest.warns(UserWarning, match="Run one step before the capture"),
    ):
        yield


def dense_kernels(launches):
    return [name for name, _, _ in launches if name.startswith("dense")]


@pytest.mark.emulated
def test_right_kernels_are_checked_once_and_in_silence(monkeypatch):
    random_state = torch.get_rng_state()
    check = Mock(wraps=guard._result_fault)
    monkeypatch.setattr(guard, "_result_fault", check)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_accurate(make(5, 4, 2, 2, 5), "triton")
        assert_accurate(make(7, 4, 2, 3, 5), "triton")
    # One check is of forward, and one of backward.
    assert check.call_count == 2
    assert torch.equal(torch.get_rng_state(), random_state)


def test_the_first_backward_may_be_batched():
    tensors = [tensor.to(DEVICE) for tensor in make(5, 4, 2, 2, 5)]

    def jacobian_by(backend):
        def first_row(x):
            return tel.tree_ensemble(x, *tensors[1:], backend=backend)[0]

        return jacobian(first_row, tensors[0], vectorize=True)

    assert_close([jacobian_by("triton")], [jacobian_by("reference")])


def test_a_check_that_a_capture_prevents_is_made_by_a_later_call(launches):
    tensors = make(5, 4, 2, 2, 5)
    inputs = [tensor.to(DEVICE) for tensor in tensors]
    with capturing_a_graph():
        y = tel.tree_ensemble(*inputs, backend="triton")
    assert_close([y], exact(tensors)[:1])
    assert dense_kernels(launches) == []

    assert_accurate(tensors, "triton")
    assert dense_kernels(launches) == ["dense_forward_kernel", "dense_backward_kernel"]


def test_a_backward_outside_the_capture_finds_its_tape_written(deterministic):
    tensors = make(5, 4, 2, 2, 5)
    inputs = [tensor.to(DEVICE).detach().requires_grad_() for tensor in tensors]
    with capturing_a_graph():
        y = tel.tree_ensemble(*inputs, backend="triton")
    gradients = torch.autograd.grad(y.sum(), inputs)
    assert_close([y, *gradients], exact(tensors, grad_y=torch.ones(5, 2)))


def test_a_kernel_that_does_not_compile_gives_a_warning_and_the_right_result(monkeypatch):
    def launch_or_fail(kernel, *arguments, **named):
        is_backward = "MERGE_FORMULA" in named
        is_only_listed = replay._collected.get() is not None
        if is_backward and not is_only_listed:
            raise RuntimeError("PassManager::run failed")
        replay.launch(kernel, *arguments, **named)

    monkeypatch.setattr(launcher, "launch", launch_or_fail)
    with pytest.warns(UserWarning, match="do not compile .* PassManager::run failed") as caught:
        assert_accurate(make(5, 4, 2, 2, 5), "triton")
    assert len(caught) == 1


# Both passes have the first formula, and only backward has the second.
@pytest.mark.parametrize("formula", ["SPLIT_FORMULA", "MERGE_FORMULA"])
def test_a_wrong_kernel_gives_a_warning_and_the_right_result(formula, monkeypatch):
    wrong_launches = []

    def launch_miscompiled(kernel, *arguments, **named):
        if formula in named:
            named[formula] = named[formula].replace("subtract", "add")
            wrong_launches.append(kernel)
        replay.launch(kernel, *arguments, **named)

    monkeypatch.setattr(launcher, "launch", launch_miscompiled)
    with pytest.warns(UserWarning, match="tensor-core kernels are wrong") as caught:
        assert_accurate(make(5, 4, 2, 2, 5), "triton")
        assert_accurate(make(7, 4, 2, 3, 5), "triton")
    assert len(caught) == 1
    # One is to compile it, and one to check it. It is never launched on the user's tensors.
    assert len(wrong_launches) == 2
