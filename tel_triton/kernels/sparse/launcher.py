"""How the sparse algorithm shares out rows and trees, and its launches."""

import sys
from functools import cached_property, reduce
from math import gcd
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...problem import SUM_CHUNK_ROWS, WORKSPACE_BYTES, Gradients, NeedsGrad, Problem
from ..common import chunks, formula
from ..common.chunks import ALL, cut
from ..common.sums import Four, Target, add_parts, copy_all
from ..runtime.jit import cdiv, gamma_arguments, power_of_2, round_up, smaller, with_registers
from ..runtime.job import Job, if_within
from ..runtime.replay import launch
from .kernels import sparse_backward_kernel, sparse_forward_kernel
from .subwarp import Team
from .touched import WORD, flag_touched

TAPE_BYTES = (
    WORKSPACE_BYTES * 7 // 32
)  # backward has the kept tape, one of its own, and half as much for masses
SUM_BYTES = WORKSPACE_BYTES * 14 // 32  # partial sums of y or grad_x
HELD_COLUMNS = 2048  # of x, over a warp's rows: 64 registers
TEAM_THREADS = 8  # they read a cache line of aligned rows, and more would only add shuffles
FLAG_DEPTH = 13  # from which rows leave enough of a tree untouched to pay for two more launches


class Budget(NamedTuple):
    tape_bytes: int
    sum_bytes: int
    other_tape_bytes: int = 0  # one that forward kept in place of this walk's, such as the blocks'
    most_trees: int = sys.maxsize  # to a group


class Bounds(NamedTuple):
    """The most that any bias gets, and the largest size in each column of x and of grad_y."""

    bias: Tensor | None = None
    x: Tensor | None = None
    y: Tensor | None = None


NO_BOUNDS = Bounds()


def _largest(matrix: Tensor) -> Tensor:
    return torch.linalg.vector_norm(matrix.flatten(0, -2), torch.inf, 0)


class SparseLauncher:
    def __init__(self, job: Job, budget: Budget | None = None) -> None:
        self.job, self.budget = job, budget or Budget(TAPE_BYTES, SUM_BYTES)
        tape_bytes, sum_bytes, _, most_trees = self.budget
        _, features, outputs, trees, depth = job.shape
        is_double = job.dtypes.x == torch.float64
        self.sum_dtype, self.word = (
            (torch.float64, torch.int64) if is_double else (torch.float32, torch.int32)
        )
        held, itemsize = HELD_COLUMNS >> is_double, max(dtype.itemsize for dtype in job.dtypes[:2])
        lanes = held // power_of_2(max(features, outputs))
        if (
            lanes == 8
        ):  # by the counts, four do as well in hard trees, and in soft ones wait less for the slowest
            lanes = 4
        self.lanes = min(job.settings.walk_rows, lanes) if lanes > 2 else 1
        self.registers = (
            128 if lanes == 2 else 255
        )  # one row where two would fit leaves room for twice the warps
        vector = gcd(features, 16 // itemsize)
        threads = max(32 // self.lanes, min(TEAM_THREADS, power_of_2(features // vector)))
        self.team = Team(self.lanes, threads, vector, min(features, held), held // 2 // self.lanes)

        self.tree_bytes = 8 * (features + outputs + 1) << depth  # of its sums in float64
        self.most_trees = max(
            1, min(most_trees, 2**30 // (max(features, outputs) << depth))
        )  # so offsets are 32 bits
        self.least_room, least_groups = 4 * depth + 4, cdiv(trees, self.most_trees)
        self.records = tape_bytes // (2 * self.word.itemsize)
        self.most_lanes = min(  # in one launch
            self.records // (self.least_room + 40),
            sum_bytes // (self.sum_dtype.itemsize * max(features, outputs)),
        )
        self.chunk_rows = max(32, self.most_lanes // least_groups // 32 * 32)

    def _records(self, rows: int) -> int:
        """Enough for a row to reach about 750 leaves of each tree, if the limit allows.

        A deep tree gets the root of its leaves, so that the sums within a tapeful and over tapefuls are both short.
        """
        _, _, _, trees, depth = self.job.shape
        needs_grad = (
            round_up(rows, self.lanes)
            * trees
            * ((3 << min(depth, max(9, depth // 2))) + self.least_room)
        )
        return smaller(
            needs_grad, max(self.records, 32 * cdiv(trees, self.most_trees) * self.least_room)
        )

    @cached_property
    def tape_bytes(self) -> int:
        """Nothing is kept unless the job is one chunk."""
        rows = self.job.shape.rows
        return 2 * self.word.itemsize * self._records(rows) * if_within(rows, self.chunk_rows)

    @cached_property
    def sizes(self) -> tuple[int, int, int]:
        """Groups, trees to a group, and records to a row's tape."""
        rows, trees = (
            round_up(min(self.job.shape.rows, self.chunk_rows), self.lanes),
            self.job.shape.trees,
        )
        # A warp of few rows loses little by having few trees, and in soft trees the slowest warp then ends sooner.
        programs = (
            self.job.settings.walk_programs
            * self.job.gpu.multiprocessors
            * (4 if self.lanes <= 8 else 1)
        )
        lanes = min(programs * self.lanes, self.most_lanes)
        step = min(self.most_trees, cdiv(trees, max(1, lanes // rows)))
        if (
            rows * cdiv(trees, self._float64_trees) <= self.most_lanes
        ):  # then any backward can use the tape
            step = min(step, self._float64_trees)
        return cdiv(trees, step), step, self._records(rows) // (cdiv(trees, step) * rows)

    @property
    def part_bytes(self) -> int:
        """The most that a pass of one chunk takes for sums of y or grad_x."""
        rows, features, outputs, _, _ = self.job.shape
        return (
            self.sum_dtype.itemsize
            * round_up(rows, self.lanes)
            * max(self.sizes[0] * outputs, features)
        )

    @property
    def writes_y(self) -> bool:
        """Whether each element is written once. If not, it is added to."""
        return self.job.sum_trees

    @cached_property
    def writes(self) -> NeedsGrad:
        """The same for each gradient. Float32 atomics would be in any order, and too many would be inexact."""
        in_float64 = self.job.is_deterministic or self.job.shape.rows > SUM_CHUNK_ROWS
        return NeedsGrad(
            self.job.is_deterministic or (self.sizes[0] == 1 and not in_float64),
            in_float64,
            in_float64,
            in_float64,
        )

    @property
    def is_replayable(self) -> bool:
        """Whether its passes only launch, and can have all that they allocate at once."""
        return self.tape_bytes > 0 and not self.writes.split_weight

    def forward(
        self, problem: Problem, gate: Tensor | None, tape: Tensor | None, y: Tensor, copy: Tensor
    ) -> None:
        (groups, _, _), outputs = self.sizes, self.job.shape.outputs
        tape = self._tape(y, tape if self.tape_bytes else None)
        for rows in chunks.split(self.job.shape.rows, self.chunk_rows):
            x, own = cut(problem.x, rows), cut(y, rows)
            parts = self._parts(x, groups, outputs)
            launch(
                sparse_forward_kernel, cdiv(len(x), self.lanes) * groups, gate, x, *problem.inputs[1:], tape, parts, own,
                **gamma_arguments(problem.gamma, copy), **self._arguments(x, problem),
            )  # fmt: skip
            if groups > 1 and self.job.sum_trees:
                add_parts(gate, parts, Target(own, outputs, False, outputs))
            del parts  # before the next are allocated

    def backward(
        self,
        problem: Problem,
        gate: Tensor | None,
        tape: Tensor | None,
        grad_y: Tensor,
        gradients: Gradients,
    ) -> None:
        kept = self._tape(grad_y, tape) if tape is not None and self.tape_bytes else None
        if not self.writes.split_weight:
            return self._differentiate(problem, gate, kept, grad_y, gradients)
        (_, step, room), (rows, _, _, trees, _) = self.sizes, self.job.shape
        if step > self._float64_trees:  # smaller groups cannot use forward's tape
            budget = self.budget._replace(
                other_tape_bytes=self._kept_bytes, most_trees=self._float64_trees
            )
            return SparseLauncher(self.job, budget).backward(problem, gate, None, grad_y, gradients)
        gradients, bounds = self._bound(problem, gate, kept, grad_y, gradients)
        if all(each is None for each in gradients):
            return
        for some in chunks.split(trees, self._float64_trees // step * step):
            part, own = (
                chunks.of_problem(problem, ALL, some),
                chunks.of_gradients(gradients, ALL, some),
            )
            own_tape = (
                None
                if kept is None
                else kept[(some.start or 0) // step * round_up(rows, self.lanes) * room * 2 :]
            )
            flags = self.flags(part, gate, own_tape)
            sums = [
                None,
                *(
                    None if each is None else torch.empty_like(each, dtype=torch.float64)
                    for each in own[1:]
                ),
            ]
            copy_all(gate, sums, flags=flags)
            own_grad_y = chunks.of_outputs(grad_y, ALL, some)
            self._differentiate(
                part, gate, own_tape, own_grad_y, Gradients(own.x, *sums[1:]), bounds=bounds
            )
            copy_all(gate, own._replace(x=None), sums, flags)
            del sums, flags

    @property
    def _kept_bytes(self) -> int:
        return max(self.tape_bytes, self.budget.other_tape_bytes)

    @property
    def _float64_trees(self) -> int:
        """How many trees' sums there is room for, beside the tapes, the masses and the flags."""
        own = 2 * self.word.itemsize * self._records(min(self.job.shape.rows, self.chunk_rows))
        return max(
            1, (WORKSPACE_BYTES * 63 // 64 - self._kept_bytes - own * 3 // 2) // self.tree_bytes
        )

    def flags(self, problem: Problem, gate: Tensor | None, kept: Tensor | None) -> Four:
        """For each input, where its gradient is touched, or None if that is not known."""
        if kept is None or not self.tape_bytes or self.job.shape.depth < FLAG_DEPTH:
            return None, None, None, None
        (rows, features, outputs, trees, depth), (_, step, room) = problem.shape, self.sizes
        flags = [
            kept.new_empty(1 + cdiv(each.numel(), WORD.value), dtype=torch.int32)
            for each in problem.inputs[1:3]
        ]
        copy_all(None, [None, *flags, None])
        launch(
            flag_touched, cdiv(rows, self.lanes) * cdiv(trees, step), gate, self._tape(kept, kept), *flags,
            rows, step, room, depth,
            FEATURES=features, OUTPUTS=outputs, ROWS=self.lanes, num_warps=1,
        )  # fmt: skip
        return None, *flags, None

    def _bound(
        self,
        problem: Problem,
        gate: Tensor | None,
        kept: Tensor | None,
        grad_y: Tensor,
        gradients: Gradients,
    ) -> tuple[Gradients, Bounds]:
        """A deterministic backward's first pass. It finds grad_x, and returns what is left with bounds on its sums."""
        if not self.job.is_deterministic:
            return gradients, NO_BOUNDS
        most_y = _largest(grad_y)
        if not gradients.through_splits:
            return gradients, Bounds(y=most_y)
        peaks: list[Tensor] = []
        self._differentiate(
            problem, gate, kept, grad_y, Gradients(gradients.x, None, None, None), peaks=peaks
        )
        return gradients._replace(x=None), Bounds(
            reduce(torch.add, peaks).amax(), _largest(problem.x), most_y
        )

    def _differentiate(
        self, problem: Problem, gate: Tensor | None, kept: Tensor | None, grad_y: Tensor, gradients: Gradients,
        peaks: list[Tensor] | None = None, bounds: Bounds = NO_BOUNDS,
    ) -> None:  # fmt: skip
        """`peaks` gets, for each chunk of rows, the most that a bias of each group can get from it."""
        step, (_, features, _, trees, _) = self.sizes[1], problem.shape
        tape, groups, adds = self._tape(grad_y, None), cdiv(trees, step), not self.writes.x
        masses = tape.new_empty(len(tape) // 2, dtype=self.sum_dtype)
        through_splits = gradients.through_splits or peaks is not None
        for rows in chunks.split(self.job.shape.rows, self.chunk_rows):
            x, grad_x = (
                cut(problem.x, rows),
                None if gradients.x is None else cut(gradients.x, rows),
            )
            parts = None if grad_x is None else grad_x if adds else self._parts(x, groups, features)
            own_peaks = None if peaks is None else self._parts(x, groups, 1)
            launch(
                sparse_backward_kernel, cdiv(len(x), self.lanes) * groups,
                gate, problem.gamma, x, *problem.inputs[1:], tape if kept is None else kept, tape, masses, parts,
                cut(grad_y, rows), own_peaks, *bounds, x if adds and grad_x is not None else grad_x, *gradients[1:],
                is_kept=int(kept is not None), adds=int(adds), y_trees=self.job.shape.trees, all_rows=len(problem.x),
                GRADIENT=formula.text(problem.routing, "gradient") if through_splits else None,
                **self._arguments(x, problem) | ({} if bounds.y is None else with_registers(255)),
            )  # fmt: skip
            if grad_x is not None and parts is not None and groups > 1 and not adds:
                add_parts(gate, parts, Target(grad_x, features, False, features))
            if peaks is not None and own_peaks is not None:
                peaks.append(own_peaks.sum((1, 2)))
            del parts

    def _arguments(self, x: Tensor, problem: Problem) -> dict[str, Any]:
        (_, step, room), (_, features, outputs, trees, depth) = self.sizes, problem.shape
        return {
            "rows": len(x), "trees": trees, "step": step, "room": room, "FEATURES": features, "OUTPUTS": outputs,
            "DEPTH": depth, "TEAM": self.team, "BRANCHES": formula.text(problem.routing, "branches"),
            "SUM_TREES": problem.sum_trees, "num_warps": 1, "num_stages": 1,
            **with_registers(self.registers),
        }  # fmt: skip

    def _tape(self, like: Tensor, arena: Tensor | None) -> Tensor:
        if arena is not None:
            return arena.view(self.word)
        return like.new_empty(
            2 * self._records(min(self.job.shape.rows, self.chunk_rows)), dtype=self.word
        )

    def _parts(self, x: Tensor, groups: int, width: int) -> Tensor:
        return x.new_empty(groups, round_up(len(x), self.lanes), width, dtype=self.sum_dtype)
