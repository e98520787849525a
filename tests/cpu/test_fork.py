"""The hook in `cpu/__init__.py`, without which a forked child would wait for OpenMP's threads."""

import multiprocessing

import pytest
import torch
from cases import assert_close, make, python, run

from tel_triton import cpu

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")

FIRST_USE_IN_A_CHILD = """
import os, signal, sys
import torch
import tel_triton as tel

torch.set_num_threads(2)
layer = tel.TreeEnsemble(32, 4, num_trees=10, depth=6, backend="cpu_dense")
x = torch.randn(300, 32)

# This starts OpenMP's threads in the parent, which never loads the backend.
assert torch.ones(2**22).sum() == 2**22
assert "tel_triton.cpu.backend" not in sys.modules

child = os.fork()
if child == 0:
    # This ends a child that hangs, and leaves it time to compile the kernel.
    signal.alarm(300)
    with torch.no_grad():
        assert layer(x).isfinite().all()
    os._exit(0)
_, status = os.waitpid(child, 0)
assert status == 0, status
"""


@pytest.mark.skipif(
    torch.cuda.is_available(), reason="PyTorch refuses autograd after a fork once it has used a GPU"
)
@pytest.mark.parametrize(
    ("backend", "features"), [("cpu", 8), ("cpu_dense", 8), ("cpu_dense", 256)]
)
def test_child_and_parent_both_run_after_the_parent_has_used_the_backend(
    backend, features, two_threads
):
    tensors = make(512, features, 2, 10, 6)
    expected = run(tensors, backend)
    can_end_threads = hasattr(cpu.OPENMP, "omp_pause_resource_all")

    def child():
        assert_close(run(tensors, backend), expected, 1e-6)
        # This takes PyTorch's own threads, as an estimator's `predict` does.
        assert torch.ones(2**20).sum() == 2**20
        assert torch.get_num_threads() == (2 if can_end_threads else 1)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0
    assert all(map(torch.equal, run(tensors, backend), expected))


def test_a_child_may_be_the_first_to_use_the_backend():
    """This is why the hook is installed on import, and not when the backend is loaded."""
    python("-c", FIRST_USE_IN_A_CHILD)
