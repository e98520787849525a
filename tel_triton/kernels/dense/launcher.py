"""The dense algorithm's launches: pack, go down the tiers to y, and come back up them for the gradients."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor

from ...problem import Gradients, NeedsGrad, Problem
from ..common import chunks, formula
from ..common.sums import Target, add_parts, copy_all
from ..runtime.jit import cdiv, gamma_arguments, round_up
from ..runtime.replay import launch
from . import packing
from .kernels import dense_backward_kernel, dense_forward_kernel
from .matmul import multiply_into
from .plan import SIZE, Buffers, Plan, Tier, carve, size_of
from .row_lists import SEGMENT_TILES, list_rows


class DenseLauncher(Plan):
    @property
    def is_replayable(self) -> bool:
        """Whether its passes only launch, and can have all that they allocate at once."""
        return self.tape_bytes > 0 and not self.job.is_deterministic

    def forward(
        self, problem: Problem, gate: Tensor | None, tape: Tensor | None, y: Tensor, copy: Tensor
    ) -> None:
        outputs = self.job.shape.outputs
        for rows, trees in self._chunks():
            chunk = Chunk(
                self,
                chunks.of_problem(problem, rows, trees),
                gate,
                tape if self.tape_bytes else None,
            )
            chunk.route(copy)
            own = chunks.of_outputs(y, rows, trees).flatten(1)
            chunk.sum_leaves(Target(own, self.group * outputs, not self.writes_y, outputs))
            del chunk  # before the next is allocated

    def backward(
        self,
        problem: Problem,
        gate: Tensor | None,
        tape: Tensor | None,
        grad_y: Tensor,
        gradients: Gradients,
    ) -> None:
        tape = tape if self.tape_bytes else None
        for rows, trees in self._chunks():
            chunk = Chunk(self, chunks.of_problem(problem, rows, trees), gate, tape)
            if tape is None:
                chunk.route()
            chunk.differentiate(
                chunks.of_outputs(grad_y, rows, trees), chunks.of_gradients(gradients, rows, trees)
            )
            del chunk

    def _chunks(self) -> Iterator[tuple[slice, slice]]:
        shape, (rows, trees) = self.job.shape, self.chunk
        return product(chunks.split(shape.rows, rows), chunks.split(shape.trees, trees))


def _by_term(packed: Tensor, groups: int = 1) -> Tensor:
    """[groups · rows, terms, columns] as `product` takes it."""
    return packed.unflatten(0, (groups, -1)).transpose(1, 2)


class Chunk:
    """Some rows and trees, with the buffers that `Plan` lists."""

    def __init__(
        self, plan: Plan, problem: Problem, gate: Tensor | None, tape: Tensor | None
    ) -> None:
        self.plan, self.problem, self.gate = plan, problem, gate
        self.rows, self.features, self.outputs, self.trees, self.depth = problem.shape
        self.tiers, self.groups, self.padded = (
            plan.tiers(self.trees),
            plan.groups(self.trees),
            round_up(self.rows, SIZE),
        )
        self.buffers = self._carve(plan.kept(self.rows, self.trees), tape)

    def route(self, copy: Tensor | None = None) -> None:
        """Fill the kept buffers, and the copy of gamma if it needs one."""
        plan, problem, buffers, last = self.plan, self.problem, self.buffers, self.tiers[-1]
        launch(
            packing.pack_inputs, (self.padded + last.stop * SIZE) // packing.ROWS.value, self.gate, *problem.inputs,
            *(buffers[name] for name in ("x", "root", "split", "bias", "split_map", "leaf", "leaf_map")),
            self.rows, self.trees, self.depth, plan.top_trees, **gamma_arguments(problem.gamma, copy),
            FEATURES=self.features, OUTPUTS=self.outputs, GROUP=plan.group, X=plan.x, SPLITS=plan.splits,
            LEAVES=plan.leaves,
        )  # fmt: skip
        if copy is not None:
            self.problem = problem._replace(gamma=copy)
        if not plan.holds_splits:
            logits = Target(buffers["logit"], last.stop * SIZE, False, SIZE, has_blocks=True)
            self._multiply(
                _by_term(buffers["x"]),
                _by_term(buffers["split"]).mT,
                logits,
                plan.order,
                plan.is_full_precision,
            )
        for tier in self.tiers[:-1] if plan.holds_leaves else self.tiers:
            self._forward(tier, slice(0, tier.blocks), None)
        if plan.has_lists:
            self._list(SEGMENT_TILES.value, 8)

    def sum_leaves(self, y: Target) -> None:
        plan, last = self.plan, self.tiers[-1]
        if not plan.holds_leaves:
            return self._multiply(
                self._probability(), _by_term(self.buffers["leaf"], self.groups), y, plan.sum_order
            )
        count = min(last.blocks, plan.part_blocks)
        room = self.buffers["root"].new_empty(count, self.padded, plan.y_pitch)
        for blocks in chunks.spans(last.blocks, count):
            parts = room[: blocks.stop - blocks.start]
            self._forward(last, blocks, parts)
            add_parts(
                self.gate, parts, y, blocks.start, last.blocks // self.groups, self._marks(last)
            )

    def differentiate(self, grad_y: Tensor, gradients: Gradients) -> None:
        plan, buffers = self.plan, self.buffers
        buffers |= self._carve(plan.scratch(self.rows, self.trees), None)
        trees, pitch = (1, 1) if plan.job.sum_trees else (self.trees, plan.job.shape.trees)
        launch(
            packing.pack_grad_y, self.groups * self.padded // packing.ROWS.value, self.gate, grad_y, buffers["grad_y"],
            self.rows, trees, pitch, OUTPUTS=self.outputs, GROUP=plan.group, GRAD_Y=plan.grad_y,
        )  # fmt: skip
        if plan.backward_holds_leaves:
            self._ascend(gradients)
        else:
            packed = buffers["grad_y"].transpose(1, 2)
            if gradients.leaf_weight is not None:
                target = self._target(
                    gradients.leaf_weight, plan.writes.leaf_weight, buffers["leaf_map"]
                )
                self._multiply(self._probability().mT, packed, target, plan.sum_order)
            if gradients.through_splits:
                values = Target(
                    buffers["leaf_value"],
                    len(buffers["leaf"]) // self.groups,
                    False,
                    SIZE,
                    has_blocks=True,
                )
                self._multiply(
                    packed, _by_term(buffers["leaf"], self.groups).mT, values, plan.order
                )
                self._ascend(gradients._replace(leaf_weight=None))
        if not plan.holds_splits:
            grad_logit = _by_term(buffers["grad_logit"])
            if gradients.x is not None:
                target = self._target(gradients.x, plan.writes.x)
                self._multiply(grad_logit, _by_term(buffers["split"]), target, plan.sum_order)
            if gradients.split_weight is not None:
                target = self._target(
                    gradients.split_weight, plan.writes.split_weight, buffers["split_map"]
                )
                self._multiply(grad_logit.mT, _by_term(buffers["x"]), target, plan.sum_order)

    def _ascend(self, gradients: Gradients) -> None:
        """The blocks' backward. What they cannot add to in place goes through partial sums."""
        plan = self.plan
        own = gradients if plan.holds_splits else gradients._replace(x=None, split_weight=None)
        x, padded_x = own.x, None
        if x is not None and plan.x_pitch != self.features and not plan.job.is_deterministic:
            own = own._replace(x=(padded_x := x.new_empty(1, self.rows, plan.x_pitch)))
            copy_all(self.gate, [padded_x, None, None, None])
        for tier in reversed(self.tiers if gradients.through_splits else self.tiers[-1:]):
            if plan.job.is_deterministic:
                self._backward_in_turns(tier, own, gradients)
            else:
                step = plan.step(self.rows, tier)
                self._backward(
                    tier, slice(0, tier.blocks), slice(0, self.padded // SIZE), step, own, gradients
                )
            own = own._replace(leaf_weight=None)
        if x is not None and padded_x is not None:
            add_parts(self.gate, padded_x, self._target(x, False))

    def _backward_in_turns(self, tier: Tier, own: Gradients, needs_grad: Gradients) -> None:
        plan, buffers, marks = self.plan, self.buffers, self._marks(tier)
        turn, segment = (
            plan.turn(self.rows, tier, NeedsGrad._make(each is not None for each in own)),
            SEGMENT_TILES.value,
        )
        if marks is not None and turn.tiles < min(segment, self.padded // SIZE):
            segment = turn.tiles
            if plan.tape_bytes:  # another backward may need forward's
                buffers["list"] = torch.empty_like(buffers["list"])
            buffers["count"] = buffers["count"].new_empty(
                tier.blocks, cdiv(self.padded, SIZE * segment)
            )
            self._list(segment, 2)
        maps = (
            self._of_columns("split_map", tier),
            buffers["leaf_map"],
            self._of_columns("split_map", tier),
        )
        for blocks in chunks.spans(tier.blocks, turn.blocks):
            count, columns = (
                blocks.stop - blocks.start,
                slice(blocks.start * SIZE, blocks.stop * SIZE),
            )
            copies = [
                None
                if each is None
                else each.new_empty(turn.tiles // turn.step, count * SIZE, width)
                for each, width in zip(own[1:], (self.features, self.outputs, 1), strict=True)
            ]
            copy_all(self.gate, [None, *copies])
            for tiles in chunks.spans(self.padded // SIZE, turn.tiles):
                rows, parts = slice(tiles.start * SIZE, tiles.stop * SIZE), None
                if own.x is not None:
                    size = round_up(rows.stop - rows.start, SIZE * turn.step)
                    parts = own.x.new_empty(count, size, plan.x_pitch, dtype=plan.part_dtype)
                self._backward(
                    tier, blocks, tiles, turn.step, Gradients(parts, *copies), needs_grad, segment
                )
                if own.x is not None and parts is not None:
                    target = self._target(own.x[rows], False)
                    if marks is None:
                        add_parts(self.gate, parts, target)
                    else:  # a turn has few rows, and many blocks
                        add_parts(
                            self.gate,
                            parts,
                            target,
                            blocks.start,
                            marks=marks[:, :, rows],
                            least_rows=2,
                        )
                del parts
            for gradient, copy, row_map in zip(own[1:], copies, maps, strict=True):
                if gradient is not None and copy is not None and row_map is not None:
                    target = self._target(gradient.view(-1, copy.shape[2]), False, row_map[columns])
                    add_parts(self.gate, copy, target)
            del copies, copy

    def _list(self, segment: int, warps: int) -> None:
        lists, counts = self.buffers["list"], self.buffers["count"]
        launch(
            list_rows, counts.numel(), self.gate, self._marks(self.tiers[-1]), lists, counts, self.rows, self.padded,
            segment, CHUNK=512 * warps, num_warps=warps,
        )  # fmt: skip

    def _forward(self, tier: Tier, blocks: slice, y: Tensor | None) -> None:
        plan, step = self.plan, self.plan.step(self.rows, tier)
        launch(
            dense_forward_kernel, (blocks.stop - blocks.start) * cdiv(self.padded, SIZE * step),
            **self._arguments(tier, blocks, step, plan.holds_leaves, "probability"),
            below_ptr=self._of_blocks("below", tier), y_ptr=y,
            blocks_below=0 if tier is self.tiers[-1] else self.tiers[self.tiers.index(tier) + 1].blocks,
            choices=plan.forward_choices(tier is self.tiers[-1]),
        )  # fmt: skip

    def _backward(
        self,
        tier: Tier,
        blocks: slice,
        tiles: slice,
        step: int,
        sums: Gradients,
        needs_grad: Gradients,
        segment: int = 0,
    ) -> None:
        plan, buffers, is_last = self.plan, self.buffers, tier is self.tiers[-1]
        has_leaves, has_product = (
            is_last and plan.backward_holds_leaves,
            needs_grad.x is not None or needs_grad.split_weight is not None,
        )
        launch(
            dense_backward_kernel, (blocks.stop - blocks.start) * cdiv(tiles.stop - tiles.start, step),
            **self._arguments(tier, blocks, step, plan.backward_holds_leaves, "leaf_value"),
            grad_y_ptr=buffers["grad_y"] if has_leaves else None,
            value_ptr=self._of_parents("value", tier) if needs_grad.through_splits else None,
            below_ptr=self._of_blocks("value", tier),
            split_map_ptr=self._of_columns("split_map", tier), leaf_map_ptr=buffers["leaf_map"],
            grad_logit_ptr=self._of_columns("grad_logit", tier, -1) if has_product else None,
            grad_x_ptr=sums.x, grad_split_ptr=sums.split_weight, grad_bias_ptr=sums.split_bias,
            grad_leaf_ptr=sums.leaf_weight,
            group_blocks=self.tiers[-1].blocks // self.groups, first_tile=tiles.start, segment=segment,
            FEATURES=self.features, GRAD_Y=plan.grad_y if has_leaves else None, IN_ORDER=plan.job.is_deterministic,
            MERGE=formula.text(self.problem.routing, "merge"),
            choices=plan.backward_choices(is_last),
        )  # fmt: skip

    def _arguments(
        self, tier: Tier, blocks: slice, step: int, holds_leaves: bool, leaf_side: str
    ) -> dict[str, Any]:
        """What the two kernels share."""
        plan, buffers, is_last = self.plan, self.buffers, tier is self.tiers[-1]
        of_leaves, has_leaves = buffers if is_last else {}, is_last and holds_leaves
        return {
            "gate_ptr": self.gate, "gamma_ptr": self.problem.gamma,
            "x_ptr": buffers["x"] if plan.holds_splits else None,
            "split_ptr": self._of_columns("split", tier), "logit_ptr": self._of_columns("logit", tier, -1),
            "bias_ptr": self._of_columns("bias", tier),
            "root_ptr": self._of_parents("below", tier) if tier.first else buffers["root"],
            "list_ptr": of_leaves.get("list"), "count_ptr": of_leaves.get("count"),
            "leaf_ptr": buffers["leaf"] if has_leaves else None, "leaf_side_ptr": of_leaves.get(leaf_side),
            "mark_ptr": self._of_blocks("mark", tier), "rows": self.rows, "block_stride": self.padded,
            "split_stride": len(buffers["split"]), "leaf_stride": len(buffers["leaf"]),
            "first_block": blocks.start, "blocks": blocks.stop - blocks.start, "step": step,
            # What a kernel does not use is None, so that layers of other sizes can share its binary.
            "X": plan.x if plan.holds_splits else None, "SPLITS": plan.splits if plan.holds_splits else None,
            "LEAVES": plan.leaves if has_leaves else None, "OUTPUTS": self.outputs if has_leaves else None,
            "GROUP": plan.group,
            "HEIGHT": tier.height, "IS_TOP": tier.first == 0, "ORDER": plan.order, "SUM_ORDER": plan.sum_order,
            # A list must have every row whose probability is not truly 0.
            "SPLIT": formula.text(self.problem.routing, "split" if is_last else "exact_split"),
            "STREAMS": plan.streams, "num_warps": 4,
        }  # fmt: skip

    def _multiply(
        self, a: Tensor, b: Tensor, target: Target, order: int, is_compensated: bool = False
    ) -> None:
        multiply_into(self.gate, a, b, target, order, self.plan.job.gpu, is_compensated)

    def _carve(self, buffers: Buffers, arena: Tensor | None) -> dict[str, Tensor]:
        return carve(
            self.problem.x.new_empty(size_of(buffers), dtype=torch.uint8)
            if arena is None
            else arena,
            buffers,
        )

    def _of_blocks(self, name: str, tier: Tier) -> Tensor | None:
        """Of a buffer that has something for each block of the upper tiers."""
        return None if tier is self.tiers[-1] else self.buffers[name][tier.first : tier.stop]

    def _of_parents(self, name: str, tier: Tier) -> Tensor | None:
        return self._of_blocks(name, self.tiers[self.tiers.index(tier) - 1]) if tier.first else None

    def _of_columns(self, name: str, tier: Tier, axis: int = 0) -> Tensor | None:
        buffer = self.buffers.get(name)
        return (
            buffer.narrow(axis, tier.first * SIZE, tier.blocks * SIZE)
            if tier.first and buffer is not None
            else buffer
        )

    def _marks(self, tier: Tier) -> Tensor | None:
        return (
            self._of_parents("mark", tier)
            if self.plan.has_lists and tier is self.tiers[-1]
            else None
        )

    def _probability(self) -> Tensor:
        return self.buffers["probability"].unflatten(2, (self.groups, -1)).permute(2, 1, 0, 3)

    @staticmethod
    def _target(gradient: Tensor, is_written: bool, row_map: Tensor | None = None) -> Target:
        width = gradient.shape[-1]
        return Target(gradient.view(-1, width), width, not is_written, width, row_map)
