"""Zeroes or rounds up to four tensors in one launch: usually the gradients of the four inputs."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ..runtime.jit import cdiv, jit_kernel, rounded, should_skip, wait_for_previous_kernel
from ..runtime.replay import launch
from .bitmasks import is_touched

TILE_ELEMENTS = tl.constexpr(4096)

FourTensors = Sequence[Tensor | None]
FOUR_NONES: FourTensors = (None, None, None, None)


def copy_all(
    gate: Tensor | None,
    targets: FourTensors,
    sources: FourTensors = FOUR_NONES,
    flags: FourTensors = FOUR_NONES,
) -> None:
    """Fill each target from its source, rounded to the target's dtype, or else with zeros.

    Args:
        gate: The probe's votes, or None to run in any case.
        targets: Four contiguous tensors. Any may be None, and is then skipped.
        sources: For each target, a contiguous tensor of its size, or None for zeros.
        flags: For each target, its flags as in `bitmasks.py`, or None. Where it is not flagged, a
            source counts as zero, and a target that has no source is left as it was.
    """
    sizes = [0 if target is None else target.numel() for target in targets]
    programs = sum(cdiv(size, TILE_ELEMENTS.value) for size in sizes)
    if programs > 0:
        launch(copy_four, programs, gate, tuple(targets), tuple(sources), tuple(flags), *sizes)


@jit_kernel
def copy_four(
    # The probe's votes, or None to run in any case.
    gate_ptr: tl.tensor,
    # Tuples of four pointers, as `copy_all` takes them.
    targets_ptr: tl.tuple,
    sources_ptr: tl.tuple,
    flags_ptr: tl.tuple,
    # The elements in each target.
    size_0: tl.tensor,
    size_1: tl.tensor,
    size_2: tl.tensor,
    size_3: tl.tensor,
    # Whether the launch may overlap the previous kernel.
    OVERLAPS: tl.constexpr,
) -> None:
    """Fill four targets. A program owns one tile of one, and the first target's tiles are first."""
    wait_for_previous_kernel(OVERLAPS)
    if should_skip(gate_ptr):
        return
    # The tile's start within each target in turn. It is in range for just one of them.
    start = tl.program_id(0).to(tl.int64) * TILE_ELEMENTS
    sizes = (size_0, size_1, size_2, size_3)
    for i in tl.static_range(4):
        if targets_ptr[i] is not None:
            element = start + tl.arange(0, TILE_ELEMENTS)
            # A whole tile has a branch of its own, since a mask that varies would rule out vectors.
            if (start >= 0) & (start + TILE_ELEMENTS <= sizes[i]):
                everywhere = tl.full([TILE_ELEMENTS], True, tl.int1)
                _copy(targets_ptr[i], sources_ptr[i], flags_ptr[i], element, everywhere)
            elif (start >= 0) & (start < sizes[i]):
                _copy(targets_ptr[i], sources_ptr[i], flags_ptr[i], element, element < sizes[i])
            start -= tl.cdiv(sizes[i], TILE_ELEMENTS) * TILE_ELEMENTS


@triton.jit
def _copy(
    target_ptr: tl.tensor,
    source_ptr: tl.tensor,
    flag_ptr: tl.tensor,
    element: tl.tensor,
    mask: tl.tensor,
) -> None:
    is_flagged = mask if flag_ptr is None else mask & is_touched(flag_ptr, element, mask)
    if source_ptr is None:
        tl.store(target_ptr + element, 0, is_flagged)
    else:
        values = tl.load(source_ptr + element, is_flagged, 0)
        tl.store(target_ptr + element, rounded(values, target_ptr.dtype.element_ty), mask)
