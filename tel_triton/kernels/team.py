"""A warp's logits. Each thread stands for one row, and a team of threads reads each row's split in whole cache lines.

A team has SHARE rows, and its thread t stands for row t % SHARE. TEAM is (rows to a warp, threads to a team, elements
to a load, columns of x that stay in registers).
"""

import triton
import triton.language as tl


@triton.jit
def own_lane(TEAM: tl.constexpr) -> tl.tuple:
    """Each thread's row within the warp, and whether it is the first thread to stand for it."""
    SHARE: tl.constexpr = TEAM[0] * TEAM[1] // 32
    thread = tl.arange(0, 32)
    return thread // TEAM[1] * SHARE + thread % SHARE, thread % TEAM[1] < SHARE


@triton.jit
def _team_rows(matrix_ptr: tl.tensor, row: tl.tensor, FEATURES: tl.constexpr, TEAM: tl.constexpr) -> tl.tuple:
    """Where the rows are that this thread's team has asked for."""
    SHARE: tl.constexpr = TEAM[0] * TEAM[1] // 32
    rows = ()
    for j in tl.static_range(SHARE):
        theirs = tl.gather(row, tl.arange(0, 32) // TEAM[1] * TEAM[1] + j, 0) if SHARE > 1 else row
        rows = rows + (matrix_ptr + theirs.to(tl.int64) * FEATURES,)
    return rows


@triton.jit
def _pieces(rows: tl.tuple, first: tl.tensor, WIDTH: tl.constexpr, TEAM: tl.constexpr) -> tl.tuple:
    """This thread's part of WIDTH columns of each row, in one flat tuple. All are loaded before any is used."""
    column, pieces = (tl.arange(0, 32) % TEAM[1] * TEAM[2])[:, None] + tl.arange(0, TEAM[2])[None, :], ()
    for j in tl.static_range(len(rows)):
        for start in tl.static_range(0, WIDTH, TEAM[1] * TEAM[2]):
            if start + TEAM[1] * TEAM[2] <= WIDTH:
                piece = tl.load(rows[j][:, None] + first + start + column)
            else:
                piece = tl.load(rows[j][:, None] + first + start + column, start + column < WIDTH, 0)
            pieces = pieces + (piece,)
    return pieces


@triton.jit
def _add_products(parts: tl.tuple, x: tl.tuple, split: tl.tuple) -> tl.tuple:
    COUNT: tl.constexpr = len(x) // len(parts)
    sums = ()
    for j in tl.static_range(len(parts)):
        part = parts[j]
        for i in tl.static_range(j * COUNT, (j + 1) * COUNT):
            part = tl.fma(x[i].to(part.dtype), split[i].to(part.dtype), part)
        sums = sums + (part,)
    return sums


@triton.jit
def _sum_across(parts: tl.tuple, BIT: tl.constexpr, THREADS: tl.constexpr) -> tl.tensor:
    """Each of a team's threads has a part of several sums. Thread t gets the whole of sum t % len(parts)."""
    thread = tl.arange(0, 32)
    if BIT == THREADS:
        return parts[0]
    elif len(parts) == 1:
        return _sum_across((parts[0] + tl.gather(parts[0], thread ^ BIT, 0),), 2 * BIT, THREADS)
    else:
        is_odd, fewer = (thread & BIT) != 0, ()
        for i in tl.static_range(0, len(parts), 2):
            keep, give = tl.where(is_odd, parts[i + 1], parts[i]), tl.where(is_odd, parts[i], parts[i + 1])
            fewer = fewer + (keep + tl.gather(give, thread ^ BIT, 0),)
        return _sum_across(fewer, 2 * BIT, THREADS)


@triton.jit
def hold(x_ptr: tl.tensor, row: tl.tensor, FEATURES: tl.constexpr, TEAM: tl.constexpr) -> tl.tuple:
    """Where the team's rows are, and this thread's part of their first columns."""
    rows = _team_rows(x_ptr, row, FEATURES, TEAM)
    return rows, _pieces(rows, 0, TEAM[3], TEAM)


@triton.jit
def fetch(
    split_ptr: tl.tensor, bias_ptr: tl.tensor, split: tl.tensor, FEATURES: tl.constexpr, TEAM: tl.constexpr
) -> tl.tuple:
    """Start to load each thread's split."""
    bias = tl.zeros([32], tl.float32) if bias_ptr is None else tl.load(bias_ptr + split)
    return hold(split_ptr, split, FEATURES, TEAM) + (bias,)


@triton.jit
def logits(x: tl.tuple, split: tl.tuple, FEATURES: tl.constexpr, TEAM: tl.constexpr, SUM: tl.constexpr) -> tl.tensor:
    """Of each thread's row in what `hold` returned, and its split in what `fetch` did."""
    HELD: tl.constexpr = TEAM[3]
    # Every product ends in an fma. One fused into a sum across threads would round differently in each of the
    # threads that stand for a row, and they would part ways at the band's edge.
    rows, parts, sums = split[0], (), ()
    for _ in tl.static_range(len(rows)):
        parts = parts + (tl.zeros(x[1][0].shape, SUM),)
    parts = _add_products(parts, x[1], split[1])
    if FEATURES > HELD:
        for first in range(HELD, FEATURES - FEATURES % HELD, HELD):
            parts = _add_products(parts, _pieces(x[0], first, HELD, TEAM), _pieces(rows, first, HELD, TEAM))
        LAST: tl.constexpr = FEATURES - FEATURES % HELD
        rest = _pieces(x[0], LAST, FEATURES % HELD, TEAM)
        parts = _add_products(parts, rest, _pieces(rows, LAST, FEATURES % HELD, TEAM))
    for j in tl.static_range(len(rows)):
        sums = sums + (tl.sum(parts[j], 1),)
    return _sum_across(sums, 1, TEAM[1]) + split[2].to(SUM)
