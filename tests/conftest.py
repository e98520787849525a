"""Settings and fixtures for every test.

Triton kernels run on the GPU if there is one, on an emulator if one launched the tests, and
otherwise in Triton's interpreter.
"""

import os
import sys
from importlib.util import find_spec

import pytest
import torch
from hypothesis import HealthCheck, settings

# An emulator imports Triton, to set its driver, before it starts the tests.
IS_INTERPRETED = not torch.cuda.is_available() and "triton" not in sys.modules
if IS_INTERPRETED:
    # This must be set before Triton is imported.
    os.environ["TRITON_INTERPRET"] = "1"
    if find_spec("triton"):
        import interpreter_patches

        interpreter_patches.skip_idle_work()

os.environ.setdefault("MPLBACKEND", "Agg")

# pytest-xdist starts one worker for each core.
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# For each argument of the `wide` mark, the widths above which rows take plain matrix products.
WIDTH_LIMITS = {
    "cpu": ["tel_triton.cpu.wide.MIN_WIDTH"],
    "kernels": [
        "tel_triton.kernels.dense.plan.HELD_FEATURES",
        "tel_triton.kernels.dense.plan.HELD_OUTPUTS",
    ],
}


def pytest_addoption(parser):
    parser.addoption(
        "--shard",
        default="0/1",
        help="I/N: every Nth test from the Ith, where there is no pytest-xdist",
    )


# This runs after -m and -k have selected the tests, so that the shards are even.
@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    shard, shards = map(int, config.getoption("shard").split("/"))
    items[:] = items[shard::shards]
    for item in items:
        if item.get_closest_marker("kernels") and not find_spec("triton"):
            item.add_marker(pytest.mark.skip(reason="needs Triton"))
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


# Fixtures that every test gets.


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _wide(request, monkeypatch):
    """Under the `wide` mark, treat rows of any width as wide."""
    mark = request.node.get_closest_marker("wide")
    if mark is not None:
        for limit in WIDTH_LIMITS[mark.args[0]]:
            monkeypatch.setattr(limit, 0)


@pytest.fixture(autouse=True)
def _fresh_plans():
    """Forget the Triton backend's plans, since tests change the limits that they are made from."""
    choice = sys.modules.get("tel_triton.kernels.choice")
    if choice is not None:
        choice.choose.cache_clear()


# Watching Triton kernels.


@pytest.fixture
def launches(monkeypatch):
    """A list that gains (kernel's name, grid, keyword arguments) for each Triton launch."""
    kernel_class = pytest.importorskip("triton.runtime.jit").KernelInterface
    original_getitem = kernel_class.__getitem__
    recorded = []

    def recording_getitem(kernel, grid):
        def launch(*args, **options):
            recorded.append((kernel.fn.__name__, grid, options))
            return original_getitem(kernel, grid)(*args, **options)

        return launch

    # The guard's check of results launches kernels too, which are not the test's.
    monkeypatch.setattr("tel_triton.kernels.guard._result_fault", lambda *_: None)
    monkeypatch.setattr(kernel_class, "__getitem__", recording_getitem)
    return recorded


@pytest.fixture
def traffic(monkeypatch):
    """Running counts of the bytes that interpreted kernels load, store and update atomically."""
    if not IS_INTERPRETED:
        pytest.skip("counts in the interpreter")
    builder = pytest.importorskip("triton.runtime.interpreter").InterpreterBuilder
    counts = {"load": 0, "store": 0, "atomic": 0}

    def count(kind, method, *, pointers_index, mask_index):
        original = getattr(builder, method)

        def counted(self, *args, **options):
            element_bytes = args[pointers_index].get_element_ty().primitive_bitwidth // 8
            elements = int(args[mask_index].data.sum())
            counts[kind] += elements * element_bytes
            return original(self, *args, **options)

        monkeypatch.setattr(builder, method, counted)

    count("load", "create_masked_load", pointers_index=0, mask_index=1)
    count("store", "create_masked_store", pointers_index=0, mask_index=2)
    count("atomic", "create_atomic_rmw", pointers_index=1, mask_index=3)
    return counts


# PyTorch's global settings.


@pytest.fixture
def tf32():
    """Allow TF32 in float32 matrix products."""
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.fixture
def two_threads():
    """Give PyTorch, and so the CPU backend, two threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def deterministic():
    """Turn on deterministic algorithms.

    This also makes torch.empty return NaN, which exposes any output that a kernel leaves unwritten.
    """
    # Without `warn_only`, cuBLAS would refuse to run the reference.
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
