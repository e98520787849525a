"""What every kernel and launcher shares."""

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
VOTES = tl.constexpr(32)  # numbers in a gate

_kernels: list[Any] = []

# min and max with no branch, since torch.compile asks for the size of a tape with a symbolic number of rows.
smaller = cast(Callable[[int, int], int], torch.sym_min)
larger = cast(Callable[[int, int], int], torch.sym_max)


def jit_kernel(kernel: Callable[..., None]) -> Any:
    """`triton.jit`, but a size's value never compiles the kernel again, as 1 and multiples of 16 otherwise would.

    Names that end in `_stride` are the exception: those must always be 1, or always be multiples of 16.
    """
    names = inspect.signature(kernel).parameters
    sizes = [name for name in names if name.islower() and not name.endswith(("_ptr", "_stride"))]
    _kernels.append(triton.jit(kernel, do_not_specialize=sizes))
    return _kernels[-1]


def settle_hashes() -> None:
    """Triton 3.6 hashes a kernel differently if another has hashed its helpers first, and then misses its cache."""
    for kernel in _kernels:
        hash(kernel)


def cdiv(size: int, step: int) -> int:
    """triton.cdiv goes through the compiler's front end, which takes microseconds."""
    return (size + step - 1) // step


def round_up(size: int, step: int) -> int:
    return cdiv(size, step) * step


def power_of_2(size: int) -> int:
    """The least that is at least `size`."""
    return 1 << (size - 1).bit_length()


def with_registers(count: int) -> dict[str, Any]:
    """A launch's option. Unless told how many it may take, ptxas saves registers by waiting for each load in turn."""
    return {"maxnreg": count} if device.current_gpu().is_nvidia else {}


@triton.jit
def wait_for_previous_kernel(OVERLAPS: tl.constexpr) -> None:
    """Call it before touching memory: with programmatic dependent launch, a kernel starts before the last has ended."""
    if OVERLAPS:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def should_skip(gate_ptr: tl.tensor) -> tl.tensor:
    """Whether the probe has chosen the other algorithm. With no gate, the compiler drops the test."""
    if gate_ptr is None:
        return tl.full([], False, tl.int1)
    else:
        return tl.sum(tl.load(gate_ptr + tl.arange(0, VOTES))) < 0


def gamma_arguments(gamma: float | Tensor, copy: Tensor | None) -> dict[str, Any]:
    """For `take_gamma`. A number goes as it is, since making it a tensor would take a launch."""
    pointer, number = (gamma, 0.0) if isinstance(gamma, Tensor) else (None, gamma)
    return {"gamma_ptr": pointer, "copy_ptr": copy, "gamma": number}


@triton.jit
def take_gamma(
    gamma_ptr: tl.tensor, copy_ptr: tl.tensor, gamma: tl.tensor, SUM: tl.constexpr
) -> tl.tensor:
    value = tl.full([], gamma, SUM) if gamma_ptr is None else tl.load(gamma_ptr).to(SUM)
    if copy_ptr is not None:
        tl.store(copy_ptr, value, tl.program_id(0) == 0)
    return nan_unless_positive(value)


@triton.jit
def nan_unless_positive(gamma: tl.tensor) -> tl.tensor:
    """NaN unless it is positive, since the host never reads a tensor's."""
    return tl.where(gamma > 0, gamma, float("nan"))


@triton.jit
def rounded(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if tl.float64 != DTYPE:
        values = values.to(tl.float32)
    if INTERPRETED and tl.bfloat16 == DTYPE:  # the interpreter would truncate
        bits = values.to(tl.int32, bitcast=True)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        return values.to(DTYPE)
