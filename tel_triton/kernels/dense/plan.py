"""The dense algorithm's plan for a job: what is fused, the tiers, the buffers and the chunks.

A plan holds no tensor, and is made once for each job. torch.compile asks for the tape's size with a
symbolic number of rows, so nothing on the way to `Plan.tape_bytes` may branch on the rows.
"""

from functools import cached_property
from typing import NamedTuple

import torch

from ...problem import WORKSPACE_BYTES, NeedsGrad
from ..runtime.jit import cdiv, larger, power_of_2, round_up, smaller
from ..runtime.job import Job, if_within
from ..sparse.launcher import TAPE_BYTES, Budget, SparseLauncher
from . import layout
from .bf16x3 import FULL_ORDER, PIECES, SLICE, Packing
from .buffers import BufferSpecs, total_bytes
from .deterministic import RoundSize, TierWork, best_round
from .tiers import row_lists

SIZE = layout.SIZE.value
FULL_HEIGHT = layout.FULL_HEIGHT.value

# The most features and outputs that a program holds.
HELD_FEATURES = 128
HELD_OUTPUTS = 64
# The fraction of those that is held, by `Job.narrowing`, which grows until the kernels fit the
# GPU. At the last step neither side is fused.
HELD_FRACTIONS = (1, 0.5, 0.25, 0)
# The most tiles that a program sums, because the tensor cores' truncation grows with the sum.
MAX_PROGRAM_TILES = 32

# How much of the workspace a chunk's buffers may take. The rest is for the sparse algorithm,
# if that is launched too, or else for the blocks' parts of y and grad_x.
CHUNK_BYTES = WORKSPACE_BYTES * 39 // 64
# What is set aside for a matmul's split-K sums.
MATMUL_BYTES = 18 * 10**6
# A chunk's rows are halved down to this many before its trees are. With fewer rows, packing the
# trees would take much of the time.
MIN_CHUNK_ROWS = 4096
# Compact lists are of use only if they have room for this many visits of each row to each tree.
# A row that makes 4 visits reaches about 10 leaves.
MIN_VISITS = 4
# If they would have less room than this, they take half of the sparse algorithm's tape.
MIN_LIST_BYTES = WORKSPACE_BYTES // 8

# What the dense algorithm costs with row lists, in units of the sparse algorithm's time for one
# reached split. These come from counts of instructions, and have not been timed.
# Taking one row through one level of a tree.
LISTED_LEVEL_COST = 1.4
# Taking one row through a block of the middle tier, in trees of three tiers. It has no lists.
MIDDLE_BLOCK_COST = 2.5
# Packing one node's weights, which is done once for all the rows.
NODE_PACKING_COST = 2.6
# How much those grow at full precision, and `Settings.dense_share` too if a job `is_slow`.
FULL_PRECISION_COST = 1.3
SLOW_SHARE_COST = 3.5
# The rows × trees from which a job of narrow rows at full precision `is_slow`.
SLOW_JOB_PATHS = 2**17


class Tier(NamedTuple):
    """The blocks that start at one level of the trees.

    Attributes:
        first: The number of its first block, counted over all tiers. It is 0 for the top tier.
        blocks: How many blocks it has.
        height: The height of their subtrees.
    """

    first: int
    blocks: int
    height: int

    @property
    def stop(self) -> int:
        """The number of the block after its last."""
        return self.first + self.blocks


class Plan:
    """How the dense algorithm runs a job.

    Args:
        job: The call's shapes, dtypes and settings.

    Attributes:
        is_full_precision: Whether the products must be as accurate as float32's.
        order: The order (see bf16x3.py) of the products for logits and values.
        sum_order: The order of the products for y and the gradients. It is also the number of
            pieces into which the kernels cut probabilities and the logits' gradient.
        cost: A tile's time relative to bfloat16's, as the choice of algorithm counts it.
        part_dtype: The dtype of a block's part of grad_x, in deterministic mode.
        fuses_splits: Whether the splits are fused, be they held or streamed.
        streams: Whether the splits are streamed.
        fuses_leaves: Whether the leaves are fused in both passes.
        backward_fuses_leaves: Whether they are fused in backward, at least.
        streams_leaves: Whether backward streams unfused leaves, to compute their values itself.
        has_lists: Whether the last tier has row lists.
        top_height: The height of the top tier's subtrees.
        top_trees: The trees in a block of the top tier.
        group: The trees in a block that have outputs of their own, or 1.
        x_packing, split_packing, leaf_packing, grad_y_packing: The format of each packed matrix.
        x_pitch, y_pitch: The widths of grad_x and of a part of y, padded to a multiple of 4.
        sparse_tape_bytes: How much of the tape the sparse algorithm may use, if it is launched too.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        self._choose_precision()
        self._choose_what_to_fuse()
        self._choose_top_blocks()
        self._choose_packings()
        self.sparse_tape_bytes = TAPE_BYTES if self._spares_a_whole_tape() else TAPE_BYTES // 2

    def _spares_a_whole_tape(self) -> bool:
        """Whether the sparse algorithm gets a whole tape. With half, its tracks fill sooner."""
        # Any other plan may have wide rows, whose sums need the room.
        holds_with_lists = self.has_lists and not self.streams
        if not (holds_with_lists and self.job.is_compact):
            return holds_with_lists
        weight_bytes = self._chunk_bytes(rows=0, trees=self.job.shape.trees, visits=0)
        return weight_bytes + MIN_LIST_BYTES <= self._bytes_in_backward(TAPE_BYTES)

    def _choose_precision(self) -> None:
        dtypes = self.job.dtypes
        # Under autocast, y and grad_y are in half precision, so a third piece would gain nothing.
        is_float32 = dtypes.y == dtypes.split_weight == torch.float32
        self.is_full_precision = is_float32 and not self.job.allows_tf32
        most_pieces = FULL_ORDER.value if self.is_full_precision else 2
        self._y_pieces = min(most_pieces, PIECES[dtypes.y])

        # Logits are divided by gamma, and values are subtracted from one another. Both magnify
        # errors, so those products may need a higher order than the others.
        self.order = 2 if self.job.allows_tf32 else FULL_ORDER.value
        weight_pieces = max(PIECES[dtypes.split_weight], PIECES[dtypes.leaf_weight])
        self.sum_order = min(most_pieces, max(weight_pieces, self._y_pieces))

        # Full precision takes longer still. But a higher cost would have small jobs probed, which
        # would slow their eager calls, so that is left to `is_slow`.
        self.cost = 1 if self.sum_order == 1 else 2
        # At order 1, the factors of grad_x are rounded to bfloat16 anyway. Those of y may be exact,
        # so y's parts are always float32.
        self.part_dtype = torch.bfloat16 if self.sum_order == 1 else torch.float32

    def _choose_what_to_fuse(self) -> None:
        _, features, outputs, _, depth = self.job.shape
        fraction = HELD_FRACTIONS[self.job.narrowing]
        splits_fit = features <= HELD_FEATURES * fraction
        leaves_fit = outputs <= HELD_OUTPUTS * fraction
        # A program that holds no splits has the registers for twice the outputs.
        leaves_fit_alone = outputs <= 2 * HELD_OUTPUTS * fraction

        # A streamed tile costs twice what a matmul does, or four times in bfloat16. That pays in
        # deep trees only, where row lists skip most tiles.
        is_deep = depth + self.cost > self.job.settings.stream_depth
        self.streams = is_deep and leaves_fit_alone and not (splits_fit and leaves_fit)
        self.fuses_splits = splits_fit or self.streams
        self.fuses_leaves = leaves_fit or self.streams
        # Backward has no part of y to store, so it can hold more leaves than forward.
        self.backward_fuses_leaves = self.fuses_leaves or (leaves_fit_alone and not splits_fit)
        # Up to this width, reading the operands again for each tile costs less than a matmul that
        # sends every value through memory.
        leaves_are_short = outputs <= 4 * HELD_OUTPUTS * fraction
        self.streams_leaves = leaves_are_short and not self.backward_fuses_leaves
        # A matmul cannot skip rows, so lists need both sides fused.
        self.has_lists = depth > FULL_HEIGHT and self.fuses_splits and self.fuses_leaves

    def _choose_top_blocks(self) -> None:
        _, _, outputs, _, depth = self.job.shape
        self.top_height = (depth - 1) % FULL_HEIGHT + 1
        self.top_trees = SIZE >> self.top_height
        self.group = 1
        if not self.job.sum_trees and depth < FULL_HEIGHT:
            # Each of a block's trees needs output columns of its own, which limits their number.
            most_trees = HELD_OUTPUTS // 2 // outputs
            self.top_trees = max(1, min(self.top_trees, most_trees))
            self.group = self.top_trees

    def _choose_packings(self) -> None:
        _, features, outputs, _, _ = self.job.shape
        dtypes = self.job.dtypes
        if self.fuses_splits and not self.streams:
            x_width = max(SLICE.value, power_of_2(features))
        else:
            x_width = round_up(features, SIZE)
        # No product reads more pieces than its order.
        x_pieces = min(self.order, PIECES[dtypes.x])
        split_pieces = min(self.order, PIECES[dtypes.split_weight])
        leaf_pieces = min(self.order, PIECES[dtypes.leaf_weight])
        self.x_packing = Packing(x_pieces, x_width, self.fuses_splits)
        self.split_packing = Packing(split_pieces, x_width, self.fuses_splits)

        if self.fuses_leaves:
            # A product needs 16 columns, which may be two stacked pieces of 8.
            least_width = SLICE.value // 2 if self._y_pieces == 2 else SLICE.value
            y_width = max(least_width, power_of_2(self.group * outputs))
        else:
            y_width = round_up(outputs, SIZE)
        self.leaf_packing = Packing(leaf_pieces, y_width, self.fuses_leaves)
        self.grad_y_packing = Packing(self._y_pieces, y_width, self.fuses_leaves)

        # Each thread writes vectors of four.
        self.x_pitch = round_up(features, 4)
        self.y_pitch = round_up(self.group * outputs, 4)

    # Tiers and buffers, for a chunk of any size.

    def tiers(self, trees: int) -> list[Tier]:
        """Return the tiers of this many trees, from the top down."""
        tiers = [Tier(0, cdiv(trees, self.top_trees), self.top_height)]
        for level in range(self.top_height, self.job.shape.depth, FULL_HEIGHT):
            tiers.append(Tier(tiers[-1].stop, trees << level, FULL_HEIGHT))
        return tiers

    def groups(self, trees: int) -> int:
        """Return how many groups these trees form. Each has as many of the last tier's blocks."""
        return 1 if self.job.sum_trees else cdiv(trees, self.group)

    def forward_buffers(self, rows: int, trees: int, visits: int) -> BufferSpecs:
        """Return the buffers that forward fills, and that backward reads again.

        `visits` is how many a compact plan has room for. Any other plan ignores it.
        """
        last = self.tiers(trees)[-1]
        rows = round_up(rows, SIZE)
        plain_parents = self._plain_parents(trees)
        # The words of marks that a parent has for each row.
        words = SIZE // row_lists.MARKS.value
        segments = cdiv(rows, row_lists.SEGMENT_TILES.value * SIZE)
        # The columns of all tiers, one tier after another.
        columns = last.stop * SIZE
        leaves = last.blocks * SIZE
        buffers: BufferSpecs = {
            # From `pack_inputs`.
            "x": (torch.bfloat16, (rows, self.x_packing.pieces, self.x_packing.width)),
            "split": (
                torch.bfloat16,
                (columns, self.split_packing.pieces, self.split_packing.width),
            ),
            "leaf": (torch.bfloat16, (leaves, self.leaf_packing.pieces, self.leaf_packing.width)),
            "bias": (torch.float32, (columns,)),
            "split_map": (torch.int32, (columns,)),
            "leaf_map": (torch.int32, (leaves,)),
            "root": (torch.float32, (rows,)),
            # From the upper tiers.
            "child_root": (torch.float32, (plain_parents, rows, SIZE)),
            "mark": (torch.int16, (last.first, words, rows)),
        }
        if self.has_lists:
            buffers["count"] = (torch.int32, (last.blocks, segments))
        if self.job.is_compact:
            # Each list is padded to whole tiles.
            entries = visits + last.blocks * segments * SIZE
            buffers["list"] = (torch.int32, (entries,))
            buffers["visit"] = (torch.int32, (entries,))
            buffers["start"] = (torch.int32, (last.blocks, segments))
            buffers["first_visit"] = (torch.int32, (last.first - plain_parents, words, rows))
            buffers["visit_root"] = (torch.float32, (visits,))
            buffers["counter"] = (torch.int32, (2,))
        elif self.has_lists:
            buffers["list"] = (torch.int32, (last.blocks, rows))
        if not self.fuses_splits:
            buffers["logit"] = (torch.float32, (rows, columns))
        if not self.fuses_leaves:
            buffers["probability"] = (torch.bfloat16, (rows, self.sum_order, leaves))
        return buffers

    def backward_buffers(self, rows: int, trees: int, visits: int) -> BufferSpecs:
        """Return the buffers that backward needs besides forward's."""
        last = self.tiers(trees)[-1]
        rows = round_up(rows, SIZE)
        grad_y_shape = (
            self.groups(trees),
            rows,
            self.grad_y_packing.pieces,
            self.grad_y_packing.width,
        )
        buffers: BufferSpecs = {
            "grad_y": (torch.bfloat16, grad_y_shape),
            "child_value": (torch.float32, (self._plain_parents(trees), rows, SIZE)),
        }
        if self.job.is_compact:
            buffers["visit_value"] = (torch.float32, (visits,))
        if not self.fuses_splits:
            buffers["grad_logit"] = (torch.bfloat16, (rows, self.sum_order, last.stop * SIZE))
        if not self.backward_fuses_leaves and not self.streams_leaves:
            buffers["leaf_value"] = (torch.float32, (rows, last.blocks * SIZE))
        return buffers

    def _plain_parents(self, trees: int) -> int:
        """How many blocks hand over a root for every row and leaf, reached or not."""
        tiers = self.tiers(trees)
        return tiers[-2].first if self.job.is_compact else tiers[-1].first

    # Fitting the workspace.

    @cached_property
    def max_visits(self) -> int:
        """How many visits there is room for, in whole tiles. It is 0 unless the plan is compact."""
        if not self.job.is_compact:
            return 0
        rows = self.job.shape.rows
        trees = self.job.shape.trees
        other_bytes = self._chunk_bytes(rows, trees, visits=0)
        # A visit has a root, a value and two entries of the lists. Forward adds its part of y.
        visit_bytes = 4 * torch.float32.itemsize
        part_bytes = self.y_pitch * torch.float32.itemsize

        # A replay allocates for both algorithms at once. In forward, the sparse one needs room for
        # its parts, and for its tape if that is the longer.
        forward_bytes = WORKSPACE_BYTES - MATMUL_BYTES
        backward_bytes = self._bytes_in_backward(self.sparse_tape_bytes)
        part_tiles = (forward_bytes - self.sparse_tape_bytes) // (part_bytes * SIZE)
        forward_tile_bytes = (visit_bytes + part_bytes) * SIZE
        forward_tiles = larger(0, forward_bytes - other_bytes) // forward_tile_bytes
        backward_tiles = larger(0, backward_bytes - other_bytes) // (visit_bytes * SIZE)
        tiles = smaller(part_tiles, smaller(forward_tiles, backward_tiles))
        all_tiles = self.tiers(trees)[-1].blocks * cdiv(rows, SIZE)
        return smaller(tiles, all_tiles) * SIZE

    def _bytes_in_backward(self, sparse_tape_bytes: int) -> int:
        """What a compact plan's buffers may take, beside the sparse algorithm's backward."""
        # That needs tracks and masses, and either its parts or one tree's float64 sums with flags.
        sum_bytes = max(MATMUL_BYTES, SparseLauncher(self.job).tree_bytes + WORKSPACE_BYTES // 64)
        return min(CHUNK_BYTES, WORKSPACE_BYTES - sparse_tape_bytes * 3 // 2 - sum_bytes)

    @cached_property
    def chunk(self) -> tuple[int, int]:
        """The rows and the trees of a chunk: at least one tile and one tree, even if too large."""
        rows = self.job.shape.rows
        trees = self.job.shape.trees
        # A compact plan is chosen only if it fits: it could not give way after its first chunk.
        if self.job.is_compact or self.is_one_chunk:
            return rows, trees
        while not self._fits(rows, trees, is_tape=False) and (rows > SIZE or trees > 1):
            if trees == 1 or rows > MIN_CHUNK_ROWS:
                rows = round_up(cdiv(rows, 2), SIZE)
            else:
                trees = cdiv(trees, 2)
        return rows, trees

    @cached_property
    def tape_bytes(self) -> int:
        """The size of the tape. A job of several chunks keeps none, and backward routes again."""
        rows = self.job.shape.rows
        trees = self.job.shape.trees
        size = total_bytes(self.forward_buffers(rows, trees, self.max_visits))
        # A product in place of a branch, since the rows may be symbolic.
        return size * self.is_one_chunk

    @cached_property
    def is_one_chunk(self) -> int:
        """1 if the whole job fits the workspace at once, and otherwise 0. It may be symbolic."""
        rows = self.job.shape.rows
        trees = self.job.shape.trees
        if self.job.is_compact:
            return if_within(MIN_VISITS * rows * trees, self.max_visits)
        return self._fits(rows, trees, is_tape=True)

    @cached_property
    def spare_bytes(self) -> int:
        """What a chunk leaves of the workspace."""
        # The two algorithms share one tape, and the sparse one may need the longer.
        unused_tape_bytes = max(0, self.sparse_tape_bytes - self.tape_bytes)
        chunk_bytes = self._chunk_bytes(*self.chunk, self.max_visits)
        used_bytes = MATMUL_BYTES + unused_tape_bytes + chunk_bytes
        return max(0, WORKSPACE_BYTES - used_bytes)

    @cached_property
    def max_y_parts(self) -> int:
        """How many blocks' parts of y there is room for. A chunk's own size includes one."""
        rows, _ = self.chunk
        part_bytes = torch.float32.itemsize * self.y_pitch * round_up(rows, SIZE)
        return 1 + self.spare_bytes // part_bytes

    def _chunk_bytes(self, rows: int, trees: int, visits: int) -> int:
        """The buffers of both passes, and one part each of grad_x and y for a fused side."""
        part_width = 0
        if self.fuses_splits:
            part_width += self.x_pitch
        if self.fuses_leaves:
            part_width += self.y_pitch
        return (
            total_bytes(self.forward_buffers(rows, trees, visits))
            + total_bytes(self.backward_buffers(rows, trees, visits))
            + torch.float32.itemsize * rows * part_width
        )

    def _fits(self, rows: int, trees: int, is_tape: bool) -> int:
        """1 if these rows and trees fit in one chunk, and otherwise 0. It may be symbolic.

        If forward's buffers are the tape, they share their bytes with the sparse algorithm's.
        """
        chunk_bytes = self._chunk_bytes(rows, trees, visits=0)
        if self.fuses_leaves or self.fuses_splits:
            return if_within(chunk_bytes, CHUNK_BYTES)
        # With no side fused there are no parts, so backward's buffers may take their room. The
        # sparse algorithm runs after those are freed, and until then it has only its tape.
        forward_bytes = total_bytes(self.forward_buffers(rows, trees, visits=0))
        other_tape_bytes = self.sparse_tape_bytes
        if is_tape:
            other_tape_bytes = larger(0, other_tape_bytes - forward_bytes)
        both_fit = if_within(chunk_bytes + other_tape_bytes, WORKSPACE_BYTES - MATMUL_BYTES)
        return if_within(forward_bytes, CHUNK_BYTES) * both_fit

    def round_size(self, rows: int, tier: Tier, needs_grad: NeedsGrad) -> RoundSize:
        """Choose the size of the rounds of a deterministic backward.

        Args:
            rows: The chunk's rows.
            tier: The tier that the rounds cover.
            needs_grad: The gradients that the backward kernel itself computes.
        """
        part_bytes = 0
        if needs_grad.x:
            part_bytes = SIZE * self.x_pitch * self.part_dtype.itemsize
        copy_width = 0
        if needs_grad.split_weight:
            copy_width += self.job.shape.features
        if needs_grad.leaf_weight:
            copy_width += self.job.shape.outputs
        if needs_grad.split_bias:
            copy_width += 1
        copy_bytes = SIZE * copy_width * torch.float32.itemsize
        tiles = cdiv(rows, SIZE)
        has_lists = self.has_lists and tier.first > 0
        work = TierWork(tier.blocks, tiles, part_bytes, copy_bytes, has_lists)

        # No matmul runs during the rounds, so they may have its room too.
        free_bytes = self.spare_bytes + MATMUL_BYTES
        if has_lists:
            # The rows are listed again, with up to one count for each tile. Lists that are on the
            # tape must stay as they are, so the new ones then need room of their own.
            entries_per_tile = 1 + SIZE if self.tape_bytes > 0 else 1
            free_bytes -= torch.int32.itemsize * entries_per_tile * tiles * tier.blocks

        # Half as many programs fit a multiprocessor in backward as in forward.
        programs = self.job.settings.block_programs // 2 * self.job.gpu.multiprocessors
        return best_round(work, max(0, free_bytes), max(1, programs), MAX_PROGRAM_TILES)

    # Which results are written once. The others are added to, so the caller must zero them.

    @cached_property
    def writes_y(self) -> bool:
        """Whether each element of y is written once."""
        if self.job.is_compact:
            return True
        _, trees = self.chunk
        is_one_sum = not self.fuses_leaves or self.tiers(trees)[-1].blocks <= self.max_y_parts
        return is_one_sum and (trees == self.job.shape.trees or not self.job.sum_trees)

    @cached_property
    def writes(self) -> NeedsGrad:
        """For each gradient, whether each element is written once. Only a matmul does that."""
        rows, trees = self.chunk
        has_all_rows = rows == self.job.shape.rows
        has_all_trees = trees == self.job.shape.trees
        return NeedsGrad(
            x=has_all_trees and not self.fuses_splits,
            split_weight=has_all_rows and not self.fuses_splits,
            leaf_weight=has_all_rows and not self.backward_fuses_leaves,
            split_bias=False,
        )

    # Beside the sparse algorithm, when the probe chooses between the two.

    @cached_property
    def sparse_beside(self) -> SparseLauncher:
        """The sparse algorithm, within the workspace that this plan's tape leaves it."""
        sum_bytes = WORKSPACE_BYTES - CHUNK_BYTES - self.sparse_tape_bytes * 3 // 2
        budget = Budget(self.sparse_tape_bytes, sum_bytes, other_tape_bytes=self.tape_bytes)
        return SparseLauncher(self.job, budget)

    def is_slow(self, rows: int) -> int:
        """Return 1 if hard trees repay a probe even from depth 6, or else 0. It may be symbolic.

        That takes full precision, which slows the dense algorithm alone, and a job large enough to
        hide the idle launches. Wide rows slow the sparse algorithm more.
        """
        _, _, _, trees, depth = self.job.shape
        is_held = self.fuses_splits and self.fuses_leaves and not self.streams
        if not (self.is_full_precision and is_held and depth >= FULL_HEIGHT):
            return 0
        return if_within(SLOW_JOB_PATHS, rows * trees)

    def break_even(self, rows: int) -> float:
        """Return how many splits of a tree a row must reach for the dense algorithm to win."""
        _, _, _, trees, depth = self.job.shape
        every_node = self.job.settings.dense_share * 2**depth
        if self.is_slow(rows):
            every_node *= SLOW_SHARE_COST
        elif not self.has_lists:
            every_node *= self.cost
        if not self.has_lists:
            return every_node

        # With lists, a row costs little more than one path, and its share of the rest.
        middle_blocks = 0
        warps = 4
        if depth > 2 * FULL_HEIGHT:
            middle_blocks = 2 ** (depth - 2 * FULL_HEIGHT)
            warps = 8
        tree_cost = NODE_PACKING_COST * 2**depth + MIDDLE_BLOCK_COST * middle_blocks * rows
        # The sparse algorithm gains nothing from having too few rows to give each multiprocessor
        # this many warps. Longer walks need more of them to hide their latency.
        least_rows = warps * self.job.gpu.multiprocessors * self.sparse_beside.warp_rows // trees
        listed = LISTED_LEVEL_COST * depth + tree_cost / max(rows, least_rows)
        if self.is_full_precision:
            listed *= FULL_PRECISION_COST
        return min(every_node, listed)
