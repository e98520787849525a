"""The CPU backend's launches, and the choice that "auto" makes between the walk and dense products.

Its memo is (gamma, the choice, the algorithm's tape). The tape's size depends on the data, so it has no `memo_like`.
"""

import math
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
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
from ..routing import Routing
from . import blocked_sums, dense, sparse, sparse_grad, threads, wide
from .arrays import Packed, pack_operands, pack_results
from .routing import loops

ONE_THREAD_BYTES = 2**17  # PyTorch fills less than this without its other threads
FRESH_PAGES_BYTES = 2**25  # from here on, glibc maps new pages for every allocation
MIN_NARROW_BYTES = (
    2**20
)  # copying less takes under a millisecond, and reading bfloat16 needs kernels of its own
SLAB_BYTES = WORKSPACE_BYTES // 4
MOST_SPARSE_PATHS = (
    2**19
)  # the tape has room for three times as many, which take 100 MB to sort by node
WALK, DENSE, WIDE = range(3)
CPU = torch.device("cpu")
SCALARS: dict[torch.dtype, Any] = {torch.float32: np.float32, torch.float64: np.float64}


class Choice(NamedTuple):
    algorithm: int
    nanoseconds: int  # one thread's, for both passes
    paths: int  # the leaves reached, over all rows and trees


def forward(problem: Problem, name: str, keep: bool) -> tuple[Tensor, SavedTensors]:
    problem, shape = _widened(problem), problem.shape
    packed, dtype = _pack(problem, shape), problem.x.dtype
    choice, tape = _choose(name, shape, dtype, problem.routing, packed), []
    y = torch.from_numpy(
        np.zeros(problem.output_shape, SCALARS[dtype])
    )  # in half the time of torch.zeros
    parts = threads.count(choice.nanoseconds / 2, shape.rows)
    if choice.algorithm != WALK and problem.split_weight.dtype is not dtype:
        problem = _widened(problem, may_walk=False)
        packed = _pack(problem, shape)
    if choice.algorithm == WIDE:
        tape = wide.forward(problem, packed, y)
    elif choice.algorithm == DENSE:
        _run_dense(shape, dtype, parts, packed, pack_results(y))
    else:
        tape = _run_walk(shape, parts, packed, y, choice.paths / parts if keep else 0)
    if not keep:
        return y, ()
    gamma = np.array(float(problem.gamma), SCALARS[dtype])
    return y, (torch.from_numpy(gamma), torch.from_numpy(np.array(tuple(choice))), *tape)


def backward(
    problem: Problem, name: str, saved: SavedTensors, grad_y: Tensor, needs_grad: NeedsGrad
) -> Gradients:
    problem, shape = _widened(problem), problem.shape
    dtype = problem.x.dtype
    if saved:
        _gamma, kept_choice, *tape = saved
        choice = Choice(*kept_choice.tolist())
    else:
        choice, tape = _choose(name, shape, dtype, problem.routing, _pack(problem, shape)), []
    if grad_y.dtype is not dtype or grad_y.is_neg():
        grad_y = grad_y.to(dtype).resolve_neg()
    pairs = zip(problem.inputs, needs_grad, strict=True)
    totals = Gradients._make(
        [_zeros(each.shape, dtype) if want and each is not None else None for each, want in pairs]
    )
    trees_at_once = _trees_at_once(problem, totals, grad_y) if shape.rows > SUM_CHUNK_ROWS else None
    if trees_at_once == 0 and choice.algorithm != WALK:
        choice, tape = choice._replace(algorithm=WALK), []
    if choice.algorithm != WALK:
        problem = _widened(problem, may_walk=False)
    if (
        not trees_at_once or choice.algorithm == WALK
    ):  # the walk keeps its own sums short, in a room of fixed size
        _add_gradients(problem, shape, choice, tape, grad_y, totals)
        return totals
    for start, first in product(
        range(0, shape.rows, SUM_CHUNK_ROWS), range(0, shape.trees, trees_at_once)
    ):
        rows, trees = slice(start, start + SUM_CHUNK_ROWS), slice(first, first + trees_at_once)
        slab = problem._replace(**_part(problem, rows, trees))
        grad_x, *targets = _part(totals, rows, trees).values()
        sums = [None if target is None else torch.zeros_like(target) for target in targets]
        upstream = grad_y[rows] if problem.sum_trees else grad_y[rows, trees].contiguous()
        _add_gradients(slab, slab.shape, choice, [], upstream, Gradients(grad_x, *sums))
        for target, part in zip(targets, sums, strict=True):
            if target is not None and part is not None:
                target += part
    return totals


def sparse_backward(
    problem: Problem, name: str, saved: SavedTensors, grad_y: Tensor, needs_grad: NeedsGrad
) -> Gradients | None:
    _gamma, choice, *tape = saved or (None, None)
    if choice is not None and Choice(*choice.tolist()).algorithm != WALK:
        return backward(problem, name, saved, grad_y, needs_grad)
    problem, shape = _widened(problem), problem.shape
    packed, dtype = _pack(problem, shape), problem.x.dtype
    tape = tape or _run_walk(
        shape, 1, packed, problem.x.new_zeros(problem.output_shape), MOST_SPARSE_PATHS
    )
    if not tape:
        return None
    return sparse_grad.backward(
        problem,
        packed,
        tape,
        _scratch(shape, 1, dtype)[0],
        grad_y.to(dtype).resolve_neg(),
        needs_grad,
    )


def _trees_at_once(problem: Problem, totals: Gradients, grad_y: Tensor) -> int:
    """How many trees have room for a slab's sums. Where they take turns, each may need a copy of its grad_y too."""
    trees, size = (
        len(problem.leaf_weight),
        sum(total.nbytes for total in totals[1:] if total is not None),
    )
    if size <= SLAB_BYTES:
        return trees
    return (
        trees * SLAB_BYTES // (size + (0 if problem.sum_trees else grad_y[:SUM_CHUNK_ROWS].nbytes))
    )


def _part(tensors: Problem | Gradients, rows: slice, trees: slice) -> dict[str, Any]:
    named = {name: getattr(tensors, name) for name in Gradients._fields}
    return {
        name: None if whole is None else whole[rows if name == "x" else trees]
        for name, whole in named.items()
    }


def _add_gradients(
    problem: Problem,
    shape: Shape,
    choice: Choice,
    tape: list[Tensor],
    grad_y: Tensor,
    gradients: Gradients,
) -> None:
    packed, dtype = _pack(problem, shape), grad_y.dtype
    if choice.algorithm == WIDE:
        return wide.backward(problem, packed, tape, grad_y, gradients)
    parts, (grad_x, *grad_weights) = threads.count(choice.nanoseconds, shape.trees), gradients
    partial_x = grad_x
    if grad_x is not None and parts > 1:
        parts = max(1, min(parts, WORKSPACE_BYTES // 4 // grad_x.nbytes))
        partial_x = grad_x if parts == 1 else _zeros((parts, *grad_x.shape), dtype)
    results = pack_results(grad_y, partial_x, *grad_weights)
    if choice.algorithm == DENSE:
        _run_dense(shape, dtype, parts, packed, results)
    else:
        aside = None
        if shape.rows > 2 * blocked_sums.SUM_CHUNK_ROWS:
            aside = blocked_sums.allocate(
                parts, max(shape.features, shape.outputs), SCALARS[dtype], WORKSPACE_BYTES // 8
            )
        scratch = _scratch(shape, parts, dtype)
        if tape:
            threads.run(
                sparse.replay, parts, packed, results, *map(Tensor.numpy, tape), scratch, aside
            )
        else:
            threads.run(
                sparse.walk,
                parts,
                packed,
                results,
                *_tape(shape, parts, dtype, 0),
                scratch,
                aside,
                True,
            )
    if grad_x is not None and partial_x is not None and parts > 1:
        grad_x.numpy()[:] += partial_x.numpy().sum(0)  # PyTorch's sum would wait for its threads


def _widened(problem: Problem, may_walk: bool = True) -> Problem:
    """With every input in the dtype of sums, and with its sign in its memory.

    Large weights in bfloat16 stay as they are for the walk, which reads too few of them to pay for a copy.
    """
    dtype, inputs = sum_dtype(problem.x), problem.inputs
    for tensor in inputs:
        if tensor is not None and (tensor.dtype is not dtype or tensor.is_neg()):
            break
    else:
        return problem
    x, *weights = inputs
    is_narrow = (
        may_walk
        and dtype is torch.float32
        and all(each is None or each.dtype is torch.bfloat16 for each in weights)
    )
    weight_dtype = (
        torch.bfloat16 if is_narrow and problem.split_weight.nbytes >= MIN_NARROW_BYTES else dtype
    )
    weights = [None if each is None else each.to(weight_dtype).resolve_neg() for each in weights]
    return Problem._make((x.to(dtype).resolve_neg(), *weights, *problem[len(inputs) :]))


def _pack(problem: Problem, shape: Shape) -> Packed:
    x, split_weight, leaf_weight, split_bias, gamma, routing, _, _ = problem
    routing_loops = loops(routing.name, x.itemsize)
    return pack_operands(
        x, split_weight, leaf_weight, split_bias, shape, float(gamma), routing_loops
    )


def _zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    size = math.prod(shape) * dtype.itemsize
    if size < ONE_THREAD_BYTES or (size < FRESH_PAGES_BYTES and not threads.is_alone()):
        return torch.zeros(*shape, dtype=dtype, device=CPU)
    # PyTorch would fault in every small page to write zeros over zeros. NumPy asks for large pages, and writes none.
    # Nor does it wait for other threads.
    memory = np.zeros(size + 64, np.uint8)
    return torch.from_numpy(
        memory[-memory.ctypes.data % 64 :][:size].view(SCALARS[dtype]).reshape(shape)
    )


def _choose(
    name: str, shape: Shape, dtype: torch.dtype, routing: Routing, packed: Packed
) -> Choice:
    """The costs are fitted to an AMD EPYC (Zen 3); the kernel suite's map shows how well they choose."""
    rows, features, outputs, trees, depth = shape
    item_size = dtype.itemsize
    multiplying, is_wide = math.inf, wide.suits(shape, item_size)
    if name != "cpu" and _most_dense_parts(shape, item_size):
        if is_wide:
            multiplying = 2e5 + rows * (
                trees * 2**depth * (6 + 0.06 * (features + outputs)) + features
            )
        else:
            padded_rows = -(-rows // dense.VECTOR) * dense.VECTOR
            multiplying = padded_rows * (
                trees * 2**depth * (2 + 0.08 * (features + outputs)) + 10 * features
            )
    elif name == "cpu_dense":
        raise ValueError(
            f"backend 'cpu_dense' has no room for depth {depth} with {features} features; use 'auto'"
        )
    if name != "cpu_dense":
        if routing.reaches_everything:
            splits = leaves = 2**depth
        elif routing.is_probability and not routing.has_gradient:  # its factors are 0 and 1
            splits, leaves = depth, 1
        else:
            splits, leaves = sparse.estimate(packed)
        walking = (
            rows
            * trees
            * (splits * (2.5 + 0.06 * features) + leaves * (10 + 0.12 * features + 0.2 * outputs))
        )
        if walking <= multiplying:
            return Choice(WALK, int(walking), int(rows * trees * leaves))
    return Choice(WIDE if is_wide else DENSE, int(multiplying), 0)


@lru_cache
def _most_dense_parts(shape: Shape, item_size: int) -> int:
    return WORKSPACE_BYTES // 2 // (math.prod(dense.scratch_shape(shape)) * item_size)


def _run_walk(shape: Shape, parts: int, packed: Packed, y: Tensor, paths: float) -> list[Tensor]:
    """Forward. It returns the tape, if each part's paths, of which about this many are expected, fit in one."""
    (links, values), scratch = _tape(shape, parts, y.dtype, paths), _scratch(shape, parts, y.dtype)
    threads.run(sparse.walk, parts, packed, pack_results(y), links, values, scratch, None, None)
    return (
        [torch.from_numpy(links), torch.from_numpy(values)]
        if paths and all(links[:, sparse.SIZE, 0].tolist())
        else []
    )


def _run_dense(
    shape: Shape, dtype: torch.dtype, parts: int, packed: Packed, results: Packed
) -> None:
    parts = min(parts, _most_dense_parts(shape, dtype.itemsize))
    size = parts, *dense.scratch_shape(shape)
    scratch = torch.empty(
        *size, dtype=dtype, device=CPU
    )  # PyTorch aligns to a cache line, and NumPy does not
    threads.run(dense.visit, parts, packed, results, (scratch.data_ptr(), size))


def _tape(shape: Shape, parts: int, dtype: torch.dtype, paths: float) -> list[ndarray]:
    """Room in each part for the longest list, and for this many more paths if the workspace allows."""
    room = WORKSPACE_BYTES // 2 // (parts * (16 + 2 * dtype.itemsize))
    # Three times the estimate, which is rough; pages that are never written take no memory.
    paths = min(3 * paths, room) if paths < 2 * room else 0
    entries = _entries(shape, int(paths))
    return [np.empty((parts, 4, entries), np.uint32), np.empty((parts, 2, entries), SCALARS[dtype])]


def _scratch(shape: Shape, parts: int, dtype: torch.dtype) -> ndarray:
    return np.empty((parts, sparse.SCRATCH_ROWS, _entries(shape, 0)), SCALARS[dtype])


def _entries(shape: Shape, extra: int) -> int:
    """The longest list and `extra`, in an odd number of cache lines, which keeps rows out of each other's sets."""
    return (extra + min(sparse.MAX_PATHS, shape.rows << shape.depth) + 32) // 16 * 16 | 16
