"""The kernels' decorator, and the small helpers that all kernels and launchers use.

The name of a kernel's argument says how it is compiled:

    NAME           A compile-time constant.
    name_ptr       A pointer, or None. Each dtype and alignment has a compiled form of its own.
    name_stride    An integer that must always be 1, or always be a multiple of 16.
    name           A number whose value never compiles the kernel again.
"""

import inspect
from collections.abc import Callable
from typing import Any, cast

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from . import device

INTERPRETED = tl.constexpr(device.INTERPRETED)
# The numbers in a gate. See `kernels/probe.py`.
VOTES = tl.constexpr(32)

_kernels: list[Any] = []


def jit_kernel(function: Callable[..., None]) -> Any:
    """Decorate a kernel as `triton.jit` does, but follow the rules above for its arguments.

    Plain `triton.jit` would compile it again whenever a size became 1 or a multiple of 16.
    """
    names = inspect.signature(function).parameters
    sizes = [name for name in names if name.islower() and not name.endswith(("_ptr", "_stride"))]
    kernel = triton.jit(function, do_not_specialize=sizes)
    _kernels.append(kernel)
    return kernel


def settle_hashes() -> None:
    """Hash every kernel, in a fixed order.

    Triton 3.6 hashes a kernel differently if another has hashed its helpers first, and then misses
    its cache on disk.
    """
    for kernel in _kernels:
        hash(kernel)


# On the host.

# These are min and max with no branch, for sizes that may be symbolic under torch.compile.
smaller = cast(Callable[[int, int], int], torch.sym_min)
larger = cast(Callable[[int, int], int], torch.sym_max)


def cdiv(size: int, step: int) -> int:
    """Divide, rounding up. `triton.cdiv` takes microseconds, in the compiler's front end."""
    return (size + step - 1) // step


def round_up(size: int, step: int) -> int:
    """Return the least multiple of `step` that is at least `size`."""
    return cdiv(size, step) * step


def power_of_2(size: int) -> int:
    """Return the least power of 2 that is at least `size`."""
    return 1 << (size - 1).bit_length()


def with_registers(count: int) -> dict[str, Any]:
    """Return the launch option that lets a thread have this many registers, on NVIDIA's GPUs.

    Unless it is told how many it may take, ptxas saves registers by waiting for each load in turn.
    """
    return {"maxnreg": count} if device.current_gpu().is_nvidia else {}


def gamma_arguments(gamma: float | Tensor, copy: Tensor | None) -> dict[str, Any]:
    """Return the arguments that a kernel passes on to `take_gamma`.

    Args:
        gamma: A 0-d tensor, or a number. A number goes as it is, since making a tensor of it would
            take a launch.
        copy: A 0-d tensor to which the kernel copies gamma for backward, or None.
    """
    if isinstance(gamma, Tensor):
        return {"gamma_ptr": gamma, "copy_ptr": copy, "gamma": 0.0}
    return {"gamma_ptr": None, "copy_ptr": copy, "gamma": gamma}


# Inside a kernel.


@triton.jit
def wait_for_previous_kernel(OVERLAPS: tl.constexpr) -> None:
    """Wait until the previous kernel's results are in memory, and let the next kernel start.

    With programmatic dependent launch, a kernel starts before the previous one has ended. A kernel
    that has the argument OVERLAPS is launched so, and must call this before it touches memory.
    """
    if OVERLAPS:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def should_skip(gate_ptr: tl.tensor) -> tl.tensor:
    """Return whether the other algorithm has been chosen. With no gate, this costs nothing."""
    if gate_ptr is None:
        return tl.full([], False, tl.int1)
    else:
        return tl.sum(tl.load(gate_ptr + tl.arange(0, VOTES))) < 0


@triton.jit
def take_gamma(
    gamma_ptr: tl.tensor, copy_ptr: tl.tensor, gamma: tl.tensor, SUM: tl.constexpr
) -> tl.tensor:
    """Return gamma in the dtype SUM, and make its copy. See `gamma_arguments`."""
    value = tl.full([], gamma, SUM) if gamma_ptr is None else tl.load(gamma_ptr).to(SUM)
    if copy_ptr is not None:
        tl.store(copy_ptr, value, tl.program_id(0) == 0)
    return nan_unless_positive(value)


@triton.jit
def nan_unless_positive(gamma: tl.tensor) -> tl.tensor:
    """Turn an invalid gamma into NaN. The host cannot check a tensor's value without waiting."""
    return tl.where(gamma > 0, gamma, float("nan"))


@triton.jit
def rounded(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round to the nearest value of DTYPE. Half precision goes by way of float32."""
    if tl.float64 != DTYPE:
        values = values.to(tl.float32)
    if INTERPRETED and tl.bfloat16 == DTYPE:
        # The interpreter would truncate, so round the upper 16 bits by hand, with ties to even.
        bits = values.to(tl.int32, bitcast=True)
        lowest_kept_bit = (bits >> 16) & 1
        upper_bits = (bits + 0x7FFF + lowest_kept_bit) >> 16
        return upper_bits.to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        return values.to(DTYPE)
