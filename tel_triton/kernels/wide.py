"""The GPU's part of `tel_triton.wide`, for shallow trees: a thread routes within its own row."""

import torch
import triton.language as tl
from torch import Tensor

from ..problem import WORKSPACE_BYTES, Problem
from .block import COLUMNS, HEIGHT, ascend, count_blocks, descend, locate, trees_in_block
from .program import COMPILER_OPTIONS, cdiv, launchable, own_part, routing_code
from .routing import load_band

ROWS = 16  # for one warp; with 32, backward spills 1.5 KB
MIN_WIDTH = 256  # features + outputs, past which the fused kernels add most of their sums to memory


def suits_wide(problem: Problem) -> bool:
    """All rows and trees must fit the workspace at once, so that the number of launches is fixed."""
    rows, features, outputs, trees, depth = problem.shape
    if features + outputs < MIN_WIDTH or depth > HEIGHT.value:
        return False
    is_float32 = all(tensor is None or tensor.dtype == torch.float32 for tensor in problem[:4])
    return is_float32 and 3 * 4 * (rows * trees << depth) <= WORKSPACE_BYTES


def launch_route(problem: Problem, logits: Tensor, leaves: Tensor, grad_logits: Tensor | None) -> None:
    rows, _, _, trees, depth = problem.shape
    route[(cdiv(rows, ROWS) * count_blocks(trees, depth),)](
        logits, leaves, grad_logits, problem.gamma, rows, trees,
        DEPTH=depth, ROUTING=routing_code(problem), ROWS=ROWS, num_warps=1, **COMPILER_OPTIONS,
    )  # fmt: skip


@launchable
def route(
    logits_ptr: tl.tensor, leaves_ptr: tl.tensor, grad_logits_ptr: tl.tensor, gamma_ptr: tl.tensor,
    rows: tl.tensor, trees: tl.tensor, DEPTH: tl.constexpr, ROUTING: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """A `wide.Route`, in which a program owns ROWS rows of one block."""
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
