"""The sparse algorithm's launches.

Forward is one kernel, and then a sum of the groups' parts. Backward is usually one kernel, which
adds to float32 gradients with atomics. In deterministic mode, or with very many rows, it sums the
weights' gradients in float64 instead, a few trees at a time, and rounds them afterwards.
"""

from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...problem import NO_GRADIENTS, WORKSPACE_BYTES, Gradients, Problem
from ..common import chunks, formula
from ..common.bitmasks import flag_words
from ..common.chunks import ALL, cut
from ..common.copies import FOUR_NONES, FourTensors, copy_all
from ..common.sums import Target, add_parts
from ..runtime.jit import cdiv, gamma_arguments, round_up, with_registers
from ..runtime.job import Job
from ..runtime.replay import launch
from .backward import sparse_backward_kernel
from .forward import sparse_forward_kernel
from .node_set import NodeSet
from .plan import RECORD_WORDS, Budget, SparsePlan
from .touched import flag_touched

# The budget of a sparse algorithm that runs alone. Backward has the tape, as much again for tracks
# of its own, and half as much for the masses. The rest is for the parts of y or of grad_x.
TAPE_BYTES = WORKSPACE_BYTES * 7 // 32
SUM_BYTES = WORKSPACE_BYTES * 14 // 32

# From this depth, rows leave enough of a tree untouched to pay for the two launches that flag it.
FLAG_DEPTH = 13


class Bounds(NamedTuple):
    """What bounds the float64 sums of a deterministic backward, so that they can be made exact.

    Attributes:
        max_grad_bias: 0-d, a bound on the sum of the magnitudes that any one bias is given.
        max_x: [features], the largest magnitude in each column of x.
        max_grad_y: [outputs], the largest magnitude in each column of grad_y.
    """

    max_grad_bias: Tensor | None = None
    max_x: Tensor | None = None
    max_grad_y: Tensor | None = None


NO_BOUNDS = Bounds()


class SparseLauncher(SparsePlan):
    """Runs the sparse algorithm's passes for one job. It holds no tensor.

    Args:
        job: What is to be computed, and on which GPU.
        budget: The memory that it may use. The default is the whole workspace.
    """

    def __init__(self, job: Job, budget: Budget | None = None) -> None:
        super().__init__(job, budget or Budget(TAPE_BYTES, SUM_BYTES))

    @property
    def is_replayable(self) -> bool:
        """Whether its passes only allocate and launch, and can have all their buffers at once."""
        return self.tape_bytes > 0 and not self.sums_in_float64

    def forward(
        self,
        problem: Problem,
        gate: Tensor | None,
        tape: Tensor | None,
        y: Tensor,
        gamma_copy: Tensor,
    ) -> None:
        """Compute y.

        Args:
            problem: The inputs.
            gate: The probe's votes for this algorithm, or None to run in any case.
            tape: At least `tape_bytes` bytes in which to leave the tracks for backward, or None.
            y: The output. It must be zero unless `writes_y`.
            gamma_copy: 0-d, where to copy gamma for backward.
        """
        outputs = self.job.shape.outputs
        words = self._saved_words(tape)
        if words is None:
            words = self._new_tracks(y)
        for rows in chunks.split(self.job.shape.rows, self.chunk_rows):
            x = cut(problem.x, rows)
            chunk_y = cut(y, rows)
            parts = self._new_parts(x, self.groups, outputs)
            launch(
                sparse_forward_kernel,
                cdiv(len(x), self.warp_rows) * self.groups,
                gate_ptr=gate,
                tracks_ptr=words,
                part_ptr=parts,
                y_ptr=chunk_y,
                **gamma_arguments(problem.gamma, gamma_copy),
                **self._shared_arguments(problem, x, self.registers),
            )
            if self.groups > 1 and self.job.sum_trees:
                add_parts(gate, parts, Target(chunk_y, outputs, adds=False, unit=outputs))
            # Free these before the next chunk's are allocated.
            del parts

    def backward(
        self,
        problem: Problem,
        gate: Tensor | None,
        tape: Tensor | None,
        grad_y: Tensor,
        gradients: Gradients,
        touched: FourTensors | None = None,
    ) -> None:
        """Compute the gradients.

        Args:
            problem: The inputs, with forward's copy of gamma.
            gate: The probe's votes for this algorithm, or None to run in any case.
            tape: What forward saved, or None to walk again.
            grad_y: The gradient of y.
            gradients: The outputs, None where not needed. Each must be zero unless `writes` it.
            touched: The result of `touched_flags` for the whole problem, if the caller has it.
        """
        saved = self._saved_words(tape)
        if not self.sums_in_float64:
            self._launch_backward(problem, gate, saved, grad_y, gradients)
            return

        if self.group_trees > self.float64_trees:
            # One group's sums would not fit. Smaller groups do, but cannot use forward's tape.
            budget = self.budget._replace(
                other_tape_bytes=self.saved_bytes, max_group_trees=self.float64_trees
            )
            SparseLauncher(self.job, budget).backward(problem, gate, None, grad_y, gradients)
            return

        bounds = NO_BOUNDS
        if self.job.is_deterministic:
            bounds = self._find_bounds_and_grad_x(problem, gate, saved, grad_y, gradients)
            gradients = gradients._replace(x=None)
        if all(gradient is None for gradient in gradients):
            return

        chunk_trees = self.float64_trees // self.group_trees * self.group_trees
        for trees in chunks.split(self.job.shape.trees, chunk_trees):
            chunk = chunks.of_problem(problem, ALL, trees)
            chunk_tracks = self._tracks_from(saved, trees.start or 0)
            # Flags count elements from the first tree, so those of all trees serve no later chunk.
            if touched is not None and trees is ALL:
                flags = touched
            else:
                flags = self.touched_flags(chunk, gate, chunk_tracks)
            self._backward_in_float64(
                chunk,
                gate,
                chunk_tracks,
                chunks.of_outputs(grad_y, ALL, trees),
                chunks.of_gradients(gradients, ALL, trees),
                bounds,
                flags,
            )
            # Free these before the next chunk's are allocated.
            del flags

    def touched_flags(
        self, problem: Problem, gate: Tensor | None, tape: Tensor | None
    ) -> FourTensors:
        """Flag the regions of the gradients that backward will add to. See `touched.py`.

        Args:
            problem: The inputs, for all of the trees or for some whole groups.
            gate: The probe's votes for this algorithm, or None.
            tape: What forward saved for those trees, or None.

        Returns:
            Flags for each input, or None where any of its gradient may be touched.
        """
        words = self._saved_words(tape)
        if words is None or self.job.shape.depth < FLAG_DEPTH:
            return FOUR_NONES
        rows, features, outputs, trees, depth = problem.shape
        split_flags = words.new_empty(flag_words(problem.split_weight.numel()), dtype=torch.int32)
        leaf_flags = words.new_empty(flag_words(problem.leaf_weight.numel()), dtype=torch.int32)
        flags = (None, split_flags, leaf_flags, None)
        copy_all(None, flags)
        launch(
            flag_touched,
            cdiv(rows, self.warp_rows) * cdiv(trees, self.group_trees),
            gate_ptr=gate,
            tape_ptr=words,
            split_flag_ptr=split_flags,
            leaf_flag_ptr=leaf_flags,
            rows=rows,
            group_trees=self.group_trees,
            capacity=self.capacity,
            depth=depth,
            FEATURES=features,
            OUTPUTS=outputs,
            ROWS=self.warp_rows,
            num_warps=1,
        )
        return flags

    def collect_nodes(
        self, problem: Problem, gate: Tensor | None, tape: Tensor | None, grad_y: Tensor
    ) -> NodeSet:
        """Return the set of the nodes that `backward` would add to. It is not yet ranked."""
        nodes = NodeSet.empty(problem.leaf_weight)
        saved = self._saved_words(tape)
        self._launch_backward(problem, gate, saved, grad_y, NO_GRADIENTS, nodes=nodes)
        return nodes

    def backward_by_rank(
        self, problem: Problem, tape: Tensor | None, grad_y: Tensor, sums: Gradients, nodes: NodeSet
    ) -> None:
        """As `backward`, but each weight's gradient has only a row for each member of `nodes`.

        Those rows must be zero, and in float64 if `sums_in_float64`.
        """
        saved = self._saved_words(tape)
        bounds = NO_BOUNDS
        if self.job.is_deterministic:
            bounds = self._find_bounds_and_grad_x(problem, None, saved, grad_y, sums)
            sums = sums._replace(x=None)
        self._launch_backward(problem, None, saved, grad_y, sums, bounds, nodes=nodes)

    def _find_bounds_and_grad_x(
        self,
        problem: Problem,
        gate: Tensor | None,
        saved: Tensor | None,
        grad_y: Tensor,
        gradients: Gradients,
    ) -> Bounds:
        """Run a deterministic backward's first launch, which bounds the sums of the second."""
        max_grad_y = _column_maxima(grad_y)
        if not gradients.through_splits:
            return Bounds(max_grad_y=max_grad_y)
        only_x = Gradients(gradients.x, None, None, None)
        peaks = self._launch_backward(problem, gate, saved, grad_y, only_x, finds_peaks=True)
        max_grad_bias = reduce(torch.add, peaks).amax()
        return Bounds(max_grad_bias, _column_maxima(problem.x), max_grad_y)

    def _backward_in_float64(
        self,
        problem: Problem,
        gate: Tensor | None,
        saved: Tensor | None,
        grad_y: Tensor,
        gradients: Gradients,
        bounds: Bounds,
        flags: FourTensors,
    ) -> None:
        """Sum some trees' gradients in float64, and round them into `gradients`."""
        targets = gradients._replace(x=None)
        sums = Gradients._make(
            None if target is None else torch.empty_like(target, dtype=torch.float64)
            for target in targets
        )
        copy_all(gate, sums, flags=flags)
        self._launch_backward(problem, gate, saved, grad_y, sums._replace(x=gradients.x), bounds)
        copy_all(gate, targets, sums, flags)

    def _launch_backward(
        self,
        problem: Problem,
        gate: Tensor | None,
        saved: Tensor | None,
        grad_y: Tensor,
        gradients: Gradients,
        bounds: Bounds = NO_BOUNDS,
        finds_peaks: bool = False,
        nodes: NodeSet | None = None,
    ) -> list[Tensor]:
        """Launch the backward kernel for each chunk of rows.

        Returns:
            If `finds_peaks`, a [groups] tensor for each chunk: the most that the chunk can give to
            any one bias of each group. Otherwise an empty list.
        """
        _, features, _, trees, _ = problem.shape
        groups = cdiv(trees, self.group_trees)
        tracks = self._new_tracks(grad_y)
        masses = tracks.new_empty(self.chunk_records, dtype=self.sum_dtype)
        registers = self.registers if bounds.max_grad_y is None else 255
        gradient_formula = None
        if gradients.through_splits or finds_peaks:
            gradient_formula = formula.text(problem.routing, "gradient")

        chunk_peaks = []
        for rows in chunks.split(self.job.shape.rows, self.chunk_rows):
            x = cut(problem.x, rows)
            if gradients.x is None:
                grad_x = None
                parts = None
            elif self.writes.x:
                grad_x = cut(gradients.x, rows)
                parts = self._new_parts(x, groups, features)
            else:
                # The kernel adds to `parts`, and never uses grad_x_ptr. x stands in for that, so
                # that the dtypes, and with them the compiled kernel, are those of the case above.
                grad_x = x
                parts = cut(gradients.x, rows)
            peaks = self._new_parts(x, groups, 1) if finds_peaks else None
            launch(
                sparse_backward_kernel,
                cdiv(len(x), self.warp_rows) * groups,
                gate_ptr=gate,
                gamma_ptr=problem.gamma,
                tape_ptr=tracks if saved is None else saved,
                tracks_ptr=tracks,
                mass_ptr=masses,
                part_ptr=parts,
                grad_y_ptr=cut(grad_y, rows),
                peak_ptr=peaks,
                max_grad_bias_ptr=bounds.max_grad_bias,
                max_x_ptr=bounds.max_x,
                max_grad_y_ptr=bounds.max_grad_y,
                grad_x_ptr=grad_x,
                grad_split_ptr=gradients.split_weight,
                grad_leaf_ptr=gradients.leaf_weight,
                grad_bias_ptr=gradients.split_bias,
                bits_ptr=None if nodes is None else nodes.bits,
                ends_ptr=None if nodes is None else nodes.ends,
                has_tape=int(saved is not None),
                adds_grad_x=int(not self.writes.x),
                grad_y_trees=self.job.shape.trees,
                total_rows=len(problem.x),
                GRADIENT=gradient_formula,
                **self._shared_arguments(problem, x, registers),
            )
            if grad_x is not None and parts is not None and self.writes.x and groups > 1:
                add_parts(gate, parts, Target(grad_x, features, adds=False, unit=features))
            if peaks is not None:
                chunk_peaks.append(peaks.sum((1, 2)))
            # Free these before the next chunk's are allocated.
            del parts
        return chunk_peaks

    def _shared_arguments(self, problem: Problem, x: Tensor, registers: int) -> dict[str, Any]:
        """Return the arguments and options of both kernels, for one chunk x of the rows."""
        _, features, outputs, trees, depth = problem.shape
        return {
            "x_ptr": x,
            "split_ptr": problem.split_weight,
            "leaf_ptr": problem.leaf_weight,
            "bias_ptr": problem.split_bias,
            "rows": len(x),
            "trees": trees,
            "group_trees": self.group_trees,
            "capacity": self.capacity,
            "FEATURES": features,
            "OUTPUTS": outputs,
            "DEPTH": depth,
            "LAYOUT": self.layout,
            "BRANCHES": formula.text(problem.routing, "branches"),
            "SUM_TREES": problem.sum_trees,
            "num_warps": 1,
            "num_stages": 1,
            **with_registers(registers),
        }

    def _saved_words(self, tape: Tensor | None) -> Tensor | None:
        """View the tape as words. Return None if there is none, or this plan saves none."""
        if tape is None or self.tape_bytes == 0:
            return None
        return tape.view(self.word_dtype)

    def _tracks_from(self, saved: Tensor | None, first_tree: int) -> Tensor | None:
        """Return the tape's tracks, from the group that starts at this tree."""
        if saved is None:
            return None
        group_words = round_up(self.job.shape.rows, self.warp_rows) * self.capacity * RECORD_WORDS
        return saved[first_tree // self.group_trees * group_words :]

    def _new_tracks(self, like: Tensor) -> Tensor:
        return like.new_empty(RECORD_WORDS * self.chunk_records, dtype=self.word_dtype)

    def _new_parts(self, x: Tensor, groups: int, width: int) -> Tensor:
        return x.new_empty(groups, round_up(len(x), self.warp_rows), width, dtype=self.sum_dtype)


def _column_maxima(matrix: Tensor) -> Tensor:
    """Return the largest magnitude at each index of the last axis."""
    return torch.linalg.vector_norm(matrix.flatten(0, -2), torch.inf, 0)
