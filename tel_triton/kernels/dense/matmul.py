"""A plain matrix product of packed terms, for a side of the blocks that is too wide for their registers.

Unlike cuBLAS, it multiplies terms in one pass, writes rows through a map, and can find its gate shut.
"""

import torch
import triton.language as tl
from torch import Tensor

from ..common.sums import Target, add_parts, write
from ..runtime.compiler import Choices
from ..runtime.device import Gpu
from ..runtime.jit import cdiv, jit_kernel, should_skip, wait_for_previous_kernel
from ..runtime.replay import launch
from .bf16x3 import SLICE, add_logits, compensated_product, load_terms, multiply
from .layout import unshuffled

ROWS = 128
# The columns that a step of the sum takes, of which 64 are a cache line, and the steps that are loaded at once.
PIPELINES = ((64, 4), (64, 3), (64, 2), (32, 3), (32, 2), (32, 1))
COMPENSATED_PIPELINES = ((SLICE.value, 4), (SLICE.value, 2))  # a step of several slices would spill


def multiply_into(
    gate: Tensor | None,
    a: Tensor,
    b: Tensor,
    target: Target,
    order: int,
    gpu: Gpu,
    is_compensated: bool = False,
) -> None:
    """a @ b, for views [groups, terms, rows, length] and [groups, terms, length, columns] of packed matrices.

    With `is_compensated`, it is `terms.compensated_product`.
    """
    groups, a_terms, rows, length = a.shape
    a_terms, b_terms, columns = min(a_terms, order), min(b.shape[1], order), b.shape[3]
    is_plain = a_terms == b_terms == 1
    # One product a step is bound by L2 unless its tile is large. Several have no registers for that, nor have the
    # addresses of a target that cannot be written in vectors.
    is_broad = (target.unit > 128 and target.unit % 4 == 0) or target.has_blocks
    tile_columns = 256 if is_plain and is_broad and a.stride(3) == 1 else 128
    tiles = groups * cdiv(rows, ROWS) * cdiv(columns, tile_columns)
    shares = 1 if groups > 1 else max(1, min(gpu.multiprocessors // tiles, length // 256))
    parts, own = None, target
    if shares > 1:  # too few tiles to fill the card, so each sum is shared out
        parts = a.new_empty(shares, rows, target.width, dtype=torch.float32)
        own = Target(parts.flatten(0, 1), target.width, False, target.unit)
    launch(
        product, tiles * shares, gate, a, b, *a.stride(), *b.stride(), rows, columns, length, shares, **own.arguments,
        A_TERMS=a_terms, B_TERMS=b_terms, ORDER=order, ROWS=ROWS, COLUMNS=tile_columns,
        FOR_BLOCKS=target.has_blocks, IS_COMPENSATED=is_compensated, num_warps=8,
        choices=_choices(ROWS * a_terms + tile_columns * b_terms, is_compensated, gpu),
    )  # fmt: skip
    if parts is not None:
        add_parts(gate, parts, target)


def _choices(tile_rows: int, is_compensated: bool, gpu: Gpu) -> Choices:
    """A pipeline whose bfloat16 tiles alone would overflow shared memory is not worth compiling."""
    pipelines = COMPENSATED_PIPELINES if is_compensated else PIPELINES
    fitting = [
        (step, stages)
        for step, stages in pipelines
        if 2 * tile_rows * step * stages <= gpu.shared_bytes
    ]
    return Choices(
        [{"STEP": step, "num_stages": stages} for step, stages in fitting or pipelines[-1:]]
    )


@jit_kernel
def product(
    gate_ptr: tl.tensor, a_ptr: tl.tensor, b_ptr: tl.tensor,
    a_group_stride: tl.tensor, a_term_stride: tl.tensor, a_row_stride: tl.tensor, a_inner_stride: tl.tensor,
    b_group_stride: tl.tensor, b_term_stride: tl.tensor, b_inner_stride: tl.tensor, b_column_stride: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, length: tl.tensor, shares: tl.tensor,
    out_ptr: tl.tensor, map_ptr: tl.tensor, out_rows: tl.tensor, out_columns: tl.tensor, pitch: tl.tensor,
    width: tl.tensor, adds: tl.tensor, UNIT: tl.constexpr, A_TERMS: tl.constexpr, B_TERMS: tl.constexpr,
    ORDER: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, FOR_BLOCKS: tl.constexpr,
    IS_COMPENSATED: tl.constexpr, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns one tile of one group, and one of the sum's shares, which lie one below another in the target.

    Rows, columns and length are multiples of 64.
    """
    wait_for_previous_kernel(OVERLAPS)
    if should_skip(gate_ptr):
        return
    rows, columns, across, down = (
        rows // 64 * 64,
        columns // 64 * 64,
        tl.cdiv(columns, COLUMNS),
        tl.cdiv(rows, ROWS),
    )
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    row = tl.program_id(0) // across % down * ROWS + tl.arange(0, ROWS)
    group, share = (
        tl.program_id(0) // (across * down) // shares,
        tl.program_id(0) // (across * down) % shares,
    )
    first, stop = length // STEP * share // shares, length // STEP * (share + 1) // shares
    inner, wide_group = first.to(tl.int64) * STEP + tl.arange(0, STEP), group.to(tl.int64)
    a = (
        a_ptr
        + wide_group * a_group_stride
        + row[:, None].to(tl.int64) * a_row_stride
        + inner[None, :] * a_inner_stride
    )
    b = b_ptr + wide_group * b_group_stride + inner[:, None] * b_inner_stride
    b += column[None, :].to(tl.int64) * b_column_stride
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for _ in range(first, stop):
        a_terms = load_terms(a, a_term_stride, A_TERMS, (row < rows)[:, None])
        b_terms = load_terms(b, b_term_stride, B_TERMS, (column < columns)[None, :])
        if A_TERMS * B_TERMS == 1:
            total = multiply(a_terms, b_terms, A_TERMS, ORDER, total)
        elif IS_COMPENSATED:
            large, small = compensated_product(a_terms, b_terms, b_terms[:1], A_TERMS)
            total = (total + large) + small
        elif FOR_BLOCKS:
            total = add_logits(total, a_terms, b_terms, A_TERMS, ORDER)
        else:  # tensor cores truncate: left to them, a sum of 4,096 has 13 times float32's error
            total += multiply(a_terms, b_terms, A_TERMS, ORDER)
        a, b = a + STEP * a_inner_stride, b + STEP * b_inner_stride
    if FOR_BLOCKS:
        total = unshuffled(total)
    row = tl.where(row < rows, share * rows + row, shares * rows)
    write(
        total,
        group,
        row,
        rows,
        column,
        out_ptr,
        map_ptr,
        out_rows,
        out_columns,
        pitch,
        width,
        adds,
        UNIT,
    )
