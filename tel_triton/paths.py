"""Where rows go: every leaf's probability, or a list of the nodes reached."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import reference
from .checks import check_splits
from .problem import WORKSPACE_BYTES, as_tensor, sum_dtype
from .routing import Routing


def leaf_probabilities(
    x: Tensor,
    split_weight: Tensor,
    split_bias: Tensor | None = None,
    *,
    gamma: float | Tensor = 1.0,
    routing: str | Routing = "smooth_step",
) -> Tensor:
    """The probability of every leaf: [..., trees, leaves]. For deep trees, `decision_path` is far smaller."""
    check_splits(x, split_weight, split_bias, gamma)
    rows, gamma = x.reshape(-1, x.shape[-1]), as_tensor(gamma, x)
    probability = reference.leaf_probabilities(rows, split_weight, split_bias, gamma, Routing.named(routing))
    return probability.reshape(*x.shape[:-1], *probability.shape[1:]).to(x.dtype)


class DecisionPath(NamedTuple):
    """One entry per node reached, sorted by row, tree and node. Leaf i is node `leaves - 1 + i`."""

    row: Tensor  # with x's leading dimensions flattened
    tree: Tensor
    node: Tensor
    probability: Tensor


def decision_path(
    x: Tensor,
    split_weight: Tensor,
    split_bias: Tensor | None = None,
    *,
    gamma: float | Tensor = 1.0,
    routing: str | Routing = "smooth_step",
) -> DecisionPath:
    """The splits and leaves that each row reaches, at a cost that follows their number."""
    check_splits(x, split_weight, split_bias, gamma)
    trees, splits, features = split_weight.shape
    dtype, routing, gamma = sum_dtype(x), Routing.named(routing), as_tensor(gamma, x)
    rows = reference.splits_input(x.reshape(-1, features), dtype, routing)
    if not routing.has_gradient:
        split_weight = reference.splits_input(split_weight, dtype, routing)
    pair = torch.arange(len(rows) * trees, device=x.device)
    levels = [DecisionPath(pair // trees, pair % trees, torch.zeros_like(pair), torch.ones_like(pair, dtype=dtype))]
    for _ in range(splits.bit_length()):
        row, tree, node, probability = levels[-1]
        logit = _Dots.apply(rows, split_weight, row, tree, node)
        if split_bias is not None:
            logit = logit + reference.splits_input(split_bias[tree, node], dtype, routing)
        parent, side = reference.branches(logit.detach(), gamma.detach(), routing.counting).nonzero().T
        factor = reference.branches(logit, gamma, routing)[parent, side]
        levels.append(
            DecisionPath(row[parent], tree[parent], 2 * node[parent] + 1 + side, probability[parent] * factor)
        )
    row, tree, node, probability = map(torch.cat, zip(*levels, strict=True))
    order = (row * trees + tree).argsort(stable=True)
    return DecisionPath(row[order], tree[order], node[order], probability[order].to(x.dtype))


class _Dots(torch.autograd.Function):
    """x[row] · weight[tree, node] for each entry. Autograd would keep both gathered rows of every one."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, weight: Tensor, *index: Tensor) -> Tensor:
        return torch.cat([(x[row] * weight[tree, node]).sum(1) for row, tree, node in _chunks(x, *index)])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad_dots: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (x, weight, *index), (wants_x, wants_weight, *_) = ctx.saved_tensors, ctx.needs_input_grad
        grad_x = grad_dots.new_zeros(x.shape) if wants_x else None
        grad_weight = grad_dots.new_zeros(weight.shape) if wants_weight else None
        for row, tree, node, scale in _chunks(x, *index, grad_dots[:, None]):
            if grad_x is not None:
                grad_x.index_add_(0, row, scale * weight[tree, node])
            if grad_weight is not None:
                grad_weight.index_put_((tree, node), scale * x[row], accumulate=True)
        return grad_x, grad_weight, None, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        (x, weight, *index), (x_tangent, weight_tangent, *_) = ctx.saved_tensors, tangents
        return _Dots.apply(x_tangent, weight, *index) + _Dots.apply(x, weight_tangent, *index)


def _chunks(x: Tensor, *columns: Tensor) -> Iterator[tuple[Tensor, ...]]:
    most_entries = max(1, WORKSPACE_BYTES // (32 * x.shape[-1]))
    return zip(*(column.split(most_entries) for column in columns), strict=True)
