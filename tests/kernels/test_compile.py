"""The interpreter proves nothing about compiling, so compile the real launches for real GPUs. Needs none."""

import os
import re
import sys

import pytest
import torch
from cases import CURVES, python

from tel_triton import problem, routing

CASES = {  # shape, backend, dtype, changes to the problem, wanted gradients, deterministic
    "widest held, with lists": ((8192, 128, 64, 32, 8), "triton", torch.float32, {}, "xslb", False),
    "widest held on a small card": ((8192, 64, 32, 32, 7), "triton", torch.float32, {}, "xslb", False),
    "widest streamed": ((8192, 1000, 128, 2, 10), "triton", torch.float32, {}, "xslb", False),
    "very wide, probed": ((33, 22_000, 1000, 3, 8), "triton", torch.bfloat16, {}, "xslb", False),
    "deepest, hard, only leaves": (
        (2**20, 3, 2, 1, 24), "triton", torch.float16, {"routing": routing.HARD, "split_bias": None}, "l", False,
    ),
    "all ones, per tree, logistic, deterministic": (
        (1, 1, 1, 1, 1), "triton", torch.float16, {"routing": routing.LOGISTIC, "sum_trees": False}, "xslb", True,
    ),
    "one feature to a thread": ((9, 3, 200, 1, 3), "triton_sparse", torch.float32, {}, "x", False),
    "mild, with two terms of grad_y in a product": ((8192, 50, 8, 32, 8), "triton", torch.float32, {}, "xslb", False),
    "a curve's penalty in float64, deterministic": (
        (33, 57, 1, 5, 5), "triton", torch.float64,
        {"routing": routing.Routing(CURVES["entmax"]).squared, "sum_trees": False}, "xsb", True,
    ),
}  # fmt: skip
ARCHITECTURES = {  # and the cases that each takes
    "sm_90": list(CASES),
    "sm_86": list(CASES)[:4],
    "sm_80": list(CASES)[:1],
    "sm_75": list(CASES)[1:2] + list(CASES)[5:6],
    "gfx942": list(CASES)[1:5:3] + list(CASES)[-1:],
}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_launches_compile(architecture):
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    assert python(__file__, architecture, env=environment).splitlines() == ARCHITECTURES[architecture]


@pytest.mark.emulated
def test_the_cache_on_disk_serves_whichever_kernel_comes_first():
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = (
        "from tel_triton.kernels import backend, dense, sparse\n"
        "kernels = [dense.block_forward, dense.block_backward, sparse.walk_forward, sparse.walk_backward]\n"
        "print(sorted(kernel.cache_key for kernel in kernels[::{}]))"
    )
    assert python("-c", script.format(1), env=environment) == python("-c", script.format(-1), env=environment)


def compile_all(architecture):
    from tel_triton.bench import offline

    for name in ARCHITECTURES[architecture]:
        shape, backend, dtype, changes, wanted, is_deterministic = CASES[name]
        torch.use_deterministic_algorithms(is_deterministic)
        case = offline.meta_problem(problem.Shape(*shape), dtype)._replace(**changes)
        binaries = offline.compile_launches(case, backend, architecture, tuple(each in wanted for each in "xslb"))
        has_blocks = architecture not in ("sm_75", "gfx942") and dtype != torch.float64 and "hard" not in name
        has_blocks &= backend == "triton"
        assert any("mma" in binary.assembly or "mfma" in binary.assembly for binary in binaries) == has_blocks, name
        for binary in binaries:
            assert binary.shared_bytes <= offline.SHARED_BYTES[architecture], (name, binary.name, binary.shared_bytes)
            if architecture == "sm_90" and binary.name != "probe":  # it may start before the last kernel has ended
                before, _ = binary.assembly.split("griddepcontrol.wait")
                assert not re.search(r"(ld|st|atom|red|cp\.async)\S*\.global", before), (name, binary.name)
            if (
                binary.name == "walk_forward"
            ):  # a product that is shuffled may be fused in one thread and not in another
                products = set(re.findall(r"mul\.f32\s+(%\w+)", binary.assembly))
                assert not products & set(re.findall(r"shfl\S+\s+%\w+, (%\w+)", binary.assembly)), name
        print(name)


if __name__ == "__main__":
    compile_all(sys.argv[1])
