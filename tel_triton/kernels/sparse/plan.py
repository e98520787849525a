"""How the sparse algorithm divides rows and trees among programs, and sizes their buffers.

The number of rows may be symbolic, because torch.compile asks for the size of the tape. Whatever
`tape_bytes` needs is therefore computed without a branch on the rows.
"""

import sys
from functools import cached_property
from math import gcd
from typing import NamedTuple

import torch

from ...problem import SUM_CHUNK_ROWS, WORKSPACE_BYTES, NeedsGrad
from ..runtime.jit import cdiv, power_of_2, round_up, smaller
from ..runtime.job import Job, if_within
from . import subwarp, tracks
from .subwarp import WarpLayout

WARP_SIZE = subwarp.WARP_SIZE.value
RECORD_WORDS = tracks.RECORD_WORDS.value

# The float32 elements of x that a warp holds over all its rows: 64 registers of each thread.
HELD_ELEMENTS = 2048
# The widest load of one thread.
VECTOR_BYTES = 16
# This many threads read a cache line of aligned rows, and more would only add shuffles.
SUBWARP_THREADS = 8
# A group's weights have at most this many elements, so that offsets into them are 32 bits.
MAX_GROUP_ELEMENTS = 2**30
# Rows go in chunks before a track has fewer slots than this, beyond the least that it needs.
SPARE_SLOTS = 40


class Budget(NamedTuple):
    """How much of the workspace the sparse algorithm may use.

    Attributes:
        tape_bytes: For the tracks of one launch.
        sum_bytes: For the parts of y or of grad_x.
        other_tape_bytes: The size of a tape that forward saved in place of this plan's, such as
            the dense algorithm's. It takes up workspace during backward.
        max_group_trees: The most trees in a group.
    """

    tape_bytes: int
    sum_bytes: int
    other_tape_bytes: int = 0
    max_group_trees: int = sys.maxsize


class SparsePlan:
    """The sizes of the sparse algorithm's launches and buffers, for one job.

    Args:
        job: What is to be computed, and on which GPU.
        budget: The memory that it may use.

    Attributes:
        sum_dtype: The dtype of logits, probabilities and partial sums.
        word_dtype: The integer dtype of the same size, which a track is made of.
        warp_rows: Rows to a warp.
        registers: The most that a thread may use.
        layout: How a warp holds its rows.
        tree_bytes: The size of one tree's gradients in float64.
        min_capacity: The fewest slots with which a track holds one path.
        max_records: How many records the budget holds, over all tracks.
        chunk_rows: The most rows in one launch.
    """

    def __init__(self, job: Job, budget: Budget) -> None:
        self.job = job
        self.budget = budget
        _, features, outputs, trees, depth = job.shape
        width = max(features, outputs)

        if job.dtypes.x == torch.float64:
            self.sum_dtype = torch.float64
            self.word_dtype = torch.int64
            held_elements = HELD_ELEMENTS // 2
        else:
            self.sum_dtype = torch.float32
            self.word_dtype = torch.int32
            held_elements = HELD_ELEMENTS

        rows_that_fit = held_elements // power_of_2(width)
        self.warp_rows = _warp_rows(rows_that_fit, job.settings.walk_rows)
        # One row, where two would fit, leaves registers for twice as many warps.
        self.registers = 128 if rows_that_fit == 2 else 255
        self.layout = _warp_layout(job, self.warp_rows, held_elements)

        self.tree_bytes = (torch.float64.itemsize * (features + outputs + 1)) << depth
        # A later leg may write a fork and a placeholder at each level, and the fold carries two
        # masses for each. The header and the path's two leaves take the other four slots.
        self.min_capacity = 4 * depth + 4
        self._record_bytes = RECORD_WORDS * self.word_dtype.itemsize
        self.max_records = budget.tape_bytes // self._record_bytes

        addressable_trees = MAX_GROUP_ELEMENTS // (width << depth)
        self._max_group_trees = max(1, min(budget.max_group_trees, addressable_trees))
        self._min_groups = cdiv(trees, self._max_group_trees)
        # A launch has a track, and a row of the parts, for each row in each group.
        self._max_tracks = min(
            self.max_records // (self.min_capacity + SPARE_SLOTS),
            budget.sum_bytes // (self.sum_dtype.itemsize * width),
        )
        whole_warps = self._max_tracks // self._min_groups // WARP_SIZE
        self.chunk_rows = max(1, whole_warps) * WARP_SIZE

    @cached_property
    def tape_bytes(self) -> int:
        """The size of the tape that forward saves, which is 0 unless the job is one chunk."""
        rows = self.job.shape.rows
        return self._record_bytes * self._records(rows) * if_within(rows, self.chunk_rows)

    @cached_property
    def chunk_records(self) -> int:
        """The records in all the tracks of one launch."""
        return self._records(min(self.job.shape.rows, self.chunk_rows))

    @cached_property
    def group_trees(self) -> int:
        """Trees to a group: few enough to give the GPU its programs, if the budget allows."""
        trees = self.job.shape.trees
        programs = self.job.settings.walk_programs * self.job.gpu.multiprocessors
        # A warp of few rows loses little by having few trees, and in soft trees the slowest warp
        # then ends sooner.
        if self.warp_rows <= 8:
            programs *= 4
        launch_tracks = min(programs * self.warp_rows, self._max_tracks)
        groups = max(1, launch_tracks // self._padded_rows)
        group_trees = min(self._max_group_trees, cdiv(trees, groups))

        # With groups this small, even a backward that sums in float64 can use forward's tape.
        if self._padded_rows * cdiv(trees, self.float64_trees) <= self._max_tracks:
            return min(group_trees, self.float64_trees)
        return group_trees

    @cached_property
    def groups(self) -> int:
        """The number of groups."""
        return cdiv(self.job.shape.trees, self.group_trees)

    @cached_property
    def capacity(self) -> int:
        """The slots in each track."""
        return self.chunk_records // (self.groups * self._padded_rows)

    @property
    def part_bytes(self) -> int:
        """The most that a pass of one chunk takes for sums of y or of grad_x."""
        rows, features, outputs, _, _ = self.job.shape
        columns = max(self.groups * outputs, features)
        return self.sum_dtype.itemsize * round_up(rows, self.warp_rows) * columns

    @property
    def saved_bytes(self) -> int:
        """The size of the tape that forward saved, whichever algorithm it is for."""
        return max(self.tape_bytes, self.budget.other_tape_bytes)

    @cached_property
    def float64_trees(self) -> int:
        """How many trees' gradients backward can sum in float64 at a time."""
        # The flags of `touched.py` take less than the last 64th of the workspace.
        usable_bytes = WORKSPACE_BYTES * 63 // 64
        # Backward has tracks of its own, and half as much for the masses.
        scratch_bytes = self._record_bytes * self.chunk_records * 3 // 2
        return max(1, (usable_bytes - self.saved_bytes - scratch_bytes) // self.tree_bytes)

    @cached_property
    def sums_in_float64(self) -> bool:
        """Whether the weights' gradients are summed in float64.

        Float32 atomics give a result that depends on their order, and too many are inexact.
        """
        return self.job.is_deterministic or self.job.shape.rows > SUM_CHUNK_ROWS

    @property
    def writes_y(self) -> bool:
        """Whether each element of y is written once. If not, it must start at zero."""
        return self.job.sum_trees

    @cached_property
    def writes(self) -> NeedsGrad:
        """For each gradient, whether each element is written once. If not, it must start at 0."""
        in_float64 = self.sums_in_float64
        return NeedsGrad(
            x=self.job.is_deterministic or (self.groups == 1 and not in_float64),
            split_weight=in_float64,
            leaf_weight=in_float64,
            split_bias=in_float64,
        )

    @property
    def _padded_rows(self) -> int:
        """The rows of one launch, in whole warps."""
        return round_up(min(self.job.shape.rows, self.chunk_rows), self.warp_rows)

    def _records(self, rows: int) -> int:
        """Return the records in all the tracks of a launch with this many rows."""
        _, _, _, trees, depth = self.job.shape
        # A leaf comes with about one fork, so 3 · 2^9 slots let a row reach some 750 leaves of each
        # tree. A deeper tree gets the square root of its leaves, so that the sums within a leg
        # and the sums over legs are both short.
        tree_slots = (3 << min(depth, max(9, depth // 2))) + self.min_capacity
        wanted = round_up(rows, self.warp_rows) * trees * tree_slots
        # The smallest launch must be possible, whatever the budget.
        least = WARP_SIZE * self._min_groups * self.min_capacity
        return smaller(wanted, max(self.max_records, least))


def _warp_rows(rows_that_fit: int, limit: int) -> int:
    """Return the rows to a warp, given how many fit in its registers."""
    if rows_that_fit <= 2:
        return 1
    # By counts of instructions, four rows do as well as eight in hard trees. In soft trees, they
    # wait less for the slowest row.
    if rows_that_fit == 8:
        return min(limit, 4)
    return min(limit, rows_that_fit)


def _warp_layout(job: Job, rows: int, held_elements: int) -> WarpLayout:
    features = job.shape.features
    itemsize = max(job.dtypes.x.itemsize, job.dtypes.split_weight.itemsize)
    # A vector must divide the row, so that every row is aligned to it.
    vector = gcd(features, VECTOR_BYTES // itemsize)
    threads = min(SUBWARP_THREADS, power_of_2(features // vector))
    return WarpLayout(
        rows=rows,
        # Every sub-warp needs at least one row.
        subwarp_threads=max(WARP_SIZE // rows, threads),
        vector=vector,
        held_features=min(features, held_elements),
        tile_columns=held_elements // 2 // rows,
    )
