"""The interpreter proves nothing about compiling, so compile the real launches for real GPUs. Needs none.

Each test runs a function of this file in a fresh process, since compiling replaces Triton's driver for good.
"""

import os
import re
import sys
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch
from cases import CURVES, python

from tel_triton import routing
from tel_triton.problem import Shape

pytest.importorskip("triton")

TENSOR_MEMORY_COLUMNS = 512
ENTMAX_PENALTY = routing.Routing(CURVES["entmax"]).squared


class Case(NamedTuple):
    shape: Shape
    dtype: torch.dtype = torch.float32
    backend: str = "triton"
    changes: Mapping = {}  # to the problem
    wanted: str = "xslb"  # the gradients of x, splits, leaves and biases
    is_deterministic: bool = False
    precision: str = "highest"


CASES = {
    "narrow": Case(Shape(8192, 64, 8, 32, 6)),
    "widest held": Case(Shape(8192, 128, 64, 32, 6)),
    "widest held, with lists": Case(Shape(8192, 128, 64, 32, 8)),
    "widest held, with lists, TF32": Case(Shape(8192, 128, 64, 32, 8), precision="high"),
    "two terms of grad_y in a product": Case(Shape(8192, 50, 8, 32, 8), precision="high"),
    "widest streamed": Case(Shape(8192, 1000, 128, 2, 10)),
    "wide": Case(Shape(8192, 512, 128, 32, 6)),
    "very wide, probed": Case(Shape(33, 22_000, 1000, 3, 8), torch.bfloat16),
    "deepest, hard, only leaves": Case(
        Shape(2**20, 3, 2, 1, 24), torch.float16, changes={"routing": routing.HARD, "split_bias": None}, wanted="l"
    ),
    "all ones, per tree, logistic, deterministic": Case(
        Shape(1, 1, 1, 1, 1),
        torch.float16,
        changes={"routing": routing.LOGISTIC, "sum_trees": False},
        is_deterministic=True,
    ),
    "one feature to a thread": Case(Shape(9, 3, 200, 1, 3), backend="triton_sparse", wanted="x"),
    "a curve's penalty in float64, deterministic": Case(
        Shape(33, 57, 1, 5, 5),
        torch.float64,
        changes={"routing": ENTMAX_PENALTY, "sum_trees": False},
        wanted="xsb",
        is_deterministic=True,
    ),
}
# Each card has the layers that come nearest to its limits.
ARCHITECTURES = {
    "sm_80": ["widest held, with lists"],
    "sm_86": ["widest streamed", "very wide, probed"],
    "sm_90": [name for name in CASES if name not in ("narrow", "widest held", "wide")],
    "sm_100": ["narrow", "widest held", "wide"],
    "sm_120": ["narrow", "two terms of grad_y in a product"],
    "sm_75": ["narrow", "all ones, per tree, logistic, deterministic"],
    "gfx942": ["narrow", "deepest, hard, only leaves", "a curve's penalty in float64, deterministic"],
}


def in_a_fresh_process(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    return python(*arguments, env=environment)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_launches_compile_and_fit(architecture):
    assert in_a_fresh_process(__file__, "compile_all", architecture).splitlines() == ARCHITECTURES[architecture]


def test_a_card_that_nothing_fits_warns_once_and_walks():
    warning, kernels = in_a_fresh_process(__file__, "compile_for_a_tiny_card").splitlines()
    assert re.match("The tensor-core kernels .* do not fit .*shared memory.* the slower walk", warning)
    assert "walk_forward" in kernels
    assert "walk_backward" in kernels
    assert "block" not in kernels


@pytest.mark.parametrize(("architecture", "can_run"), [("sm_60", False), ("sm_80", True)])
def test_the_trial_kernel_tells_where_triton_can_run(architecture, can_run):
    assert in_a_fresh_process(__file__, "compile_the_trial_kernel", architecture).endswith(f"{can_run}\n")


def test_a_users_kernel_keeps_blackwells_tensor_memory():
    ours, users = map(int, in_a_fresh_process(__file__, "compile_beside_a_users_kernel").split())
    assert ours == 0
    assert users > 0


@pytest.mark.emulated
def test_the_cache_on_disk_serves_whichever_kernel_comes_first():
    script = (
        "from tel_triton.kernels import backend, dense, sparse\n"
        "kernels = [dense.block_forward, dense.block_backward, sparse.walk_forward, sparse.walk_backward]\n"
        "print(sorted(kernel.cache_key for kernel in kernels[::{}]))"
    )
    assert in_a_fresh_process("-c", script.format(1)) == in_a_fresh_process("-c", script.format(-1))


def binaries_of(case, architecture):
    from tel_triton.bench import offline

    torch.use_deterministic_algorithms(case.is_deterministic)
    torch.set_float32_matmul_precision(case.precision)
    problem = offline.meta_problem(case.shape, case.dtype)._replace(**case.changes)
    wanted = tuple(gradient in case.wanted for gradient in "xslb")
    return offline.compile_launches(problem, case.backend, architecture, wanted)


def compile_all(architecture):
    from tel_triton.bench import offline

    for name in ARCHITECTURES[architecture]:
        case = CASES[name]
        binaries = binaries_of(case, architecture)
        suits_card = architecture not in ("sm_75", "gfx942")
        suits_case = case.backend == "triton" and case.dtype != torch.float64 and "hard" not in name
        uses_tensor_cores = any("mma" in binary.assembly or "mfma" in binary.assembly for binary in binaries)
        assert uses_tensor_cores == (suits_card and suits_case), name
        for binary in binaries:
            where = name, binary.name
            assert binary.shared_bytes <= offline.SHARED_BYTES[architecture], where
            assert binary.tensor_memory_columns <= TENSOR_MEMORY_COLUMNS, where
            assert "tcgen05" not in binary.assembly, where
            if architecture.startswith("sm_"):
                assert re.search(rf"\.target {architecture}a?\b", binary.assembly), where
            if architecture in ("sm_90", "sm_100", "sm_120") and binary.name != "probe":
                assert not touches_memory_before_its_wait(binary.assembly), where
            if binary.name == "walk_forward":
                assert not shuffles_a_product(binary.assembly), where
        print(name)


def touches_memory_before_its_wait(ptx):
    """A kernel may start before the last one has ended."""
    before, _ = ptx.split("griddepcontrol.wait")
    return re.search(r"(ld|st|atom|red|cp\.async)\S*\.global", before)


def shuffles_a_product(ptx):
    """It may then be fused with an add in one thread and not in another, and they would take different paths."""
    products = set(re.findall(r"mul\.f32\s+(%\w+)", ptx))
    shuffled = set(re.findall(r"shfl\S+\s+%\w+, (%\w+)", ptx))
    return products & shuffled


def compile_for_a_tiny_card():
    from tel_triton.bench import offline

    offline.SHARED_BYTES["sm_86"] = 4096
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        binaries = binaries_of(Case(Shape(256, 8, 2, 2, 2), torch.bfloat16), "sm_86")
    (warning,) = caught
    print(warning.message)
    print([binary.name for binary in binaries])


def compile_the_trial_kernel(architecture):
    import triton

    from tel_triton.bench import offline
    from tel_triton.kernels import card

    triton.runtime.driver.set_active(offline.Driver(architecture))
    with patch.object(triton.compiler.CompiledKernel, "_init_handles") as load:  # that alone needs the GPU
        with suppress(triton.TritonError):
            card.load_a_kernel()
        print(load.called)


def compile_beside_a_users_kernel():
    import triton
    import triton.language as tl

    @triton.jit
    def square(matrix_ptr):
        pointers = matrix_ptr + tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
        tl.store(pointers, tl.dot(tl.load(pointers), tl.load(pointers)))

    ours = binaries_of(CASES["narrow"], "sm_100")
    print(max(binary.tensor_memory_columns for binary in ours))
    print(square.warmup(torch.bfloat16, grid=(1,)).metadata.tmem_size)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
