"""Chooses between the two algorithms on the GPU, where the shapes alone cannot.

The *probe* is a small kernel that estimates how many splits a row reaches. Both algorithms are
launched after it. Each has a *gate*, which is the probe's votes for that algorithm, and its kernels
return at once if the votes sum to less than zero. So the host never waits for the choice, and the
choice is made afresh each time that a CUDA graph is replayed. The dense algorithm swaps the two
gates if its compact lists overflow, so it is launched first.

The votes are the last bytes of the tape, since they tell backward which algorithm wrote it.
"""

import torch
import triton.language as tl
from torch import Tensor

from ..problem import Problem
from .common import formula
from .common.formula import run
from .runtime.jit import VOTES, gamma_arguments, jit_kernel, take_gamma, with_registers
from .runtime.replay import launch
from .sparse.plan import SparsePlan
from .sparse.subwarp import WARP_SIZE, compute_logits, load_rows, load_splits, row_of_thread

GATE_BYTES = VOTES.value * torch.int32.itemsize
VOTE_BYTES = 2 * GATE_BYTES

# A prime, which spreads consecutive paths over the trees.
TREE_STEP = tl.constexpr(7919)
# 2^32 over the golden ratio, for Fibonacci hashing. A path takes its random bits from the top 24
# of the hash's 32, highest first.
HASH_MULTIPLIER = tl.constexpr(0x9E3779B1)
COIN_BITS = tl.constexpr(24)


def gates(
    problem: Problem,
    sparse: SparsePlan,
    break_even: float,
    tape: Tensor | None,
    is_backward: bool,
) -> tuple[Tensor, ...]:
    """Launch the probe, unless forward has left its votes on the tape.

    Args:
        problem: The inputs.
        sparse: The sparse algorithm's plan, whose layout the probe uses.
        break_even: The splits that a row must reach in a tree for the dense algorithm to be faster.
        tape: The bytes that forward saves, or None.
        is_backward: Whether this is a backward pass.

    Returns:
        The sparse algorithm's gate and the dense algorithm's, each [VOTES] of int32.
    """
    rows, features, _, trees, depth = problem.shape
    if tape is None:
        vote_bytes = problem.x.new_empty(VOTE_BYTES, dtype=torch.uint8)
    else:
        vote_bytes = tape[-VOTE_BYTES:]
    votes = vote_bytes.view(torch.int32).view(2, -1)
    if is_backward and tape is not None:
        return votes.unbind()
    launch(
        probe,
        VOTES.value,
        x_ptr=problem.x,
        split_ptr=problem.split_weight,
        bias_ptr=problem.split_bias,
        votes_ptr=votes,
        rows=rows,
        trees=trees,
        depth=depth,
        break_even=int(sparse.warp_rows * break_even),
        **gamma_arguments(problem.gamma, None),
        FEATURES=features,
        LAYOUT=sparse.layout,
        BRANCHES=formula.text(problem.routing, "branches"),
        num_warps=1,
        **with_registers(255),
    )
    return votes.unbind()


@jit_kernel
def probe(
    # The inputs: [rows, FEATURES], [trees, splits, FEATURES], and [trees, splits] or None.
    x_ptr: tl.tensor,
    split_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    # The output, [2, VOTES]: the sparse algorithm's gate, and then the dense algorithm's.
    votes_ptr: tl.tensor,
    # The sizes that vary without a new compilation.
    rows: tl.tensor,
    trees: tl.tensor,
    depth: tl.tensor,
    # The splits reached, over all of one program's paths, at which the algorithms are equally fast.
    break_even: tl.tensor,
    # Gamma, from `gamma_arguments`.
    gamma_ptr: tl.tensor,
    copy_ptr: tl.tensor,
    gamma: tl.float64,
    # The width of x, a `WarpLayout`, and the routing's `branches` formula.
    FEATURES: tl.constexpr,
    LAYOUT: tl.constexpr,
    BRANCHES: tl.constexpr,
) -> None:
    """Estimate the splits that rows reach, and vote for the algorithm that will be faster.

    A program is one warp, and owns one vote. It follows LAYOUT.rows paths, each for one row in one
    tree, and tosses a coin wherever the row reaches both children. A path's weight doubles there,
    and the sum of its weights is Knuth's estimate of the size of a search tree. The estimate is
    unbiased, and takes only `depth` steps even if every leaf is reached.
    """
    warp_row, is_first_thread = row_of_thread(LAYOUT)
    path = (tl.program_id(0) * LAYOUT.rows + warp_row).to(tl.int64)
    band_width = take_gamma(gamma_ptr, copy_ptr, gamma, tl.float32)
    # The paths are spread evenly over the rows.
    x = load_rows(x_ptr, path * rows // (VOTES * LAYOUT.rows), FEATURES, LAYOUT)
    tree = path * TREE_STEP % trees
    first_split = tree * ((1 << depth) - 1)
    coins = (path * HASH_MULTIPLIER) >> (32 - COIN_BITS)

    node = tl.zeros([WARP_SIZE], tl.int64)
    # Several threads may follow one path, and only the first of them counts.
    weight = is_first_thread.to(tl.int32)
    splits_reached = tl.zeros([WARP_SIZE], tl.int32)
    for level in range(depth):
        split = load_splits(split_ptr, bias_ptr, first_split + node, FEATURES, LAYOUT)
        logit = compute_logits(x, split, FEATURES, LAYOUT, tl.float32)
        left, right = run(BRANCHES, (logit, band_width))
        is_fork = (left > 0) & (right > 0)
        splits_reached += weight
        weight = tl.where(is_fork, 2 * weight, weight)
        left_child = 2 * node + 1
        coin = (coins >> (COIN_BITS - 1 - level)) & 1
        node = left_child + tl.where(is_fork, coin, (right > 0).to(tl.int64))

    # Only the first vote is odd, so that their sum is never a tie.
    margin = break_even - tl.sum(splits_reached)
    vote = 2 * margin + (tl.program_id(0) == 0).to(tl.int32)
    tl.store(votes_ptr + tl.program_id(0), vote)
    tl.store(votes_ptr + VOTES + tl.program_id(0), -vote)
