"""Asks Triton's compiler which launch options fit the GPU.

How much shared memory a kernel takes differs between Triton's releases and between GPUs, so it is
never predicted. A launch lists its choices, fastest first, and they are compiled in turn until one
fits.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import triton
from torch import Tensor
from triton.runtime.jit import MockTensor

from .device import current_gpu, launch_context

# Keyword arguments of a launch: the kernel's own, or Triton's, such as `num_stages`.
Options = dict[str, Any]


class Choices(NamedTuple):
    """The ways in which a kernel may be launched.

    Attributes:
        options: Fastest first. Each gives the same result, and takes less shared memory than the
            one before.
        resident: How many programs should fit on a multiprocessor at once.
    """

    options: Sequence[Options]
    resident: int = 1


NO_CHOICES = Choices([{}])


class Call(NamedTuple):
    """A kernel with its positional and named arguments, before one of its choices is made."""

    kernel: Any
    arguments: Sequence[Any]
    named: Options
    choices: Choices

    def compile(self, options: Options) -> Any:
        """Compile the kernel with one of its choices, and return Triton's compiled kernel."""
        arguments = [_without_data(value) for value in self.arguments]
        named = {name: _without_data(value) for name, value in self.named.items()}
        return self.kernel.warmup(*arguments, grid=(1,), **named, **options)

    def variant(self) -> tuple[Any, ...]:
        """Return what tells the kernel's compiled forms apart: constants, and pointers' dtypes."""
        positional = dict(zip(self.kernel.arg_names, self.arguments, strict=False))
        constants = []
        dtypes = []
        for name, value in (positional | self.named).items():
            if name.isupper():
                constants.append(value)
            elif name.endswith("_ptr"):
                dtypes.append(getattr(value, "dtype", None))
        return self.kernel.__name__, *constants, *dtypes


# By launch context and variant.
_chosen: dict[tuple[Any, ...], Options] = {}


def gpu_options(kernel: Any) -> Options:
    """Return the options that every launch of a kernel takes on the current GPU."""
    gpu = current_gpu()
    # From Triton 3.9, multiplies and adds are fused only on request.
    options: Options = {"enable_fp_fusion": True}
    if "OVERLAPS" in kernel.arg_names:
        options["OVERLAPS"] = gpu.overlaps_launches
        if gpu.overlaps_launches:
            options["launch_pdl"] = True
    if gpu.has_tensor_memory:
        # The dense kernels route in a product's registers. Triton would move the products to tensor
        # memory, where they do not fit. sm_120 has none, so its lowering uses mma.sync, and the
        # machine code is still for the real GPU. Unlike the environment variable DISABLE_MMA_V5, an
        # option reaches no other kernel in the process.
        options["arch"] = "sm120"
    return options


def choose(call: Call) -> Options:
    """Choose a call's options, by compiling them the first time that its variant is seen.

    Returns:
        The fastest choice that leaves room for the resident programs that are wanted, or else for
        as many as any choice does.

    Raises:
        triton.OutOfResources: If no choice fits at all.
    """
    context = launch_context()
    if context is None:
        # There is no compiler to ask, and the last choice suits the most GPUs.
        return call.choices.options[-1]
    key = (context, call.variant())
    if key not in _chosen:
        _chosen[key] = _compile_until_one_fits(call)
    return _chosen[key]


def compile_together(calls: Sequence[Call]) -> None:
    """Compile the first choice of each call, in parallel.

    Errors are ignored here. Each is raised again when its kernel is next needed.
    """
    with ThreadPoolExecutor() as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
        for call in calls:
            call.compile(call.choices.options[0])


def _compile_until_one_fits(call: Call) -> Options:
    gpu = current_gpu()
    best = None
    best_resident = 0
    for options in call.choices.options:
        shared_bytes = call.compile(options).metadata.shared
        resident = gpu.resident_programs(shared_bytes)
        if resident >= call.choices.resident:
            return options
        if resident > best_resident:
            best = options
            best_resident = resident
    if best is None:
        raise triton.OutOfResources(shared_bytes, gpu.shared_bytes, "shared memory")
    return best


def _without_data(value: Any) -> Any:
    """Replace a meta tensor with a mock.

    Triton reads a tensor's address to learn its alignment, and torch.compile's tensors have none.
    """
    if isinstance(value, Tensor) and value.is_meta:
        return MockTensor(value.dtype)
    return value
