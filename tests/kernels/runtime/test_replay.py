"""Recording a pass, and replaying it on other tensors."""

import gc
import weakref
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from cases import DEVICE, assert_close, exact, make, run

import tel_triton as tel
from tel_triton import dispatch
from tel_triton.problem import Problem
from tel_triton.routing import LOGISTIC

pytest.importorskip("triton")

import triton

from tel_triton.kernels import passes
from tel_triton.kernels.runtime import device, replay, script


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


# As on a GPU. Triton's own class of compiled kernel is used, with a mock for its launcher.

GRID = (3, 1, 1)
# A launcher takes the grid, the stream, the function and its metadata, then three arguments for
# the hooks, and then the kernel's.
STREAM = 3
HOOKS = slice(6, 9)
OWN_ARGUMENTS = slice(9, None)


class LoadedKernel(triton.compiler.CompiledKernel):
    def __init__(self):
        self.name = "loaded"
        self.src = None
        self.module = object()
        self.function = 0xF00
        self.packed_metadata = (4, 1, 0)
        self._run = Mock()

    def __del__(self):
        """There is no module to unload."""


@pytest.fixture
def gpu(monkeypatch):
    """A driver whose launches take addresses, and whose current stream is `gpu.stream`."""
    driver = SimpleNamespace(stream=11, get_current_device=lambda: 0)
    driver.get_current_stream = lambda _device: driver.stream
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(device, "INTERPRETED", False)
    monkeypatch.setattr(script, "takes_addresses", lambda _: True)
    return driver


class Pass:
    """A pass of one launch, on x, gamma and a tape. `runs` counts the calls that are no replay."""

    def __init__(self):
        self.kernel = LoadedKernel()
        self.runs = 0

    def __call__(self, x, gamma=0.5, tape=None):
        def work():
            self.runs += 1
            y = torch.empty(4, 2)
            scratch = torch.empty(6)
            # Each view here starts 8 bytes into its tensor.
            on_tape = None if tape is None else tape.view(torch.int16)[4:]
            arguments = [x, gamma, on_tape, (y[1:], None), (y,), scratch, scratch[2:], 7]
            if (recorded := replay._recorded.get()) is not None:
                recorded.append(script.Launch(self.kernel, GRID, arguments))
            return None, y

        return replay.run(self, (x, gamma, None, tape), work)

    @property
    def launched(self):
        return self.kernel.run.call_args.args


@pytest.fixture
def recorded_pass(gpu):
    run_pass = Pass()
    for _ in range(2):
        run_pass(torch.empty(8))
    return run_pass


def test_on_a_gpu_a_script_passes_addresses(gpu):
    run_pass = Pass()
    for gamma in (0.5, 1.5, 2.5):
        # Neither tensor is at the start of its storage.
        x = torch.empty(9)[1:]
        tape = torch.empty(80, dtype=torch.uint8)[16:]
        nothing, y = run_pass(x, gamma, tape)
    assert run_pass.runs == 2
    assert nothing is None

    *first, scratch_address, view_address, constant = run_pass.launched[OWN_ARGUMENTS]
    in_y = [(y.data_ptr() + 8, None), (y.data_ptr(),)]
    assert first == [x.data_ptr(), 2.5, tape.data_ptr() + 8, *in_y]
    assert view_address - scratch_address == 8
    assert constant == 7


def test_a_script_calls_the_launcher_as_triton_does_but_for_the_hooks(recorded_pass):
    recorded_pass(torch.empty(8))
    ours = list(recorded_pass.launched)
    assert ours[HOOKS] == [None] * 3

    recorded_pass.kernel[GRID](*ours[OWN_ARGUMENTS])
    tritons = list(recorded_pass.launched)
    del ours[HOOKS], tritons[HOOKS]
    assert ours == tritons


def test_a_script_launches_on_the_stream_that_is_current(gpu, recorded_pass):
    gpu.stream = 12
    recorded_pass(torch.empty(8))
    assert recorded_pass.launched[STREAM] == 12


@pytest.mark.parametrize("name", ["launch_enter_hook", "launch_exit_hook"])
@pytest.mark.parametrize("is_chained", [True, False])
def test_a_hook_that_is_added_after_the_recording_reaches_the_launcher(
    recorded_pass, name, is_chained, monkeypatch
):
    hook = print
    if is_chained:
        hook = triton.knobs.HookChain()
        hook.add(print)
    monkeypatch.setattr(triton.knobs.runtime, name, hook)
    recorded_pass(torch.empty(8))
    metadata, *hooks = recorded_pass.launched[HOOKS]
    assert metadata.get()["name"] == "loaded"
    assert hook in hooks


@pytest.mark.parametrize(
    "change",
    [
        {"x": torch.empty(9)[1:]},
        {"x": torch.empty(8, dtype=torch.float16)},
        {"x": torch.empty(8, device="meta")},
        {"gamma": torch.ones(())},
        {"tape": torch.empty(64, dtype=torch.uint8)},
    ],
    ids=["alignment", "dtype", "device", "tensor for a number", "tensor for None"],
)
def test_what_triton_compiles_anew_for_is_not_replayed(recorded_pass, change):
    recorded_pass(torch.empty(8))
    assert recorded_pass.runs == 2
    recorded_pass(**{"x": torch.empty(8), **change})
    assert recorded_pass.runs == 3
