"""The specification: the model's formulas in plain PyTorch, on every node."""

import torch
from torch import Tensor

from .problem import HARD, LOGISTIC, REACHED, SQUARED, Problem, sum_dtype


def branches(logit: Tensor, gamma: Tensor, routing: int) -> tuple[Tensor, Tensor]:
    """The factors on the left and right branch. A NaN logit gives NaN on both."""
    gamma = torch.where(gamma > 0, gamma, torch.nan)
    if routing == HARD:
        left = torch.where(logit.isnan(), logit, (logit >= 0).to(logit.dtype))
        return left, 1 - left
    if routing == LOGISTIC:
        return torch.sigmoid(6 * logit / gamma), torch.sigmoid(-6 * logit / gamma)
    # 1 - S(t) is S(-t), which does not round to zero inside the band as the subtraction would.
    u, v = (((gamma / 2 + side) / gamma).clamp(0, 1) for side in (logit, -logit))
    if routing == REACHED:
        return (u != 0).to(logit.dtype), (v > 0).to(logit.dtype)
    left, right = u * u * (3 - 2 * u), v * v * (3 - 2 * v)
    return (left * left, right * right) if routing == SQUARED else (left, right)


def leaf_probabilities(
    x: Tensor, split_weight: Tensor, split_bias: Tensor | None, gamma: Tensor, routing: int
) -> Tensor:
    """[rows, features] -> [rows, trees, leaves], in the dtype of sums."""
    dtype = sum_dtype(x)
    logit = _einsum("bp,tnp->btn", x.to(dtype), split_weight.to(dtype))
    if split_bias is not None:
        logit = logit + split_bias.to(dtype)
    factors = torch.stack(branches(logit, gamma.to(dtype), routing), dim=-1)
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


def _einsum(equation: str, a: Tensor, b: Tensor) -> Tensor:
    """A product that autocast leaves alone: 1 / gamma would magnify a rounded logit's error."""
    if a.is_meta:
        return torch.einsum(equation, a, b)
    with torch.autocast(a.device.type, enabled=False):
        return torch.einsum(equation, a, b)
