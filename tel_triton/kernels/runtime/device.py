"""The GPU that Triton launches on, as Triton's active driver describes it.

The driver is asked, and not PyTorch, so that the same code serves a real GPU, an emulator, and
compiling for a GPU that is not there. In Triton's interpreter there is no driver at all.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import knobs


@triton.jit
def _trial_kernel(total_ptr: tl.tensor) -> None:
    """Ask of the GPU what every backward pass does: an atomic add with relaxed order."""
    tl.atomic_add(total_ptr, 1.0, sem="relaxed")


# Under TRITON_INTERPRET=1, `triton.jit` returns another class.
INTERPRETED = not isinstance(_trial_kernel, triton.JITFunction)
# The shared memory that the driver keeps for each program.
RESERVED_BYTES = 1024


class Gpu(NamedTuple):
    """What the launches need to know about a GPU.

    Attributes:
        architecture: Such as "sm_90" or "gfx942".
        multiprocessors: How many it has.
        shared_bytes: The shared memory that one program may have.
    """

    architecture: str
    multiprocessors: int
    shared_bytes: int

    @property
    def is_nvidia(self) -> bool:
        """Whether NVIDIA makes it."""
        return self.architecture.startswith("sm_")

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability, such as 90, or 0 for another maker's GPU."""
        return int(self.architecture[3:]) if self.is_nvidia else 0

    @property
    def suits_dense(self) -> bool:
        """Whether it has NVIDIA's bfloat16 tensor cores, which the dense algorithm is made for."""
        return self.capability >= 80

    @property
    def overlaps_launches(self) -> bool:
        """Whether it has programmatic dependent launch. See `jit.wait_for_previous_kernel`."""
        return not INTERPRETED and self.capability >= 90

    @property
    def has_wgmma(self) -> bool:
        """Whether it has Hopper's matrix instructions for groups of warps."""
        return self.capability == 90

    @property
    def has_tensor_memory(self) -> bool:
        """Whether it is a data-centre Blackwell. The consumer GPUs, from sm_120, have none."""
        return 100 <= self.capability < 120

    def resident_programs(self, shared_bytes: int) -> int:
        """Return how many programs with this much shared memory fit on a multiprocessor."""
        return (self.shared_bytes + RESERVED_BYTES) // (shared_bytes + RESERVED_BYTES)


# An H100, which plans are made for when there is no driver.
STAND_IN = Gpu("sm_90", multiprocessors=132, shared_bytes=232_448)


def launch_context() -> tuple[Any, int] | None:
    """Return the driver and the device that a compiled kernel would belong to, or None."""
    if INTERPRETED:
        return None
    try:
        driver = triton.runtime.driver.active
        return driver, driver.get_current_device()
    except RuntimeError:
        # Triton found no driver. That is not an error yet, since meta tensors need none.
        return None


def current_gpu() -> Gpu:
    """Return the GPU that a launch would run on, or the stand-in."""
    context = launch_context()
    return STAND_IN if context is None else _describe(*context)


def stream_getter() -> Callable[[], int | None]:
    """Return a function that gives the handle of this device's stream at the time of its call.

    With no driver, the function gives None.
    """
    context = launch_context()
    if context is None:
        return lambda: None
    driver, device_index = context
    return partial(driver.get_current_stream, device_index)


def has_launch_hooks() -> bool:
    """Return whether a profiler, such as Proton, has asked to be told of each launch."""
    # Each is a chain that lists its hooks, unless a function or None has been put in its place.
    on_enter = knobs.runtime.launch_enter_hook
    on_exit = knobs.runtime.launch_exit_hook
    return bool(getattr(on_enter, "calls", on_enter) or getattr(on_exit, "calls", on_exit))


def load_a_kernel() -> None:
    """Raise if Triton cannot run on the current device, as with no C compiler, or before sm_70.

    Nothing is launched.
    """
    if INTERPRETED:
        return
    compiled = _trial_kernel.warmup(torch.float32, grid=(1,))
    # Giving it a grid builds the launcher and loads the binary.
    compiled[1, 1, 1]


def takes_addresses(x: Tensor) -> bool:
    """Return whether a launch on x's device accepts an address in place of a tensor.

    The interpreter and emulators need the tensor.
    """
    return x.is_cuda and not INTERPRETED


def on_device_of(x: Tensor, backend: str) -> AbstractContextManager:
    """Return a context in which x's device is current, since Triton launches on the current one.

    Raises:
        ValueError: If Triton cannot launch on x's device. The message names `backend`.
    """
    if x.is_cuda:
        return torch.cuda.device(x.get_device())
    if not (INTERPRETED or x.is_meta or _driver_takes(x.device)):
        raise ValueError(
            f"backend {backend!r} needs tensors on a GPU, or TRITON_INTERPRET=1 before Triton is "
            f"imported; got x on {x.device}"
        )
    return nullcontext()


@cache
def _describe(driver: Any, device_index: int) -> Gpu:
    target = driver.get_current_target()
    properties = driver.utils.get_device_properties(device_index)
    architecture = f"sm_{target.arch}" if target.backend == "cuda" else target.arch
    return Gpu(architecture, properties["multiprocessor_count"], properties["max_shared_mem"])


def _driver_takes(device: torch.device) -> bool:
    """Return whether the driver takes tensors on this device. An emulator's takes the CPU's."""
    context = launch_context()
    if context is None:
        return False
    driver, _ = context
    return driver.get_active_torch_device().type == device.type
