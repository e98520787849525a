"""Measures of how hard the routing is. All run on the layer's own kernels, over leaves that hold 1."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..checks import check_splits
from ..functional import evaluate, tree_ensemble
from ..problem import Problem, sum_dtype
from ..routing import Routing


def reached_leaves(
    x: Tensor,
    split_weight: Tensor,
    split_bias: Tensor | None = None,
    *,
    gamma: float | Tensor = 1.0,
    routing: str | Routing = "smooth_step",
    backend: str = "auto",
) -> Tensor:
    """The number of leaves that each row reaches in each tree: [..., trees]."""
    check_splits(x, split_weight, split_bias, gamma)
    with (
        torch.no_grad()
    ):  # float32 counts exactly up to 2**24, the most leaves that a tree can have
        return _sum_paths(
            x, split_weight, split_bias, gamma, Routing.named(routing).counting, backend
        ).long()


def routing_entropy(
    x: Tensor,
    split_weight: Tensor,
    split_bias: Tensor | None = None,
    *,
    gamma: float | Tensor = 1.0,
    routing: str | Routing = "smooth_step",
    backend: str = "auto",
    sparse_grad: bool = False,
) -> Tensor:
    """-log(sum of P(leaf)²) for each row and tree: [..., trees].

    It is 0 where a row reaches one leaf, and log(n) where it is spread evenly over n. Added to a loss, its
    mean pushes routing towards hard. It runs on the layer's own kernels, at the cost of one more layer.
    """
    check_splits(x, split_weight, split_bias, gamma)
    return -_sum_paths(
        x, split_weight, split_bias, gamma, Routing.named(routing).squared, backend, sparse_grad
    ).log()


class SparsityReport(NamedTuple):
    reached_leaves: float  # mean for a row in a tree
    fractional_nodes: float  # likewise; each one adds a leaf
    unused_leaves: int  # over all trees, those that no row reaches
    hard_gap: float  # ‖y - y under hard routing‖ / ‖y‖
    rows_per_leaf: Tensor  # [trees, leaves]

    def __repr__(self) -> str:
        return (
            f"{self.reached_leaves:.2f} leaves and {self.fractional_nodes:.2f} fractional nodes per row and tree; "
            f"{self.unused_leaves} of {self.rows_per_leaf.numel()} leaves unused; "
            f"hard routing changes the output by {self.hard_gap:.1%}"
        )


def report(
    x: Tensor, split_weight: Tensor, leaf_weight: Tensor, split_bias: Tensor | None,
    gamma: Tensor, routing: str | Routing, sum_trees: bool, backend: str,
) -> SparsityReport:  # fmt: skip
    soft, hard = (
        tree_ensemble(
            x,
            split_weight,
            leaf_weight,
            split_bias,
            gamma=gamma,
            routing=name,
            sum_trees=sum_trees,
            backend=backend,
        ).float()
        for name in (routing, "hard")
    )
    trees, leaves, _ = leaf_weight.shape
    if (rows := x.numel() // x.shape[-1]) == 0:
        raise ValueError(f"x must have at least one row, got shape {list(x.shape)}")
    counting = Routing.named(routing).counting
    if counting.reaches_everything:
        rows_per_leaf = torch.full((trees, leaves), rows, device=x.device)
    else:  # the count of leaves reached is linear in the leaves, so its gradient counts each one's rows
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
        ):  # the clones make inference tensors ordinary
            ones = x.new_ones(trees, leaves, 1, dtype=sum_dtype(x)).requires_grad_()
            bias = None if split_bias is None else split_bias.detach().clone()
            inputs = x.detach().clone(), split_weight.detach().clone(), ones, bias
            y = evaluate(Problem(*inputs, gamma, counting, True, ones.dtype), backend)
            rows_per_leaf = torch.autograd.grad(y.sum(), ones)[0].squeeze(-1).long()
    reached = rows_per_leaf.sum().item() / (rows * trees)
    gap = (soft - hard).norm() / soft.norm().clamp(min=torch.finfo(torch.float32).tiny)
    return SparsityReport(
        reached, reached - 1, int((rows_per_leaf == 0).sum()), gap.item(), rows_per_leaf
    )


def _sum_paths(
    x: Tensor, split_weight: Tensor, split_bias: Tensor | None, gamma: float | Tensor, routing: Routing, backend: str,
    sparse_grad: bool = False,
) -> Tensor:  # fmt: skip
    trees, splits, _ = split_weight.shape
    if (
        sparse_grad
        and type(split_weight) is torch.nn.Parameter
        and not torch.compiler.is_compiling()
    ):
        ones = _kept_ones(trees, splits + 1, split_weight.dtype, split_weight.device)
    else:
        ones = split_weight.new_ones(trees, splits + 1, 1)
    problem = Problem(x, split_weight, ones, split_bias, gamma, routing, False, sum_dtype(x))
    return evaluate(problem, backend, sparse_grad).squeeze(-1)


@lru_cache(maxsize=2)
def _kept_ones(trees: int, leaves: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Filling a deep tree's leaves would take longer than the rest of a sparse step."""
    with torch.inference_mode(False):
        return torch.ones(trees, leaves, 1, dtype=dtype, device=device)
