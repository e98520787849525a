"""Choosing between the dense and the sparse kernels on the device.

A small probe estimates how many splits a row reaches. Both kernels are then launched, and the one not
chosen exits at once. The choice is a pure function of the inputs, so it holds inside a CUDA graph.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..problem import Problem
from . import chunks, lanes
from .program import COMPILER_OPTIONS, launchable
from .routing import load_band
from .tiles import WalkTile

PROBES = tl.constexpr(16)  # programs, each with a tile of paths


def probe(problem: Problem, tile: WalkTile, break_even: float) -> Tensor:
    """The votes: their mean is the number of splits reached, over the number at which dense kernels win."""
    rows, features, _, trees, depth = problem.shape
    votes = torch.empty(PROBES.value, dtype=torch.float32, device=problem.x.device)
    probe_kernel[(PROBES.value,)](
        problem.x, problem.split_weight, problem.split_bias, problem.gamma, votes, rows, trees, break_even,
        FEATURES=features, DEPTH=depth, ROWS=tile.rows, CHUNK=tile.chunk, X_HELD=tile.x_held, num_warps=tile.warps,
        **COMPILER_OPTIONS,
    )  # fmt: skip
    return votes


@triton.jit
def prefers_dense(votes_ptr: tl.tensor) -> tl.tensor:
    return tl.sum(tl.load(votes_ptr + tl.arange(0, PROBES))) > PROBES


@launchable
def probe_kernel(
    x_ptr: tl.tensor, split_ptr: tl.tensor, bias_ptr: tl.tensor, gamma_ptr: tl.tensor, votes_ptr: tl.tensor,
    rows: tl.tensor, trees: tl.tensor, break_even: tl.tensor,
    FEATURES: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr, CHUNK: tl.constexpr, X_HELD: tl.constexpr,
) -> None:  # fmt: skip
    """Each lane follows one pseudo-random path through one (row, tree), and a program stores one vote.

    This is Knuth's estimate of a tree's size: the path's weight doubles at each fork. It is unbiased, and
    takes DEPTH turns even when every leaf is reached.
    """
    path = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    x_row = x_ptr + path * rows // (PROBES * ROWS) * FEATURES
    first_split = path * 7919 % trees * (2**DEPTH - 1)
    coins = path * 0x9E3779B1 >> 8  # Fibonacci hashing
    every = tl.full([ROWS], True, tl.int1)
    x = chunks.hold(x_row, every, X_HELD, FEATURES, CHUNK)
    half_gamma, _ = load_band(gamma_ptr)
    node, weight, visits = (tl.zeros([ROWS], tl.int64), tl.full([ROWS], 1, tl.float32), tl.zeros([ROWS], tl.float32))
    for level in range(DEPTH):
        logit = lanes.dot(x, x_row, split_ptr + (first_split + node) * FEATURES, every, FEATURES, CHUNK)
        if bias_ptr is not None:
            logit += tl.load(bias_ptr + first_split + node).to(logit.dtype)
        forks = tl.abs(logit) < half_gamma
        visits += weight
        weight = tl.where(forks, 2 * weight, weight)
        node = 2 * node + 1 + tl.where(forks, (coins >> (23 - level)) & 1, (logit < 0).to(tl.int64))
    tl.store(votes_ptr + tl.program_id(0), tl.sum(visits) / (ROWS * break_even))
