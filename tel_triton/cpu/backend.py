"""The CPU backend's entry points, as `dispatch` specifies them.

Each one converts its inputs to the dtype of sums, allocates the results, and calls the algorithm
that `choice.py` picks. This runs at every eager step, so each extra call here has a cost.

The saved tensors are (gamma, the choice, the algorithm's tape). The tape's size depends on the
data, so this backend has no `memo_like`.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..problem import (
    SUM_CHUNK_ROWS,
    WORKSPACE_BYTES,
    Gradients,
    NeedsGrad,
    Problem,
    SavedTensors,
    Shape,
    sum_dtype,
)
from . import dense, sparse, sparse_grad, threads, wide
from .arrays import CPU, NUMPY_DTYPES, pack_gradients, pack_operands, pack_output
from .choice import DENSE, SPARSE, WIDE, Choice, choose
from .codegen.memory import CACHE_LINE_BYTES

# PyTorch fills less than this without its other threads.
ONE_THREAD_BYTES = 2**17
# From this many rows, an output that is aligned to cache lines repays its slower allocation.
MIN_ALIGNED_ROWS = 8
# From this size on, glibc maps new pages for every allocation.
FRESH_PAGES_BYTES = 2**25
# Smaller bfloat16 split weights are copied to float32. That takes under a millisecond, whereas
# reading them in place needs kernels compiled for the purpose.
MIN_IN_PLACE_BFLOAT16_BYTES = 2**20
# The room for the weights' gradients over one chunk of rows.
CHUNK_SUMS_BYTES = WORKSPACE_BYTES // 4
# The paths that `sparse_backward` expects when it must make a tape of its own. The tape has room
# for three times as many, which take 100 MB to sort by node.
SPARSE_GRAD_PATHS = 2**19


def forward(problem: Problem, name: str, keep: bool) -> tuple[Tensor, SavedTensors]:
    """Compute the output.

    Args:
        problem: Contiguous tensors on the CPU, with at least one row.
        name: "auto", "cpu" or "cpu_dense".
        keep: Whether backward will follow.

    Returns:
        y, of `problem.output_shape` and in the dtype of sums, and the saved tensors.
    """
    shape = problem.shape
    problem = _in_dtype_of_sums(problem)
    dtype = problem.x.dtype
    packed = pack_operands(problem, shape)
    choice = choose(name, shape, dtype.itemsize, problem.routing, packed)
    algorithm, nanoseconds, paths = choice

    # Only the sparse algorithm can read bfloat16.
    if algorithm != SPARSE and problem.split_weight.dtype is not dtype:
        problem = _in_dtype_of_sums(problem, allow_bfloat16=False)
        packed = pack_operands(problem, shape)

    if shape.outputs * dtype.itemsize < CACHE_LINE_BYTES or shape.rows < MIN_ALIGNED_ROWS:
        # This takes half the time, and rows this short or few gain nothing from being aligned.
        y = torch.from_numpy(np.zeros(problem.output_shape, NUMPY_DTYPES[dtype]))
    else:
        y = _zeros(problem.output_shape, dtype)
    # The estimate is for forward and backward together.
    parts = threads.count(nanoseconds / 2, shape.rows)
    if algorithm == SPARSE:
        paths_per_part = paths / parts if keep else 0
        tape = sparse.forward(shape, parts, packed, y, paths_per_part, WORKSPACE_BYTES)
    elif algorithm == DENSE:
        dense.launch(shape, dtype, parts, packed, pack_output(y))
        tape = ()
    else:
        tape = wide.forward(problem, packed, y)

    if not keep:
        return y, ()
    saved_gamma = torch.from_numpy(np.array(float(problem.gamma), NUMPY_DTYPES[dtype]))
    saved_choice = torch.from_numpy(np.array(tuple(choice)))
    return y, (saved_gamma, saved_choice, *tape)


def backward(
    problem: Problem, name: str, saved: SavedTensors, grad_y: Tensor, needs_grad: NeedsGrad
) -> Gradients:
    """Compute the gradients that are needed, as dense tensors.

    Args:
        problem: As given to `forward`, with the saved gamma.
        name: "auto", "cpu" or "cpu_dense".
        saved: All that `forward` saved. If it is empty, the choice and the tape are made again.
        grad_y: Contiguous, of `problem.output_shape`.
        needs_grad: Which gradients to compute.

    Returns:
        Each gradient in its input's shape and in the dtype of sums, or None.
    """
    shape = problem.shape
    problem = _in_dtype_of_sums(problem)
    dtype = problem.x.dtype
    if grad_y.dtype is not dtype or grad_y.is_neg():
        grad_y = grad_y.to(dtype).resolve_neg()

    if saved:
        choice = Choice(*saved[1].tolist())
    else:
        choice = choose(name, shape, dtype.itemsize, problem.routing, pack_operands(problem, shape))
    tape = saved[2:]

    x, split_weight, leaf_weight, split_bias = problem.inputs
    needs_bias = needs_grad.split_bias
    gradients = Gradients(
        _zeros(x.shape, dtype) if needs_grad.x else None,
        _zeros(split_weight.shape, dtype) if needs_grad.split_weight else None,
        _zeros(leaf_weight.shape, dtype) if needs_grad.leaf_weight else None,
        _zeros(split_bias.shape, dtype) if needs_bias and split_bias is not None else None,
    )

    if choice.algorithm == SPARSE:
        # It keeps its own sums accurate over any number of rows: see `blocked_sums`.
        _add_gradients(problem, shape, choice, tape, grad_y, gradients)
    elif shape.rows <= SUM_CHUNK_ROWS:
        problem = _in_dtype_of_sums(problem, allow_bfloat16=False)
        _add_gradients(problem, shape, choice, tape, grad_y, gradients)
    else:
        _add_gradients_in_chunks(problem, choice, grad_y, gradients)
    return gradients


def sparse_backward(
    problem: Problem, name: str, saved: SavedTensors, grad_y: Tensor, needs_grad: NeedsGrad
) -> Gradients | None:
    """As `backward`, but the weights' gradients are row-sparse unless forward visited every node.

    Returns:
        The gradients, or None if the rows' paths do not fit a tape. The caller then tries again
        with fewer rows.
    """
    if saved and Choice(*saved[1].tolist()).algorithm != SPARSE:
        return backward(problem, name, saved, grad_y, needs_grad)

    shape = problem.shape
    problem = _in_dtype_of_sums(problem)
    packed = pack_operands(problem, shape)
    tape = saved[2:]
    if not tape:
        unused_y = problem.x.new_zeros(problem.output_shape)
        tape = sparse.forward(shape, 1, packed, unused_y, SPARSE_GRAD_PATHS, WORKSPACE_BYTES)
        if not tape:
            return None
    grad_y = grad_y.to(problem.x.dtype).resolve_neg()
    return sparse_grad.backward(problem, shape, packed, tape, grad_y, needs_grad)


def _add_gradients(
    problem: Problem,
    shape: Shape,
    choice: Choice,
    tape: Sequence[Tensor],
    grad_y: Tensor,
    gradients: Gradients,
) -> None:
    """Add to `gradients` by the chosen algorithm. With an empty tape, it repeats forward's work."""
    packed = pack_operands(problem, shape)
    if choice.algorithm == WIDE:
        wide.backward(problem, packed, tape, grad_y, gradients)
        return

    # The parts divide the trees, so all of them add to every row of grad_x. Each after the first
    # needs a copy, and the copies may take a quarter of the workspace.
    parts = threads.count(choice.nanoseconds, shape.trees)
    grad_x = gradients.x
    copies = None
    if parts > 1 and grad_x is not None:
        parts = max(1, min(parts, WORKSPACE_BYTES // 4 // grad_x.nbytes))
        if parts > 1:
            copies = _zeros((parts - 1, *grad_x.shape), grad_y.dtype)

    results = pack_gradients(grad_y, gradients, copies)
    if choice.algorithm == DENSE:
        dense.launch(shape, grad_y.dtype, parts, packed, results)
    else:
        sparse.backward(shape, grad_y.dtype, parts, packed, results, tape, WORKSPACE_BYTES)

    if copies is not None and grad_x is not None:
        # PyTorch's sum would wait for its threads.
        total = grad_x.numpy()
        for copy in copies.numpy():
            total += copy


def _add_gradients_in_chunks(
    problem: Problem, choice: Choice, grad_y: Tensor, totals: Gradients
) -> None:
    """The dense or wide backward over many rows, by blocked summation.

    The weights' gradients over each chunk of rows are summed from zero, and then added to the
    totals. If those sums do not fit their room, the trees come in chunks too.
    """
    shape = problem.shape
    trees_per_chunk = _trees_per_chunk(problem, grad_y, totals)
    if trees_per_chunk == 0:
        # Not even one tree fits. The sparse algorithm's blocked sums take a fixed amount of room.
        _add_gradients(problem, shape, choice._replace(algorithm=SPARSE), (), grad_y, totals)
        return

    problem = _in_dtype_of_sums(problem, allow_bfloat16=False)
    for first_row in range(0, shape.rows, SUM_CHUNK_ROWS):
        rows = slice(first_row, first_row + SUM_CHUNK_ROWS)
        for first_tree in range(0, shape.trees, trees_per_chunk):
            trees = slice(first_tree, first_tree + trees_per_chunk)
            _add_chunk(problem, choice, grad_y, totals, rows, trees)


def _trees_per_chunk(problem: Problem, grad_y: Tensor, totals: Gradients) -> int:
    """How many trees' sums fit in CHUNK_SUMS_BYTES. It may be none."""
    trees = len(problem.leaf_weight)
    weight_totals = (totals.split_weight, totals.leaf_weight, totals.split_bias)
    size = sum(total.nbytes for total in weight_totals if total is not None)
    if size <= CHUNK_SUMS_BYTES:
        return trees
    if not problem.sum_trees:
        # The slice of grad_y for only some of the trees is not contiguous, so it needs a copy too.
        size += grad_y[:SUM_CHUNK_ROWS].nbytes
    return trees * CHUNK_SUMS_BYTES // size


def _add_chunk(
    problem: Problem, choice: Choice, grad_y: Tensor, totals: Gradients, rows: slice, trees: slice
) -> None:
    """Add the gradients that come from these rows and trees."""
    chunk = problem._replace(
        x=problem.x[rows],
        split_weight=problem.split_weight[trees],
        leaf_weight=problem.leaf_weight[trees],
        split_bias=None if problem.split_bias is None else problem.split_bias[trees],
    )
    chunk_grad_y = grad_y[rows] if problem.sum_trees else grad_y[rows, trees].contiguous()
    grad_x = None if totals.x is None else totals.x[rows]

    weight_totals = (totals.split_weight, totals.leaf_weight, totals.split_bias)
    targets = [None if total is None else total[trees] for total in weight_totals]
    sums = [None if target is None else torch.zeros_like(target) for target in targets]
    _add_gradients(chunk, chunk.shape, choice, (), chunk_grad_y, Gradients(grad_x, *sums))
    for target, chunk_sum in zip(targets, sums, strict=True):
        if target is not None and chunk_sum is not None:
            target += chunk_sum


def _in_dtype_of_sums(problem: Problem, allow_bfloat16: bool = True) -> Problem:
    """The problem with its inputs in the dtype of sums, and any lazy negation resolved.

    With `allow_bfloat16`, large bfloat16 weights stay as they are. The sparse algorithm reads too
    few of them to pay for a copy.
    """
    dtype = sum_dtype(problem.x)
    for tensor in problem.inputs:
        if tensor is not None and (tensor.dtype is not dtype or tensor.is_neg()):
            return _convert(problem, dtype, allow_bfloat16)
    return problem


def _convert(problem: Problem, dtype: torch.dtype, allow_bfloat16: bool) -> Problem:
    x, split_weight, leaf_weight, split_bias, gamma, routing, sum_trees, output_dtype = problem
    stays_bfloat16 = (
        allow_bfloat16
        and dtype is torch.float32
        and split_weight.nbytes >= MIN_IN_PLACE_BFLOAT16_BYTES
        and split_weight.dtype is torch.bfloat16
        and leaf_weight.dtype is torch.bfloat16
        and (split_bias is None or split_bias.dtype is torch.bfloat16)
    )
    weight_dtype = torch.bfloat16 if stays_bfloat16 else dtype

    x = x.to(dtype).resolve_neg()
    split_weight = split_weight.to(weight_dtype).resolve_neg()
    leaf_weight = leaf_weight.to(weight_dtype).resolve_neg()
    if split_bias is not None:
        split_bias = split_bias.to(weight_dtype).resolve_neg()
    return Problem(
        x, split_weight, leaf_weight, split_bias, gamma, routing, sum_trees, output_dtype
    )


def _zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """`torch.zeros`, or NumPy's where that is faster."""
    size = math.prod(shape) * dtype.itemsize
    if size < ONE_THREAD_BYTES or (size < FRESH_PAGES_BYTES and not threads.is_alone()):
        return torch.zeros(*shape, dtype=dtype, device=CPU)

    # PyTorch would fault in every small page, only to write zeros over zeros. NumPy asks for large
    # pages, writes to none, and waits for no other thread. But it does not align to a cache line.
    memory = np.zeros(size + CACHE_LINE_BYTES, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE_BYTES
    aligned = memory[start : start + size]
    return torch.from_numpy(aligned.view(NUMPY_DTYPES[dtype]).reshape(shape))
