"""Placing the splits where the rows are, for `TreeEnsemble.init_from_data`.

The rows that reach a node are its *cell*. Each tree is built in two stages:

1. Cut every cell in two, level by level from the root. The cut passes through the cell's mean. Its
   direction is drawn mostly from the cell's covariance, so a long cell tends to be cut across.
   A branch ends where its rows are alone, equal, or too close for the weights' dtype to tell apart.
   The splits below that point send every row one way.

2. Scale the cuts into weights, which sets the width of their bands. The bands are about as wide at
   the root as at the last level. A band in proportion to its cell would blur the many small cells
   along a split near the root: on a photograph at depth 16, that cost nearly 2 dB.

Both stages work on rows whose columns have been divided by their standard deviations.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from ..problem import sum_dtype

# The mean number of fractional nodes on a row's path: splits whose logit is inside the band, so
# that both children are reached. 1.25 fitted training rows better, and 1.75 held-out ones.
FRACTIONAL_NODES_PER_PATH = 1.5

# The widest that a band may be, in spreads of its own cell.
MAX_BAND = 2.0

# The length of the uniformly random part of a direction, beside a part of length 1 from the
# covariance. Without it, new rows that are unlike a cell's own would all lie on its split. It
# is longer in a cell with fewer rows than features.
UNIFORM_PART = 0.5

# A tree is placed on a random sample, whose size is the larger of these.
SAMPLE_ROWS_PER_LEAF = 16
MIN_SAMPLE_ROWS = 2**14

# A cell is cut only if its rows' mean distance from the cut is over this many rounding errors.
MIN_ROUNDING_ERRORS = 4

# A row counts as no nearer to a cut than the cell's mean distance divided by this. Whole numbers
# often lie exactly on a cut, and one distance of 0 would make a geometric mean 0.
MAX_NEARNESS = 100

# Without a bias, a cell's mean counts as the origin if its squared length is well below this share
# of a row's squared distance from it.
ORIGIN_TOLERANCE = 1e-4

# With a bias, the largest logit / gamma at a split below the end of a branch. The least is 1.
MAX_UNPLACED_BIAS = 1000.0

# Without a bias, the typical size of logit / gamma at a split below the end of a branch.
STEEP_LOGIT = 20

# Rows count as standardised if each column's scale is within this factor of 1, and its mean is
# within this distance of 0.
STANDARD_SCALE_FACTOR = 1.5
STANDARD_MEAN = 0.5

# The most numbers in one elementwise product of rows, so that it stays in a CPU's cache.
CHUNK_NUMBERS = 2**18


class Cells(NamedTuple):
    """The rows that are still being cut at one level, grouped by the node that they reach.

    Attributes:
        members: [members], the rows' indices, ordered by node.
        cell_of_member: [members], the index of each member's cell.
        nodes: [cells], each cell's node in the tree.
        sizes: [cells], how many members each has.
        starts: [cells], where each cell starts in `members`.
    """

    members: Tensor
    cell_of_member: Tensor
    nodes: Tensor
    sizes: Tensor
    starts: Tensor

    def mean(self, values: Tensor) -> Tensor:
        """Each cell's mean of one value for each member: [members] -> [cells]."""
        # The sums are float64, since a cell may be far smaller than its distance from the origin.
        sums = values.new_zeros(len(self.sizes), dtype=torch.float64)
        sums.index_add_(0, self.cell_of_member, values.double())
        return (sums / self.sizes).to(values.dtype)


class Level(NamedTuple):
    """The cuts of one level. A row goes left where row · direction ≥ threshold.

    Attributes:
        nodes: [cuts], each cut's node in the tree.
        direction: [cuts, features], each of length 1.
        threshold: [cuts].
        spread: [cuts], the geometric mean of the distances from the cell's rows to the cut.
            Outliers hardly move such a mean.
        typical_spread: 0-d, the median over the rows of their cell's spread.
        distance: [rows that were cut], from each row to its cut, in spreads of its cell.
    """

    nodes: Tensor
    direction: Tensor
    threshold: Tensor
    spread: Tensor
    typical_spread: Tensor
    distance: Tensor


def checked_rows(x: Tensor, in_features: int, split_weight: Tensor) -> Tensor:
    """Check the argument of `init_from_data`.

    Returns:
        x as [rows, in_features], on the weight's device, in float32 or float64.
    """
    if not isinstance(x, Tensor) or not x.is_floating_point() or x.layout != torch.strided:
        found = f"{x.layout} {x.dtype}" if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"x must be a dense floating-point torch.Tensor, got {found}")
    if x.dim() == 0 or x.shape[-1] != in_features or x.numel() == 0:
        raise ValueError(
            f"x must have shape [..., {in_features}] and at least one row, got {list(x.shape)}"
        )
    if split_weight.is_meta:
        raise ValueError(
            "the layer is on the meta device: call to_empty() and reset_parameters() first"
        )

    rows = x.detach().reshape(-1, in_features).to(split_weight.device, sum_dtype(split_weight))
    is_finite = rows.isfinite()
    if not is_finite.all():
        row, column = (~is_finite).nonzero()[0].tolist()
        raise ValueError(
            f"x must hold no NaN or infinity, got {rows[row, column]} in row {row}, column {column}"
        )
    return rows


def row_statistics(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Each column's mean, and its scale for weights of this dtype: [2, features]."""
    # The magnitude is divided out first, since the sum of x might overflow.
    magnitude = x.abs().amax(0)
    magnitude = magnitude.where(magnitude > 0, 1)
    mean = (x / magnitude).mean(0) * magnitude
    scale = _column_scales(x, has_bias=True, eps=torch.finfo(dtype).eps)
    # A constant column has no deviation to divide by.
    return torch.stack([mean, scale.where(scale.isfinite(), magnitude)])


def is_standardised(statistics: Tensor) -> bool:
    """Whether rows with these statistics suit a learning rate as they are."""
    mean, scale = statistics
    is_centred = mean.abs() <= STANDARD_MEAN
    has_unit_scale = torch.maximum(scale, 1 / scale) <= STANDARD_SCALE_FACTOR
    return bool((is_centred & has_unit_scale).all())


@torch.no_grad()
def place_splits(
    x: Tensor, num_trees: int, depth: int, gamma: float, has_bias: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Compute splits that divide these rows about evenly among each tree's leaves.

    Args:
        x: finite rows, [rows, features], in float32 or float64.
        num_trees: the number of trees.
        depth: their depth.
        gamma: the layer's gamma.
        has_bias: whether the splits have a bias. If not, they all pass through the origin.
        dtype: the dtype of the results.

    Returns:
        `split_weight` [trees, 2**depth - 1, features] and `split_bias` [trees, 2**depth - 1].
        Without `has_bias`, the second means nothing.
    """
    limits = torch.finfo(dtype)
    column_scale = _column_scales(x, has_bias, limits.eps)
    rows = x / column_scale
    num_rows, num_features = x.shape
    num_splits = 2**depth - 1
    sample_size = max(SAMPLE_ROWS_PER_LEAF * 2**depth, MIN_SAMPLE_ROWS)

    # A split that is never placed keeps these values, which send every row left.
    weight = x.new_zeros((num_trees, num_splits, num_features), dtype=dtype)
    unplaced_bias = gamma * _unplaced_biases(num_splits)
    bias = unplaced_bias.clamp(max=limits.max).to(x.device, dtype).repeat(num_trees, 1)

    has_placed_any = False
    for tree in range(num_trees):
        if not has_bias:
            steep_weight = _steep_splits(rows, column_scale, num_splits, gamma)
            weight[tree] = steep_weight.clamp(limits.min, limits.max)

        sample = torch.randperm(num_rows, device=x.device)[:sample_size]
        levels = _cut_levels(rows, sample, depth, has_bias, limits.eps)
        if not levels:
            continue

        band = _common_band(levels, len(sample))
        for level in levels:
            level_weight, level_bias = _scale_cuts(level, band, gamma, column_scale, dtype)
            # A very small cell may need a split too steep for the dtype.
            fits = level_weight.isfinite().all(1) & level_bias.isfinite()
            nodes = level.nodes[fits]
            weight[tree, nodes] = level_weight[fits]
            bias[tree, nodes] = level_bias[fits]
            has_placed_any |= len(nodes) > 0

    if not has_placed_any and (x != x[0]).any():
        raise ValueError(
            f"x has rows too close together for splits in {dtype} to tell apart: standardise them"
        )
    return weight, bias


def _unplaced_biases(num_splits: int) -> Tensor:
    """bias / gamma for the splits below the end of a branch: [splits], in float64 on the CPU.

    If they were equal, a steered gamma that grew would reach them all at once, and the leaves
    reached would jump past the target. So their logarithms are spread evenly, and in no order.
    """
    golden_ratio = (1 + 5**0.5) / 2
    shares = (golden_ratio * torch.arange(num_splits, dtype=torch.float64, device="cpu")).frac()
    return MAX_UNPLACED_BIAS**shares


def _column_scales(x: Tensor, has_bias: bool, eps: float) -> Tensor:
    """What to divide each column by: usually its standard deviation."""
    low, high = x.aminmax(dim=0)
    # The magnitude is divided out first, since the squares of x might overflow.
    magnitude = torch.maximum(-low, high)
    deviation, mean = torch.std_mean(x / magnitude, 0, correction=0)
    # Without this floor, a column that varies only in its last digits would fill every logit with
    # its rounding errors.
    floor = eps**0.5 * mean.abs()
    scale = magnitude * torch.maximum(deviation, floor)

    # A constant column gets infinity, and so no weight, unless it can stand in for a missing bias.
    is_varying = low < high
    if has_bias:
        return scale.where(is_varying, torch.inf)
    constant_scale = magnitude.where(magnitude > 0, torch.inf)
    return scale.where(is_varying, constant_scale)


def _steep_splits(rows: Tensor, column_scale: Tensor, num_splits: int, gamma: float) -> Tensor:
    """Random weights [splits, features] for the nodes below the end of a branch, with no bias.

    No split through the origin sends every row only one way, but a steep one does so for most.
    """
    lengths = rows.norm(dim=1)
    # The median is NaN if every row is zero.
    typical_length = lengths[lengths > 0].median().nan_to_num(1)
    std = STEEP_LOGIT * gamma / typical_length / column_scale
    return std * torch.randn(num_splits, rows.shape[1], dtype=rows.dtype, device=rows.device)


# Stage 1: cutting the cells.


def _cut_levels(
    rows: Tensor, sample: Tensor, depth: int, has_bias: bool, eps: float
) -> list[Level]:
    """Cut the sampled rows from the root down, until the last level or until no cell can be cut."""
    levels = []
    cells = _group_by_node(sample, torch.zeros_like(sample))
    for _ in range(depth):
        first_rows = rows[cells.members[cells.starts]]
        direction = _draw_directions(rows, cells)
        if not has_bias:
            direction = _turn_through_origin(direction, rows, cells, first_rows)
        direction = _normalised(direction)

        # Put each cut through its cell's mean, and measure the members' signed distances from it.
        projection = _project(rows, cells, direction)
        threshold = cells.mean(projection) if has_bias else direction.new_zeros(len(direction))
        offset = projection - threshold[cells.cell_of_member]
        mean_distance = cells.mean(offset.abs())

        # Keep the cuts that the weights' dtype can resolve. A logit's rounding error grows with
        # the products that it adds up, which one row of the cell gives well enough.
        logit_size = (direction * first_rows).norm(dim=1)
        is_cut = (cells.sizes > 1) & (mean_distance > MIN_ROUNDING_ERRORS * eps * logit_size)
        continues = is_cut[cells.cell_of_member]
        if not continues.any():
            break

        min_distance = mean_distance[cells.cell_of_member] / MAX_NEARNESS
        distance = offset.abs().maximum(min_distance)
        spread = cells.mean(distance.log()).exp()
        spread_of_member = spread[cells.cell_of_member[continues]]
        level = Level(
            nodes=cells.nodes[is_cut],
            direction=direction[is_cut],
            threshold=threshold[is_cut],
            spread=spread[is_cut],
            typical_spread=spread_of_member.median(),
            distance=distance[continues] / spread_of_member,
        )
        levels.append(level)

        # Send the members of the cells that were cut on to their children.
        left_child = 2 * cells.nodes[cells.cell_of_member] + 1
        child = torch.where(offset < 0, left_child + 1, left_child)
        cells = _group_by_node(cells.members[continues], child[continues])
    return levels


def _group_by_node(members: Tensor, node_of_member: Tensor) -> Cells:
    sorted_nodes, order = node_of_member.sort(stable=True)
    nodes, cell_of_member, sizes = sorted_nodes.unique_consecutive(
        return_inverse=True, return_counts=True
    )
    starts = sizes.cumsum(0) - sizes
    return Cells(members[order], cell_of_member, nodes, sizes, starts)


def _draw_directions(rows: Tensor, cells: Cells) -> Tensor:
    """A random direction for each cell, [cells, features], mostly from the cell's covariance."""
    # A sum of rows with normal weights that add up to 0 has the rows' covariance, up to a factor.
    noise = torch.randn(len(cells.members), dtype=rows.dtype, device=rows.device)
    noise -= cells.mean(noise)[cells.cell_of_member]
    from_covariance = embedding_bag(
        cells.members, rows, cells.starts, mode="sum", per_sample_weights=noise
    )
    uniform = torch.randn_like(from_covariance)
    # With fewer rows than features, the covariance says little. A cut drawn from it would be far
    # from the cell's own rows, but close to every other row, which would then go both ways.
    features_per_row = rows.shape[1] / cells.sizes.to(rows.dtype)
    uniform_part = UNIFORM_PART * features_per_row.clamp(min=1)
    return _normalised(from_covariance) + uniform_part[:, None] * _normalised(uniform)


def _turn_through_origin(
    direction: Tensor, rows: Tensor, cells: Cells, first_rows: Tensor
) -> Tensor:
    """Make each direction orthogonal to its cell's mean, unless that mean is the origin.

    The cut then passes through both the origin and the mean, and so needs no bias.
    """
    mean = embedding_bag(cells.members, rows, cells.starts, mode="mean")
    squared_radius = (first_rows - mean).square().sum(1)
    squared_length = mean.square().sum(1) + ORIGIN_TOLERANCE * squared_radius
    along_mean = (direction * mean).sum(1) / squared_length
    return direction - mean * along_mean[:, None]


def _project(rows: Tensor, cells: Cells, direction: Tensor) -> Tensor:
    """The dot product of each member's row with its cell's direction, [members]."""
    chunk_rows = max(1, CHUNK_NUMBERS // rows.shape[1])
    member_chunks = cells.members.split(chunk_rows)
    cell_chunks = cells.cell_of_member.split(chunk_rows)
    projections = []
    for member_chunk, cell_chunk in zip(member_chunks, cell_chunks, strict=True):
        products = rows.index_select(0, member_chunk) * direction.index_select(0, cell_chunk)
        projections.append(products.sum(1))
    return torch.cat(projections)


def _normalised(vectors: Tensor) -> Tensor:
    return vectors / vectors.norm(dim=1, keepdim=True)


# Stage 2: choosing the bands.


def _common_band(levels: list[Level], num_rows: int) -> Tensor:
    """The width of band that gives a row FRACTIONAL_NODES_PER_PATH fractional nodes, on average."""
    distances = torch.cat([level.distance * level.typical_spread for level in levels])
    num_inside = min(len(distances), int(FRACTIONAL_NODES_PER_PATH * num_rows))
    half_width = distances.kthvalue(num_inside).values
    return 2 * half_width


def _scale_cuts(
    level: Level, band: Tensor, gamma: float, column_scale: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """A level's weights [cuts, features] and biases [cuts], for rows in their original units."""
    band_in_spreads = (band / level.typical_spread).clamp(max=MAX_BAND)
    # The logit changes by gamma across the band.
    steepness = gamma / level.spread / band_in_spreads
    weight = level.direction / column_scale * steepness[:, None]
    bias = -level.threshold * steepness
    return weight.to(dtype), bias.to(dtype)
