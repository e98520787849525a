"""Named buffers that are cut from one allocation. Their sizes may be symbolic."""

from math import prod

import torch
from torch import Tensor

from ..runtime.jit import round_up

# The alignment of a buffer within its allocation.
ALIGNMENT_BYTES = 256
# Buffers that are not allocated yet: the dtype and the shape of each, by name.
BufferSpecs = dict[str, tuple[torch.dtype, tuple[int, ...]]]


def total_bytes(specs: BufferSpecs) -> int:
    """Return the size of one allocation that holds all these buffers."""
    return sum(_aligned_bytes(dtype, shape) for dtype, shape in specs.values())


def carve(allocation: Tensor, specs: BufferSpecs) -> dict[str, Tensor]:
    """Cut buffers out of one allocation, so that together they can be one output of the operator.

    Args:
        allocation: At least `total_bytes(specs)` of uint8.
        specs: The buffers.

    Returns:
        A contiguous view for each buffer, by name.
    """
    dtypes = {dtype for dtype, _ in specs.values()}
    as_dtype = {dtype: allocation.view(dtype) for dtype in dtypes}
    start = allocation.storage_offset()
    buffers = {}
    for name, (dtype, shape) in specs.items():
        strides = [prod(shape[axis + 1 :]) for axis in range(len(shape))]
        buffers[name] = as_dtype[dtype].as_strided(shape, strides, start // dtype.itemsize)
        start += _aligned_bytes(dtype, shape)
    return buffers


def _aligned_bytes(dtype: torch.dtype, shape: tuple[int, ...]) -> int:
    return round_up(prod(shape) * dtype.itemsize, ALIGNMENT_BYTES)
