"""The results that two algorithms share are right, whichever of them the probe lets run."""

import pytest
import torch
from cases import assert_accurate, assert_close, exact, make, run

pytest.importorskip("triton")

from tel_triton.kernels.sparse import launcher

pytestmark = pytest.mark.kernels
either_algorithm = pytest.mark.parametrize("gamma", [0.01, 100], ids=["sparse", "dense"])


@either_algorithm
@pytest.mark.parametrize(
    "shape",
    [(70, 5, 3, 1, 10), (5, 131, 131, 1, 7)],
    ids=["gradients zeroed first", "gradients never zeroed"],
)
def test_in_deterministic_mode_the_algorithm_not_chosen_leaves_no_trace(
    shape, gamma, deterministic
):
    # In this mode, new memory holds NaN.
    assert_accurate(make(*shape), "triton", gamma=gamma)


@pytest.mark.emulated
@either_algorithm
def test_half_precision_sums_are_rounded_whichever_algorithm_made_them(
    gamma, nan_in_new_gradients, monkeypatch, launches
):
    monkeypatch.setattr(launcher, "FLAG_DEPTH", 8)
    tensors = make(6, 4, 2, 1, 8, dtype=torch.bfloat16)
    assert_close(run(tensors, "triton", gamma=gamma), exact(tensors, gamma=gamma), 2**-7)
    assert {"probe", "flag_touched"} <= {name for name, _, _ in launches}


@either_algorithm
def test_a_deterministic_backward_in_half_precision_finds_its_flags_once(
    gamma, deterministic, monkeypatch, launches
):
    monkeypatch.setattr(launcher, "FLAG_DEPTH", 8)
    tensors = make(6, 4, 2, 1, 8, dtype=torch.bfloat16)
    assert_close(run(tensors, "triton", gamma=gamma), exact(tensors, gamma=gamma), 2**-7)
    assert [name for name, _, _ in launches].count("flag_touched") == 1
