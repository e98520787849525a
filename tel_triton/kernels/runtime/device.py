"""The card that Triton launches on, as Triton's active driver describes it."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _add_one(total_ptr: tl.tensor) -> None:
    """It needs of the GPU what every backward pass does: an atomic add with relaxed order."""
    tl.atomic_add(total_ptr, 1.0, sem="relaxed")


INTERPRETED = not isinstance(_add_one, triton.JITFunction)
RESERVED_BYTES = 1024  # of shared memory, which the driver keeps for each program


class Gpu(NamedTuple):
    architecture: str  # such as "sm_90" or "gfx942"
    multiprocessors: int
    shared_bytes: int  # that one program may have

    @property
    def is_nvidia(self) -> bool:
        return self.architecture.startswith("sm_")

    @property
    def capability(self) -> int:
        """NVIDIA's, such as 90, or else 0."""
        return int(self.architecture[3:]) if self.is_nvidia else 0

    @property
    def overlaps_launches(self) -> bool:
        return not INTERPRETED and self.capability >= 90

    @property
    def has_wgmma(self) -> bool:
        return self.capability == 90

    @property
    def has_tensor_memory(self) -> bool:
        """Blackwell's data-centre cards have it, and its consumer cards, from sm_120, do not."""
        return 100 <= self.capability < 120

    def resident_programs(self, shared_bytes: int) -> int:
        """How many programs of this much shared memory fit on a multiprocessor."""
        return (self.shared_bytes + RESERVED_BYTES) // (shared_bytes + RESERVED_BYTES)

    @property
    def suits_dense(self) -> bool:
        """The blocks need bfloat16 tensor cores, and are laid out for NVIDIA's."""
        return self.capability >= 80


STAND_IN = Gpu("sm_90", 132, 232_448)  # an H100, for the interpreter and for meta tensors


def current_gpu() -> Gpu:
    context = launch_context()
    return STAND_IN if context is None else _describe(*context)


def launch_context() -> tuple[Any, int] | None:
    """The driver and the device that a compiled kernel belongs to."""
    try:
        return (
            None
            if INTERPRETED
            else (driver := triton.runtime.driver.active, driver.get_current_device())
        )
    except RuntimeError:  # Triton found no driver, and meta tensors need none
        return None


def load_a_kernel() -> None:
    """Raises if Triton cannot run on the current device, as without a C compiler or before sm_70. Launches nothing."""
    if not INTERPRETED:
        compiled = _add_one.warmup(torch.float32, grid=(1,))
        compiled[1, 1, 1]  # this builds the launcher and loads the binary


def current_stream() -> int | None:
    context = launch_context()
    return None if context is None else context[0].get_current_stream(context[1])


def takes_addresses(x: Tensor) -> bool:
    """Whether a launch on x's device may get a tensor's address. The interpreter and emulators need the tensor."""
    return x.is_cuda and not INTERPRETED


@cache
def _describe(driver: Any, index: int) -> Gpu:
    target, properties = driver.get_current_target(), driver.utils.get_device_properties(index)
    architecture = f"sm_{target.arch}" if target.backend == "cuda" else target.arch
    return Gpu(architecture, properties["multiprocessor_count"], properties["max_shared_mem"])


def on_device_of(x: Tensor, backend: str) -> AbstractContextManager:
    """Triton launches on the current device, wherever the tensors are."""
    if x.is_cuda:
        return torch.cuda.device(x.get_device())
    if not (INTERPRETED or x.is_meta or driver_takes(x.device)):
        raise ValueError(
            f"backend {backend!r} needs tensors on a GPU, or TRITON_INTERPRET=1 before Triton is imported; "
            f"got x on {x.device}"
        )
    return nullcontext()


def driver_takes(device: torch.device) -> bool:
    """An emulator's driver takes CPU tensors."""
    context = launch_context()
    return context is not None and context[0].get_active_torch_device().type == device.type
