"""A forward or backward pass by one algorithm, or by whichever of two the probe lets through."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..problem import WORKSPACE_BYTES, Gradients, Problem, Wanted, sum_dtype
from . import probe
from .dense_launch import Blocks
from .sparse_launch import Walk
from .sums import copy_all


class Algorithms(NamedTuple):
    walk: Walk | None
    blocks: Blocks | None

    @property
    def is_replayable(self) -> bool:
        """A replay has the scratch of both at once."""
        both = self.walk.tape_bytes + self.blocks.tape_bytes if self.walk and self.blocks else 0
        return both <= WORKSPACE_BYTES // 8 and all(each.is_replayable for each in self if each)


def run(
    algorithms: Algorithms, problem: Problem, tape: Tensor | None, grad_y: Tensor | None, wanted: Wanted | None
) -> Sequence[Tensor | None]:
    if grad_y is None or wanted is None:
        return _forward(algorithms, problem, tape)
    return _backward(algorithms, problem, tape, grad_y, wanted)


def _forward(algorithms: Algorithms, problem: Problem, tape: Tensor | None) -> tuple[Tensor, Tensor]:
    """y, and a copy of gamma."""
    is_written = all(each.writes_y for each in algorithms if each)
    y = problem.x.new_empty(problem.output_shape, dtype=problem.output_dtype if is_written else sum_dtype(problem.x))
    if not is_written:
        copy_all([y, None, None, None])
    gamma = problem.x.new_empty((), dtype=sum_dtype(problem.x))
    for algorithm, gate in zip(algorithms, _gates(algorithms, problem, tape, False), strict=True):
        if algorithm:
            algorithm.forward(problem, gate, tape, y, gamma)
    return y, gamma


def _backward(
    algorithms: Algorithms, problem: Problem, tape: Tensor | None, grad_y: Tensor, wanted: Wanted
) -> Gradients:
    inputs = [tensor if want else None for tensor, want in zip(problem.inputs, wanted, strict=True)]
    written = [all(flags) for flags in zip(*(each.writes for each in algorithms if each), strict=True)]
    sums = Gradients._make(
        None if tensor is None else torch.empty_like(tensor, dtype=None if is_written else sum_dtype(tensor))
        for tensor, is_written in zip(inputs, written, strict=True)
    )
    copy_all([None if is_written else each for each, is_written in zip(sums, written, strict=True)])
    # The walk goes first, since it may write zeros where its gate is shut.
    for algorithm, gate in zip(algorithms, _gates(algorithms, problem, tape, True), strict=True):
        if algorithm:
            algorithm.backward(problem, gate, tape, grad_y, sums)
    halves = [
        torch.empty_like(tensor) if tensor is not None and each is not None and each.dtype != tensor.dtype else None
        for tensor, each in zip(inputs, sums, strict=True)
    ]
    copy_all(halves, sums)
    return Gradients._make(each if half is None else half for half, each in zip(halves, sums, strict=True))


def _gates(algorithms: Algorithms, problem: Problem, tape: Tensor | None, is_backward: bool) -> Sequence[Tensor | None]:
    walk, blocks = algorithms
    if not (walk and blocks):
        return None, None
    return probe.gates(problem, walk, blocks.break_even(len(problem.x)), tape, is_backward)
