"""Triton runs on the GPU if there is one, on an emulator if one launched the tests, and else in its interpreter."""

import os
import sys
from importlib.util import find_spec

import pytest
import torch
from hypothesis import HealthCheck, settings

IS_INTERPRETED = (
    not torch.cuda.is_available() and "triton" not in sys.modules
)  # an emulator has set Triton's driver
if IS_INTERPRETED:
    os.environ["TRITON_INTERPRET"] = "1"  # must come before Triton is imported
    if find_spec("triton"):
        import interpreter_patches

        interpreter_patches.skip_idle_work()
os.environ.setdefault("MPLBACKEND", "Agg")
if "PYTEST_XDIST_WORKER" in os.environ:  # each worker has a core
    torch.set_num_threads(1)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--shard",
        default="0/1",
        help="I/N: every Nth test from the Ith, where there is no pytest-xdist",
    )


@pytest.hookimpl(trylast=True)  # after -m and -k, so that the shards are even
def pytest_collection_modifyitems(config, items):
    shard, shards = map(int, config.getoption("shard").split("/"))
    items[:] = items[shard::shards]
    for item in items:
        if item.get_closest_marker("kernels") and not find_spec("triton"):
            item.add_marker(pytest.mark.skip(reason="needs Triton"))
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _wide(request, monkeypatch):
    limits = {
        "cpu": ["wide.MIN_WIDTH"],
        "kernels": ["dense.plan.HELD_FEATURES", "dense.plan.HELD_OUTPUTS"],
    }
    if mark := request.node.get_closest_marker("wide"):
        for limit in limits[mark.args[0]]:
            monkeypatch.setattr(f"tel_triton.{mark.args[0]}.{limit}", 0)


@pytest.fixture(autouse=True)
def _fresh_plans():
    """Tests change the limits that plans are made from."""
    if backend := sys.modules.get("tel_triton.kernels.backend"):
        backend._choose.cache_clear()


@pytest.fixture
def launches(monkeypatch):
    """The (kernel's name, grid, keyword arguments) of every Triton launch in the test."""
    interface = pytest.importorskip("triton.runtime.jit").KernelInterface
    seen, subscript = [], interface.__getitem__
    monkeypatch.setattr(
        "tel_triton.kernels.guard._result_fault", lambda *_: None
    )  # its launches are not the test's

    def record(kernel, grid):
        def launch(*args, **options):
            seen.append((kernel.fn.__name__, grid, options))
            return subscript(kernel, grid)(*args, **options)

        return launch

    monkeypatch.setattr(interface, "__getitem__", record)
    return seen


@pytest.fixture
def traffic(monkeypatch):
    """The bytes that interpreted kernels load, store and add atomically."""
    if not IS_INTERPRETED:
        pytest.skip("counts in the interpreter")
    builder = pytest.importorskip("triton.runtime.interpreter").InterpreterBuilder
    counts = {"load": 0, "store": 0, "atomic": 0}

    def count(kind, method, pointers_at, mask_at):
        original = getattr(builder, method)

        def counted(self, *args, **options):
            width = args[pointers_at].get_element_ty().primitive_bitwidth // 8
            counts[kind] += int(args[mask_at].data.sum()) * width
            return original(self, *args, **options)

        monkeypatch.setattr(builder, method, counted)

    count("load", "create_masked_load", 0, 1)
    count("store", "create_masked_store", 0, 2)
    count("atomic", "create_atomic_rmw", 1, 3)
    return counts


@pytest.fixture
def tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def deterministic():
    """This also makes torch.empty return NaN, which shows up an output that a kernel leaves unwritten."""
    torch.use_deterministic_algorithms(True, warn_only=True)  # cuBLAS would refuse the reference
    yield
    torch.use_deterministic_algorithms(False)
