"""Recording a pass, and replaying it on other tensors."""

import gc
import weakref
from unittest.mock import MagicMock

import pytest
import torch
from cases import DEVICE, assert_close, exact, make, run

import tel_triton as tel
from tel_triton import dispatch
from tel_triton.problem import Problem
from tel_triton.routing import LOGISTIC

pytest.importorskip("triton")

from tel_triton.kernels import passes
from tel_triton.kernels.runtime import script


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("backend", "shape", "dtype"),
    [
        ("triton_sparse", (5, 4, 2, 3, 2), torch.float32),
        ("triton_dense", (5, 5, 2, 1, 7), torch.float16),
        ("triton_dense", (5, 130, 33, 2, 2), torch.float32),
    ],
)
def test_a_replay_uses_its_own_tensors_and_gamma(backend, shape, dtype, monkeypatch):
    def check_a_step(seed):
        tensors = make(*shape, dtype=dtype, seed=seed)
        gamma = 1.0 + seed
        tolerance = max(1e-4, torch.finfo(dtype).eps)
        assert_close(run(tensors, backend, gamma=gamma), exact(tensors, gamma=gamma), tolerance)

    # The second step is recorded.
    check_a_step(seed=0)
    check_a_step(seed=1)
    monkeypatch.setattr(passes, "run", lambda *_: pytest.fail("the pass was not replayed"))
    check_a_step(seed=2)
    check_a_step(seed=3)


@pytest.mark.kernels
def test_a_replay_tells_apart_tensors_that_were_once_the_same():
    tensors = [tensor.to(DEVICE) for tensor in make(4, 2, 2, 1, 2)]
    x = tensors[0]
    problem = Problem(*tensors, torch.ones((), device=DEVICE), LOGISTIC, True, x.dtype)
    for _ in range(3):
        dispatch.backward(problem, "triton", (), x, [True] * 4)

    grad_y = torch.randn_like(x)
    gradients = dispatch.backward(problem, "triton", (), grad_y, [True] * 4)
    assert_close(gradients, exact(tensors, routing="logistic", grad_y=grad_y)[1:])


@pytest.mark.kernels
def test_recording_a_pass_keeps_no_tensor():
    """An output that outlived its step would tie the weights' gradients to that step's stream.

    That would spoil the capture of a CUDA graph.
    """
    tensors = [tensor.to(DEVICE).requires_grad_() for tensor in make(6, 3, 2, 1, 2)]
    # With the collector off, a cycle of references counts as keeping the tensor.
    gc.disable()
    try:
        outputs = [
            weakref.ref(tel.tree_ensemble(*tensors, backend="triton_sparse")) for _ in range(3)
        ]
        assert [output() for output in outputs] == [None] * 3
    finally:
        gc.enable()


def test_on_a_gpu_a_script_passes_addresses(monkeypatch):
    def new_given():
        """Return x, gamma, no grad_y and a tape. Neither tensor is at the start of its storage."""
        x = torch.empty(9)[1:]
        gamma = 0.5 + torch.rand(()).item()
        tape = torch.empty(80, dtype=torch.uint8)[16:]
        return x, gamma, None, tape

    given = new_given()
    x, gamma, _, tape = given
    y = torch.empty(4, 2)
    scratch = torch.empty(6)
    kernel = MagicMock()
    # Each view here starts 8 bytes into its tensor.
    arguments = [x, gamma, tape.view(torch.int16)[4:], (y[1:], None), scratch, scratch[2:], 7]
    recorded = script.Script([script.Launch(kernel, (1, 1, 1), arguments)], given, [y])

    monkeypatch.setattr(script, "takes_addresses", lambda _: True)
    given = new_given()
    x, gamma, _, tape = given
    (y,) = recorded(given)

    launched = kernel[1, 1, 1].call_args.args
    assert launched[:4] == (x.data_ptr(), gamma, tape.data_ptr() + 8, (y.data_ptr() + 8, None))
    scratch_address, view_address, constant = launched[4:]
    assert view_address - scratch_address == 8
    assert constant == 7
