"""Compiles the real launches for real GPUs, which the interpreter cannot check. It needs no GPU.

Compiling replaces Triton's driver for good. So each test runs a function from the second half of
this file in a fresh process, and reads what it prints.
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
from tel_triton.problem import NeedsGrad, Shape

pytest.importorskip("triton")

import triton
import triton.language as tl

from tel_triton._layer.steering import rule
from tel_triton.bench import offline
from tel_triton.kernels import steering
from tel_triton.kernels.runtime import device, replay

TENSOR_MEMORY_COLUMNS = 512
ENTMAX_PENALTY = routing.Routing(CURVES["entmax"]).squared


class Case(NamedTuple):
    """A forward and backward pass to compile. `changes` are to the fields of its `Problem`."""

    shape: Shape
    dtype: torch.dtype = torch.float32
    backend: str = "triton"
    changes: Mapping = {}
    needs_grad: NeedsGrad = NeedsGrad(True, True, True, True)
    is_deterministic: bool = False
    precision: str = "highest"

    @property
    def suits_tensor_cores(self):
        is_hard = self.changes.get("routing") is routing.HARD
        return self.backend == "triton" and self.dtype != torch.float64 and not is_hard


CASES = {
    "narrow": Case(Shape(8192, 64, 8, 32, 6)),
    "widest held": Case(Shape(8192, 128, 64, 32, 6)),
    "widest held, bfloat16": Case(Shape(8192, 128, 64, 32, 6), torch.bfloat16),
    "widest held, with lists": Case(Shape(8192, 128, 64, 32, 8)),
    "widest held, with lists, TF32": Case(Shape(8192, 128, 64, 32, 8), precision="high"),
    "two pieces of grad_y in a product": Case(Shape(8192, 50, 8, 32, 8), precision="high"),
    "widest streamed": Case(Shape(8192, 1000, 128, 2, 10)),
    "compact lists": Case(Shape(4096, 32, 8, 4, 16), torch.bfloat16),
    "wide": Case(Shape(8192, 512, 128, 32, 6)),
    "very wide, probed": Case(Shape(33, 22_000, 1000, 3, 8), torch.bfloat16),
    "deepest, hard, only leaves": Case(
        Shape(2**20, 3, 2, 1, 24),
        torch.float16,
        changes={"routing": routing.HARD, "split_bias": None},
        needs_grad=NeedsGrad(x=False, split_weight=False, leaf_weight=True, split_bias=False),
    ),
    "all ones, per tree, logistic, deterministic": Case(
        Shape(1, 1, 1, 1, 1),
        torch.float16,
        changes={"routing": routing.LOGISTIC, "sum_trees": False},
        is_deterministic=True,
    ),
    "one feature to a thread": Case(
        Shape(9, 3, 200, 1, 3),
        backend="triton_sparse",
        needs_grad=NeedsGrad(x=True, split_weight=False, leaf_weight=False, split_bias=False),
    ),
    "a curve's penalty in float64, deterministic": Case(
        Shape(33, 57, 1, 5, 5),
        torch.float64,
        changes={"routing": ENTMAX_PENALTY, "sum_trees": False},
        needs_grad=NeedsGrad(x=True, split_weight=True, leaf_weight=False, split_bias=True),
        is_deterministic=True,
    ),
}
# By architecture, the cases that come nearest to its limits. CI also compiles them on Triton 3.6.
WIDEST = {
    "sm_80": ["widest held, with lists"],
    "sm_86": ["widest streamed"],
    "sm_90": ["widest held", "widest held, with lists, TF32"],
    "sm_100": ["narrow", "widest held", "wide"],
    "sm_120": ["widest held, bfloat16"],
}
# The cases that take the code's other branches.
UNUSUAL = {
    "sm_86": ["very wide, probed"],
    "sm_90": [
        "two pieces of grad_y in a product",
        "widest streamed",
        "compact lists",
        "very wide, probed",
        "deepest, hard, only leaves",
        "all ones, per tree, logistic, deterministic",
        "one feature to a thread",
        "a curve's penalty in float64, deterministic",
    ],
    "sm_120": ["narrow"],
    "sm_75": ["narrow", "all ones, per tree, logistic, deterministic"],
    "gfx942": [
        "narrow",
        "deepest, hard, only leaves",
        "a curve's penalty in float64, deterministic",
    ],
}
WITHOUT_DENSE_ALGORITHM = ("sm_75", "gfx942")
WITH_OVERLAPPING_LAUNCHES = ("sm_90", "sm_100", "sm_120")


def in_a_fresh_process(function, *arguments):
    """Call a function of this file without the interpreter, and return the lines that it prints."""
    environment = dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path))
    environment.pop("TRITON_INTERPRET", None)
    return python(__file__, function.__name__, *arguments, env=environment).splitlines()


@pytest.mark.parametrize("architecture", WIDEST)
def test_the_widest_layers_fit(architecture):
    names = WIDEST[architecture]
    assert in_a_fresh_process(compile_all, architecture, *names) == names


@pytest.mark.parametrize("architecture", UNUSUAL)
def test_unusual_layers_compile(architecture):
    names = UNUSUAL[architecture]
    assert in_a_fresh_process(compile_all, architecture, *names) == names


@pytest.mark.parametrize("architecture", ["sm_90", "gfx942"])
def test_steering_compiles(architecture):
    names = in_a_fresh_process(compile_steering, architecture)
    assert names == ["tally_kernel", "move_gamma_kernel"]


def test_a_gpu_that_no_dense_kernel_fits_warns_once_and_takes_the_sparse_algorithm():
    warning, kernels = in_a_fresh_process(compile_for_a_tiny_gpu)
    assert re.match(
        "The tensor-core kernels .* do not fit .*shared memory.* the slower sparse algorithm",
        warning,
    )
    assert "sparse_forward_kernel" in kernels
    assert "sparse_backward_kernel" in kernels
    assert "dense" not in kernels


@pytest.mark.parametrize(("architecture", "can_run"), [("sm_60", False), ("sm_80", True)])
def test_the_trial_kernel_tells_where_triton_can_run(architecture, can_run):
    # A compiler that fails prints its own lines first.
    assert in_a_fresh_process(compile_the_trial_kernel, architecture)[-1] == str(can_run)


def test_a_users_kernel_keeps_blackwells_tensor_memory():
    our_columns, users_columns = in_a_fresh_process(compile_beside_a_users_kernel)
    assert int(our_columns) == 0
    assert int(users_columns) > 0


@pytest.mark.emulated
def test_the_cache_on_disk_serves_whichever_kernel_comes_first():
    keys = in_a_fresh_process(print_cache_keys, "in order")
    assert in_a_fresh_process(print_cache_keys, "reversed") == keys


# The rest runs in the fresh processes.


def binaries_of(case, architecture):
    torch.use_deterministic_algorithms(case.is_deterministic)
    torch.set_float32_matmul_precision(case.precision)
    problem = offline.meta_problem(case.shape, case.dtype)._replace(**case.changes)
    return offline.compile_launches(problem, case.backend, architecture, case.needs_grad)


def compile_all(architecture, *names):
    for name in names:
        case = CASES[name]
        binaries = binaries_of(case, architecture)
        is_dense = case.suits_tensor_cores and architecture not in WITHOUT_DENSE_ALGORITHM
        assert any(uses_tensor_cores(binary.assembly) for binary in binaries) == is_dense, name
        for binary in binaries:
            check_binary(binary, architecture, where=(name, binary.name))
        print(name)


def check_binary(binary, architecture, where):
    assert binary.shared_bytes <= offline.SHARED_BYTES[architecture], where
    assert binary.tensor_memory_columns <= TENSOR_MEMORY_COLUMNS, where
    assert "tcgen05" not in binary.assembly, where
    if architecture.startswith("sm_"):
        assert re.search(rf"\.target {architecture}a?\b", binary.assembly), where
    if architecture in WITH_OVERLAPPING_LAUNCHES and binary.name != "probe":
        assert not touches_memory_before_its_wait(binary.assembly), where
    if binary.name == "sparse_forward_kernel":
        assert not shuffles_a_product(binary.assembly), where


def uses_tensor_cores(assembly):
    return "mma" in assembly or "mfma" in assembly


def touches_memory_before_its_wait(ptx):
    """That would be a race, since a kernel may start before the previous one has ended."""
    before, _ = ptx.split("griddepcontrol.wait")
    return re.search(r"(ld|st|atom|red|cp\.async)\S*\.global", before)


def shuffles_a_product(ptx):
    """Such a product may be fused with an add in one thread and not in another.

    The threads that stand for one row could then take different paths.
    """
    products = set(re.findall(r"mul\.f32\s+(%\w+)", ptx))
    shuffled = set(re.findall(r"shfl\S+\s+%\w+, (%\w+)", ptx))
    return products & shuffled


def compile_steering(architecture):
    triton.runtime.driver.set_active(offline.Driver(architecture))
    x, split_weight, _, split_bias = offline.meta_problem(Shape(1024, 64, 64, 8, 8)).inputs
    gamma = x.new_empty((), dtype=torch.float64)

    def steer():
        tallies = steering.tally(x, 33, split_weight, split_bias, gamma)
        steering.move_gamma(gamma, tallies, rule.FORMULA, 12.0, 8)

    for kernel, arguments, named, _ in replay.calls_of(steer):
        compiled = kernel.warmup(*arguments, grid=(1,), **named)
        assert not shuffles_a_product(compiled.asm.get("ptx", ""))
        print(compiled.name)


def compile_for_a_tiny_gpu():
    offline.SHARED_BYTES["sm_86"] = 4096
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        binaries = binaries_of(Case(Shape(256, 8, 2, 2, 2), torch.bfloat16), "sm_86")
    (warning,) = caught
    print(warning.message)
    print([binary.name for binary in binaries])


def compile_the_trial_kernel(architecture):
    triton.runtime.driver.set_active(offline.Driver(architecture))
    # Loading the binary is the only step that needs the GPU.
    with patch.object(triton.compiler.CompiledKernel, "_init_handles") as load:
        with suppress(triton.TritonError):
            device.load_a_kernel()
        print(load.called)


def compile_beside_a_users_kernel():
    @triton.jit
    def square(matrix_ptr):
        pointers = matrix_ptr + tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
        tl.store(pointers, tl.dot(tl.load(pointers), tl.load(pointers)))

    ours = binaries_of(CASES["narrow"], "sm_100")
    print(max(binary.tensor_memory_columns for binary in ours))
    print(square.warmup(torch.bfloat16, grid=(1,)).metadata.tmem_size)


def print_cache_keys(order):
    # Importing the backend is what settles the hashes.
    from tel_triton.kernels import backend  # noqa: F401
    from tel_triton.kernels.dense import backward as dense_backward
    from tel_triton.kernels.dense import forward as dense_forward
    from tel_triton.kernels.sparse import backward as sparse_backward
    from tel_triton.kernels.sparse import forward as sparse_forward

    kernels = [
        dense_forward.dense_forward_kernel,
        dense_backward.dense_backward_kernel,
        sparse_forward.sparse_forward_kernel,
        sparse_backward.sparse_backward_kernel,
    ]
    if order == "reversed":
        kernels.reverse()
    print(sorted(kernel.cache_key for kernel in kernels))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
