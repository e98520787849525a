"""The dense algorithm's launches, in order. Those in brackets are for some plans only.

    forward                                    backward
    -------                                    --------
    pack_inputs                                [forward again, but for y, if there is no tape]
    [matmul: logits]                           pack_grad_y
    forward kernel, each upper tier            [matmuls: grad_leaf, and the leaves' values]
    [list_rows, or list_visits]                backward kernel, each tier from the last up
    forward kernel, the last tier              [matmuls: grad_x and grad_split]
    sum of the parts, or matmul: y

`DenseLauncher` cuts a job into chunks, and a `Chunk` launches the kernels for one of them.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor

from ...problem import Gradients, NeedsGrad, Problem
from ..common import chunks, formula
from ..common.copies import copy_all
from ..common.sums import Target, add_parts
from ..runtime.jit import cdiv, gamma_arguments, round_up
from ..runtime.replay import launch
from .backward import dense_backward_kernel
from .buffers import BufferSpecs, carve, total_bytes
from .deterministic import RoundSize
from .forward import dense_forward_kernel
from .matmul import multiply_into
from .options import backward_choices, forward_choices, tiles_per_program
from .packing import PROGRAM_ROWS, pack_grad_y, pack_inputs
from .plan import SIZE, Plan, Tier
from .tiers.row_lists import SEGMENT_TILES, list_rows
from .tiers.visits import add_visits, list_visits

# The rows that each warp of `list_rows` or `list_visits` scans at a time.
SCAN_ROWS_PER_WARP = 512
# What a compact plan's last tier has in place of its slices of these buffers.
BY_VISIT = {"child_root": "visit_root", "child_value": "visit_value"}


class DenseLauncher(Plan):
    """A plan that can run its job's forward and backward passes."""

    @property
    def is_replayable(self) -> bool:
        """Whether its passes only launch, and all that they allocate fits in memory at once."""
        return self.tape_bytes > 0 and not self.job.is_deterministic

    def forward(
        self,
        problem: Problem,
        gate: Tensor | None,
        tape: Tensor | None,
        y: Tensor,
        gamma_copy: Tensor,
        sparse_gate: Tensor | None = None,
    ) -> None:
        """Launch the forward pass.

        Args:
            problem: The call's inputs.
            gate: The probe's gate, or None to run in any case.
            tape: At least `tape_bytes` of uint8 to fill for backward, or None to keep nothing.
            y: The output. It must be zeroed, unless `writes_y`.
            gamma_copy: A 0-d tensor, which gets the value of gamma.
            sparse_gate: The sparse algorithm's gate, which a compact plan opens if it overflows.
                That algorithm must be launched afterwards.
        """
        if not self.tape_bytes:
            tape = None
        outputs = self.job.shape.outputs
        for rows, trees in self._chunks():
            chunk = Chunk(self, chunks.of_problem(problem, rows, trees), gate, tape)
            chunk.route(sparse_gate, gamma_copy)
            chunk_y = chunks.of_outputs(y, rows, trees).flatten(1)
            chunk.sum_leaves(Target(chunk_y, self.group * outputs, not self.writes_y, outputs))
            # Free its buffers before the next chunk allocates its own.
            del chunk

    def backward(
        self,
        problem: Problem,
        gate: Tensor | None,
        tape: Tensor | None,
        grad_y: Tensor,
        gradients: Gradients,
        sparse_gate: Tensor | None = None,
    ) -> None:
        """Launch the backward pass.

        Args:
            problem: The call's inputs, with gamma as a tensor.
            gate: The probe's gate, or None to run in any case.
            tape: What forward filled, or None to route again. It is left as it is.
            grad_y: The gradient of the output.
            gradients: The results, or None for those that are not needed. Each must be zeroed,
                unless `writes` says that it is written once.
            sparse_gate: As in `forward`.
        """
        if not self.tape_bytes:
            tape = None
        for rows, trees in self._chunks():
            chunk = Chunk(self, chunks.of_problem(problem, rows, trees), gate, tape)
            if tape is None:
                chunk.route(sparse_gate)
            chunk_grad_y = chunks.of_outputs(grad_y, rows, trees)
            chunk.differentiate(chunk_grad_y, chunks.of_gradients(gradients, rows, trees))
            # Free its buffers before the next chunk allocates its own.
            del chunk

    def _chunks(self) -> Iterator[tuple[slice, slice]]:
        """The rows and the trees of each chunk."""
        shape = self.job.shape
        rows, trees = self.chunk
        return product(chunks.split(shape.rows, rows), chunks.split(shape.trees, trees))


class Chunk:
    """Some rows and trees of a job, with their buffers.

    Args:
        plan: The job's plan.
        problem: The inputs for these rows and trees.
        gate: The probe's gate, or None.
        tape: The memory for `Plan.forward_buffers`, or None to allocate it.
    """

    def __init__(
        self, plan: Plan, problem: Problem, gate: Tensor | None, tape: Tensor | None
    ) -> None:
        self.plan = plan
        self.problem = problem
        self.gate = gate
        self.rows, self.features, self.outputs, self.trees, self.depth = problem.shape
        self.padded_rows = round_up(self.rows, SIZE)
        self.tiles = self.padded_rows // SIZE
        self.tiers = plan.tiers(self.trees)
        self.last_tier = self.tiers[-1]
        self.groups = plan.groups(self.trees)
        # The tier that numbers the visits, if there are any.
        self.visit_tier = self.tiers[-2] if plan.job.is_compact else None
        specs = plan.forward_buffers(self.rows, self.trees, plan.max_visits)
        self.buffers = self._allocate(specs, tape)

    # Forward.

    def route(self, sparse_gate: Tensor | None, gamma_copy: Tensor | None = None) -> None:
        """Fill the buffers that backward needs too: all of forward but the weighing of the leaves.

        Args:
            sparse_gate: The gate to open if compact lists overflow.
            gamma_copy: A 0-d tensor, which gets the value of gamma. Without it, the problem's own
                gamma must be a tensor.
        """
        plan = self.plan
        buffers = self.buffers
        self._pack_inputs(gamma_copy)
        if gamma_copy is not None:
            self.problem = self.problem._replace(gamma=gamma_copy)

        if not plan.fuses_splits:
            x = _as_operand(buffers["x"])
            split = _as_operand(buffers["split"])
            columns = self.last_tier.stop * SIZE
            logits = Target(buffers["logit"], columns, False, SIZE, has_blocks=True)
            self._multiply(x, split.mT, logits, plan.order, plan.is_full_precision)

        # With fused leaves, the last tier computes y, so it is left to `sum_leaves`.
        tiers = self.tiers[:-1] if plan.fuses_leaves else self.tiers
        for tier in tiers:
            self._launch_forward(tier, slice(0, tier.blocks), y_parts=None)
        if plan.job.is_compact:
            self._list_visits(sparse_gate)
        elif plan.has_lists:
            self._list_rows(SEGMENT_TILES.value, warps=8)

    def sum_leaves(self, y: Target) -> None:
        """Finish forward after `route`: weigh the leaves by their probabilities, into `y`."""
        plan = self.plan
        if not plan.fuses_leaves:
            leaf = _as_operand(self.buffers["leaf"], self.groups)
            self._multiply(self._probability_operand(), leaf, y, plan.sum_order)
            return

        tier = self.last_tier
        if plan.job.is_compact:
            parts = self.buffers["root"].new_empty(plan.max_visits, plan.y_pitch)
            self._launch_forward(tier, slice(0, tier.blocks), parts)
            add_visits(self.gate, parts, *self._visit_words(), self.groups, y)
            return

        # Each launch takes as many blocks as there is room for parts.
        launch_blocks = min(tier.blocks, plan.max_y_parts)
        group_blocks = tier.blocks // self.groups
        room = self.buffers["root"].new_empty(launch_blocks, self.padded_rows, plan.y_pitch)
        for blocks in chunks.spans(tier.blocks, launch_blocks):
            parts = room[: blocks.stop - blocks.start]
            self._launch_forward(tier, blocks, parts)
            add_parts(self.gate, parts, y, blocks.start, group_blocks, self._marks(tier))

    # Backward.

    def differentiate(self, grad_y: Tensor, gradients: Gradients) -> None:
        """Compute this chunk's gradients, those that are not None, from forward's buffers."""
        plan = self.plan
        specs = plan.backward_buffers(self.rows, self.trees, plan.max_visits)
        self.buffers |= self._allocate(specs, None)
        self._pack_grad_y(grad_y)
        if plan.backward_fuses_leaves:
            self._ascend_tiers(gradients)
        else:
            self._multiply_unfused_leaves(gradients)
            if gradients.through_splits:
                self._ascend_tiers(gradients._replace(leaf_weight=None))
        if not plan.fuses_splits:
            self._multiply_unfused_splits(gradients)

    def _multiply_unfused_leaves(self, gradients: Gradients) -> None:
        """grad_leaf = probability.T @ grad_y, and values = grad_y @ leaf.T, if not streamed."""
        plan = self.plan
        buffers = self.buffers
        grad_y = buffers["grad_y"].transpose(1, 2)
        if gradients.leaf_weight is not None:
            target = _as_target(gradients.leaf_weight, plan.writes.leaf_weight, buffers["leaf_map"])
            self._multiply(self._probability_operand().mT, grad_y, target, plan.sum_order)
        if gradients.through_splits and not plan.streams_leaves:
            leaf = _as_operand(buffers["leaf"], self.groups)
            group_leaves = len(buffers["leaf"]) // self.groups
            values = Target(buffers["leaf_value"], group_leaves, False, SIZE, has_blocks=True)
            self._multiply(grad_y, leaf.mT, values, plan.order)

    def _multiply_unfused_splits(self, gradients: Gradients) -> None:
        """grad_x = grad_logits @ split, and grad_split = grad_logits.T @ x."""
        plan = self.plan
        buffers = self.buffers
        grad_logits = _as_operand(buffers["grad_logit"])
        if gradients.x is not None:
            target = _as_target(gradients.x, plan.writes.x)
            self._multiply(grad_logits, _as_operand(buffers["split"]), target, plan.sum_order)
        if gradients.split_weight is not None:
            is_written = plan.writes.split_weight
            target = _as_target(gradients.split_weight, is_written, buffers["split_map"])
            self._multiply(grad_logits.mT, _as_operand(buffers["x"]), target, plan.sum_order)

    def _ascend_tiers(self, gradients: Gradients) -> None:
        """Run the backward kernel on each tier, from the last one up."""
        plan = self.plan
        is_deterministic = plan.job.is_deterministic
        # What the kernel itself adds to.
        sums = gradients
        if not plan.fuses_splits:
            sums = sums._replace(x=None, split_weight=None)

        # The kernel adds vectors of four, so rows of another width need a padded copy of grad_x.
        grad_x = sums.x
        padded_grad_x = None
        if grad_x is not None and plan.x_pitch != self.features and not is_deterministic:
            padded_grad_x = grad_x.new_empty(1, self.rows, plan.x_pitch)
            copy_all(self.gate, [padded_grad_x, None, None, None])
            sums = sums._replace(x=padded_grad_x)

        tiers = self.tiers if gradients.through_splits else [self.last_tier]
        for tier in reversed(tiers):
            if is_deterministic:
                self._ascend_in_rounds(tier, sums, gradients)
            else:
                blocks = slice(0, tier.blocks)
                tiles = slice(0, self.tiles)
                program_tiles = tiles_per_program(plan, self.rows, tier, tier is self.last_tier)
                self._launch_backward(tier, blocks, tiles, program_tiles, sums, gradients)
            # Only the last tier has the trees' leaves.
            sums = sums._replace(leaf_weight=None)

        if grad_x is not None and padded_grad_x is not None:
            add_parts(self.gate, padded_grad_x, _as_target(grad_x))

    # Backward in deterministic mode. See deterministic.py.

    def _ascend_in_rounds(self, tier: Tier, sums: Gradients, gradients: Gradients) -> None:
        """Add one tier's gradients to `sums`, in a fixed order."""
        needs_grad = NeedsGrad._make(each is not None for each in sums)
        size = self.plan.round_size(self.rows, tier, needs_grad)

        # A round must cover whole segments of the row lists.
        segment_tiles = SEGMENT_TILES.value
        if self._marks(tier) is not None and size.tiles < min(segment_tiles, self.tiles):
            segment_tiles = size.tiles
            self._list_rows_again(segment_tiles)

        for blocks in chunks.spans(tier.blocks, size.blocks):
            copies = self._zeroed_copies(sums, blocks, size)
            for tiles in chunks.spans(self.tiles, size.tiles):
                self._run_round(
                    tier,
                    blocks,
                    tiles,
                    size.program_tiles,
                    segment_tiles,
                    sums.x,
                    copies,
                    gradients,
                )
            self._add_copies(copies, sums, tier, blocks)
            # Free them before the next are allocated.
            del copies

    def _list_rows_again(self, segment_tiles: int) -> None:
        """Replace the row lists by ones with shorter segments."""
        buffers = self.buffers
        # Another backward pass may need the lists on the tape.
        if self.plan.tape_bytes:
            buffers["list"] = torch.empty_like(buffers["list"])
        segments = cdiv(self.tiles, segment_tiles)
        buffers["count"] = buffers["count"].new_empty(self.last_tier.blocks, segments)
        self._list_rows(segment_tiles, warps=2)

    def _zeroed_copies(self, sums: Gradients, blocks: slice, size: RoundSize) -> Gradients:
        """Each program's own weight gradients, as [programs of a block, columns, width]."""
        block_programs = size.tiles // size.program_tiles
        columns = (blocks.stop - blocks.start) * SIZE
        widths = (self.features, self.outputs, 1)
        copies = [
            None if gradient is None else gradient.new_empty(block_programs, columns, width)
            for gradient, width in zip(sums[1:], widths, strict=True)
        ]
        zeroed = Gradients(None, *copies)
        copy_all(self.gate, zeroed)
        return zeroed

    def _run_round(
        self,
        tier: Tier,
        blocks: slice,
        tiles: slice,
        program_tiles: int,
        segment_tiles: int,
        grad_x: Tensor | None,
        copies: Gradients,
        gradients: Gradients,
    ) -> None:
        """Launch one round, and add its blocks' parts to `grad_x`."""
        if grad_x is None:
            self._launch_backward(
                tier, blocks, tiles, program_tiles, copies, gradients, segment_tiles
            )
            return

        plan = self.plan
        rows = slice(tiles.start * SIZE, tiles.stop * SIZE)
        part_rows = round_up(rows.stop - rows.start, SIZE * program_tiles)
        shape = (blocks.stop - blocks.start, part_rows, plan.x_pitch)
        parts = grad_x.new_empty(shape, dtype=plan.part_dtype)
        sums = copies._replace(x=parts)
        self._launch_backward(tier, blocks, tiles, program_tiles, sums, gradients, segment_tiles)

        target = _as_target(grad_x[rows])
        marks = self._marks(tier)
        if marks is None:
            add_parts(self.gate, parts, target)
        else:
            # Such a round has few rows and many blocks, so each program of the sum takes few rows.
            add_parts(self.gate, parts, target, blocks.start, marks=marks[:, :, rows], least_rows=2)

    def _add_copies(self, copies: Gradients, sums: Gradients, tier: Tier, blocks: slice) -> None:
        """Add the programs' copies of some blocks' weight gradients to `sums`."""
        columns = slice(blocks.start * SIZE, blocks.stop * SIZE)
        split_map = self._tier_columns("split_map", tier)
        row_maps = (split_map, self.buffers["leaf_map"], split_map)
        for copy, gradient, row_map in zip(copies[1:], sums[1:], row_maps, strict=True):
            if copy is not None and gradient is not None and row_map is not None:
                matrix = gradient.view(-1, copy.shape[2])
                add_parts(self.gate, copy, _as_target(matrix, row_map=row_map[columns]))

    # One launch of each kernel.

    def _pack_inputs(self, gamma_copy: Tensor | None) -> None:
        plan = self.plan
        buffers = self.buffers
        packed_rows = self.padded_rows + self.last_tier.stop * SIZE
        launch(
            pack_inputs,
            packed_rows // PROGRAM_ROWS.value,
            self.gate,
            *self.problem.inputs,
            packed_x_ptr=buffers["x"],
            root_ptr=buffers["root"],
            packed_split_ptr=buffers["split"],
            packed_bias_ptr=buffers["bias"],
            split_map_ptr=buffers["split_map"],
            packed_leaf_ptr=buffers["leaf"],
            leaf_map_ptr=buffers["leaf_map"],
            counter_ptr=buffers.get("counter"),
            rows=self.rows,
            trees=self.trees,
            depth=self.depth,
            top_trees=plan.top_trees,
            **gamma_arguments(self.problem.gamma, gamma_copy),
            FEATURES=self.features,
            OUTPUTS=self.outputs,
            GROUP=plan.group,
            X_PACKING=plan.x_packing,
            SPLIT_PACKING=plan.split_packing,
            LEAF_PACKING=plan.leaf_packing,
        )

    def _pack_grad_y(self, grad_y: Tensor) -> None:
        job = self.plan.job
        launch(
            pack_grad_y,
            self.groups * self.padded_rows // PROGRAM_ROWS.value,
            gate_ptr=self.gate,
            grad_y_ptr=grad_y,
            packed_ptr=self.buffers["grad_y"],
            rows=self.rows,
            trees=1 if job.sum_trees else self.trees,
            tree_pitch=1 if job.sum_trees else job.shape.trees,
            OUTPUTS=self.outputs,
            GROUP=self.plan.group,
            GRAD_Y_PACKING=self.plan.grad_y_packing,
        )

    def _list_rows(self, segment_tiles: int, warps: int) -> None:
        counts = self.buffers["count"]
        launch(
            list_rows,
            counts.numel(),
            gate_ptr=self.gate,
            mark_ptr=self._marks(self.last_tier),
            list_ptr=self.buffers["list"],
            count_ptr=counts,
            rows=self.rows,
            block_stride=self.padded_rows,
            segment_tiles=segment_tiles,
            SCAN_ROWS=SCAN_ROWS_PER_WARP * warps,
            num_warps=warps,
        )

    def _list_visits(self, sparse_gate: Tensor | None) -> None:
        buffers = self.buffers
        marks, first_visits = self._visit_words()
        launch(
            list_visits,
            buffers["count"].numel(),
            gate_ptr=self.gate,
            other_gate_ptr=sparse_gate,
            mark_ptr=marks,
            first_visit_ptr=first_visits,
            counter_ptr=buffers["counter"],
            list_ptr=buffers["list"],
            visit_ptr=buffers["visit"],
            count_ptr=buffers["count"],
            start_ptr=buffers["start"],
            rows=self.rows,
            block_stride=self.padded_rows,
            max_visits=self.plan.max_visits,
            SCAN_ROWS=SCAN_ROWS_PER_WARP * 2,
            num_warps=2,
        )

    def _launch_forward(self, tier: Tier, blocks: slice, y_parts: Tensor | None) -> None:
        plan = self.plan
        is_last = tier is self.last_tier
        program_tiles = tiles_per_program(plan, self.rows, tier, is_last)
        blocks_below = 0 if is_last else self.tiers[self.tiers.index(tier) + 1].blocks
        launch(
            dense_forward_kernel,
            (blocks.stop - blocks.start) * cdiv(self.tiles, program_tiles),
            **self._common_arguments(tier, blocks, program_tiles, is_last and plan.fuses_leaves),
            probability_ptr=self.buffers.get("probability") if is_last else None,
            child_root_ptr=self._shared_with_children("child_root", tier),
            counter_ptr=self.buffers["counter"] if tier is self.visit_tier else None,
            y_ptr=y_parts,
            blocks_below=blocks_below,
            max_visits=plan.max_visits,
            choices=forward_choices(plan, is_last),
        )

    def _launch_backward(
        self,
        tier: Tier,
        blocks: slice,
        tiles: slice,
        program_tiles: int,
        sums: Gradients,
        gradients: Gradients,
        segment_tiles: int = 0,
    ) -> None:
        """The kernel adds to `sums`. `gradients` tells what later launches will need of it."""
        plan = self.plan
        buffers = self.buffers
        is_last = tier is self.last_tier
        streams_leaves = is_last and plan.streams_leaves
        reads_leaves = streams_leaves or (is_last and plan.backward_fuses_leaves)
        root_values = None
        if gradients.through_splits:
            root_values = self._shared_with_parents("child_value", tier)
        grad_logits = None
        if gradients.x is not None or gradients.split_weight is not None:
            grad_logits = self._tier_columns("grad_logit", tier, axis=-1)
        launch(
            dense_backward_kernel,
            (blocks.stop - blocks.start) * cdiv(tiles.stop - tiles.start, program_tiles),
            **self._common_arguments(tier, blocks, program_tiles, reads_leaves),
            leaf_value_ptr=buffers.get("leaf_value") if is_last else None,
            child_value_ptr=self._shared_with_children("child_value", tier),
            grad_y_ptr=buffers["grad_y"] if reads_leaves else None,
            root_value_ptr=root_values,
            split_map_ptr=self._tier_columns("split_map", tier),
            leaf_map_ptr=buffers["leaf_map"],
            grad_logit_ptr=grad_logits,
            grad_x_ptr=sums.x,
            grad_split_ptr=sums.split_weight,
            grad_leaf_ptr=sums.leaf_weight,
            grad_bias_ptr=sums.split_bias,
            group_blocks=self.last_tier.blocks // self.groups,
            first_tile=tiles.start,
            segment_tiles=segment_tiles,
            FEATURES=self.features,
            STREAMS_LEAVES=streams_leaves,
            GRAD_Y_PACKING=plan.grad_y_packing if reads_leaves else None,
            MERGE_FORMULA=formula.text(self.problem.routing, "merge"),
            DETERMINISTIC=plan.job.is_deterministic,
            choices=backward_choices(plan, is_last),
        )

    def _common_arguments(
        self, tier: Tier, blocks: slice, program_tiles: int, reads_leaves: bool
    ) -> dict[str, Any]:
        """The arguments that the forward and the backward kernel both take."""
        plan = self.plan
        buffers = self.buffers
        is_top = tier.first == 0
        is_last = tier is self.last_tier
        # Above the last tier, a probability may be 0 only if the row does not reach that block, or
        # the row would be missing from the block's list.
        split_formula = "split" if is_last else "exact_split"
        return {
            "gate_ptr": self.gate,
            "gamma_ptr": self.problem.gamma,
            "x_ptr": buffers["x"] if plan.fuses_splits else None,
            "split_ptr": self._tier_columns("split", tier),
            "logit_ptr": self._tier_columns("logit", tier, axis=-1),
            "bias_ptr": self._tier_columns("bias", tier),
            "root_ptr": buffers["root"]
            if is_top
            else self._shared_with_parents("child_root", tier),
            "list_ptr": buffers.get("list") if is_last else None,
            "count_ptr": buffers.get("count") if is_last else None,
            "start_ptr": buffers.get("start") if is_last else None,
            "visit_ptr": buffers.get("visit") if is_last else None,
            "leaf_ptr": buffers["leaf"] if reads_leaves else None,
            "mark_ptr": self._shared_with_children("mark", tier),
            "first_visit_ptr": buffers["first_visit"] if tier is self.visit_tier else None,
            "rows": self.rows,
            "block_stride": self.padded_rows,
            "split_stride": len(buffers["split"]),
            "leaf_stride": len(buffers["leaf"]),
            "first_block": blocks.start,
            "blocks": blocks.stop - blocks.start,
            "program_tiles": program_tiles,
            # An unused constant is None, so that layers of other sizes can share the binary.
            "X_PACKING": plan.x_packing if plan.fuses_splits else None,
            "SPLIT_PACKING": plan.split_packing if plan.fuses_splits else None,
            "STREAMS": plan.streams,
            "OUTPUTS": self.outputs if reads_leaves else None,
            "GROUP": plan.group,
            "LEAF_PACKING": plan.leaf_packing if reads_leaves else None,
            "HEIGHT": tier.height,
            "IS_TOP": is_top,
            "SPLIT_FORMULA": formula.text(self.problem.routing, split_formula),
            "ORDER": plan.order,
            "SUM_ORDER": plan.sum_order,
            # The layout needs four warps, and some Triton releases miscompile wgmma on more.
            "num_warps": 4,
        }

    def _multiply(
        self, a: Tensor, b: Tensor, target: Target, order: int, is_compensated: bool = False
    ) -> None:
        multiply_into(self.gate, a, b, target, order, self.plan.job.gpu, is_compensated)

    # Buffers, and views of them.

    def _allocate(self, specs: BufferSpecs, memory: Tensor | None) -> dict[str, Tensor]:
        """These buffers, in `memory` if that is given."""
        if memory is None:
            memory = self.problem.x.new_empty(total_bytes(specs), dtype=torch.uint8)
        return carve(memory, specs)

    def _shared_with_children(self, name: str, tier: Tier) -> Tensor | None:
        """A tier's own slice of a buffer [upper blocks, ...]. The last tier has none."""
        if tier is self.last_tier:
            return None
        if tier is self.visit_tier and name in BY_VISIT:
            return self.buffers[BY_VISIT[name]]
        return self.buffers[name][tier.first : tier.stop]

    def _shared_with_parents(self, name: str, tier: Tier) -> Tensor | None:
        """The slice of such a buffer that belongs to the tier above. The top tier has none."""
        if tier.first == 0:
            return None
        return self._shared_with_children(name, self.tiers[self.tiers.index(tier) - 1])

    def _tier_columns(self, name: str, tier: Tier, axis: int = 0) -> Tensor | None:
        """A buffer that has the columns of all tiers along `axis`, from this tier's first on.

        It is None if the plan has no such buffer.
        """
        buffer = self.buffers.get(name)
        # The top tier's columns come first, so it needs no view.
        if buffer is None or tier.first == 0:
            return buffer
        return buffer.narrow(axis, tier.first * SIZE, tier.blocks * SIZE)

    def _marks(self, tier: Tier) -> Tensor | None:
        """The marks of the rows that reach a tier's blocks, or None if they take every row."""
        if self.plan.has_lists and tier is self.last_tier:
            return self._shared_with_parents("mark", tier)
        return None

    def _visit_words(self) -> tuple[Tensor, Tensor]:
        """The marks of a compact plan's last tier, and the first visit of each of their words."""
        parents = self.tiers[-2]
        return self.buffers["mark"][parents.first :], self.buffers["first_visit"]

    def _probability_operand(self) -> Tensor:
        """The leaves' probabilities, as [groups, pieces, rows, a group's leaves]."""
        return self.buffers["probability"].unflatten(2, (self.groups, -1)).permute(2, 1, 0, 3)


def _as_operand(packed: Tensor, groups: int = 1) -> Tensor:
    """View [groups · rows, pieces, columns] as [groups, pieces, rows, columns], for a matmul."""
    return packed.unflatten(0, (groups, -1)).transpose(1, 2)


def _as_target(gradient: Tensor, is_written: bool = False, row_map: Tensor | None = None) -> Target:
    """A gradient as a matrix to add to or, if `is_written`, to overwrite."""
    width = gradient.shape[-1]
    return Target(gradient.view(-1, width), width, not is_written, width, row_map)
