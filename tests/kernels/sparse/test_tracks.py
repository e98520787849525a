"""Tracks that fill, so that a walk takes several legs."""

import pytest
import torch
from cases import assert_close, exact, make, run, use_settings

pytest.importorskip("triton")

from tel_triton.kernels import choice
from tel_triton.kernels.sparse import launcher

pytestmark = [
    pytest.mark.kernels,
    pytest.mark.emulated,
    # NumPy warns of NaN in the interpreter.
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]


@pytest.mark.parametrize(("programs", "dtype"), [(0, torch.bfloat16), (16, torch.float32)])
def test_a_track_that_fills(programs, dtype, either_mode, monkeypatch):
    use_settings(monkeypatch, walk_programs=programs)
    # 8-byte records for 32 rows in 2 trees. Each has 16 slots, which hold no more than one path.
    monkeypatch.setattr(launcher, "TAPE_BYTES", 8 * 32 * 2 * 16)
    tensors = make(7, 3, 2, 2, 3, dtype=dtype)
    tolerance = max(1e-5, torch.finfo(dtype).eps / 2)
    assert_close(run(tensors, "triton_sparse", gamma=3), exact(tensors, gamma=3), tolerance)


@pytest.mark.parametrize("gamma", [2, 100])
def test_a_forks_gradient_is_the_same_however_many_legs_it_takes(gamma, monkeypatch):
    use_settings(monkeypatch, walk_programs=0)
    tensors = make(1, 3, 2, 2, 5)
    grad_y = torch.randn(1, 2)
    in_one = run(tensors, "triton_sparse", gamma=gamma, grad_y=grad_y)

    monkeypatch.setattr(launcher, "TAPE_BYTES", 1)
    choice.choose.cache_clear()
    in_many = run(tensors, "triton_sparse", gamma=gamma, grad_y=grad_y)

    for first, second in zip(in_one[2:], in_many[2:], strict=True):
        assert torch.equal(first, second)
