"""A plain matmul of packed matrices, for a side that is too wide to be fused.

cuBLAS would not do. This kernel multiplies all the pieces in one pass, writes rows through a map,
and exits at once if the probe has chosen the sparse algorithm.
"""

import torch
import triton.language as tl
from torch import Tensor

from ..common.sums import Target, add_parts, write
from ..runtime.compiler import Choices
from ..runtime.device import Gpu
from ..runtime.jit import cdiv, jit_kernel, should_skip, wait_for_previous_kernel
from ..runtime.replay import launch
from .bf16x3 import SLICE, add_by_size, compensated_product, load_pieces, multiply
from .layout import SIZE, unshuffled

TILE_ROWS = 128
TILE_COLUMNS = 128
WIDE_TILE_COLUMNS = 256
# Split-K gives each program at least this much of the inner dimension.
MIN_PART_LENGTH = 256
# (how much of the inner dimension a step takes, how many steps are loaded at once), fastest first.
# A step of 64 is one cache line.
PIPELINES = ((64, 4), (64, 3), (64, 2), (32, 3), (32, 2), (32, 1))
# A compensated step of more than one slice would spill.
COMPENSATED_PIPELINES = ((SLICE.value, 4), (SLICE.value, 2))


def multiply_into(
    gate: Tensor | None,
    a: Tensor,
    b: Tensor,
    target: Target,
    order: int,
    gpu: Gpu,
    is_compensated: bool = False,
) -> None:
    """Compute a @ b for each group, and put the result in a target.

    Args:
        gate: The probe's gate, or None.
        a: A view [groups, pieces, rows, length] of a packed matrix.
        b: A view [groups, pieces, length, columns] of another. Rows, length and columns are all
            multiples of 64.
        target: Where the result goes.
        order: The product's order. See bf16x3.py.
        gpu: The GPU that it runs on.
        is_compensated: Whether to multiply by `compensated_product`.
    """
    groups, a_pieces, rows, length = a.shape
    _, b_pieces, _, columns = b.shape
    a_pieces = min(a_pieces, order)
    b_pieces = min(b_pieces, order)

    # With one product in each step, the kernel is bound by L2 unless its tile is wide. There are no
    # registers for a wide tile with several products, or with a target that takes no vector stores.
    is_one_product = a_pieces == b_pieces == 1
    is_wide_target = (target.unit > TILE_COLUMNS and target.unit % 4 == 0) or target.has_blocks
    if is_one_product and is_wide_target and a.stride(3) == 1:
        tile_columns = WIDE_TILE_COLUMNS
    else:
        tile_columns = TILE_COLUMNS
    tiles = groups * cdiv(rows, TILE_ROWS) * cdiv(columns, tile_columns)

    # Split-K: if there are too few tiles to fill the GPU, each is summed in several parts.
    parts = 1
    if groups == 1:
        parts = max(1, min(gpu.multiprocessors // tiles, length // MIN_PART_LENGTH))
    partial_sums = None
    kernel_target = target
    if parts > 1:
        partial_sums = a.new_empty(parts, rows, target.width, dtype=torch.float32)
        kernel_target = Target(partial_sums.flatten(0, 1), target.width, False, target.unit)

    launch(
        matmul_kernel,
        tiles * parts,
        gate,
        a,
        b,
        *a.stride(),
        *b.stride(),
        rows,
        columns,
        length,
        parts,
        **kernel_target.arguments,
        A_PIECES=a_pieces,
        B_PIECES=b_pieces,
        ORDER=order,
        ROWS=TILE_ROWS,
        COLUMNS=tile_columns,
        FOR_BLOCKS=target.has_blocks,
        IS_COMPENSATED=is_compensated,
        num_warps=8,
        choices=_choices(TILE_ROWS * a_pieces + tile_columns * b_pieces, is_compensated, gpu),
    )
    if partial_sums is not None:
        add_parts(gate, partial_sums, target)


def _choices(operand_vectors: int, is_compensated: bool, gpu: Gpu) -> Choices:
    """The pipelines worth compiling: those whose operands alone do not overflow shared memory.

    `operand_vectors` counts a tile's rows of a and columns of b, over all their pieces.
    """
    pipelines = COMPENSATED_PIPELINES if is_compensated else PIPELINES
    fitting = [
        (step, stages)
        for step, stages in pipelines
        if torch.bfloat16.itemsize * operand_vectors * step * stages <= gpu.shared_bytes
    ]
    if not fitting:
        fitting = [pipelines[-1]]
    return Choices([{"STEP": step, "num_stages": stages} for step, stages in fitting])


@jit_kernel
def matmul_kernel(
    gate_ptr: tl.tensor,
    # The operands, [groups, pieces, rows, length] and [groups, pieces, length, columns].
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    a_group_stride: tl.tensor,
    a_piece_stride: tl.tensor,
    a_row_stride: tl.tensor,
    a_inner_stride: tl.tensor,
    b_group_stride: tl.tensor,
    b_piece_stride: tl.tensor,
    b_inner_stride: tl.tensor,
    b_column_stride: tl.tensor,
    # Their sizes, which are multiples of 64.
    rows: tl.tensor,
    columns: tl.tensor,
    length: tl.tensor,
    # The parts into which split-K cuts the sum over the length.
    parts: tl.tensor,
    # The target, from `Target.arguments`. The parts' results lie one below another in it.
    out_ptr: tl.tensor,
    map_ptr: tl.tensor,
    out_rows: tl.tensor,
    out_columns: tl.tensor,
    pitch: tl.tensor,
    width: tl.tensor,
    adds: tl.tensor,
    UNIT: tl.constexpr,
    # How many pieces of each operand to read.
    A_PIECES: tl.constexpr,
    B_PIECES: tl.constexpr,
    # The product's order. See bf16x3.py.
    ORDER: tl.constexpr,
    # The size of a program's tile.
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    # How much of the length it takes at a time.
    STEP: tl.constexpr,
    # Whether the result is logits or values, which the dense kernels read by `load_result`.
    FOR_BLOCKS: tl.constexpr,
    # Whether to recover what the tensor cores truncate. See `compensated_product`.
    IS_COMPENSATED: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Compute a @ b. A program owns one tile of one group's result, and one part of its sum."""
    wait_for_previous_kernel(OVERLAPS)
    if should_skip(gate_ptr):
        return
    # Rounding these down changes nothing, but shows the compiler that it may use vectors.
    aligned_rows = rows // SIZE * SIZE
    aligned_columns = columns // SIZE * SIZE

    tiles_across = tl.cdiv(columns, COLUMNS)
    tiles_down = tl.cdiv(rows, ROWS)
    column = tl.program_id(0) % tiles_across * COLUMNS + tl.arange(0, COLUMNS)
    row = tl.program_id(0) // tiles_across % tiles_down * ROWS + tl.arange(0, ROWS)
    group_and_part = tl.program_id(0) // (tiles_across * tiles_down)
    group = group_and_part // parts
    part = group_and_part % parts
    steps = length // STEP
    first_step = steps * part // parts
    stop_step = steps * (part + 1) // parts

    inner = first_step.to(tl.int64) * STEP + tl.arange(0, STEP)
    a_pointers = a_ptr + group.to(tl.int64) * a_group_stride
    a_pointers += row[:, None].to(tl.int64) * a_row_stride
    a_pointers += inner[None, :] * a_inner_stride
    b_pointers = b_ptr + group.to(tl.int64) * b_group_stride
    b_pointers += inner[:, None] * b_inner_stride
    b_pointers += column[None, :].to(tl.int64) * b_column_stride

    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for _ in range(first_step, stop_step):
        a = load_pieces(a_pointers, a_piece_stride, A_PIECES, (row < aligned_rows)[:, None])
        b = load_pieces(b_pointers, b_piece_stride, B_PIECES, (column < aligned_columns)[None, :])
        if A_PIECES * B_PIECES == 1:
            total = multiply(a, b, A_PIECES, ORDER, total)
        elif IS_COMPENSATED:
            # A step is one slice, so b's first piece is its own only slice.
            large, small = compensated_product(a, b, b[:1], A_PIECES)
            total = (total + large) + small
        elif FOR_BLOCKS:
            total = add_by_size(total, a, b, A_PIECES, ORDER)
        else:
            # Tensor cores truncate. Left to them, a sum of 4,096 has 13 times float32's error.
            total += multiply(a, b, A_PIECES, ORDER)
        a_pointers += STEP * a_inner_stride
        b_pointers += STEP * b_inner_stride

    if FOR_BLOCKS:
        total = unshuffled(total)
    # A row past the end goes past the last part, where `write` masks it.
    out_row = tl.where(row < aligned_rows, part * aligned_rows + row, parts * aligned_rows)
    write(
        total,
        group,
        out_row,
        aligned_rows,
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
