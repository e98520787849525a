"""Compile the layer's real launches for a GPU that need not be there, and read the machine code.

The layer runs on meta tensors, and each launch compiles its kernel in place of running it.

Use this in a process of its own, without TRITON_INTERPRET: it replaces Triton's driver for good.

Example:
    problem = meta_problem(Shape(rows=8192, features=64, outputs=8, trees=32, depth=10))
    for binary in compile_launches(problem, "triton", "sm_90"):
        print(binary.name, binary.registers, len(binary.opcodes))
"""

import re
import subprocess
import tempfile
from collections.abc import Callable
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

# The most shared memory that one program may have, by architecture.
SHARED_BYTES = {
    "sm_75": 65_536,
    "sm_80": 166_912,
    "sm_86": 101_376,
    "sm_90": 232_448,
    "sm_100": 232_448,
    "sm_120": 101_376,
    "gfx942": 65_536,
}
# Every architecture is given as many multiprocessors as an H100 has.
MULTIPROCESSORS = 132

# Lines of cuobjdump's listing, such as "REG:168 STACK:0" and "/*01a0*/  @!P0 LDG.E R4, [R2] ;".
_RESOURCE = re.compile(r"\b(REG|STACK):(\d+)")
_OPCODE = re.compile(r"^\s+/\*[0-9a-f]+\*/\s+(?:@\w*!?\w+ )?\s*([\w.]+)[^;]*;", re.MULTILINE)


class Binary(NamedTuple):
    """One compiled kernel. For an AMD GPU, only the first three attributes are known.

    Attributes:
        name: The name of the Triton function.
        shared_bytes: The shared memory of one program.
        assembly: PTX, or AMD's assembly.
        registers: The registers of one thread.
        stack_bytes: The stack of one thread, which holds its spilled registers.
        opcodes: The opcode of each machine instruction, with its modifiers.
        tensor_memory_columns: The tensor memory that it allocates, which sm_100 has.
    """

    name: str
    shared_bytes: int
    assembly: str
    registers: int = 0
    stack_bytes: int = 0
    opcodes: tuple[str, ...] = ()
    tensor_memory_columns: int = 0


class Driver(NamedTuple):
    """A stand-in for Triton's driver, which describes a GPU and cannot launch anything.

    Attributes:
        architecture: A key of `SHARED_BYTES`.
    """

    architecture: str

    @property
    def utils(self) -> SimpleNamespace:
        """The object that Triton, and the layer's planning, ask for the device's properties."""
        properties = {
            "multiprocessor_count": MULTIPROCESSORS,
            "max_shared_mem": SHARED_BYTES[self.architecture],
        }
        return SimpleNamespace(get_device_properties=lambda device: properties)

    def get_current_device(self) -> str:
        """Triton caches its binaries by device, so each architecture must be a different one."""
        return self.architecture

    def get_current_stream(self, device: str) -> None:
        """There is no stream, since nothing is launched."""
        return None

    def get_current_target(self) -> GPUTarget:
        """Return what Triton should compile for."""
        if self.architecture.startswith("sm_"):
            capability = int(self.architecture.removeprefix("sm_"))
            return GPUTarget("cuda", capability, warp_size=32)
        return GPUTarget("hip", self.architecture, warp_size=64)


def meta_problem(shape: Shape, dtype: torch.dtype = torch.float32) -> Problem:
    """Return a problem on meta tensors, with a bias, smooth-step routing and the trees summed."""
    leaves = 2**shape.depth
    splits = leaves - 1
    x = torch.empty(shape.rows, shape.features, dtype=dtype, device="meta")
    return Problem(
        x=x,
        split_weight=x.new_empty(shape.trees, splits, shape.features),
        leaf_weight=x.new_empty(shape.trees, leaves, shape.outputs),
        split_bias=x.new_empty(shape.trees, splits),
        gamma=x.new_empty((), dtype=sum_dtype(x)),
        routing=SMOOTH_STEP,
        sum_trees=True,
        output_dtype=dtype,
    )


def compile_launches(
    problem: Problem, backend: str, architecture: str, needs_grad: tuple[bool, ...] = (True,) * 4
) -> list[Binary]:
    """Compile every kernel that a forward and backward pass would launch.

    Args:
        problem: A problem on meta tensors, as from `meta_problem`.
        backend: "triton", "triton_dense" or "triton_sparse".
        architecture: A key of `SHARED_BYTES`.
        needs_grad: Whether x, split_weight, leaf_weight and split_bias each need a gradient.

    Returns:
        Each binary once, in the order of their first launches.
    """
    triton.runtime.driver.set_active(Driver(architecture))
    compiled_kernels = []

    def compiling_launcher(kernel: Any, grid: tuple[int, ...]) -> Callable[..., None]:
        """What `kernel[grid]` gives while the patch below is in place."""

        def compile_kernel(*arguments: Any, **options: Any) -> None:
            compiled_kernels.append(kernel.run(*arguments, grid=grid, warmup=True, **options))

        return compile_kernel

    with patch.object(triton.runtime.JITFunction, "__getitem__", compiling_launcher):
        y, saved = dispatch.forward(problem, backend, keep=True)
        # y has the shape and dtype of its own gradient.
        dispatch.backward(problem, backend, saved, y, needs_grad)
    return [_disassemble(kernel) for kernel in dict.fromkeys(compiled_kernels)]


def _disassemble(kernel: Any) -> Binary:
    if "cubin" not in kernel.asm:
        return Binary(kernel.name, kernel.metadata.shared, kernel.asm["amdgcn"])

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", "--dump-sass", path]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    usage = dict(_RESOURCE.findall(listing))
    return Binary(
        name=kernel.name,
        shared_bytes=kernel.metadata.shared,
        assembly=kernel.asm["ptx"],
        registers=int(usage["REG"]),
        stack_bytes=int(usage["STACK"]),
        opcodes=tuple(_OPCODE.findall(listing)),
        tensor_memory_columns=kernel.metadata.tmem_size or 0,
    )
