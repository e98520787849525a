"""The CPU backend's launches, and the choice that "auto" makes between the walk and dense products.

Its memo is (gamma, the choice, the algorithm's tape). The tape's size depends on the data, so it has no `memo_like`.
"""

import math
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ..problem import SLAB_ROWS, WORKSPACE_BYTES, Gradients, Memo, Problem, Shape, Wanted, sum_dtype
from ..routing import Routing
from . import dense, stash, threads, walk, wide
from .arrays import GradientArrays, Operands, as_array, no_gradients
from .routing import loops

FRESH_PAGES_BYTES = 2**25  # from here on, glibc maps new pages for every allocation
WALK, DENSE, WIDE = range(3)
CPU = torch.device("cpu")


class Choice(NamedTuple):
    algorithm: int
    nanoseconds: int  # one thread's, for both passes
    paths: int  # the leaves reached, over all rows and trees


def forward(problem: Problem, name: str, keep: bool) -> tuple[Tensor, Memo]:
    shape, operands = problem.shape, _operands(problem)
    choice, dtype, tape = _choose(name, shape, operands, problem.routing), operands.x.dtype, []
    y = np.zeros(problem.output_shape, dtype)
    arguments = operands, y.reshape(-1, shape.outputs), no_gradients(dtype)
    parts = threads.count(choice.nanoseconds / 2, shape.rows)
    if choice.algorithm == WIDE:
        tape = wide.forward(operands, shape, y)
    elif choice.algorithm == DENSE:
        _run_dense(shape, parts, *arguments)
    else:
        links, values = _tape(shape, parts, dtype, choice.paths / parts if keep else 0)
        scratch = _scratch(shape, parts, dtype)
        threads.run(walk.walk, walk.walk_team, parts, *arguments, links, values, scratch, _no_stash(dtype))
        tape = [links, values] if keep and all(links[:, walk.SIZE, 0].tolist()) else []
    memo = [np.array(operands.gamma), np.array(choice), *tape] if keep else []
    return torch.from_numpy(y), tuple(map(torch.from_numpy, memo))


def backward(problem: Problem, name: str, memo: Memo, grad_y: Tensor, wanted: Wanted) -> Gradients:
    shape, operands = problem.shape, _operands(problem)
    if memo:
        _gamma, kept_choice, *tensors = memo
        choice, tape = Choice(*kept_choice.tolist()), [as_array(tensor, tensor.dtype) for tensor in tensors]
    else:
        choice, tape = _choose(name, shape, operands, problem.routing), []
    dtype, nothing = sum_dtype(problem.x), no_gradients(operands.x.dtype)
    pairs = zip(problem.inputs, wanted, strict=True)
    gradients = Gradients._make(
        [_zeros_like(tensor, dtype) if want and tensor is not None else None for tensor, want in pairs]
    )
    grad_x, *totals = [
        empty if gradient is None else gradient.numpy() for gradient, empty in zip(gradients, nothing, strict=True)
    ]
    all_grad_y = as_array(grad_y, dtype)
    # The walk keeps its own sums short. The others add a tile's sum at a time, so slabs matter to them only at
    # millions of rows, and where there is no room for slabs' sums, such a batch would take hours.
    if choice.algorithm == WALK or shape.rows <= SLAB_ROWS or gradients.weight_bytes > WORKSPACE_BYTES // 4:
        _add_gradients(choice, shape, operands, tape, all_grad_y, grad_x, totals)
        return gradients
    for start in range(0, shape.rows, SLAB_ROWS):
        rows, sums = slice(start, start + SLAB_ROWS), list(map(np.zeros_like, totals))
        slab = operands._replace(x=operands.x[rows])
        _add_gradients(choice, shape._replace(rows=len(slab.x)), slab, [], all_grad_y[rows], grad_x[rows], sums)
        for total, part in zip(totals, sums, strict=True):
            total += part
    return gradients


def _add_gradients(
    choice: Choice, shape: Shape, operands: Operands, tape: list[ndarray],
    grad_y: ndarray, grad_x: ndarray, grad_weights: list[ndarray],
) -> None:  # fmt: skip
    parts, partial_x, dtype = threads.count(choice.nanoseconds, shape.trees), grad_x, grad_y.dtype
    if len(grad_x):
        parts = 1 if choice.algorithm == WIDE else max(1, min(parts, WORKSPACE_BYTES // 4 // grad_x.nbytes))
        partial_x = grad_x[None] if parts == 1 else np.zeros((parts, *grad_x.shape), dtype)
    gradients = GradientArrays(partial_x, *grad_weights)
    arguments = operands, grad_y.reshape(-1, shape.outputs), gradients
    if choice.algorithm == WIDE:
        wide.backward(operands, shape, tape, grad_y, gradients)
    elif choice.algorithm == DENSE:
        _run_dense(shape, parts, *arguments)
    else:
        kernels = (walk.replay, walk.replay_team) if tape else (walk.walk, walk.walk_team)
        aside = _no_stash(dtype)
        if shape.rows > 2 * stash.SLAB_ROWS:
            aside = stash.allocate(parts, max(shape.features, shape.outputs), dtype, WORKSPACE_BYTES // 8)
        tape = tape or _tape(shape, parts, dtype, 0)
        threads.run(*kernels, parts, *arguments, *tape, _scratch(shape, parts, dtype), aside)
    if len(partial_x) > 1:
        np.add.reduce(partial_x, out=grad_x)


def _operands(problem: Problem) -> Operands:
    x, split_weight, leaf_weight, split_bias, gamma, routing, *_ = problem
    dtype, gamma = sum_dtype(x), float(gamma)
    rows = as_array(x, dtype)
    return Operands(
        rows,
        as_array(split_weight, dtype),
        as_array(leaf_weight, dtype),
        rows[:0] if split_bias is None else as_array(split_bias, dtype),
        rows.dtype.type(gamma if gamma > 0 else np.nan),
        *loops(routing, rows.dtype),
    )


def _zeros_like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    size = tensor.numel() * dtype.itemsize
    if size < FRESH_PAGES_BYTES:
        return torch.zeros_like(tensor, dtype=dtype)
    # PyTorch would fault in every small page to write zeros over zeros. NumPy asks for large pages, and writes none.
    memory = np.zeros(size + 64, np.uint8)
    return torch.from_numpy(memory[-memory.ctypes.data % 64 :][:size].view(f"f{dtype.itemsize}").reshape(tensor.shape))


def _choose(name: str, shape: Shape, operands: Operands, routing: Routing) -> Choice:
    """The costs are fitted to an AMD EPYC (Zen 3); the kernel suite's map shows how well they choose."""
    rows, features, outputs, trees, depth = shape
    item_size = operands.x.itemsize
    multiplying = math.inf
    if name != "cpu" and _most_dense_parts(shape, item_size):
        padded_rows = -(-rows // dense.VECTOR) * dense.VECTOR
        multiplying = padded_rows * (trees * 2**depth * (2 + 0.08 * (features + outputs)) + 10 * features)
    elif name == "cpu_dense":
        raise ValueError(f"backend 'cpu_dense' has no room for depth {depth} with {features} features; use 'auto'")
    if name != "cpu_dense":
        if routing.reaches_everything:
            splits = leaves = 2**depth
        elif routing.is_probability and not routing.has_gradient:  # its factors are 0 and 1
            splits, leaves = depth, 1
        else:
            splits, leaves = walk.estimate(operands)
        walking = rows * trees * (splits * (2.5 + 0.06 * features) + leaves * (10 + 0.12 * features + 0.2 * outputs))
        if walking <= multiplying:
            return Choice(WALK, int(walking), int(rows * trees * leaves))
    return Choice(WIDE if wide.suits(shape, item_size) else DENSE, int(multiplying), 0)


@lru_cache
def _most_dense_parts(shape: Shape, item_size: int) -> int:
    return WORKSPACE_BYTES // 2 // (math.prod(dense.scratch_shape(shape)) * item_size)


def _run_dense(shape: Shape, parts: int, operands: Operands, y: ndarray, gradients: GradientArrays) -> None:
    parts = min(parts, _most_dense_parts(shape, y.itemsize))
    dtype = torch.float32 if y.itemsize == 4 else torch.float64
    # PyTorch aligns to a cache line, and NumPy does not.
    scratch = torch.empty(parts, *dense.scratch_shape(shape), dtype=dtype, device=CPU)
    threads.run(dense.visit, dense.visit_team, parts, operands, y, gradients, scratch.numpy())


def _tape(shape: Shape, parts: int, dtype: np.dtype, paths: float) -> list[ndarray]:
    """Room in each part for the longest list, and for this many more paths if the workspace allows."""
    room = WORKSPACE_BYTES // 2 // (parts * (16 + 2 * dtype.itemsize))
    # Three times the estimate, which is rough; pages that are never written take no memory.
    paths = min(3 * paths, room) if paths < 2 * room else 0
    entries = _entries(shape, int(paths))
    return [np.empty((parts, 4, entries), np.uint32), np.empty((parts, 2, entries), dtype)]


def _scratch(shape: Shape, parts: int, dtype: np.dtype) -> ndarray:
    return np.empty((parts, walk.SCRATCH_ROWS, _entries(shape, 0)), dtype)


def _entries(shape: Shape, extra: int) -> int:
    """The longest list and `extra`, in an odd number of cache lines, which keeps rows out of each other's sets."""
    return (extra + min(walk.MAX_PATHS, shape.rows << shape.depth) + 32) // 16 * 16 | 16


@cache
def _no_stash(dtype: np.dtype) -> stash.Stash:
    return stash.allocate(0, 0, dtype, 0)
