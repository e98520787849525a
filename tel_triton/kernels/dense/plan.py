"""How the dense algorithm cuts a job into blocks, tiers and chunks, and the buffers that a chunk needs."""

from functools import cached_property
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from ...problem import WORKSPACE_BYTES, NeedsGrad
from ..runtime.compiler import Choices
from ..runtime.jit import cdiv, power_of_2, round_up, with_registers
from ..runtime.job import Job, if_within
from ..sparse.launcher import TAPE_BYTES, Budget, SparseLauncher
from . import layout, row_lists
from .bf16x3 import FULL_ORDER, TERMS, Packing
from .deterministic import Demand, Turn, best_turn

SIZE = layout.SIZE.value
CHUNK_BYTES = (
    WORKSPACE_BYTES * 39 // 64
)  # a walk that is launched too has the rest, or else partial sums do
PRODUCT_BYTES = 18 * 10**6
HELD_FEATURES = 128
HELD_OUTPUTS = 64
HELD_SHARES = (
    1,
    0.5,
    0.25,
    0,
)  # of those, by `Job.narrowing`. At the last, `product` does all the multiplying.
MAX_STEP = 32  # tensor cores truncate, so a program sums no more tiles than this

Buffers = dict[str, tuple[torch.dtype, tuple[int, ...]]]


class Tier(NamedTuple):
    """The blocks that start at one level of the trees."""

    first: int
    blocks: int
    height: int

    @property
    def stop(self) -> int:
        return self.first + self.blocks


def _size(dtype: torch.dtype, shape: tuple[int, ...]) -> int:
    return round_up(prod(shape) * dtype.itemsize, 256)


def size_of(buffers: Buffers) -> int:
    return sum(_size(*buffer) for buffer in buffers.values())


def carve(arena: Tensor, buffers: Buffers) -> dict[str, Tensor]:
    """They share one allocation, so that they can be one output of the operator."""
    start, views = arena.storage_offset(), {}
    typed = {dtype: arena.view(dtype) for dtype in {dtype for dtype, _ in buffers.values()}}
    for name, (dtype, shape) in buffers.items():
        strides = [prod(shape[axis + 1 :]) for axis in range(len(shape))]
        views[name] = typed[dtype].as_strided(shape, strides, start // dtype.itemsize)
        start += _size(dtype, shape)
    return views


class Plan:
    """A side, splits or leaves, is held if the blocks multiply it themselves. Otherwise `product` does."""

    def __init__(self, job: Job) -> None:
        self.job = job
        _, features, outputs, _, depth = job.shape
        x_terms, split_terms, leaf_terms = (TERMS[dtype] for dtype in job.dtypes[:3])
        # Under autocast y is in half precision, and so is grad_y, so more terms would gain nothing.
        self.is_full_precision = (
            job.dtypes.y == job.dtypes.split_weight == torch.float32 and not job.allows_tf32
        )
        most_terms = FULL_ORDER.value if self.is_full_precision else 2
        y_terms = min(most_terms, TERMS[job.dtypes.y])
        # Logits are divided by gamma, and values are subtracted from one another, so those may need the higher order.
        self.order = 2 if job.allows_tf32 else FULL_ORDER.value
        self.sum_order = min(most_terms, max(split_terms, leaf_terms, y_terms))
        # A tile's time, relative to bfloat16's, as the choice of algorithm counts it. Full precision takes longer
        # still, but to probe more layers for that would slow their eager calls.
        self.cost = 1 if self.sum_order == 1 else 2
        # Of a block's share of grad_x, whose factors are rounded to it anyway. Those of y may be exact.
        self.part_dtype = torch.bfloat16 if self.sum_order == 1 else torch.float32

        held_features = HELD_FEATURES * HELD_SHARES[job.narrowing]
        held_outputs = HELD_OUTPUTS * HELD_SHARES[job.narrowing]
        splits_fit = features <= held_features
        leaves_fit = outputs <= held_outputs
        leaves_fit_alone = (
            outputs <= 2 * held_outputs
        )  # a block that keeps no splits has the registers for more
        # Streaming costs a tile twice what `product` does, or four times in bfloat16, but it can follow lists.
        is_deep = depth + self.cost > job.settings.stream_depth
        self.streams = is_deep and leaves_fit_alone and not (splits_fit and leaves_fit)
        self.holds_splits, self.holds_leaves = (
            splits_fit or self.streams,
            leaves_fit or self.streams,
        )
        # Backward has no share of y to store, so it may hold more leaves.
        self.backward_holds_leaves = self.holds_leaves or (leaves_fit_alone and not splits_fit)
        self.has_lists = depth > layout.FULL_HEIGHT and self.holds_splits and self.holds_leaves
        self.top_height = (depth - 1) % layout.FULL_HEIGHT + 1
        self.top_trees, self.group = SIZE >> self.top_height, 1
        if not job.sum_trees and depth < layout.FULL_HEIGHT:  # a block's trees share its outputs
            self.top_trees = self.group = max(1, min(self.top_trees, HELD_OUTPUTS // 2 // outputs))
        x_width = (
            max(16, power_of_2(features))
            if splits_fit and not self.streams
            else round_up(features, SIZE)
        )
        y_width = round_up(outputs, SIZE)
        if self.holds_leaves:  # a product's 16 columns may be two terms of 8
            y_width = max(8 if y_terms == 2 else 16, power_of_2(self.group * outputs))
        self.x, self.splits = (
            Packing(terms, x_width, self.holds_splits) for terms in (x_terms, split_terms)
        )
        self.leaves, self.grad_y = (
            Packing(terms, y_width, self.holds_leaves) for terms in (leaf_terms, y_terms)
        )
        self.x_pitch, self.y_pitch = round_up(features, 4), round_up(self.group * outputs, 4)
        self.walk_tape_bytes = (
            TAPE_BYTES if self.has_lists and not self.streams else TAPE_BYTES // 2
        )

    @cached_property
    def sparse_beside(self) -> SparseLauncher:
        """A walk that fits beside the blocks' tape. Wide rows give up half of their own tape for room for sums."""
        sum_bytes = WORKSPACE_BYTES - CHUNK_BYTES - self.walk_tape_bytes * 3 // 2
        return SparseLauncher(
            self.job, Budget(self.walk_tape_bytes, sum_bytes, other_tape_bytes=self.tape_bytes)
        )

    def break_even(self, rows: int) -> float:
        """The splits that a row must reach in a tree for the blocks to be faster than the walk."""
        share, (_, _, _, trees, depth) = self.job.settings.dense_share, self.job.shape
        if not self.has_lists:
            return self.cost * share * 2**depth
        # Once many rows share the packing, lists cost little more than one path does. A walk gains nothing from
        # having too few rows to give each multiprocessor four warps.
        rows = max(rows, 4 * self.job.gpu.multiprocessors * self.sparse_beside.lanes // trees)
        return min(share * 2**depth, 1.4 * depth + 2.6 * 2**depth / rows)

    def tiers(self, trees: int) -> list[Tier]:
        tiers = [Tier(0, cdiv(trees, self.top_trees), self.top_height)]
        for level in range(self.top_height, self.job.shape.depth, layout.FULL_HEIGHT):
            tiers.append(Tier(tiers[-1].stop, trees << level, layout.FULL_HEIGHT))
        return tiers

    def groups(self, trees: int) -> int:
        """Sets of outputs. Each has the same number of the last tier's blocks."""
        return 1 if self.job.sum_trees else cdiv(trees, self.group)

    def kept(self, rows: int, trees: int) -> Buffers:
        """What forward leaves for backward. Columns are those of all tiers, one after another."""
        tiers, rows = self.tiers(trees), round_up(rows, SIZE)
        columns, leaves = tiers[-1].stop * SIZE, tiers[-1].blocks * SIZE
        buffers: Buffers = {
            "x": (torch.bfloat16, (rows, self.x.terms, self.x.width)),
            "split": (torch.bfloat16, (columns, self.splits.terms, self.splits.width)),
            "leaf": (torch.bfloat16, (leaves, self.leaves.terms, self.leaves.width)),
            "bias": (torch.float32, (columns,)),
            "split_map": (torch.int32, (columns,)),
            "leaf_map": (torch.int32, (leaves,)),
            "root": (torch.float32, (rows,)),  # the top tier's blocks share it
            "below": (torch.float32, (tiers[-1].first, rows, SIZE)),
            "mark": (torch.int16, (tiers[-1].first, SIZE // row_lists.MARKS.value, rows)),
        }
        if self.has_lists:
            buffers["list"] = torch.int32, (tiers[-1].blocks, rows)
            buffers["count"] = (
                torch.int32,
                (tiers[-1].blocks, cdiv(rows, row_lists.SEGMENT_TILES.value * SIZE)),
            )
        if not self.holds_splits:
            buffers["logit"] = torch.float32, (rows, columns)
        if not self.holds_leaves:
            buffers["probability"] = torch.bfloat16, (rows, self.sum_order, leaves)
        return buffers

    def scratch(self, rows: int, trees: int) -> Buffers:
        """What backward needs besides."""
        tiers, rows = self.tiers(trees), round_up(rows, SIZE)
        buffers: Buffers = {
            "grad_y": (
                torch.bfloat16,
                (self.groups(trees), rows, self.grad_y.terms, self.grad_y.width),
            ),
            "value": (torch.float32, (tiers[-1].first, rows, SIZE)),
        }
        if not self.holds_splits:
            buffers["grad_logit"] = torch.bfloat16, (rows, self.sum_order, tiers[-1].stop * SIZE)
        if not self.backward_holds_leaves:
            buffers["leaf_value"] = torch.float32, (rows, tiers[-1].blocks * SIZE)
        return buffers

    def _bytes(self, rows: int, trees: int) -> int:
        one_part = 4 * rows * (self.x_pitch * self.holds_splits + self.y_pitch * self.holds_leaves)
        return size_of(self.kept(rows, trees)) + size_of(self.scratch(rows, trees)) + one_part

    def _is_one_chunk(self, rows: int, trees: int) -> int:
        """1 or 0, as from `if_within`."""
        if self.holds_leaves or self.holds_splits:
            return if_within(self._bytes(rows, trees), CHUNK_BYTES)
        # There are no partial sums, so backward's scratch may have their room. A walk runs before it is allocated.
        most_bytes = WORKSPACE_BYTES - PRODUCT_BYTES - self.walk_tape_bytes
        return if_within(size_of(self.kept(rows, trees)), CHUNK_BYTES) * if_within(
            self._bytes(rows, trees), most_bytes
        )

    @cached_property
    def tape_bytes(self) -> int:
        """Nothing is kept unless the job is one chunk."""
        rows, trees = self.job.shape.rows, self.job.shape.trees
        return size_of(self.kept(rows, trees)) * self._is_one_chunk(rows, trees)

    @cached_property
    def chunk(self) -> tuple[int, int]:
        """Rows and trees."""
        rows, trees = self.job.shape.rows, self.job.shape.trees
        while not self._is_one_chunk(rows, trees) and (rows > SIZE or trees > 1):
            if (
                trees == 1 or rows > 4096
            ):  # with fewer rows, packing the trees would take much of the time
                rows = round_up(cdiv(rows, 2), SIZE)
            else:
                trees = cdiv(trees, 2)
        return rows, trees

    @cached_property
    def part_blocks(self) -> int:
        """How many blocks' shares of y there is room for."""
        return 1 + self.spare_bytes // (4 * self.y_pitch * round_up(self.chunk[0], SIZE))

    @cached_property
    def spare_bytes(self) -> int:
        idle = max(
            0, self.walk_tape_bytes - self.tape_bytes
        )  # a walk that is launched too may have the longer tape
        return max(0, WORKSPACE_BYTES - PRODUCT_BYTES - idle - self._bytes(*self.chunk))

    def forward_choices(self, is_last: bool) -> Choices:
        """A program waits for each product, and only others can route meanwhile: four of them, if the rows allow."""
        if self.streams:
            return Choices([{"PREFETCHES": False, "num_stages": stages} for stages in (2, 1)])
        is_light = not self.holds_splits or self.x.width <= SIZE
        options = {"PREFETCHES": is_light and self.x.terms == 1, "num_stages": 1}
        # Products other than wgmma hold the splits in registers too, and an upper tier's compensated ones would spill.
        if is_light and self.job.gpu.has_wgmma and (is_last or not self.is_full_precision):
            options |= with_registers(128)
        return Choices([options])

    def backward_choices(self, is_last: bool) -> Choices:
        """Backward spends what shared memory it can on loading ahead, while a second program still has room."""
        has_leaves = is_last and self.backward_holds_leaves
        plain = {
            "X_SUMS": self._sums(self.x),
            "Y_SUMS": self._sums(self.grad_y) if has_leaves else 0,
            "X_IN_REGISTERS": False,
            "LEAVES_LAST": False,
            "num_stages": 1,
        }
        if self.streams:
            return Choices([plain | {"num_stages": 2}, plain])
        is_wide = self.x.width >= SIZE
        stages_per_tile = (
            2 if is_last and self.has_lists else 1
        )  # Triton reads a list as far ahead again
        spills_anyway = (
            self.x.width > SIZE and not self.is_full_precision
        )  # and more so with the leaves last
        options = []
        for tiles_ahead in (
            (1,) if is_wide and self.x.terms > 1 else (2, 1)
        ):  # more were no faster on an H100
            # A narrow x in registers would no longer be loaded ahead.
            ahead = plain | {
                "X_IN_REGISTERS": is_last and is_wide,
                "num_stages": 1 + tiles_ahead * stages_per_tile,
            }
            if has_leaves and self.holds_splits and self.sum_order > 1 and not spills_anyway:
                # The probabilities then wait in shared memory. In registers, two terms of them would spill.
                options.append(ahead | {"LEAVES_LAST": True})
            options.append(ahead)
        return Choices([*options, plain], resident=2)

    def _sums(self, packing: Packing) -> int:
        """The height of a weight's gradient in registers. wgmma needs 64, and other products spill at 32."""
        has_two_terms = self.sum_order == 2 and packing.terms > 1
        may_stack = has_two_terms and self.job.gpu.has_wgmma and not self.streams
        return SIZE if may_stack and packing.width == SIZE // 2 else max(16, packing.width)

    def step(self, rows: int, tier: Tier) -> int:
        """Tiles of rows to a program."""
        if (
            self.has_lists
            and tier.first > 0
            and tier.blocks * cdiv(rows, SIZE) > 64 * self.job.gpu.multiprocessors
        ):
            is_halved = self.x.width > SIZE and not self.streams  # its tiles are long
            return cdiv(self.job.settings.list_step, 1 + is_halved)
        tiles, programs = (
            cdiv(rows, SIZE),
            self.job.settings.block_programs * self.job.gpu.multiprocessors,
        )
        if self.has_lists and tier.first > 0:
            return min(MAX_STEP, power_of_2(cdiv(tiles * tier.blocks, max(1, programs))))
        # A few programs more would take a whole wave of their own.
        return cdiv(tiles, max(programs // tier.blocks, cdiv(tiles, MAX_STEP)))

    def turn(self, rows: int, tier: Tier, own: NeedsGrad) -> Turn:
        """For a deterministic backward. No `product` runs meanwhile, so it has that room too."""
        (_, features, outputs, _, _), tiles = self.job.shape, cdiv(rows, SIZE)
        demand = Demand(
            tier.blocks, tiles, is_listed=self.has_lists and tier.first > 0,
            part_bytes=SIZE * self.x_pitch * self.part_dtype.itemsize * own.x,
            copy_bytes=4 * SIZE * (features * own.split_weight + outputs * own.leaf_weight + own.split_bias),
        )  # fmt: skip
        # The rows are listed again by turns, with a count for each, and not over lists that forward has kept.
        list_bytes = 4 * (1 + SIZE * (self.tape_bytes > 0)) * tiles * tier.blocks * demand.is_listed
        resident = max(1, self.job.settings.block_programs // 2 * self.job.gpu.multiprocessors)
        return best_turn(
            demand, max(0, self.spare_bytes + PRODUCT_BYTES - list_bytes), resident, MAX_STEP
        )

    @cached_property
    def writes_y(self) -> bool:
        """Whether each element is written once. If not, it is added to."""
        trees = self.chunk[1]
        is_one_sum = not self.holds_leaves or self.tiers(trees)[-1].blocks <= self.part_blocks
        return is_one_sum and (trees == self.job.shape.trees or not self.job.sum_trees)

    @cached_property
    def writes(self) -> NeedsGrad:
        """The same for each gradient."""
        has_all_rows, has_all_trees = (
            self.chunk[0] == self.job.shape.rows,
            self.chunk[1] == self.job.shape.trees,
        )
        is_product = not self.holds_splits
        return NeedsGrad(
            is_product and has_all_trees,
            is_product and has_all_rows,
            has_all_rows and not self.backward_holds_leaves,
            False,
        )
