"""The routing kernel between library products, for shallow trees on wide rows.

There the products are nearly all the work, and cuBLAS does them better than a two-warp tile can.
"""

import triton.language as tl
from torch import Tensor

from ..problem import WORKSPACE_BYTES, Problem
from ..products import Router
from .block import COLUMNS, ascend, count_blocks, descend, locate, trees_in_block
from .program import COMPILER_OPTIONS, cdiv, launchable, own_part
from .routing import load_band

ROWS = 16  # for one warp; with 32, backward spills 1.5 KB


def _launch(problem: Problem, logits: Tensor, leaves: Tensor, grad_logits: Tensor | None = None) -> None:
    trees, splits, rows = logits.shape
    depth = splits.bit_length()
    route[(cdiv(rows, ROWS) * count_blocks(trees, depth),)](
        logits, leaves, grad_logits, problem.gamma, rows, trees, DEPTH=depth, ROUTING=problem.routing, ROWS=ROWS, num_warps=1,
        **COMPILER_OPTIONS,
    )


# Backward has three float32 numbers for each row and leaf.
ROUTER = Router(_launch, _launch, chunk_leaves=WORKSPACE_BYTES // 12)


@launchable
def route(
    logits_ptr: tl.tensor, leaves_ptr: tl.tensor, grad_logits_ptr: tl.tensor, gamma_ptr: tl.tensor,
    rows: tl.tensor, trees: tl.tensor, DEPTH: tl.constexpr, ROUTING: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns ROWS rows of one block, for DEPTH up to 6. See `products.Router` for the layouts."""
    first_row, stop_row, block, _, _ = own_part(rows, ROWS, trees, 1)
    # The workspace bounds every offset, and 32 bits halve the registers that they take.
    row = (first_row.to(tl.int32) + tl.arange(0, ROWS))[:, None]
    split, is_split, leaf, is_leaf = locate(block.to(tl.int32), trees, DEPTH)
    split, is_split = split[None, :] * rows + row, is_split[None, :] & (row < stop_row)
    leaf, is_leaf = leaf[None, :] * rows + row, is_leaf[None, :] & (row < stop_row)
    band, logits = load_band(gamma_ptr), tl.load(logits_ptr + split, is_split, 0)
    probability = descend(logits, tl.full([ROWS, COLUMNS >> DEPTH], 1, tl.float32), band, ROUTING)
    if grad_logits_ptr is not None:
        masses = probability * tl.load(leaves_ptr + leaf, is_leaf, 0)
        gradients, _mass = ascend(logits, masses, band, ROUTING, trees_in_block(DEPTH))
        tl.store(grad_logits_ptr + split, gradients, is_split)
        tl.debug_barrier()  # the leaves are overwritten in place
    tl.store(leaves_ptr + leaf, probability, is_leaf)
