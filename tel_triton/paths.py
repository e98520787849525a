"""Where rows go: every leaf's probability, or a list of the nodes reached."""

from typing import NamedTuple

import torch
from torch import Tensor

from . import reference
from .checks import check_choice, check_splits
from .problem import LOGISTIC, ROUTINGS, WORKSPACE_BYTES, as_tensor, sum_dtype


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
    rows, gamma = x.reshape(-1, x.shape[-1]), as_tensor(gamma, x)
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
    rows, gamma = x.reshape(-1, features).to(dtype), as_tensor(gamma, x).to(dtype)
    pair = torch.arange(len(rows) * trees, device=x.device)
    levels = [DecisionPath(pair // trees, pair % trees, torch.zeros_like(pair), torch.ones_like(pair, dtype=dtype))]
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
