"""The Triton backends' launches, and the part of the choice between them that shapes alone settle."""

from enum import Enum, auto

import torch
from torch import Tensor

from .. import wide
from ..problem import Gradients, Memo, Problem, Shape, Wanted, sum_dtype
from ..routing import HARD
from . import choice, dense, sparse, tiles
from .card import on_device_of
from .program import cdiv
from .wide import launch_route, suits_wide


class Method(Enum):
    SPARSE = auto()
    DENSE = auto()
    WIDE = auto()  # dense, by library products
    PROBE = auto()  # sparse or dense, chosen on the device


def forward(problem: Problem, name: str, keep: bool) -> tuple[Tensor, Memo]:
    gamma = problem.copy_of_gamma()
    y, tapes = _forward(problem._replace(gamma=gamma), name)
    return y, (gamma, *tapes)


def backward(problem: Problem, name: str, memo: Memo, grad_y: Tensor, wanted: Wanted) -> Gradients:
    dtype = sum_dtype(problem.x)
    gradients = Gradients._make(
        torch.zeros_like(tensor, dtype=dtype) if want and tensor is not None else None
        for tensor, want in zip(problem.inputs, wanted, strict=True)
    )
    _backward(problem, name, memo[1:], grad_y.to(dtype), gradients)
    return gradients


def _forward(problem: Problem, name: str) -> tuple[Tensor, Memo]:
    shape, method, plan, break_even = _prepare(problem, name)
    with on_device_of(problem.x, name):
        if method is Method.WIDE:
            return wide.forward(problem, launch_route)
        votes = choice.probe(problem, plan.walk, break_even) if method is Method.PROBE else None
        groups = cdiv(shape.trees, plan.tree_step) if problem.sum_trees else 1
        held = min(plan.walk.y_held * plan.walk.chunk, plan.dense_forward.y_held * plan.dense_forward.y_chunk)
        gamma = problem.gamma_tensor()
        allocate = gamma.new_empty if shape.outputs <= held else gamma.new_zeros
        y = allocate(problem.output_shape if groups == 1 else (groups, *problem.output_shape))
        if method is not Method.DENSE:
            sparse.forward(problem, plan.walk, votes, y, plan.tree_step)
        if method is not Method.SPARSE:
            dense.forward(problem, plan.dense_forward, votes, y, plan.tree_step)
        # Partial sums and not atomics, so that the output is the same on every run.
        return y if groups == 1 else y.sum(0), () if votes is None else (votes,)


def _backward(problem: Problem, name: str, memo: Memo, grad_y: Tensor, gradients: Gradients) -> None:
    _, method, plan, break_even = _prepare(problem, name)
    with on_device_of(problem.x, name):
        if method is Method.WIDE:
            return wide.backward(problem, launch_route, memo, grad_y, gradients)
        votes = None
        if method is Method.PROBE:
            votes = memo[0] if memo else choice.probe(problem, plan.walk, break_even)
        if method is not Method.DENSE:
            sparse.backward(problem, plan.walk, votes, grad_y, gradients, plan.tree_step)
        if method is not Method.SPARSE:
            dense.backward(problem, plan.dense_backward, votes, grad_y, gradients, plan.row_step)


def _prepare(problem: Problem, name: str) -> tuple[Shape, Method, tiles.Plan, float]:
    shape, settings = problem.shape, tiles.settings_for(problem.x.device)
    is_double = problem.x.dtype == torch.float64
    break_even = settings.dense_share * (2**shape.depth - 1)  # splits reached by a row in a tree
    if name == "triton_sparse" or (name == "triton" and (is_double or problem.routing == HARD)):
        method = Method.SPARSE
    elif suits_wide(problem):
        method = Method.WIDE
    elif name == "triton_dense" or problem.routing.reaches_everything or shape.depth > break_even:
        method = Method.DENSE
    else:
        method = Method.PROBE
    return shape, method, tiles.plan(shape, problem.sum_trees, is_double, settings), break_even
