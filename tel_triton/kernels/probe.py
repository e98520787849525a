"""Choosing between the algorithms on the device, where shapes cannot: both are launched, and one finds its gate shut.

The choice holds inside a CUDA graph. The votes end the tape, since they tell backward which algorithm wrote it.
"""

import torch
import triton.language as tl
from torch import Tensor

from ..problem import Problem
from .common import formula
from .common.formula import run
from .runtime.jit import VOTES, gamma_arguments, jit_kernel, take_gamma, with_registers
from .runtime.replay import launch
from .sparse.launcher import SparseLauncher
from .sparse.subwarp import fetch, hold, logits, own_lane

VOTE_BYTES = 2 * VOTES.value * 4


def gates(
    problem: Problem,
    walk: SparseLauncher,
    break_even: float,
    tape: Tensor | None,
    is_backward: bool,
) -> tuple[Tensor, ...]:
    """The walk's and the blocks'."""
    rows, features, _, trees, depth = problem.shape
    room = (
        problem.x.new_empty(VOTE_BYTES, dtype=torch.uint8) if tape is None else tape[-VOTE_BYTES:]
    )
    votes = room.view(torch.int32).view(2, -1)
    if is_backward and tape is not None:
        return votes.unbind()
    launch(
        probe, VOTES.value, problem.x, problem.split_weight, problem.split_bias, votes, rows, trees, depth,
        int(walk.lanes * break_even), FEATURES=features, TEAM=walk.team,
        BRANCHES=formula.text(problem.routing, "branches"), **gamma_arguments(problem.gamma, None), num_warps=1,
        **with_registers(255),
    )  # fmt: skip
    return votes.unbind()


def chose_dense(tape: Tensor) -> bool:
    """It waits for the GPU."""
    return bool(tape[-VOTE_BYTES // 2 :].view(torch.int32).sum() > 0)


@jit_kernel
def probe(
    x_ptr: tl.tensor, split_ptr: tl.tensor, bias_ptr: tl.tensor, votes_ptr: tl.tensor,
    rows: tl.tensor, trees: tl.tensor, depth: tl.tensor, break_even: tl.tensor,
    gamma_ptr: tl.tensor, copy_ptr: tl.tensor, gamma: tl.float64,
    FEATURES: tl.constexpr, TEAM: tl.constexpr, BRANCHES: tl.constexpr,
) -> None:  # fmt: skip
    """Each lane follows one pseudo-random path through one row and tree, and a program votes by the splits reached.

    This is Knuth's estimate of a tree's size, in which a path's weight doubles at each fork. It is unbiased, and
    takes `depth` turns even when every leaf is reached.
    """
    lane, is_first = own_lane(TEAM)
    path, band = (
        (tl.program_id(0) * TEAM.rows + lane).to(tl.int64),
        take_gamma(gamma_ptr, copy_ptr, gamma, tl.float32),
    )
    x = hold(x_ptr, path * rows // (VOTES * TEAM.rows), FEATURES, TEAM)
    first_split, coins = (
        path * 7919 % trees * ((1 << depth) - 1),
        path * 0x9E3779B1 >> 8,
    )  # Fibonacci hashing
    node, weight, visits = tl.zeros([32], tl.int64), is_first.to(tl.int32), tl.zeros([32], tl.int32)
    for level in range(depth):
        split = fetch(split_ptr, bias_ptr, first_split + node, FEATURES, TEAM)
        left, right = run(BRANCHES, (logits(x, split, FEATURES, TEAM, tl.float32), band))
        is_fork = (left > 0) & (right > 0)
        visits, weight = visits + weight, tl.where(is_fork, 2 * weight, weight)
        node = 2 * node + 1 + tl.where(is_fork, coins >> 23 - level & 1, (right > 0).to(tl.int64))
    vote = 2 * (break_even - tl.sum(visits)) + (tl.program_id(0) == 0).to(
        tl.int32
    )  # an odd sum is never a tie
    tl.store(votes_ptr + tl.program_id(0), vote)
    tl.store(votes_ptr + VOTES + tl.program_id(0), -vote)
