"""Where rows go: every leaf's probability, or a list of the nodes that each row reaches."""

from typing import Any

import torch
from torch import Tensor

from .. import reference
from .._ops import torch_internals
from .._ops.fx_tracing import find_proxy, record_call
from ..checks import check_splits
from ..problem import WORKSPACE_BYTES, gamma_as_tensor, sum_dtype
from ..reference import DecisionPath
from ..routing import Routing
from .gathered_dots import GatheredDots

# A matrix product finds about this many logits in the time that gathering one takes.
DENSE_ENTRIES_PER_GATHER = 16

# The memory that visiting every node takes, for each row, tree and split.
BYTES_PER_VISITED_SPLIT = 32

# Lists of the reached nodes take about as much memory as visiting this many splits in each level.
SPLITS_PER_LISTED_LEVEL = 16


def leaf_probabilities(
    x: Tensor,
    split_weight: Tensor,
    split_bias: Tensor | None = None,
    *,
    gamma: float | Tensor = 1.0,
    routing: str | Routing = "smooth_step",
) -> Tensor:
    """Compute the probability that each row reaches each leaf. It is differentiable.

    For deep trees, the result of `decision_path` is far smaller.

    Args:
        x: [..., features].
        split_weight: [trees, leaves - 1, features].
        split_bias: [trees, leaves - 1], or None.
        gamma: The width of the band, as in `tree_ensemble`.
        routing: "smooth_step", "logistic", "hard" or a `Routing`.

    Returns:
        [..., trees, leaves], in the dtype of x.
    """
    proxy = find_proxy([x, split_weight, split_bias, gamma])
    if proxy is not None:
        return record_call(
            proxy, leaf_probabilities, x, split_weight, split_bias, gamma=gamma, routing=routing
        )

    check_splits(x, split_weight, split_bias, gamma)
    routing = Routing.named(routing)
    trees, splits, features = split_weight.shape
    logit = reference.logits(x.reshape(-1, features), split_weight, split_bias, routing)
    probability = _node_probabilities(logit, gamma, routing, leaves_only=True)
    return probability.reshape(*x.shape[:-1], trees, splits + 1).to(x.dtype)


def decision_path(
    x: Tensor,
    split_weight: Tensor,
    split_bias: Tensor | None = None,
    *,
    gamma: float | Tensor = 1.0,
    routing: str | Routing = "smooth_step",
) -> DecisionPath:
    """List the splits and leaves that each row reaches. In a deep tree, the cost follows the list.

    Args:
        x: [..., features].
        split_weight: [trees, leaves - 1, features].
        split_bias: [trees, leaves - 1], or None.
        gamma: The width of the band, as in `tree_ensemble`.
        routing: "smooth_step", "logistic", "hard" or a `Routing`.

    Returns:
        The row, tree, node and probability of each entry, sorted by row, tree and node. The
        probabilities are differentiable, and in the dtype of x.

    Example:
        >>> x = torch.tensor([[2.0]])
        >>> decision_path(x, torch.ones(1, 3, 1)).node  # the root, then left and left again
        tensor([0, 1, 3])
    """
    proxy = find_proxy([x, split_weight, split_bias, gamma])
    if proxy is not None:
        return record_call(
            proxy, decision_path, x, split_weight, split_bias, gamma=gamma, routing=routing
        )

    check_splits(x, split_weight, split_bias, gamma)
    routing = Routing.named(routing)
    trees, splits, features = map(int, split_weight.shape)
    x = x.reshape(-1, features)
    if _should_visit_every_node(len(x), trees, splits, features):
        return _path_from_every_node(x, split_weight, split_bias, gamma, routing)
    return _path_level_by_level(x, split_weight, split_bias, gamma, routing)


# Two ways to find a decision path.


def _should_visit_every_node(rows: int, trees: int, splits: int, features: int) -> bool:
    """Whether visiting every node fits in memory, and is faster than listing those reached."""
    depth = splits.bit_length()
    has_room = (
        splits <= SPLITS_PER_LISTED_LEVEL * depth
        or BYTES_PER_VISITED_SPLIT * rows * trees * splits <= WORKSPACE_BYTES
    )
    # These are nanoseconds on an AMD EPYC, for rows that reach a few leaves each.
    time_per_split = rows * (12 + 0.04 * features) + 0.3 * features
    time_per_listed_level = 3e5 + rows * trees * (300 + features)
    return has_room and trees * splits * time_per_split <= depth * time_per_listed_level


def _path_from_every_node(
    x: Tensor,
    split_weight: Tensor,
    split_bias: Tensor | None,
    gamma: float | Tensor,
    routing: Routing,
) -> DecisionPath:
    logit = reference.logits(x, split_weight, split_bias, routing)
    # The probabilities cannot tell which nodes are reached. A reached node's may underflow to 0,
    # and the right child of a split with a NaN logit has NaN though it is not reached.
    is_reached = _node_probabilities(logit.detach(), gamma, routing.counting)
    row, tree, node = is_reached.nonzero().T.contiguous().unbind()
    probability = _node_probabilities(logit, gamma, routing)[row, tree, node]
    return DecisionPath(row, tree, node, probability.to(x.dtype))


def _path_level_by_level(
    x: Tensor,
    split_weight: Tensor,
    split_bias: Tensor | None,
    gamma: float | Tensor,
    routing: Routing,
) -> DecisionPath:
    trees = split_weight.shape[0]
    output_dtype = x.dtype
    dtype = sum_dtype(x)
    x = reference.as_logit_input(x, dtype, routing)
    # A deep tree's weight is large, so it is cast whole only where its gradient must be made zero.
    if not routing.has_gradient:
        split_weight = reference.as_logit_input(split_weight, dtype, routing)

    def dot_products(reached: DecisionPath, level: int) -> Tensor:
        """Gather if few of the level's splits are reached, and else take a matrix product."""
        row, tree, node, _ = reached
        width = 2**level
        if len(row) * DENSE_ENTRIES_PER_GATHER < len(x) * trees * width:
            return GatheredDots.apply(x, split_weight, row, tree, node)
        first_node = width - 1
        level_weight = split_weight[:, first_node : first_node + width].to(dtype)
        products = reference.einsum("bp,tnp->btn", x, level_weight)
        index = (row * trees + tree) * width + (node - first_node)
        return products.flatten().index_select(0, index)

    gamma = gamma_as_tensor(gamma, x)
    levels = reference.reached_levels(x, split_weight, split_bias, gamma, routing, dot_products)
    row, tree, node, probability = map(torch.cat, zip(*levels, strict=True))

    # The nodes of each row and tree are in order already, and a stable sort keeps them so.
    order = (row * trees + tree).argsort(stable=True)
    columns = (row, tree, node, probability.to(output_dtype))
    return DecisionPath(*(column.index_select(0, order) for column in columns))


# The probability of every node: by a kernel in eager code on the CPU, and else by the reference.


def _node_probabilities(
    logit: Tensor, gamma: float | Tensor, routing: Routing, leaves_only: bool = False
) -> Tensor:
    """From logits [rows, trees, splits], the probabilities of all nodes in order, or the leaves."""
    tensors = [logit, gamma] if isinstance(gamma, Tensor) else [logit]
    has_learned_gamma = isinstance(gamma, Tensor) and gamma.requires_grad
    if has_learned_gamma or not torch_internals.cpu_kernel_can_read(*tensors):
        return _reference_node_probabilities(logit, gamma, routing, leaves_only)
    run = _CpuNodes.apply if logit.requires_grad else _cpu_nodes
    return run(logit.contiguous(), float(gamma), routing, leaves_only)


def _reference_node_probabilities(
    logit: Tensor, gamma: float | Tensor, routing: Routing, leaves_only: bool
) -> Tensor:
    levels = reference.level_probabilities(logit, gamma_as_tensor(gamma, logit), routing)
    return levels[-1] if leaves_only else torch.cat(levels, -1)


def _cpu_nodes(logit: Tensor, gamma: float, routing: Routing, leaves_only: bool) -> Tensor:
    # Numba is imported on first use, as in `dispatch`.
    from ..cpu import nodes

    rows, trees, splits = logit.shape
    leaves = splits + 1
    probability = logit.new_empty(rows, trees, leaves if leaves_only else splits + leaves)
    nodes.run(logit, gamma, routing, probability)
    return probability


class _CpuNodes(torch.autograd.Function):
    """`_cpu_nodes`, with a gradient for the logits."""

    @staticmethod
    def forward(
        ctx: Any, logit: Tensor, gamma: float, routing: Routing, leaves_only: bool
    ) -> Tensor:
        ctx.save_for_backward(logit)
        ctx.gamma = gamma
        ctx.routing = routing
        ctx.leaves_only = leaves_only
        return _cpu_nodes(logit, gamma, routing, leaves_only)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        from ..cpu import nodes

        def by_reference(logit: Tensor) -> Tensor:
            return _reference_node_probabilities(logit, ctx.gamma, ctx.routing, ctx.leaves_only)

        (logit,) = ctx.saved_tensors
        # Grad mode is on under `create_graph=True`, and the kernel has no second derivative.
        if torch.is_grad_enabled() or not torch_internals.cpu_kernel_can_read(gradient):
            reference_vjp = torch.func.vjp(by_reference, logit)[1]
            (grad_logit,) = reference_vjp(gradient)
        else:
            grad_logit = torch.empty_like(logit)
            nodes.run(logit, ctx.gamma, ctx.routing, gradient.contiguous(), grad_logit)
        return grad_logit, None, None, None
