"""The logits of a tile, [64 rows, 64 splits], from held, streamed or unfused splits.

Both kernels take their logits from here, because they must agree to the last bit on which blocks a
row reaches. Their constants ORDER and SUM_ORDER are explained in `plan.Plan`.
"""

import triton
import triton.language as tl

from .bf16x3 import FULL_ORDER, add_by_size, compensated_product, slices, transposed
from .layout import SIZE
from .tiers.row_lists import Block
from .tiles import load_columns, load_result


@triton.jit
def held_logits(
    x: tl.tuple,
    split: tl.tuple,
    split_slices: tl.tuple,
    bias: tl.tensor,
    X_PACKING: tl.constexpr,
    ORDER: tl.constexpr,
    SUM_ORDER: tl.constexpr,
) -> tl.tensor:
    """Compute x @ split.T + bias from operands that are loaded already.

    Args:
        x: The pieces of [rows, features].
        split: The pieces of [columns, features].
        split_slices: `slices(split[0])`, which the caller makes once, before its loop.
        bias: [columns].
        X_PACKING: The packing of x.
        ORDER: The order of the product.
        SUM_ORDER: If it is FULL_ORDER, the job is at full precision, and the product compensated.
    """
    return _add_product(bias[None, :], x, split, split_slices, X_PACKING.pieces, ORDER, SUM_ORDER)


@triton.jit
def streamed_logits(
    x_ptr: tl.tensor,
    split_ptr: tl.tensor,
    bias: tl.tensor,
    block: Block,
    row: tl.tensor,
    X_PACKING: tl.constexpr,
    SPLIT_PACKING: tl.constexpr,
    ORDER: tl.constexpr,
    SUM_ORDER: tl.constexpr,
) -> tl.tensor:
    """Compute x[row] @ split.T + bias, loading both packed operands 64 features at a time."""
    total = tl.zeros([SIZE, SIZE], tl.float32)
    for start in range(0, X_PACKING.width, SIZE):
        feature = start + tl.arange(0, SIZE)
        split = load_columns(split_ptr, block.column, feature, SPLIT_PACKING)
        x = load_columns(x_ptr, row, feature, X_PACKING)
        total = _add_product(total, x, split, slices(split[0]), X_PACKING.pieces, ORDER, SUM_ORDER)
    return total + bias[None, :]


@triton.jit
def unfused_logits(
    logit_ptr: tl.tensor, bias: tl.tensor, block: Block, tile: tl.tensor, stride: tl.tensor
) -> tl.tensor:
    """Load a tile of x @ split.T, which a matmul has stored as [rows, stride], and add the bias."""
    return load_result(logit_ptr + block.number * SIZE, tile, stride) + bias[None, :]


@triton.jit
def _add_product(
    total: tl.tensor,
    x: tl.tuple,
    split: tl.tuple,
    split_slices: tl.tuple,
    X_PIECES: tl.constexpr,
    ORDER: tl.constexpr,
    SUM_ORDER: tl.constexpr,
) -> tl.tensor:
    """total + x @ split.T."""
    if SUM_ORDER == FULL_ORDER:
        large, small = compensated_product(x, transposed(split), transposed(split_slices), X_PIECES)
        # The large part goes first, since it may cancel a bias exactly.
        return (total + large) + small
    else:
        return add_by_size(total, x, transposed(split), X_PIECES, ORDER)
