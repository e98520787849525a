"""What passes between a block and the one above it: the probability of its root, and on the way back, its value.

The top tier's roots are [rows]. Other roots, and values, are [blocks above, `block_stride` rows, 64].
"""

import triton
import triton.language as tl

from .layout import SIZE
from .row_lists import rows_at
from .tiles import stored_rows


@triton.jit
def _in_parent(block: tl.tensor, row: tl.tensor, block_stride: tl.tensor) -> tl.tensor:
    """Among the leaves that the parent has stored `unshuffled`."""
    return (block // SIZE * block_stride + row) * SIZE + (
        block % 16 // 4 * 16 + block % SIZE // 16 * 4 + block % 4
    )


@triton.jit
def load_root(
    root_ptr: tl.tensor, block: tl.tensor, row: tl.tensor, is_row: tl.tensor, block_stride: tl.tensor,
    IS_TOP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """As [rows, threads, 1]."""
    root = tl.load(root_ptr + (row if IS_TOP else _in_parent(block, row, block_stride)), is_row, 0)
    return tl.reshape(tl.broadcast_to(root[:, None], [SIZE, 4]), [SIZE, 4, 1])


@triton.jit
def store_value(
    value_ptr: tl.tensor, value: tl.tensor, list_ptr: tl.tensor, block: tl.tensor, tile: tl.tensor, rows: tl.tensor,
    block_stride: tl.tensor,
) -> None:  # fmt: skip
    """From [rows, threads, 1], in which a row's threads agree."""
    row, is_row = rows_at(list_ptr, block * block_stride, stored_rows(tile), rows)
    thread, place = tl.arange(0, 4)[None, :], _in_parent(block, row, block_stride)[:, None]
    value = tl.reshape(tl.permute(tl.reshape(value, [4, 2, 8, 4]), (1, 0, 2, 3)), [SIZE, 4])
    tl.store(value_ptr + place + thread, value, is_row[:, None] & (thread == 0))
