"""Where rows go: every leaf's probability, or a list of the nodes reached."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .. import reference
from .._ops import torch_internals
from ..checks import check_splits
from ..problem import WORKSPACE_BYTES, as_tensor, sum_dtype
from ..reference import DecisionPath
from ..routing import Routing

DENSE_ENTRIES_PER_GATHER = (
    16  # a matrix product finds about this many logits in the time that gathering one takes
)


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
    (trees, splits, features), routing = split_weight.shape, Routing.named(routing)
    logit = reference.logits(x.reshape(-1, features), split_weight, split_bias, routing)
    return (
        _nodes(logit, gamma, routing, leaves_only=True)
        .reshape(*x.shape[:-1], trees, splits + 1)
        .to(x.dtype)
    )


def decision_path(
    x: Tensor,
    split_weight: Tensor,
    split_bias: Tensor | None = None,
    *,
    gamma: float | Tensor = 1.0,
    routing: str | Routing = "smooth_step",
) -> DecisionPath:
    """The splits and leaves that each row reaches. In a deep tree, the cost follows their number."""
    check_splits(x, split_weight, split_bias, gamma)
    (trees, _, features), dtype, routing = split_weight.shape, sum_dtype(x), Routing.named(routing)
    rows = x.reshape(-1, features)
    if _is_small(len(rows), *map(int, split_weight.shape)):
        logit = reference.logits(rows, split_weight, split_bias, routing)
        # A node may be reached though its probability underflows, and is not if it lies to the right of a NaN.
        reached = _nodes(logit.detach(), gamma, routing.counting).nonzero().T.contiguous().unbind()
        return DecisionPath._make((*reached, _nodes(logit, gamma, routing)[reached].to(x.dtype)))
    rows = reference.splits_input(rows, dtype, routing)
    if not routing.has_gradient:
        split_weight = reference.splits_input(split_weight, dtype, routing)

    def dots(path: DecisionPath, level: int) -> Tensor:
        row, tree, node, _ = path
        if len(row) * DENSE_ENTRIES_PER_GATHER < len(rows) * trees << level:
            return _Dots.apply(rows, split_weight, row, tree, node)
        first = 2**level - 1
        products = reference.einsum(
            "bp,tnp->btn", rows, split_weight[:, first : 2 * first + 1].to(dtype)
        )
        return products.flatten().index_select(0, ((row * trees + tree) << level) + (node - first))

    found = reference.reached_levels(
        rows, split_weight, split_bias, as_tensor(gamma, x), routing, dots
    )
    row, tree, node, probability = map(torch.cat, zip(*found, strict=True))
    order = (row * trees + tree).argsort(stable=True)
    return DecisionPath(
        *(column.index_select(0, order) for column in (row, tree, node, probability.to(x.dtype)))
    )


def _is_small(rows: int, trees: int, splits: int, features: int) -> bool:
    """Whether to visit every node. The costs are nanoseconds on an AMD EPYC, for a row that reaches a few leaves."""
    pairs, depth = rows * trees, splits.bit_length()
    has_room = (
        splits <= 16 * depth or 32 * pairs * splits <= WORKSPACE_BYTES
    )  # the first is about what lists take
    visiting = trees * splits * (rows * (12 + 0.04 * features) + 0.3 * features)
    return has_room and visiting <= depth * (3e5 + pairs * (300 + features))


def _nodes(
    logit: Tensor, gamma: float | Tensor, routing: Routing, leaves_only: bool = False
) -> Tensor:
    """From [rows, trees, splits], the probabilities of all the nodes in order, or of the leaves."""
    has_learned_gamma = isinstance(gamma, Tensor) and gamma.requires_grad
    if has_learned_gamma or not (logit.is_cpu and torch_internals.is_eager(logit, gamma)):
        return _reference_nodes(logit, gamma, routing, leaves_only)
    run = _Nodes.apply if logit.requires_grad else _cpu_nodes
    return run(logit.contiguous(), float(gamma), routing, leaves_only)


def _reference_nodes(
    logit: Tensor, gamma: float | Tensor, routing: Routing, leaves_only: bool
) -> Tensor:
    *levels, leaves = reference.descend(logit, as_tensor(gamma, logit), routing)
    return leaves if leaves_only else torch.cat([*levels, leaves], -1)


def _cpu_nodes(logit: Tensor, gamma: float, routing: Routing, leaves_only: bool) -> Tensor:
    from ..cpu import nodes  # Numba is imported on first use, as in `dispatch`

    rows, trees, splits = logit.shape
    probability = logit.new_empty(rows, trees, splits + 1 if leaves_only else 2 * splits + 1)
    nodes.run(logit, gamma, routing, probability)
    return probability


class _Nodes(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logit: Tensor, *settings: Any) -> Tensor:
        ctx.save_for_backward(logit)
        ctx.settings = settings
        return _cpu_nodes(logit, *settings)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        from ..cpu import nodes

        (logit,), (gamma, routing, _) = ctx.saved_tensors, ctx.settings
        if torch.is_grad_enabled() or not torch_internals.is_eager(gradient):
            _, pull_back, *_ = torch.func.vjp(
                lambda logit: _reference_nodes(logit, *ctx.settings), logit
            )
            return *pull_back(gradient), None, None, None
        nodes.run(
            logit, gamma, routing, gradient.contiguous(), grad_logit := torch.empty_like(logit)
        )
        return grad_logit, None, None, None


class _Dots(torch.autograd.Function):
    """x[row] · weight[tree, node] for each entry. Autograd would keep both gathered rows of every one."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, weight: Tensor, *index: Tensor) -> Tensor:
        return torch.cat(
            [(x[row] * weight[tree, node]).sum(1) for row, tree, node in _chunks(x, *index)]
        )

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
