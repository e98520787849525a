"""The CPU backend's launches, and the choice that "auto" makes between the walk and dense products."""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from .. import products
from ..problem import HARD, LOGISTIC, WORKSPACE_BYTES, Gradients, Memo, Problem, Shape
from . import dense, threads, walk
from .routing import scalar_gamma

MAX_DENSE_DEPTH = 16  # a chunk of a deeper tree has too few rows to fill a vector


def forward(problem: Problem, name: str, keep: bool) -> tuple[Tensor, Memo]:
    problem = problem.upcast()
    shape, model = problem.shape, _model(problem)
    nanoseconds, paths = _walk_cost(shape, model)
    if name == "auto" and _dense_nanoseconds(shape) < nanoseconds:
        return products.forward(problem, dense.ROUTER)
    x, weight, _, bias = model[:4]
    y, nothing = np.zeros(problem.output_shape, x.dtype), weight[:0]
    parts = threads.count(nanoseconds / 2, shape.rows)
    # Twice the estimate, which is rough; pages that are never written take no memory.
    links, values = _tape(shape, parts, x.dtype, 2 * paths / parts if keep else 0)
    no_gradients = nothing, nothing, nothing, bias[:0]
    threads.run(
        walk.walk, walk.walk_team, parts, model, y.reshape(-1, shape.outputs), no_gradients, links, values
    )
    is_kept = keep and all(links[:, walk.SIZE, 0].tolist())
    return torch.from_numpy(y), (torch.from_numpy(links), torch.from_numpy(values)) if is_kept else ()


def backward(problem: Problem, name: str, memo: Memo, grad_y: Tensor, gradients: Gradients) -> None:
    problem = problem.upcast()
    if len(memo) == 1:
        return products.backward(problem, dense.ROUTER, memo, grad_y, gradients)
    shape, model = problem.shape, _model(problem)
    x, weight, _, bias = model[:4]
    if memo:
        links, values = memo[0].numpy(), memo[1].numpy()
        parts = min(len(links), shape.trees)
    else:
        nanoseconds, _ = _walk_cost(shape, model)
        if name == "auto" and _dense_nanoseconds(shape) < nanoseconds:
            return products.backward(problem, dense.ROUTER, (), grad_y, gradients)
        parts = threads.count(nanoseconds, shape.trees)

    grad_x, grad_weight, grad_leaf, grad_bias = (
        None if tensor is None else tensor.numpy() for tensor in gradients
    )
    partial_x = weight[:0]
    if grad_x is not None:  # parts share the rows, so each needs a gradient of its own
        parts = max(1, min(parts, WORKSPACE_BYTES // 4 // grad_x.nbytes))
        partial_x = grad_x[None] if parts == 1 else np.zeros((parts, *x.shape), x.dtype)
    arrays = (
        partial_x,
        weight[:0] if grad_weight is None else grad_weight,
        weight[:0] if grad_leaf is None else grad_leaf,
        bias[:0] if grad_bias is None else grad_bias,
    )
    arguments, scratch = (
        (model, grad_y.numpy().reshape(-1, shape.outputs), arrays),
        _tape(shape, parts, x.dtype, 0),
    )
    if memo:
        threads.run(walk.replay, walk.replay_team, parts, *arguments, links, values, scratch[1])
    else:
        threads.run(walk.walk, walk.walk_team, parts, *arguments, *scratch)
    if grad_x is not None and parts > 1:
        np.add.reduce(partial_x, out=grad_x)


def _model(problem: Problem) -> walk.Model:
    x = problem.x.numpy()
    bias = x[:0] if problem.split_bias is None else problem.split_bias.numpy()
    return (
        x,
        problem.split_weight.numpy(),
        problem.leaf_weight.numpy(),
        bias,
        scalar_gamma(problem),
        problem.routing,
    )


def _tape(shape: Shape, parts: int, dtype: np.dtype, paths: float) -> tuple[ndarray, ndarray]:
    """Room in each part for the longest list, and for this many more paths if the workspace allows."""
    if parts * paths * 5 * (4 + dtype.itemsize) > WORKSPACE_BYTES // 2:
        paths = 0
    # The odd multiple of a cache line keeps the tape's rows out of each other's cache sets.
    entries = (int(paths) + min(walk.MAX_PATHS, shape.rows << shape.depth) + 32) // 16 * 16 | 16
    return np.empty((parts, 5, entries), np.uint32), np.empty((parts, 5, entries), dtype)


def _walk_cost(shape: Shape, model: walk.Model) -> tuple[float, float]:
    """One thread's time for both passes, and the number of paths."""
    splits, leaves = shape.depth, 1.0
    if model[5] == LOGISTIC:
        splits = leaves = 2**shape.depth
    elif model[5] != HARD:
        splits, leaves = walk.estimate(model)
    pairs = shape.rows * shape.trees
    per_split, per_leaf = 2.5 + 0.06 * shape.features, 10 + 0.12 * shape.features + 0.2 * shape.outputs
    return pairs * (splits * per_split + leaves * per_leaf), pairs * leaves


def _dense_nanoseconds(shape: Shape) -> float:
    if shape.depth > MAX_DENSE_DEPTH:
        return float("inf")
    per_node = 4 + 0.1 * (shape.features + shape.outputs)
    return 300_000 + (shape.rows + 16) * shape.trees * 2**shape.depth * per_node
