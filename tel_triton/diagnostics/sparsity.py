"""Measures of how hard the routing is.

All of them run on the layer's own kernels. They set every leaf to 1 and use a derived routing
(`Routing.counting` or `Routing.squared`), so that a tree's output is the measure itself.
"""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from .._ops.fx_tracing import find_proxy, record_call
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
    """Count the leaves that each row reaches in each tree.

    Args:
        x: [..., features].
        split_weight: [trees, leaves - 1, features].
        split_bias: [trees, leaves - 1], or None.
        gamma: The width of the band, as in `tree_ensemble`.
        routing: "smooth_step", "logistic", "hard" or a `Routing`.
        backend: As in `tree_ensemble`.

    Returns:
        [..., trees], in int64.
    """
    proxy = find_proxy([x, split_weight, split_bias, gamma])
    if proxy is not None:
        return record_call(
            proxy,
            reached_leaves,
            x,
            split_weight,
            split_bias,
            gamma=gamma,
            routing=routing,
            backend=backend,
        )

    check_splits(x, split_weight, split_bias, gamma)
    counting = Routing.named(routing).counting
    with torch.no_grad():
        # float32 counts exactly up to 2**24, which is the most leaves that a tree can have.
        counts = _sum_over_leaves(x, split_weight, split_bias, gamma, counting, backend)
        return counts.long()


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
    """Compute -log(sum of P(leaf)²) for each row and tree.

    It is 0 where a row reaches one leaf, and log(n) where it is spread evenly over n leaves. Added
    to a loss, its mean pushes routing towards hard. It costs as much as one more layer.

    Args:
        x: [..., features].
        split_weight: [trees, leaves - 1, features].
        split_bias: [trees, leaves - 1], or None.
        gamma: The width of the band, as in `tree_ensemble`.
        routing: "smooth_step", "logistic", "hard" or a `Routing`.
        backend: As in `tree_ensemble`.
        sparse_grad: Whether the splits get row-sparse gradients.

    Returns:
        [..., trees], in float32, or in float64 if x is.

    Example:
        >>> penalty = routing_entropy(x, layer.split_weight, layer.split_bias, gamma=layer.gamma)
        >>> (loss + 0.01 * penalty.mean()).backward()
    """
    proxy = find_proxy([x, split_weight, split_bias, gamma])
    if proxy is not None:
        return record_call(
            proxy,
            routing_entropy,
            x,
            split_weight,
            split_bias,
            gamma=gamma,
            routing=routing,
            backend=backend,
            sparse_grad=sparse_grad,
        )

    check_splits(x, split_weight, split_bias, gamma)
    squared = Routing.named(routing).squared
    squares = _sum_over_leaves(x, split_weight, split_bias, gamma, squared, backend, sparse_grad)
    return -squares.log()


def _sum_over_leaves(
    x: Tensor,
    split_weight: Tensor,
    split_bias: Tensor | None,
    gamma: float | Tensor,
    routing: Routing,
    backend: str,
    sparse_grad: bool = False,
) -> Tensor:
    """[..., trees]: each tree's output if all of its leaves hold 1."""
    trees, splits, _ = split_weight.shape
    is_eager_sparse_step = (
        sparse_grad
        and type(split_weight) is torch.nn.Parameter
        and not torch.compiler.is_compiling()
    )
    if is_eager_sparse_step:
        ones = _cached_ones(trees, splits + 1, split_weight.dtype, split_weight.device)
    else:
        ones = split_weight.new_ones(trees, splits + 1, 1)
    problem = Problem(x, split_weight, ones, split_bias, gamma, routing, False, sum_dtype(x))
    return evaluate(problem, backend, sparse_grad).squeeze(-1)


@lru_cache(maxsize=2)
def _cached_ones(trees: int, leaves: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Filling a deep tree's leaves takes longer than the rest of a step with `sparse_grad`."""
    # A tensor made in inference mode could not be saved for backward by a later call.
    with torch.inference_mode(False):
        return torch.ones(trees, leaves, 1, dtype=dtype, device=device)


class SparsityReport(NamedTuple):
    """How a layer routes some rows. `TreeEnsemble.sparsity_report` returns one.

    Attributes:
        reached_leaves: The mean number of leaves that a row reaches in a tree.
        fractional_nodes: The mean number of fractional nodes for a row in a tree. Those are the
            splits whose logit is inside the band, so that both children are reached. Each one adds
            a reached leaf.
        unused_leaves: The number of leaves, in all trees, that no row reaches.
        hard_gap: ‖y - y under hard routing‖ / ‖y‖.
        rows_per_leaf: [trees, leaves]. The number of rows that reach each leaf.
    """

    reached_leaves: float
    fractional_nodes: float
    unused_leaves: int
    hard_gap: float
    rows_per_leaf: Tensor

    def __repr__(self) -> str:
        return (
            f"{self.reached_leaves:.2f} leaves and {self.fractional_nodes:.2f} fractional nodes "
            f"per row and tree; {self.unused_leaves} of {self.rows_per_leaf.numel()} leaves "
            f"unused; hard routing changes the output by {self.hard_gap:.1%}"
        )


def report(
    x: Tensor,
    split_weight: Tensor,
    leaf_weight: Tensor,
    split_bias: Tensor | None,
    gamma: Tensor,
    routing: str | Routing,
    sum_trees: bool,
    backend: str,
) -> SparsityReport:
    """Measure how these rows are routed. The arguments are those of `tree_ensemble`.

    Raises:
        ValueError: If x has no rows.
    """

    def output(routing: str | Routing) -> Tensor:
        y = tree_ensemble(
            x,
            split_weight,
            leaf_weight,
            split_bias,
            gamma=gamma,
            routing=routing,
            sum_trees=sum_trees,
            backend=backend,
        )
        return y.float()

    # These calls come first, because they also check the arguments.
    soft = output(routing)
    hard = output("hard")
    rows = x.numel() // x.shape[-1]
    if rows == 0:
        raise ValueError(f"x must have at least one row, got shape {list(x.shape)}")

    trees, leaves, _ = leaf_weight.shape
    counting = Routing.named(routing).counting
    if counting.reaches_everything:
        rows_per_leaf = torch.full((trees, leaves), rows, device=x.device)
    else:
        rows_per_leaf = _count_rows_per_leaf(x, split_weight, split_bias, gamma, counting, backend)

    mean_leaves = rows_per_leaf.sum().item() / (rows * trees)
    soft_norm = soft.norm().clamp(min=torch.finfo(torch.float32).tiny)
    return SparsityReport(
        reached_leaves=mean_leaves,
        fractional_nodes=mean_leaves - 1,
        unused_leaves=int((rows_per_leaf == 0).sum()),
        hard_gap=((soft - hard).norm() / soft_norm).item(),
        rows_per_leaf=rows_per_leaf,
    )


def _count_rows_per_leaf(
    x: Tensor,
    split_weight: Tensor,
    split_bias: Tensor | None,
    gamma: Tensor,
    counting: Routing,
    backend: str,
) -> Tensor:
    """[trees, leaves]: how many rows reach each leaf.

    Under a counting routing, the summed output holds each leaf once for every row that reaches it.
    So its gradient with respect to a leaf is that number of rows.
    """
    trees, splits, _ = split_weight.shape
    with torch.inference_mode(False), torch.enable_grad():
        ones = x.new_ones(trees, splits + 1, 1, dtype=sum_dtype(x)).requires_grad_()
        # Autograd cannot save a tensor that was made in inference mode, but can save its clone.
        problem = Problem(
            x=x.detach().clone(),
            split_weight=split_weight.detach().clone(),
            leaf_weight=ones,
            split_bias=None if split_bias is None else split_bias.detach().clone(),
            gamma=gamma,
            routing=counting,
            sum_trees=True,
            output_dtype=ones.dtype,
        )
        total = evaluate(problem, backend).sum()
        (counts,) = torch.autograd.grad(total, ones)
        return counts.squeeze(-1).long()
