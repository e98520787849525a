"""A warp's logits. Each thread stands for one row, and a team of threads reads each row's split in whole cache lines.

A team has SHARE rows, and its thread t stands for row t % SHARE. In a tile, row 32 j + t is thread t's part of its
team's row j.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class Team(NamedTuple):
    rows: int  # to a warp
    threads: int  # to a team
    vector: int  # elements to a load
    held: int  # columns of x that stay in registers
    span: int  # columns of y or of a gradient that the warp sums at a time


@triton.jit
def own_lane(TEAM: tl.constexpr) -> tl.tuple:
    """Each thread's row within the warp, and whether it is the first thread to stand for it."""
    SHARE: tl.constexpr = TEAM.rows * TEAM.threads // 32
    thread = tl.arange(0, 32)
    return thread // TEAM.threads * SHARE + thread % SHARE, thread % TEAM.threads < SHARE


@triton.jit
def _pieces(rows: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr, TEAM: tl.constexpr) -> tl.tuple:
    """WIDTH columns of the team's rows, a tile for each load. All are loaded before any is used."""
    STEP: tl.constexpr = TEAM.threads * TEAM.vector
    column = (tl.arange(0, rows.shape[0]) % TEAM.threads * TEAM.vector)[:, None] + tl.arange(
        0, TEAM.vector
    )[None, :]
    pieces = ()
    for start in tl.static_range(0, WIDTH, STEP):
        if start + STEP <= WIDTH:
            piece = tl.load(rows + first + start + column)
        else:
            piece = tl.load(rows + first + start + column, start + column < WIDTH, 0)
        pieces = pieces + (piece,)
    return pieces


@triton.jit
def _add_products(parts: tl.tensor, x: tl.tuple, split: tl.tuple) -> tl.tensor:
    for i in tl.static_range(len(x)):
        parts = tl.fma(x[i].to(parts.dtype), split[i].to(parts.dtype), parts)
    return parts


@triton.jit
def _sum_across(parts: tl.tensor, BIT: tl.constexpr, THREADS: tl.constexpr) -> tl.tensor:
    """Each of a team's threads has a part of each sum, in [sums, 32]. Thread t gets the whole of sum t % sums."""
    thread = tl.arange(0, 32)[None, :]
    if BIT == THREADS:
        return tl.reshape(parts, [32])
    else:
        keep, give = parts, parts
        if parts.shape[0] > 1:
            even, odd = tl.split(
                tl.permute(tl.reshape(parts, [parts.shape[0] // 2, 2, 32]), (0, 2, 1))
            )
            keep, give = (
                tl.where((thread & BIT) != 0, odd, even),
                tl.where((thread & BIT) != 0, even, odd),
            )
        return _sum_across(
            keep + tl.gather(give, tl.broadcast_to(thread ^ BIT, give.shape), 1), 2 * BIT, THREADS
        )


@triton.jit
def hold(
    matrix_ptr: tl.tensor, row: tl.tensor, FEATURES: tl.constexpr, TEAM: tl.constexpr
) -> tl.tuple:
    """Where the rows are that this thread's team has asked for, and its part of their first columns."""
    place = tl.arange(0, TEAM.rows * TEAM.threads)
    if place.shape[0] > 32:
        row = tl.gather(row, place % 32 // TEAM.threads * TEAM.threads + place // 32, 0)
    rows = matrix_ptr + row.to(tl.int64)[:, None] * FEATURES
    return rows, _pieces(rows, 0, TEAM.held, TEAM)


@triton.jit
def fetch(
    split_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    split: tl.tensor,
    FEATURES: tl.constexpr,
    TEAM: tl.constexpr,
) -> tl.tuple:
    """Start to load each thread's split."""
    bias = tl.zeros([32], tl.float32) if bias_ptr is None else tl.load(bias_ptr + split)
    return hold(split_ptr, split, FEATURES, TEAM) + (bias,)


@triton.jit
def logits(
    x: tl.tuple, split: tl.tuple, FEATURES: tl.constexpr, TEAM: tl.constexpr, SUM: tl.constexpr
) -> tl.tensor:
    """Of each thread's row in what `hold` returned, and its split in what `fetch` did."""
    x_rows, x_pieces = x
    rows, pieces, bias = split
    # Every product ends in an fma. One fused into a sum across threads would round differently in each of the
    # threads that stand for a row, and they would part ways at the band's edge.
    parts = _add_products(tl.zeros(pieces[0].shape, SUM), x_pieces, pieces)
    if TEAM.held < FEATURES:
        REST: tl.constexpr = FEATURES % TEAM.held
        LAST: tl.constexpr = FEATURES - REST
        for first in range(TEAM.held, LAST, TEAM.held):
            parts = _add_products(
                parts,
                _pieces(x_rows, first, TEAM.held, TEAM),
                _pieces(rows, first, TEAM.held, TEAM),
            )
        parts = _add_products(
            parts, _pieces(x_rows, LAST, REST, TEAM), _pieces(rows, LAST, REST, TEAM)
        )
    return _sum_across(
        tl.reshape(tl.sum(parts, 1), [parts.shape[0] // 32, 32]), 1, TEAM.threads
    ) + bias.to(SUM)
