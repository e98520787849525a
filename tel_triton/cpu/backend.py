"""The CPU backend's launches, and the choice that "auto" makes between the walk and dense products."""

import math

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ..problem import HARD, LOGISTIC, SLAB_ROWS, WORKSPACE_BYTES, Gradients, Memo, Problem, Shape, Wanted, sum_dtype
from . import dense, threads, walk, wide
from .arrays import Model, as_array

FRESH_PAGES_BYTES = 2**25  # from here on, glibc maps new pages for every allocation


def forward(problem: Problem, name: str, keep: bool) -> tuple[Tensor, Memo]:
    y, tapes = _forward(problem, name, keep)
    return y, (problem.copy_of_gamma(), *tapes) if keep else ()


def backward(problem: Problem, name: str, memo: Memo, grad_y: Tensor, wanted: Wanted) -> Gradients:
    dtype = sum_dtype(problem.x)
    gradients = Gradients._make(
        _zeros_like(tensor, dtype) if want and tensor is not None else None
        for tensor, want in zip(problem.inputs, wanted, strict=True)
    )
    _add_slabs(problem, name, memo[1:], grad_y.to(dtype), gradients)
    return gradients


def _zeros_like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    size = tensor.numel() * dtype.itemsize
    if size < FRESH_PAGES_BYTES:
        return torch.zeros_like(tensor, dtype=dtype)
    # PyTorch would fault in every small page to write zeros over zeros. NumPy asks for large pages, and writes none.
    memory = np.zeros(size + 64, np.uint8)
    return torch.from_numpy(memory[-memory.ctypes.data % 64 :][:size].view(f"f{dtype.itemsize}").reshape(tensor.shape))


def _forward(problem: Problem, name: str, keep: bool) -> tuple[Tensor, Memo]:
    shape, model = problem.shape, _model(problem)
    x, weight, _, bias = model[:4]
    is_dense, nanoseconds, paths = _choose(name, shape, model)
    if is_dense and wide.suits(shape, x.itemsize):
        return wide.forward(_as_problem(model, problem.sum_trees))
    y, nothing = np.zeros(problem.output_shape, x.dtype), weight[:0]
    arguments = model, y.reshape(-1, shape.outputs), (nothing, nothing, nothing, bias[:0])
    parts = threads.count(nanoseconds / 2, shape.rows)
    if is_dense:
        _run_dense(shape, parts, arguments)
        return torch.from_numpy(y), ()
    keep = keep and shape.rows <= SLAB_ROWS
    links, values = _tape(shape, parts, x.dtype, paths / parts if keep else 0)
    threads.run(walk.walk, walk.walk_team, parts, *arguments, links, values, _scratch(shape, parts, x.dtype))
    is_kept = keep and all(links[:, walk.SIZE, 0].tolist())
    return torch.from_numpy(y), (torch.from_numpy(links), torch.from_numpy(values)) if is_kept else ()


def _add_slabs(problem: Problem, name: str, memo: Memo, grad_y: Tensor, gradients: Gradients) -> None:
    if problem.x.shape[0] <= SLAB_ROWS or gradients.weight_bytes > WORKSPACE_BYTES // 4:
        return _backward(problem, name, memo, grad_y, gradients)
    for start in range(0, len(problem.x), SLAB_ROWS):
        rows = slice(start, start + SLAB_ROWS)
        sums = [None if total is None else torch.zeros_like(total) for total in gradients[1:]]
        slab = Gradients(gradients.of_rows(rows).x, *sums)
        _backward(problem._replace(x=problem.x[rows]), name, (), grad_y[rows], slab)
        for total, part in zip(gradients[1:], sums, strict=True):
            if total is not None and part is not None:
                total += part


def _backward(problem: Problem, name: str, memo: Memo, grad_y: Tensor, gradients: Gradients) -> None:
    shape, model = problem.shape, _model(problem)
    x, weight, _, bias = model[:4]
    if memo:  # the walk's tape, or else `wide`'s logits
        is_dense, parts = len(memo) == 1, min(memo[0].shape[0], shape.trees)
    else:
        is_dense, nanoseconds, _ = _choose(name, shape, model)
        parts = threads.count(nanoseconds, shape.trees)
    if is_dense and wide.suits(shape, x.itemsize):
        return wide.backward(_as_problem(model, problem.sum_trees), memo, grad_y, gradients)

    partial_x = weight[:0]
    if gradients.x is not None:  # parts share the rows, so each needs a gradient of its own
        parts = max(1, min(parts, WORKSPACE_BYTES // 4 // x.nbytes))
        partial_x = gradients.x.numpy()[None] if parts == 1 else np.zeros((parts, *x.shape), x.dtype)
    arrays = (
        partial_x,
        weight[:0] if gradients.split_weight is None else gradients.split_weight.numpy(),
        weight[:0] if gradients.leaf_weight is None else gradients.leaf_weight.numpy(),
        bias[:0] if gradients.split_bias is None else gradients.split_bias.numpy(),
    )
    arguments = model, as_array(grad_y).reshape(-1, shape.outputs), arrays
    if is_dense:
        _run_dense(shape, parts, arguments)
    else:
        kernels = (walk.replay, walk.replay_team) if memo else (walk.walk, walk.walk_team)
        tape = map(Tensor.numpy, memo) if memo else _tape(shape, parts, x.dtype, 0)
        threads.run(*kernels, parts, *arguments, *tape, _scratch(shape, parts, x.dtype))
    if gradients.x is not None and parts > 1:
        np.add.reduce(partial_x, out=gradients.x.numpy())


def _model(problem: Problem) -> Model:
    dtype, gamma = sum_dtype(problem.x), float(problem.gamma)
    x, split_weight, leaf_weight, *bias = [
        as_array(tensor.to(dtype)) for tensor in problem.inputs if tensor is not None
    ]
    return (
        x,
        split_weight,
        leaf_weight,
        bias[0] if bias else x[:0],
        x.dtype.type(gamma if gamma > 0 else np.nan),
        problem.routing,
    )


def _as_problem(model: Model, sum_trees: bool) -> Problem:
    """The model's arrays as tensors, which now all have the dtype of sums."""
    x, split_weight, leaf_weight, bias, gamma = (torch.from_numpy(np.asarray(array)) for array in model[:5])
    return Problem(x, split_weight, leaf_weight, bias if len(bias) else None, gamma, model[5], sum_trees, x.dtype)


def _choose(name: str, shape: Shape, model: Model) -> tuple[bool, float, float]:
    """Whether to go dense, one thread's nanoseconds for both passes, and the number of leaves reached.

    The costs are fitted to an AMD EPYC (Zen 3); the kernel suite's map shows how well they choose.
    """
    rows, features, outputs, trees, depth = shape
    splits, leaves = depth, 1.0
    if model[5] == LOGISTIC:
        splits = leaves = 2**depth
    elif model[5] != HARD:
        splits, leaves = walk.estimate(model)
    walking = rows * trees * (splits * (2.5 + 0.06 * features) + leaves * (10 + 0.12 * features + 0.2 * outputs))
    padded_rows = -(-rows // dense.VECTOR) * dense.VECTOR
    multiplying = padded_rows * (trees * 2**depth * (2 + 0.08 * (features + outputs)) + 10 * features)
    most_parts = _most_dense_parts(shape, model[0].itemsize)
    if name == "cpu_dense" and most_parts == 0:
        raise ValueError(f"backend 'cpu_dense' has no room for depth {depth} with {features} features; use 'auto'")
    is_dense = name == "cpu_dense" or (name == "auto" and multiplying < walking and most_parts > 0)
    return is_dense, multiplying if is_dense else walking, rows * trees * leaves


def _most_dense_parts(shape: Shape, item_size: int) -> int:
    return WORKSPACE_BYTES // 2 // (math.prod(dense.scratch_shape(shape)) * item_size)


def _run_dense(shape: Shape, parts: int, arguments: tuple) -> None:
    y = arguments[1]
    parts = min(parts, _most_dense_parts(shape, y.itemsize))
    # PyTorch aligns to a cache line, and NumPy does not.
    scratch = torch.empty(
        (parts, *dense.scratch_shape(shape)), dtype=torch.float32 if y.itemsize == 4 else torch.float64, device="cpu"
    )
    threads.run(dense.visit, dense.visit_team, parts, *arguments, scratch.numpy())


def _tape(shape: Shape, parts: int, dtype: np.dtype, paths: float) -> tuple[ndarray, ndarray]:
    """Room in each part for the longest list, and for this many more paths if the workspace allows."""
    room = WORKSPACE_BYTES // 2 // (parts * (16 + 2 * dtype.itemsize))
    # Three times the estimate, which is rough; pages that are never written take no memory.
    paths = min(3 * paths, room) if paths < 2 * room else 0
    entries = _entries(shape, int(paths))
    return np.empty((parts, 4, entries), np.uint32), np.empty((parts, 2, entries), dtype)


def _scratch(shape: Shape, parts: int, dtype: np.dtype) -> ndarray:
    return np.empty((parts, walk.SCRATCH_ROWS, _entries(shape, 0)), dtype)


def _entries(shape: Shape, extra: int) -> int:
    """The longest list and `extra`, in an odd number of cache lines, which keeps rows out of each other's sets."""
    return (extra + min(walk.MAX_PATHS, shape.rows << shape.depth) + 32) // 16 * 16 | 16
