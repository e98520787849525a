"""The public functions."""

from typing import NamedTuple

import torch
from torch import Tensor

from . import op, reference
from .checks import check_choice, check_leaves, check_splits, is_autocast
from .problem import LOGISTIC, REACHED, ROUTINGS, SQUARED, WORKSPACE_BYTES, Problem, sum_dtype


def tree_ensemble(
    x: Tensor,
    split_weight: Tensor,
    leaf_weight: Tensor,
    split_bias: Tensor | None = None,
    *,
    gamma: float | Tensor = 1.0,
    routing: str = "smooth_step",
    sum_trees: bool = True,
    backend: str = "auto",
) -> Tensor:
    """Route x through soft decision trees and add up their leaves.

    Args:
        x: [..., features].
        split_weight: [trees, leaves - 1, features], with the splits in breadth-first order.
        leaf_weight: [trees, leaves, outputs].
        split_bias: [trees, leaves - 1].
        gamma: the width of the band of logits in which a row goes both ways; a float or a 0-d tensor.
        routing: "smooth_step", "logistic" or "hard".
        sum_trees: whether to add up the trees' outputs.
        backend: "auto", "triton", "triton_dense", "triton_sparse", "cpu" or "reference".

    Returns:
        [..., outputs], or [..., trees, outputs] without `sum_trees`.
    """
    check_splits(x, split_weight, split_bias, gamma)
    check_leaves(x, split_weight, leaf_weight)
    check_choice("routing", routing, ROUTINGS)
    y = _run(x, split_weight, leaf_weight, split_bias, gamma, ROUTINGS[routing], bool(sum_trees), backend)
    dtype = torch.get_autocast_dtype(x.device.type) if is_autocast(x) else x.dtype
    return y if y.dtype == dtype else y.to(dtype)


def reached_leaves(
    x: Tensor,
    split_weight: Tensor,
    split_bias: Tensor | None = None,
    *,
    gamma: float | Tensor = 1.0,
    backend: str = "auto",
) -> Tensor:
    """The number of leaves that each row reaches in each tree under smooth-step routing: [..., trees]."""
    check_splits(x, split_weight, split_bias, gamma)
    with torch.no_grad():  # float32 counts exactly up to 2**24, the most leaves that a tree can have
        return _sum_paths(x, split_weight, split_bias, gamma, REACHED, backend).long()


def routing_entropy(
    x: Tensor,
    split_weight: Tensor,
    split_bias: Tensor | None = None,
    *,
    gamma: float | Tensor = 1.0,
    backend: str = "auto",
) -> Tensor:
    """-log(sum of P(leaf)²) for each row and tree under smooth-step routing: [..., trees].

    It is 0 where a row reaches one leaf, and log(n) where it is spread evenly over n. Added to a loss, its
    mean pushes routing towards hard. It runs on the layer's own kernels, at the cost of one more layer.
    """
    check_splits(x, split_weight, split_bias, gamma)
    return -_sum_paths(x, split_weight, split_bias, gamma, SQUARED, backend).log()


def leaf_probabilities(
    x: Tensor,
    split_weight: Tensor,
    split_bias: Tensor | None = None,
    *,
    gamma: float | Tensor = 1.0,
    routing: str = "smooth_step",
) -> Tensor:
    """The probability of every leaf: [..., trees, leaves]. For deep trees, `decision_path` is far smaller."""
    check_splits(x, split_weight, split_bias, gamma)
    check_choice("routing", routing, ROUTINGS)
    rows, gamma = x.reshape(-1, x.shape[-1]), _as_tensor(gamma, x)
    probability = reference.leaf_probabilities(rows, split_weight, split_bias, gamma, ROUTINGS[routing])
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
    routing: str = "smooth_step",
) -> DecisionPath:
    """The splits and leaves that each row reaches, at a cost that follows their number."""
    check_splits(x, split_weight, split_bias, gamma)
    check_choice("routing", routing, ROUTINGS)
    trees, splits, features = split_weight.shape
    dtype = sum_dtype(x)
    rows, gamma = x.reshape(-1, features).to(dtype), _as_tensor(gamma, x).to(dtype)
    pair = torch.arange(len(rows) * trees, device=x.device)
    levels = [
        DecisionPath(pair // trees, pair % trees, torch.zeros_like(pair), torch.ones_like(pair, dtype=dtype))
    ]
    most_entries = max(1, WORKSPACE_BYTES // (32 * features))
    for _ in range(splits.bit_length()):
        row, tree, node, probability = levels[-1]
        chunks = zip(*(index.split(most_entries) for index in (row, tree, node)), strict=True)
        logit = torch.cat([(rows[r] * split_weight[t, n]).sum(1) for r, t, n in chunks])
        if split_bias is not None:
            logit = logit + split_bias[tree, node]
        left, right = reference.branches(logit, gamma, ROUTINGS[routing])
        goes_right = ~right.isnan() if ROUTINGS[routing] == LOGISTIC else right > 0
        parent, side = torch.stack([(left != 0) | (ROUTINGS[routing] == LOGISTIC), goes_right], 1).nonzero().T
        factor = torch.stack([left, right], 1)[parent, side]
        levels.append(
            DecisionPath(row[parent], tree[parent], 2 * node[parent] + 1 + side, probability[parent] * factor)
        )
    row, tree, node, probability = map(torch.cat, zip(*levels, strict=True))
    order = (row * trees + tree).argsort(stable=True)
    return DecisionPath(row[order], tree[order], node[order], probability[order].to(x.dtype))


def _as_tensor(gamma: float | Tensor, x: Tensor) -> Tensor:
    if isinstance(gamma, Tensor):
        return gamma
    return torch.full((), float(gamma), dtype=sum_dtype(x), device=x.device)


def _sum_paths(
    x: Tensor,
    split_weight: Tensor,
    split_bias: Tensor | None,
    gamma: float | Tensor,
    routing: int,
    backend: str,
) -> Tensor:
    trees, splits, _ = split_weight.shape
    ones = split_weight.new_ones(trees, splits + 1, 1)
    return _run(x, split_weight, ones, split_bias, gamma, routing, False, backend).squeeze(-1)


def _run(
    x: Tensor,
    split_weight: Tensor,
    leaf_weight: Tensor,
    split_bias: Tensor | None,
    gamma: float | Tensor,
    routing: int,
    sum_trees: bool,
    backend: str,
) -> Tensor:
    gamma = _as_tensor(gamma, x)
    if gamma.requires_grad:
        # The output depends on logit / gamma alone, so a factor that equals 1 can carry gamma's gradient.
        one, gamma = gamma.detach() / gamma, gamma.detach()
        split_weight, split_bias = split_weight * one, None if split_bias is None else split_bias * one
    rows = x if x.dim() == 2 else x.reshape(-1, x.shape[-1])
    y = op.tree_ensemble(
        Problem(rows, split_weight, leaf_weight, split_bias, gamma, routing, sum_trees), backend
    )
    return y if x.dim() == 2 else y.reshape(*x.shape[:-1], *y.shape[1:])
