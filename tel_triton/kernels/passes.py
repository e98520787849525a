"""A forward or backward pass by one algorithm, or by whichever of two the probe lets through."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..problem import WORKSPACE_BYTES, Gradients, NeedsGrad, Problem, sum_dtype
from . import probe
from .common.sums import Four, copy_all
from .dense.launcher import DenseLauncher
from .dense.plan import PRODUCT_BYTES
from .sparse.launcher import SparseLauncher

Gates = Sequence[Tensor | None]


class Algorithms(NamedTuple):
    walk: SparseLauncher | None
    blocks: DenseLauncher | None

    @property
    def is_replayable(self) -> bool:
        """A replay has the scratch of both at once. Lists need no `product`, so the walk's sums may have its room."""
        walk, blocks = self
        if walk and blocks and walk.tape_bytes + blocks.tape_bytes > WORKSPACE_BYTES // 8:
            has_room = (
                walk.part_bytes <= PRODUCT_BYTES and walk.tape_bytes * 3 // 2 <= blocks.spare_bytes
            )
            if not (blocks.has_lists and has_room):
                return False
        return all(each.is_replayable for each in self if each)


def run(
    algorithms: Algorithms, problem: Problem, tape: Tensor | None, grad_y: Tensor | None, needs_grad: NeedsGrad | None,
    gate: Tensor | None = None,
) -> Sequence[Tensor | None]:  # fmt: skip
    """The gate is for an algorithm that runs alone."""
    gates: Gates = gate, gate
    if algorithms.walk and algorithms.blocks:
        break_even = algorithms.blocks.break_even(len(problem.x))
        gates = probe.gates(problem, algorithms.walk, break_even, tape, needs_grad is not None)
    if grad_y is None or needs_grad is None:
        return _forward(algorithms, gates, problem, tape)
    return _backward(algorithms, gates, problem, tape, grad_y, needs_grad)


def _forward(
    algorithms: Algorithms, gates: Gates, problem: Problem, tape: Tensor | None
) -> tuple[Tensor, Tensor]:
    """y, and a copy of gamma."""
    is_written = all(each.writes_y for each in algorithms if each)
    y = problem.x.new_empty(
        problem.output_shape, dtype=problem.output_dtype if is_written else sum_dtype(problem.x)
    )
    if not is_written:
        copy_all(None, [y, None, None, None])
    gamma = problem.x.new_empty((), dtype=sum_dtype(problem.x))
    for algorithm, gate in zip(algorithms, gates, strict=True):
        if algorithm:
            algorithm.forward(problem, gate, tape, y, gamma)
    return y, gamma


def _backward(
    algorithms: Algorithms,
    gates: Gates,
    problem: Problem,
    tape: Tensor | None,
    grad_y: Tensor,
    needs_grad: NeedsGrad,
) -> Gradients:
    inputs = [
        tensor if want else None for tensor, want in zip(problem.inputs, needs_grad, strict=True)
    ]
    written = [
        all(flags) for flags in zip(*(each.writes for each in algorithms if each), strict=True)
    ]
    sums = Gradients._make(
        None
        if tensor is None
        else torch.empty_like(tensor, dtype=None if is_written else sum_dtype(tensor))
        for tensor, is_written in zip(inputs, written, strict=True)
    )
    rounded = [
        tensor if tensor is not None and each is not None and each.dtype != tensor.dtype else None
        for tensor, each in zip(inputs, sums, strict=True)
    ]
    flags: Four = (None,) * 4
    if algorithms.walk and any(each is not None for each in rounded[1:3]):
        found = algorithms.walk.flags(problem, gates[0], tape)
        flags = [
            None if tensor is None else each for tensor, each in zip(rounded, found, strict=True)
        ]
    copy_all(
        None,
        [None if is_written else each for each, is_written in zip(sums, written, strict=True)],
        flags=flags,
    )
    for algorithm, gate in zip(algorithms, gates, strict=True):
        if algorithm:
            algorithm.backward(problem, gate, tape, grad_y, sums)
    halves = [None if each is None else torch.empty_like(each) for each in rounded]
    copy_all(None, halves, sums, flags)
    return Gradients._make(
        each if half is None else half for half, each in zip(halves, sums, strict=True)
    )
