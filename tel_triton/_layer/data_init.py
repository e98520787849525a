"""Splits placed where the rows are, level by level.

Each split passes through the mean of the rows that reach it. Its direction is drawn mostly from their own covariance,
so a long cell tends to be cut across. Where rows are alone, equal, or too close for the weights' dtype to tell apart,
the tree ends: the splits below pass every row on whole.

The bands are about as wide at the root as at the last level. A band in proportion to its cell would blur the many
small cells along a high split: on a photograph at depth 16, that cost nearly 2 dB.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

FORKS = 1.5  # the bands on a row's path that it lies in; 1.25 fitted training rows better, and 1.75 held-out ones
STRAY = 0.5  # the length of a direction's uniform part, without which rows unlike a cell's own all lie on its split
WIDEST_BAND = 2.0  # in spreads of the split's own rows
ROWS_PER_LEAF, FEWEST_ROWS = (
    16,
    2**14,
)  # a tree is placed on a sample, where there are more rows than both
RESOLUTION = 4  # the least mean distance that is split, in rounding errors of the logit
STEEP = 20  # a typical logit, in bands, of a split without a bias where the tree has ended
CHUNK = 2**18  # numbers in a product of rows, so that it stays in a CPU's cache


class Level(NamedTuple):
    """The splits of one level, in columns of unit spread, and the rows that reach them."""

    nodes: Tensor
    direction: Tensor  # [nodes, features], each of length 1
    threshold: Tensor
    spread: Tensor  # the geometric mean of its rows' distances, which outliers hardly move
    typical_spread: Tensor  # 0-d: the median over the rows
    distance: Tensor  # of each row from its split, in spreads


@torch.no_grad()
def place_splits(
    x: Tensor, trees: int, depth: int, gamma: float, has_bias: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The weights and biases for finite rows [rows, features] in float32 or float64.

    Without `has_bias`, the biases mean nothing.
    """
    limits, is_placed = torch.finfo(dtype), False
    unit = _units(x, has_bias, limits.eps)
    rows, shape = x / unit, (trees, 2**depth - 1, x.shape[1])
    weight, bias = (
        x.new_zeros(shape, dtype=dtype),
        x.new_full(shape[:2], min(gamma, limits.max), dtype=dtype),
    )
    for tree in range(trees):
        if (
            not has_bias
        ):  # no split through the origin passes every row on whole, but a steep one passes on most
            lengths = rows.norm(dim=1)
            scale = STEEP * gamma / lengths[lengths > 0].median().nan_to_num(1) / unit
            weight[tree] = (scale * torch.randn_like(weight[tree], dtype=x.dtype)).clamp(
                limits.min, limits.max
            )
        sample = torch.randperm(len(x), device=x.device)[: max(ROWS_PER_LEAF << depth, FEWEST_ROWS)]
        if not (levels := list(_levels(rows, sample, depth, has_bias, limits.eps))):
            continue
        distances = torch.cat([level.distance * level.typical_spread for level in levels])
        band = 2 * distances.kthvalue(min(len(distances), int(FORKS * len(sample)))).values
        for level in levels:
            steepness = gamma / level.spread / (band / level.typical_spread).clamp(max=WIDEST_BAND)
            splits = (
                torch.column_stack([level.direction / unit, -level.threshold]) * steepness[:, None]
            ).to(dtype)
            fits = splits.isfinite().all(1)
            weight[tree, level.nodes[fits]], bias[tree, level.nodes[fits]] = (
                splits[fits, :-1],
                splits[fits, -1],
            )
            is_placed |= bool(fits.any())
    if not is_placed and (x != x[0]).any():
        raise ValueError(
            f"x has rows too close together for splits in {dtype} to tell apart: standardise them"
        )
    return weight, bias


def _units(x: Tensor, has_bias: bool, eps: float) -> Tensor:
    """What to divide each column by. A constant one gets infinity, and so no weight, unless it serves as a bias."""
    low, high = x.aminmax(dim=0)
    size = torch.maximum(-low, high)  # divided out first, since squares might overflow
    deviation, mean = torch.std_mean(x / size, 0, correction=0)
    # A column that varies only in its last digits would otherwise fill every logit with its rounding.
    unit = size * torch.maximum(deviation, eps**0.5 * mean.abs())
    return unit.where(low < high, torch.inf if has_bias else size.where(size > 0, torch.inf))


def _levels(
    rows: Tensor, members: Tensor, depth: int, has_bias: bool, eps: float
) -> Iterator[Level]:
    """`members` numbers the rows that are still being split, and is kept in the order of their nodes."""
    node = torch.zeros_like(members)
    for _ in range(depth):
        nodes, cell, count = node.unique_consecutive(return_inverse=True, return_counts=True)
        first, noise = (
            count.cumsum(0) - count,
            torch.randn(len(members), dtype=rows.dtype, device=rows.device),
        )
        noise -= _means(noise, cell, count)[cell]
        direction = embedding_bag(members, rows, first, mode="sum", per_sample_weights=noise)
        direction = _normalised(direction) + STRAY * _normalised(torch.randn_like(direction))
        example = rows[members[first]]
        if not has_bias:  # at right angles to the mean, unless that is the origin already
            centre = embedding_bag(members, rows, first, mode="mean")
            square = centre.square().sum(1) + 1e-4 * (example - centre).square().sum(1)
            direction -= centre * ((direction * centre).sum(1) / square)[:, None]
        direction = _normalised(direction)
        along = _dots(rows, members, direction, cell)
        threshold = _means(along, cell, count) * has_bias
        offset = along - threshold[cell]
        average = _means(offset.abs(), cell, count)
        is_placed = (count > 1) & (average > RESOLUTION * eps * (direction * example).norm(dim=1))
        if not (goes_on := is_placed[cell]).any():
            return
        distance = offset.abs().maximum(average[cell] / 100)  # whole numbers often lie on a split
        spread = _means(distance.log(), cell, count).exp()
        splits = (each[is_placed] for each in (nodes, direction, threshold, spread))
        own_spread = spread[cell[goes_on]]
        yield Level._make([*splits, own_spread.median(), distance[goes_on] / own_spread])
        node, order = (2 * node + 1 + (offset < 0))[goes_on].sort(stable=True)
        members = members[goes_on][order]


def _normalised(vectors: Tensor) -> Tensor:
    return vectors / vectors.norm(dim=1, keepdim=True)


def _means(values: Tensor, cell: Tensor, count: Tensor) -> Tensor:
    """Summed in float64, since a cell may be far smaller than its distance from the origin."""
    sums = values.new_zeros(len(count), dtype=torch.float64).index_add_(0, cell, values.double())
    return (sums / count).to(values.dtype)


def _dots(a: Tensor, i: Tensor, b: Tensor, j: Tensor) -> Tensor:
    """a[i[n]] · b[j[n]] for each n."""
    step = max(1, CHUNK // a.shape[1])
    pairs = zip(i.split(step), j.split(step), strict=True)
    return torch.cat(
        [(a.index_select(0, some) * b.index_select(0, others)).sum(1) for some, others in pairs]
    )
