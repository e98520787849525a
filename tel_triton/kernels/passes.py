"""A forward or backward pass, by one algorithm or by whichever of two the probe chooses.

This module allocates the results, since two algorithms must share them. An algorithm either
*writes* a result, each element once, or adds to it. A result that any of them adds to is a sum: it
is zeroed first, and is in float32 even if the inputs are in half precision.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..problem import WORKSPACE_BYTES, Gradients, NeedsGrad, Problem, sum_dtype
from . import probe
from .common.copies import FOUR_NONES, FourTensors, copy_all
from .dense.launcher import DenseLauncher
from .dense.plan import MATMUL_BYTES
from .sparse.launcher import SparseLauncher

# If the two algorithms need no more tape than this together, the scratch of both is sure to fit.
SMALL_TAPE_BYTES = WORKSPACE_BYTES // 8

# The sparse algorithm's gate, and the dense algorithm's.
Gates = Sequence[Tensor | None]


class Algorithms(NamedTuple):
    """The algorithms that a call launches. There is at least one, and with both the probe runs."""

    sparse: SparseLauncher | None
    dense: DenseLauncher | None

    @property
    def is_replayable(self) -> bool:
        """Whether `runtime.replay` may run the passes. It allocates all of the scratch at once."""
        sparse, dense = self
        if sparse and not sparse.is_replayable:
            return False
        if dense and not dense.is_replayable:
            return False
        if not (sparse and dense) or sparse.tape_bytes + dense.tape_bytes <= SMALL_TAPE_BYTES:
            return True
        # With both sides fused there is no matmul, so the sparse algorithm's parts can have its
        # room. Its backward also needs tracks of its own, and half as much for the masses.
        return (
            dense.fuses_splits
            and dense.fuses_leaves
            and sparse.part_bytes <= MATMUL_BYTES
            and sparse.tape_bytes * 3 // 2 <= dense.spare_bytes
        )


def run(
    algorithms: Algorithms,
    problem: Problem,
    tape: Tensor | None,
    grad_y: Tensor | None,
    needs_grad: NeedsGrad | None,
    gate: Tensor | None = None,
) -> Sequence[Tensor | None]:
    """Run one pass.

    Args:
        algorithms: What to launch.
        problem: The inputs.
        tape: The bytes that forward writes and backward reads, or None.
        grad_y: The gradient of y, for a backward pass.
        needs_grad: Which gradients to compute, or None for a forward pass.
        gate: A gate for an algorithm that runs alone. Only `guard` gives one.

    Returns:
        y and a copy of gamma, or else the `Gradients`.
    """
    sparse, dense = algorithms
    gates: Gates = (gate, gate)
    if sparse and dense:
        break_even = dense.break_even(len(problem.x))
        gates = probe.gates(problem, sparse, break_even, tape, is_backward=needs_grad is not None)
    if grad_y is None or needs_grad is None:
        return _forward(algorithms, gates, problem, tape)
    return _backward(algorithms, gates, problem, tape, grad_y, needs_grad)


def _forward(
    algorithms: Algorithms, gates: Gates, problem: Problem, tape: Tensor | None
) -> tuple[Tensor, Tensor]:
    x = problem.x
    if all(algorithm.writes_y for algorithm in algorithms if algorithm):
        y = x.new_empty(problem.output_shape, dtype=problem.output_dtype)
    else:
        y = x.new_empty(problem.output_shape, dtype=sum_dtype(x))
        copy_all(None, [y, None, None, None])
    gamma_copy = x.new_empty((), dtype=sum_dtype(x))

    sparse, dense = algorithms
    sparse_gate, dense_gate = gates
    # The dense algorithm goes first, since it may yet give way to the sparse one.
    if dense:
        dense.forward(problem, dense_gate, tape, y, gamma_copy, sparse_gate)
    if sparse:
        sparse.forward(problem, sparse_gate, tape, y, gamma_copy)
    return y, gamma_copy


def _backward(
    algorithms: Algorithms,
    gates: Gates,
    problem: Problem,
    tape: Tensor | None,
    grad_y: Tensor,
    needs_grad: NeedsGrad,
) -> Gradients:
    sparse, dense = algorithms
    sparse_gate, dense_gate = gates
    # Deterministic rounds would take hundreds of launches over compact lists, all idle if the trees
    # are hard. So the sparse algorithm takes the dense one's place, and walks the rows again.
    stand_in = None
    if dense and dense.job.is_compact and dense.job.is_deterministic:
        stand_in = sparse
        dense = None
    buffers, sums, half_inputs = _allocate_gradients(Algorithms(sparse, dense), problem, needs_grad)

    # A sum that will be rounded is not itself the result, so only its touched parts need be zero.
    touched = None
    flags: FourTensors = FOUR_NONES
    if sparse and (half_inputs.split_weight is not None or half_inputs.leaf_weight is not None):
        touched = sparse.touched_flags(problem, sparse_gate, tape)
        flags = [
            None if half_input is None else input_flags
            for half_input, input_flags in zip(half_inputs, touched, strict=True)
        ]
    copy_all(None, sums, flags=flags)

    if dense:
        dense.backward(problem, dense_gate, tape, grad_y, buffers, sparse_gate)
    if stand_in:
        stand_in.backward(problem, dense_gate, None, grad_y, buffers)
    if sparse:
        sparse.backward(problem, sparse_gate, tape, grad_y, buffers, touched)

    # These are allocated last, when the algorithms have freed their scratch.
    rounded = [None if tensor is None else torch.empty_like(tensor) for tensor in half_inputs]
    copy_all(None, rounded, buffers, flags)
    return Gradients._make(
        buffer if gradient is None else gradient
        for gradient, buffer in zip(rounded, buffers, strict=True)
    )


def _allocate_gradients(
    algorithms: Algorithms, problem: Problem, needs_grad: NeedsGrad
) -> tuple[Gradients, Gradients, Gradients]:
    """Allocate a buffer for each gradient that is needed.

    Returns:
        The buffers; those of them that are sums; and the inputs whose buffer has a wider dtype
        than their own. Each has None in the other places.
    """
    buffers: list[Tensor | None] = [None] * 4
    sums: list[Tensor | None] = [None] * 4
    half_inputs: list[Tensor | None] = [None] * 4
    for index, tensor in enumerate(problem.inputs):
        if tensor is None or not needs_grad[index]:
            continue
        if all(algorithm.writes[index] for algorithm in algorithms if algorithm):
            buffers[index] = torch.empty_like(tensor)
            continue
        dtype = sum_dtype(tensor)
        buffers[index] = torch.empty_like(tensor, dtype=dtype)
        sums[index] = buffers[index]
        if dtype != tensor.dtype:
            half_inputs[index] = tensor
    return Gradients._make(buffers), Gradients._make(sums), Gradients._make(half_inputs)
