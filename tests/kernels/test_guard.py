"""The check on the compiler, with a kernel made wrong."""

import warnings

import pytest
import torch
from cases import DEVICE, assert_accurate, assert_close, make
from torch.autograd.functional import jacobian

import tel_triton as tel

pytest.importorskip("triton")
from tel_triton.kernels import dense, dense_launch, guard, mild

pytestmark = pytest.mark.kernels


@pytest.fixture(autouse=True)
def _unchecked(monkeypatch):
    for name, value in {"INTERPRETED": False, "_passed": set(), "_failed": set(), "ROWS": 9}.items():
        monkeypatch.setattr(guard, name, value)


@pytest.mark.emulated
def test_right_kernels_are_checked_once_and_in_silence(monkeypatch):
    state, checks, fault = torch.get_rng_state(), [], guard._fault
    monkeypatch.setattr(guard, "_fault", lambda *args: checks.append(args) or fault(*args))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for rows, trees in [(5, 2), (7, 3)]:
            assert_accurate(make(rows, 4, 2, trees, 5), "triton")
    assert len(checks) == 2  # forward and backward
    assert torch.equal(state, torch.get_rng_state())


def test_the_first_backward_may_be_batched():
    x, *weights = (tensor.to(DEVICE) for tensor in make(5, 4, 2, 2, 5))
    found, right = (
        jacobian(lambda x, name=name: tel.tree_ensemble(x, *weights, backend=name)[0], x, vectorize=True)
        for name in ("triton", "reference")
    )
    assert_close([found], [right])


@pytest.mark.skipif(not guard.INTERPRETED, reason="it watches the interpreter")
@pytest.mark.filterwarnings("ignore:overflow encountered in cast")  # of the terms that are not used
@pytest.mark.parametrize("depth", [3, 6, 7])
def test_the_check_takes_both_kinds_of_terms(depth, monkeypatch):
    seen, try_mild = set(), mild.try_mild
    monkeypatch.setattr(dense, "try_mild", lambda *args: seen.add(bool((found := try_mild(*args))[0])) or found)
    tel.tree_ensemble(*make(5, 40, 2, 1, depth), backend="triton_dense")
    assert seen == {False, True}


@pytest.mark.parametrize("formula", ["SPLIT", "MERGE"])  # the second is in backward alone
def test_a_wrong_kernel_gives_a_warning_and_the_right_result(formula, monkeypatch):
    launch, wrong = dense_launch.launch, []

    def miscompiled(kernel, *args, **named):
        if formula in named:
            named[formula] = named[formula].replace("subtract", "add")
            wrong.append(kernel)
        launch(kernel, *args, **named)

    monkeypatch.setattr(dense_launch, "launch", miscompiled)
    with pytest.warns(UserWarning, match="tensor-core kernels are wrong") as caught:
        assert_accurate(make(5, 4, 2, 2, 5), "triton")
        assert_accurate(make(7, 4, 2, 3, 5), "triton")
    assert len(caught) == 1
    assert len(wrong) == 2  # once to compile it, and once to check it
