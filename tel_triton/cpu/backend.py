"""The CPU backend's launches, and the choice that "auto" makes between the walk and dense products."""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from .. import products
from ..problem import HARD, LOGISTIC, WORKSPACE_BYTES, Gradients, Problem, Shape
from . import threads
from .dense import route
from .walk import estimate_visits, walk

CHUNK_LEAVES = 2**20
MAX_DENSE_DEPTH = 16  # a chunk of a deeper tree has too few rows to fill a vector


def forward(problem: Problem, name: str) -> tuple[Tensor, Tensor | None]:
    problem = problem.upcast()
    shape, inputs = problem.shape, _walk_inputs(problem)
    nanoseconds = _walk_nanoseconds(problem, shape, inputs)
    if name == "auto" and _dense_nanoseconds(shape) < nanoseconds:
        return products.forward(problem, ROUTER)
    y = np.zeros(problem.output_shape, inputs[0].dtype)
    matrix, vector = inputs[0][:0], inputs[3][:0]
    outputs = y.reshape(-1, shape.outputs), matrix, matrix, matrix, vector
    # Threads take rows, so the order of a row's sum does not depend on how many there are.
    threads.share(
        lambda _, start, stop: walk(*inputs, *outputs, start, stop, 0, shape.trees),
        shape.rows,
        threads.count(nanoseconds / 3, shape.rows),
    )
    return torch.from_numpy(y), None


def backward(
    problem: Problem, name: str, logits: Tensor | None, grad_y: Tensor, gradients: Gradients
) -> None:
    problem = problem.upcast()
    if logits is not None:
        return products.backward(problem, ROUTER, logits, grad_y, gradients)
    shape, inputs = problem.shape, _walk_inputs(problem)
    nanoseconds = _walk_nanoseconds(problem, shape, inputs)
    if name == "auto" and _dense_nanoseconds(shape) < nanoseconds:
        return products.backward(problem, ROUTER, None, grad_y, gradients)
    matrix, vector = inputs[0][:0], inputs[3][:0]
    grad_x, grad_weight, grad_leaf = (matrix if g is None else _matrix(g) for g in gradients[:3])
    grad_bias = vector if gradients.split_bias is None else gradients.split_bias.numpy().reshape(-1)
    # Threads take trees, so each owns its weights' gradients, and all but the first need their own grad_x.
    count = threads.count(nanoseconds * 2 / 3, min(shape.trees, 1 + WORKSPACE_BYTES // (grad_x.nbytes + 1)))
    grad_xs, grad_out = [grad_x, *(np.zeros_like(grad_x) for _ in range(count - 1))], _matrix(grad_y)
    threads.share(
        lambda part, start, stop: walk(
            *inputs, grad_out, grad_xs[part], grad_weight, grad_leaf, grad_bias, 0, shape.rows, start, stop
        ),
        shape.trees,
        count,
    )
    for partial in grad_xs[1:]:
        grad_x += partial


def _matrix(tensor: Tensor) -> ndarray:
    return tensor.numpy(force=True).reshape(-1, tensor.shape[-1])


def _gamma(problem: Problem) -> np.floating:
    gamma = problem.gamma.numpy()[()]
    return gamma if gamma > 0 else type(gamma)(np.nan)


def _walk_inputs(problem: Problem) -> tuple:
    x, weight, leaf = map(_matrix, problem[:3])
    bias = x[0, :0] if problem.split_bias is None else problem.split_bias.numpy(force=True).reshape(-1)
    return x, weight, leaf, bias, _gamma(problem), problem.routing, problem.split_weight.shape[1].bit_length()


def _walk_nanoseconds(problem: Problem, shape: Shape, inputs: tuple) -> float:
    x, weight, _, bias, gamma, routing, depth = inputs
    if routing == LOGISTIC:
        visits = 2**depth - 1
    else:
        visits = depth if routing == HARD else estimate_visits(x, weight, bias, gamma, depth)
    return shape.rows * shape.trees * visits * (20 + 0.3 * shape.features + 0.2 * shape.outputs)


def _dense_nanoseconds(shape: Shape) -> float:
    if shape.depth > MAX_DENSE_DEPTH:
        return float("inf")
    return 100_000 + (shape.rows + 16) * shape.trees * 2**shape.depth * (
        3 + 0.1 * (shape.features + shape.outputs)
    )


def _route(problem: Problem, logits: Tensor, leaves: Tensor, grad_logits: Tensor | None = None) -> None:
    array = logits.numpy()
    arrays = array, leaves.numpy(), array[:0] if grad_logits is None else grad_logits.numpy()
    gamma, trees = _gamma(problem), len(array)
    threads.share(
        lambda _, start, stop: route(*arrays, gamma, problem.routing, start, stop),
        trees,
        threads.count(array.size, trees),
    )


ROUTER = products.Router(_route, _route, CHUNK_LEAVES)
