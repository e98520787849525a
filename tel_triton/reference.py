"""The specification: the model's formulas in plain PyTorch, on every node. Autograd finds their derivatives."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .problem import Problem, sum_dtype
from .routing import Routing

ONNX_BYTES_PER_LEAF = 32  # for each row and tree, in onnxruntime
ONNX_WARNING_BYTES = 2 * 10**6  # for each row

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


def branches(logit: Tensor, gamma: Tensor, routing: Routing) -> Tensor:
    """The factors on the left and right branch, along a new last dimension. A NaN logit gives NaN on both."""
    gamma = torch.where(gamma > 0, gamma, torch.nan).to(logit)
    if routing.has_gradient and not routing.reaches_everything:
        logit = logit.clamp(-gamma / 2, gamma / 2)  # far outside the band a curve may overflow, and spoil the gradient
    factors = routing.branches.run(PRIMITIVES | {"constant": lambda value: gamma.new_full((), value)}, logit, gamma)
    return torch.stack([factor.expand_as(logit) for factor in factors], dim=-1)


def splits_input(tensor: Tensor, dtype: torch.dtype, routing: Routing) -> Tensor:
    """In the dtype of sums. Under a routing with no gradient it gets zeros, which a NaN elsewhere cannot spoil."""
    tensor = tensor.to(dtype)
    return tensor if routing.has_gradient else tensor.where(tensor.new_zeros((), dtype=torch.bool), tensor.detach())


def leaf_probabilities(
    x: Tensor, split_weight: Tensor, split_bias: Tensor | None, gamma: Tensor, routing: Routing
) -> Tensor:
    """[rows, features] -> [rows, trees, leaves], in the dtype of sums."""
    dtype = sum_dtype(x)
    logit = _einsum("bp,tnp->btn", splits_input(x, dtype, routing), splits_input(split_weight, dtype, routing))
    if split_bias is not None:
        logit = logit + splits_input(split_bias, dtype, routing)
    factors = branches(logit, gamma, routing)
    probability = torch.ones_like(logit[..., :1])
    while (width := probability.shape[-1]) <= logit.shape[-1]:
        parent, level = probability[..., None], factors[:, :, width - 1 : 2 * width - 1]
        # A NaN split must not spoil the rows that never get to it.
        probability = (parent * torch.where((parent == 0) & level.isnan(), 0, level)).flatten(2)
    return probability


def tree_ensemble(problem: Problem) -> Tensor:
    x, split_weight, leaf_weight, split_bias, _, routing, sum_trees, output_dtype = problem
    probability = leaf_probabilities(x, split_weight, split_bias, problem.gamma_tensor(), routing)
    y = _einsum("btl,tlk->bk" if sum_trees else "btl,tlk->btk", probability, leaf_weight.to(probability.dtype))
    return y.to(output_dtype)


def for_onnx(problem: Problem) -> Tensor:
    """ONNX has no operator for the kernels, so it takes the formulas, with their memory."""
    trees, leaves, _ = problem.leaf_weight.shape
    if (row_bytes := int(trees * leaves) * ONNX_BYTES_PER_LEAF) > ONNX_WARNING_BYTES:
        warnings.warn(
            f"in ONNX this layer visits every node, and needs about {row_bytes / 1e6:.0f} MB for each row of a batch; "
            "run it on a few rows at a time, or use torch.export, which keeps the sparse kernels",
            stacklevel=2,
        )
    return tree_ensemble(problem)


def _einsum(equation: str, a: Tensor, b: Tensor) -> Tensor:
    """A product that autocast leaves alone: 1 / gamma would magnify a rounded logit's error."""
    if a.is_meta:
        return torch.einsum(equation, a, b)
    with torch.autocast(a.device.type, enabled=False):
        return torch.einsum(equation, a, b)
