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

SHARED_BYTES = {  # that one program may have
    "sm_75": 65_536,
    "sm_80": 166_912,
    "sm_86": 101_376,
    "sm_90": 232_448,
    "sm_100": 232_448,
    "sm_120": 101_376,
    "gfx942": 65_536,
}


class Binary(NamedTuple):
    name: str
    shared_bytes: int
    assembly: str  # PTX, or AMD's. The rest is known for NVIDIA alone.
    registers: int = 0
    stack_bytes: int = 0
    opcodes: tuple[str, ...] = ()
    tensor_memory_columns: int = 0


class Driver(NamedTuple):
    architecture: str

    @property
    def utils(self) -> SimpleNamespace:
        properties = {
            "multiprocessor_count": 132,
            "max_shared_mem": SHARED_BYTES[self.architecture],
        }
        return SimpleNamespace(get_device_properties=lambda device: properties)

    def get_current_device(self) -> str:
        return self.architecture  # Triton keeps its binaries by device

    def get_current_stream(self, device: str) -> None:
        return None

    def get_current_target(self) -> GPUTarget:
        name = self.architecture
        return (
            GPUTarget("cuda", int(name[3:]), 32)
            if name.startswith("sm_")
            else GPUTarget("hip", name, 64)
        )


def meta_problem(shape: Shape, dtype: torch.dtype = torch.float32) -> Problem:
    rows, features, outputs, trees, depth = shape
    sizes = (
        (rows, features),
        (trees, 2**depth - 1, features),
        (trees, 2**depth, outputs),
        (trees, 2**depth - 1),
    )
    x, split_weight, leaf_weight, split_bias = (
        torch.empty(size, dtype=dtype, device="meta") for size in sizes
    )
    return Problem(
        x,
        split_weight,
        leaf_weight,
        split_bias,
        x.new_empty((), dtype=sum_dtype(x)),
        SMOOTH_STEP,
        True,
        dtype,
    )


def compile_launches(
    problem: Problem, backend: str, architecture: str, needs_grad: tuple[bool, ...] = (True,) * 4
) -> list[Binary]:
    """The binaries of a forward and backward pass over meta tensors, in the order of their first launches."""
    triton.runtime.driver.set_active(Driver(architecture))
    kernels = []

    def compile_instead(kernel: Any, grid: tuple[int, ...]) -> Any:
        return lambda *args, **options: kernels.append(
            kernel.run(*args, grid=grid, warmup=True, **options)
        )

    with patch.object(triton.runtime.JITFunction, "__getitem__", compile_instead):
        y, saved = dispatch.forward(problem, backend, keep=True)
        dispatch.backward(problem, backend, saved, y, needs_grad)
    return [_disassemble(kernel) for kernel in dict.fromkeys(kernels)]


def _disassemble(kernel: Any) -> Binary:
    if "cubin" not in kernel.asm:
        return Binary(kernel.name, kernel.metadata.shared, kernel.asm["amdgcn"])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", "--dump-sass", path]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    usage = {name: int(amount) for name, amount in re.findall(r"\b(REG|STACK):(\d+)", listing)}
    opcodes = re.findall(
        r"^\s+/\*[0-9a-f]+\*/\s+(?:@\w*!?\w+ )?\s*([\w.]+)[^;]*;", listing, re.MULTILINE
    )
    return Binary(
        name=kernel.name,
        shared_bytes=kernel.metadata.shared,
        assembly=kernel.asm["ptx"],
        registers=usage["REG"],
        stack_bytes=usage["STACK"],
        opcodes=tuple(opcodes),
        tensor_memory_columns=kernel.metadata.tmem_size or 0,
    )
