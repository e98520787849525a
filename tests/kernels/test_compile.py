"""The interpreter proves nothing about compiling, so compile the real launches for real GPUs. Needs none."""

import os
import sys

import pytest
import torch
from cases import python

from tel_triton import problem, routing

SMALLEST_SHARED_MEMORY = 99 * 1024  # sm_86 and sm_89
EVERYTHING = (True,) * 4
CASES = {  # shape, backends, dtype, changes to the problem, wanted gradients, deterministic
    "typical": ((8192, 64, 8, 32, 8), ["triton"], torch.float32, {}, EVERYTHING, False),
    "all ones": ((1, 1, 1, 1, 1), ["triton_sparse", "triton_dense"], torch.float32, {}, EVERYTHING, False),
    "very wide": ((33, 22_000, 1000, 3, 7), ["triton"], torch.bfloat16, {}, EVERYTHING, False),
    "library products": ((33, 300, 3, 3, 2), ["triton"], torch.float32, {}, EVERYTHING, False),
    "deepest, hard, only leaves": (
        (2**31, 3, 2, 1, 24), ["triton_sparse", "triton_dense"], torch.float16,
        {"routing": routing.HARD, "split_bias": None}, (False, False, True, False), False,
    ),
    "per tree, logistic, deterministic": (
        (33, 5, 3, 5, 3), ["triton_sparse", "triton_dense"], torch.bfloat16,
        {"routing": routing.LOGISTIC, "sum_trees": False}, EVERYTHING, True,
    ),
    "penalty in float64": (
        (33, 57, 1, 5, 5), ["triton"], torch.float64,
        {"routing": routing.STORED[4], "sum_trees": False}, (True, True, False, True), False,
    ),
    "counting": ((33, 5, 1, 5, 7), ["triton"], torch.float16, {"routing": routing.STORED[3]}, (False,) * 4, False),
}  # fmt: skip


@pytest.mark.parametrize("capability", [80, 90])
def test_launches_compile(capability):
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    assert python(__file__, str(capability), env=environment).splitlines() == list(CASES)


def compile_all(capability):
    from tel_triton.bench import offline

    for name, (shape, backends, dtype, changes, wanted, is_deterministic) in CASES.items():
        torch.use_deterministic_algorithms(is_deterministic)
        case = offline.meta_problem(problem.Shape(*shape), dtype)._replace(**changes)
        for backend in backends:
            binaries = offline.compile_launches(case, backend, capability, wanted)
            assert binaries
            for binary in binaries:
                kinds = {opcode.split(".")[0] for opcode in binary.opcodes}
                assert binary.shared_bytes <= SMALLEST_SHARED_MEMORY, (name, binary.name)
                assert ("HMMA" in kinds or "HGMMA" in kinds) == binary.name.startswith("dense"), (name, binary.name)
                has_atomics = bool(kinds & {"RED", "REDG", "ATOM", "ATOMG"})
                assert has_atomics == (binary.name.endswith("backward") and not is_deterministic), (name, binary.name)
        print(name)


if __name__ == "__main__":
    compile_all(int(sys.argv[1]))
