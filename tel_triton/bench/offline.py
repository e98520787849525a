"""Compile the layer's real launches for a GPU that need not be there, and read the machine code.

Use a process of its own, without TRITON_INTERPRET: this replaces Triton's driver for good.
"""

import re
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from .. import dispatch
from ..problem import Problem, Shape, sum_dtype
from ..routing import SMOOTH_STEP


class Binary(NamedTuple):
    name: str
    warps: int
    registers: int
    stack_bytes: int
    shared_bytes: int
    opcodes: list[str]
    loop: list[str]  # the opcodes of the longest loop that holds no other loop of over half its length


def meta_problem(shape: Shape, dtype: torch.dtype = torch.float32) -> Problem:
    rows, features, outputs, trees, depth = shape
    sizes = ((rows, features), (trees, 2**depth - 1, features), (trees, 2**depth, outputs), (trees, 2**depth - 1))
    x, split_weight, leaf_weight, split_bias = (torch.empty(size, dtype=dtype, device="meta") for size in sizes)
    return Problem(
        x, split_weight, leaf_weight, split_bias, x.new_empty((), dtype=sum_dtype(x)), SMOOTH_STEP, True, dtype
    )


def compile_launches(
    problem: Problem, backend: str, capability: int, wanted: tuple[bool, ...] = (True,) * 4
) -> list[Binary]:
    """One binary for each launch of a forward and backward pass over meta tensors."""
    driver = SimpleNamespace(
        get_current_device=lambda: capability,  # Triton keeps its binaries by device
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    kernels = []

    def compile_instead(kernel: Any, grid: tuple[int, ...]) -> Any:
        return lambda *args, **options: kernels.append(kernel.run(*args, grid=grid, warmup=True, **options))

    with patch.object(triton.runtime.JITFunction, "__getitem__", compile_instead):
        y, memo = dispatch.forward(problem, backend, keep=True)
        dispatch.backward(problem, backend, memo, y, wanted)
    return [_disassemble(kernel) for kernel in kernels]


def _disassemble(kernel: Any) -> Binary:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", "--dump-sass", path]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    usage = {name: int(amount) for name, amount in re.findall(r"\b(REG|STACK):(\d+)", listing)}
    lines = re.findall(r"^\s+/\*[0-9a-f]+\*/\s+(?:@\w*!?\w+ )?\s*([\w.]+)([^;]*);", listing, re.MULTILINE)
    opcodes = [opcode for opcode, _ in lines]
    # Instructions are 16 bytes long, and a loop ends in a branch backwards. So do the handlers for
    # divergent shuffles, which follow the last exit.
    jumps = [
        (i, re.search(r"0x([0-9a-f]+)\s*$", rest)) for i, (opcode, rest) in enumerate(lines) if opcode.startswith("BRA")
    ]
    loops = [range(int(target[1], 16) // 16, i + 1) for i, target in jumps if target and "EXIT" in opcodes[i:]]
    loop = range(0)
    for candidate in sorted(loops, key=len):
        if not (loop.start in candidate and len(loop) > len(candidate) / 2):
            loop = candidate
    metadata = kernel.metadata
    return Binary(
        kernel.name,
        metadata.num_warps,
        usage["REG"],
        usage["STACK"],
        metadata.shared,
        opcodes,
        opcodes[loop.start : loop.stop],
    )
