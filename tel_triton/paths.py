"""Where rows go: every leaf's probability, or a list of the nodes reached."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import reference
from .checks import check_splits
from .problem import WORKSPACE_BYTES, as_tensor, sum_dtype
from .routing import Routing

DENSE_ENTRIES_PER_GATHER = 16  # a matrix product finds about this many logits in the time that gathering one takes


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
    trees, _, features = split_weight.shape
    dtype, routing, gamma = sum_dtype(x), Routing.named(routing), as_tensor(gamma, x)
    rows = reference.splits_input(x.reshape(-1, features), dtype, routing)
    if not routing.has_gradient:
        split_weight = reference.splits_input(split_weight, dtype, routing)

    def dots(path: DecisionPath, level: int) -> Tensor:
        row, tree, node, _ = path
        if len(row) * DENSE_ENTRIES_PER_GATHER < len(rows) * trees << level:
            return _Dots.apply(rows, split_weight, row, tree, node)
        first = 2**level - 1
        products = reference.einsum("bp,tnp->btn", rows, split_weight[:, first : 2 * first + 1].to(dtype))
        return products.flatten().index_select(0, ((row * trees + tree) << level) + (node - first))

    found = levels(rows, split_weight, split_bias, gamma, routing, dots)
    row, tree, node, probability = map(torch.cat, zip(*found, strict=True))
    order = (row * trees + tree).argsort(stable=True)
    return DecisionPath(*(column.index_select(0, order) for column in (row, tree, node, probability.to(x.dtype))))


def levels(
    rows: Tensor, split_weight: Tensor, split_bias: Tensor | None, gamma: Tensor, routing: Routing,
    dots: Callable[[DecisionPath, int], Tensor],
) -> Iterator[DecisionPath]:  # fmt: skip
    """The nodes reached at each level, from the roots to the leaves. `dots` gives their logits, less the bias."""
    (trees, splits, _), dtype = split_weight.shape, sum_dtype(rows)
    pair = torch.arange(rows.shape[0] * trees, device=rows.device)
    path = DecisionPath(pair // trees, pair % trees, torch.zeros_like(pair), torch.ones_like(pair, dtype=dtype))
    for level in range(int(splits).bit_length()):
        yield path
        logit = dots(path, level)
        if split_bias is not None:
            logit = logit + reference.splits_input(split_bias[path.tree, path.node], dtype, routing)
        left, right = reference.branches(logit, gamma, routing)
        parent, side = torch.stack(reference.run(routing.taken, left, right), 1).nonzero().unbind(1)
        row, tree, node, probability = (column.index_select(0, parent) for column in path)
        factor = torch.stack([left, right], 1).flatten().index_select(0, 2 * parent + side)
        path = DecisionPath(row, tree, 2 * node + 1 + side, probability * factor)
    yield path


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
