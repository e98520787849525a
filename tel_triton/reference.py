"""The specification: the model's formulas in plain PyTorch, on every node. Autograd finds their derivatives."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .formula import Formula
from .problem import Problem, sum_dtype
from .routing import Routing

PRIMITIVES: dict[str, Callable[..., Any]] = {
    "add": torch.add,
    "subtract": torch.sub,
    "multiply": torch.mul,
    "divide": torch.div,
    # PyTorch's own would have an infinite slope at 0, and no slope at 0: a split that starts at zero would stay there.
    "sqrt": lambda a: torch.where(a > 0, torch.where(a > 0, a, 1).sqrt(), 0 * a),
    "abs": lambda a: torch.where(a < 0, -a, a),
    "decay": lambda a: torch.exp(-a),
    "saturate": lambda a: a.nan_to_num(0).clamp(0, 1),
    "less": torch.lt,
    "less_equal": torch.le,
    "where": torch.where,
}


def run(formula: Formula, first: Tensor, *others: Tensor) -> list[Tensor]:
    primitives = PRIMITIVES | {"constant": lambda value: first.new_full((), value)}
    return [result.expand_as(first) for result in formula.run(primitives, first, *others)]


def branches(logit: Tensor, gamma: Tensor, routing: Routing) -> list[Tensor]:
    """The factors on the left and on the right branch. A NaN logit gives NaN on both."""
    gamma = torch.where(gamma > 0, gamma, torch.nan).to(logit)
    if routing.has_gradient and not routing.reaches_everything:
        logit = logit.clamp(-gamma / 2, gamma / 2)  # far outside the band a curve may overflow, and spoil the gradient
    if routing.bare_curve is None:
        return run(routing.branches, logit, gamma)
    # The same numbers without `where`, which takes PyTorch ten times as long as a product.
    is_left = (logit >= 0).to(logit)
    sign = 2 * is_left - 1
    (minor,) = run(routing.bare_curve, (gamma / 2 - sign * logit) / gamma)
    minor = sign * minor
    return [is_left - minor, (1 - is_left) + minor]


def splits_input(tensor: Tensor, dtype: torch.dtype, routing: Routing) -> Tensor:
    """In the dtype of sums. Under a routing with no gradient it gets zeros, which a NaN elsewhere cannot spoil."""
    tensor = tensor.to(dtype)
    return tensor if routing.has_gradient else tensor.where(tensor.new_zeros((), dtype=torch.bool), tensor.detach())


def leaf_probabilities(
    x: Tensor, split_weight: Tensor, split_bias: Tensor | None, gamma: Tensor, routing: Routing
) -> Tensor:
    """[rows, features] -> [rows, trees, leaves], in the dtype of sums."""
    dtype = sum_dtype(x)
    logit = einsum("bp,tnp->btn", splits_input(x, dtype, routing), splits_input(split_weight, dtype, routing))
    if split_bias is not None:
        logit = logit + splits_input(split_bias, dtype, routing)
    widths = [2**level for level in range(int(split_weight.shape[1]).bit_length())]
    probability = torch.ones_like(logit[..., :1])
    for level in zip(*(side.split(widths, -1) for side in branches(logit, gamma, routing)), strict=True):
        is_unreached = probability == 0  # a NaN split must not spoil the rows that never get to it
        probability = torch.stack([probability * side.masked_fill(is_unreached, 0) for side in level], -1).flatten(2)
    return probability


def tree_ensemble(problem: Problem) -> Tensor:
    x, split_weight, leaf_weight, split_bias, _, routing, sum_trees, output_dtype = problem
    probability = leaf_probabilities(x, split_weight, split_bias, problem.gamma_tensor(), routing)
    y = einsum("btl,tlk->bk" if sum_trees else "btl,tlk->btk", probability, leaf_weight.to(probability.dtype))
    return y.to(output_dtype)


def einsum(equation: str, a: Tensor, b: Tensor) -> Tensor:
    """A product that autocast leaves alone: 1 / gamma would magnify a rounded logit's error."""
    if a.is_meta:
        return torch.einsum(equation, a, b)
    with torch.autocast(a.device.type, enabled=False):
        return torch.einsum(equation, a, b)
