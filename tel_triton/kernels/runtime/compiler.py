"""Asking Triton's compiler which launch options fit the card.

How much shared memory a kernel takes differs between Triton's releases and between cards, so it is never predicted.
A launch lists its choices, fastest first, and they are compiled in turn until one fits.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import triton
from torch import Tensor
from triton.runtime.jit import MockTensor

from .device import current_gpu, launch_context

Options = dict[str, Any]


class Choices(NamedTuple):
    options: Sequence[
        Options
    ]  # each gives the same result, and takes less shared memory than the one before
    resident: int = 1  # how many programs should fit on a multiprocessor at once


NO_CHOICES = Choices([{}])


class Call(NamedTuple):
    """A kernel and its arguments, before one of its choices has been made."""

    kernel: Any
    arguments: Sequence[Any]
    named: Options
    choices: Choices

    def compile(self, options: Options) -> Any:
        arguments = map(_without_data, self.arguments)
        named = {name: _without_data(value) for name, value in self.named.items()}
        return self.kernel.warmup(*arguments, grid=(1,), **named, **options)

    def variant(self) -> tuple[Any, ...]:
        """What tells one compiled form of the kernel from another: its constants, and its pointers' dtypes."""
        by_name = dict(zip(self.kernel.arg_names, self.arguments, strict=False)) | self.named
        constants = [value for name, value in by_name.items() if name.isupper()]
        dtypes = [
            getattr(value, "dtype", None)
            for name, value in by_name.items()
            if name.endswith("_ptr")
        ]
        return self.kernel.__name__, *constants, *dtypes


_chosen: dict[tuple[Any, ...], Options] = {}


def gpu_options(kernel: Any) -> Options:
    """The options that every launch on the present card takes."""
    gpu = current_gpu()
    options: Options = {
        "enable_fp_fusion": True
    }  # from Triton 3.9, multiplies and adds are fused only on request
    if "OVERLAPS" in kernel.arg_names:
        options["OVERLAPS"] = gpu.overlaps_launches
        if gpu.overlaps_launches:
            options["launch_pdl"] = True
    if gpu.has_tensor_memory:
        # The blocks route in a product's registers, and Triton would move the products to tensor memory, where they
        # do not fit. sm_120 has none, so its lowering uses mma.sync. The machine code is still for the real card.
        # Unlike the variable DISABLE_MMA_V5, an option reaches no other kernel in the process.
        options["arch"] = "sm120"
    return options


def choose(call: Call) -> Options:
    """The fastest choice that leaves room for the programs wanted, or else for as many as any choice does.

    Raises `triton.OutOfResources` if none fits at all.
    """
    context = launch_context()
    if context is None:  # there is no compiler to ask, and the last choice suits the most cards
        return call.choices.options[-1]
    key = context, call.variant()
    if key not in _chosen:
        _chosen[key] = _step_down(call)
    return _chosen[key]


def compile_together(calls: Sequence[Call]) -> None:
    """Compile each call's first choice, side by side. An error is raised again when its kernel is next needed."""
    with ThreadPoolExecutor() as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
        for call in calls:
            call.compile(call.choices.options[0])


def _step_down(call: Call) -> Options:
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
    """Triton reads a tensor's address to learn its alignment, and the fake tensors of torch.compile have none."""
    return MockTensor(value.dtype) if isinstance(value, Tensor) and value.is_meta else value
