"""The specification: the model's formulas in plain PyTorch. Autograd finds their derivatives.

Every backend is tested against this file. It also runs where no kernel can: on other devices, for
second and forward-mode derivatives, and in ONNX. `tree_ensemble` visits every node of every tree,
and `reached_levels` lists only the nodes that each row reaches.

In the einsum equations, b is a row, p a feature, t a tree, n a split, l a leaf and k an output.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .checks import is_autocast
from .problem import Problem, sum_dtype
from .routing import Routing
from .routing.formula import Formula


def tree_ensemble(problem: Problem) -> Tensor:
    """Compute the layer's output from the probability of every leaf.

    Args:
        problem: The checked arguments, with x of shape [rows, features].

    Returns:
        [rows, outputs], or [rows, trees, outputs] without `problem.sum_trees`.
    """
    logit = logits(problem.x, problem.split_weight, problem.split_bias, problem.routing)
    levels = level_probabilities(logit, problem.gamma_tensor(), problem.routing)
    leaf_probability = levels[-1]
    equation = "btl,tlk->bk" if problem.sum_trees else "btl,tlk->btk"
    y = einsum(equation, leaf_probability, problem.leaf_weight.to(leaf_probability.dtype))
    return y.to(problem.output_dtype)


def logits(x: Tensor, split_weight: Tensor, split_bias: Tensor | None, routing: Routing) -> Tensor:
    """Compute `x · weight + bias` for every row and split.

    Args:
        x: [rows, features].
        split_weight: [trees, splits, features].
        split_bias: [trees, splits], or None.
        routing: If it has no gradient, the three tensors get gradients of zero.

    Returns:
        [rows, trees, splits], in the dtype of sums.
    """
    dtype = sum_dtype(x)
    x = as_logit_input(x, dtype, routing)
    split_weight = as_logit_input(split_weight, dtype, routing)
    # Given one feature, einsum would take an elementwise product, which FlopCounterMode leaves out.
    logit = _without_autocast(torch.mm, x, split_weight.flatten(0, 1).T)
    logit = logit.unflatten(1, split_weight.shape[:2])
    if split_bias is None:
        return logit
    return logit + as_logit_input(split_bias, dtype, routing)


def branches(logit: Tensor, gamma: Tensor, routing: Routing) -> list[Tensor]:
    """Compute the factors that each split puts on its two branches.

    Args:
        logit: The splits' logits, of any shape.
        gamma: The width of the band, 0-d.
        routing: The routing.

    Returns:
        The left factors and the right factors, each of the logit's shape. A NaN logit gives NaN on
        both. A gamma that is not positive is treated as NaN.
    """
    gamma = torch.where(gamma > 0, gamma, torch.nan).to(logit)
    if routing.has_gradient and not routing.reaches_everything:
        # Far outside the band a curve may overflow, which would make the gradient NaN.
        logit = logit.clamp(-gamma / 2, gamma / 2)
    if routing.bare_curve is None:
        return run(routing.branches, logit, gamma)

    # These are the numbers of `routing.branches` without `where`, which takes PyTorch ten times as
    # long as a product. The curve gives the smaller factor, and the larger is 1 less that.
    is_left = (logit >= 0).to(logit)
    sign = 2 * is_left - 1
    distance_to_edge = (gamma / 2 - sign * logit) / gamma
    (smaller,) = run(routing.bare_curve, distance_to_edge)
    signed_smaller = sign * smaller
    return [is_left - signed_smaller, (1 - is_left) + signed_smaller]


def level_probabilities(logit: Tensor, gamma: Tensor, routing: Routing) -> list[Tensor]:
    """Compute the probability of reaching every node.

    Args:
        logit: [..., splits], the logits of whole trees.
        gamma: The width of the band, 0-d.
        routing: The routing.

    Returns:
        One tensor [..., 2**level] for each level, from the roots to the leaves.
    """
    depth = int(logit.shape[-1]).bit_length()
    widths = [2**level for level in range(depth)]
    levels = [torch.ones_like(logit[..., :1])]
    left, right = branches(logit, gamma, routing)
    left_by_level = left.split(widths, -1)
    right_by_level = right.split(widths, -1)
    for level in range(depth):
        parent = levels[-1]
        # A split with a NaN logit must not spoil the rows that never reach it, and 0 × NaN is NaN.
        is_unreached = parent == 0
        left_child = parent * left_by_level[level].masked_fill(is_unreached, 0)
        right_child = parent * right_by_level[level].masked_fill(is_unreached, 0)
        levels.append(torch.stack([left_child, right_child], -1).flatten(-2))
    return levels


# Only the nodes that are reached.


class DecisionPath(NamedTuple):
    """The nodes that rows reach: one entry for each, sorted by row, tree and node.

    Attributes:
        row: [entries]. The row of x, with its leading dimensions flattened.
        tree: [entries].
        node: [entries]. The node in breadth-first order, so leaf i is node `leaves - 1 + i`.
        probability: [entries]. The probability that the row reaches the node.
    """

    row: Tensor
    tree: Tensor
    node: Tensor
    probability: Tensor


def reached_levels(
    x: Tensor,
    split_weight: Tensor,
    split_bias: Tensor | None,
    gamma: Tensor,
    routing: Routing,
    dot_products: Callable[[DecisionPath, int], Tensor],
) -> Iterator[DecisionPath]:
    """Follow all rows down all trees together, one level at a time.

    Args:
        x: [rows, features].
        split_weight: [trees, splits, features].
        split_bias: [trees, splits], or None.
        gamma: The width of the band, 0-d.
        routing: The routing.
        dot_products: Given a level's entries and its number, it returns
            `x[row] · split_weight[tree, node]` for each entry, in the dtype of sums.

    Yields:
        The nodes reached at each level, from the roots to the leaves.
    """
    trees, splits, _ = split_weight.shape
    dtype = sum_dtype(x)
    row_and_tree = torch.arange(x.shape[0] * trees, device=x.device)
    reached = DecisionPath(
        row=row_and_tree // trees,
        tree=row_and_tree % trees,
        node=torch.zeros_like(row_and_tree),
        probability=torch.ones_like(row_and_tree, dtype=dtype),
    )
    for level in range(int(splits).bit_length()):
        yield reached
        logit = dot_products(reached, level)
        if split_bias is not None:
            logit = logit + as_logit_input(split_bias[reached.tree, reached.node], dtype, routing)
        reached = _reached_children(reached, logit, gamma, routing)
    yield reached


def _reached_children(
    parents: DecisionPath, logit: Tensor, gamma: Tensor, routing: Routing
) -> DecisionPath:
    """One entry for each branch that is taken from these splits, whose logits are given."""
    left, right = branches(logit, gamma, routing)
    is_taken = torch.stack(run(routing.taken, left, right), 1)
    # `parent` is an entry of `parents`, and `side` is 0 for left or 1 for right.
    parent, side = is_taken.nonzero().unbind(1)
    row, tree, node, probability = (column.index_select(0, parent) for column in parents)
    factors = torch.stack([left, right], 1).flatten()
    factor = factors.index_select(0, 2 * parent + side)
    return DecisionPath(row, tree, 2 * node + 1 + side, probability * factor)


# Running a routing's formulas on tensors.


def _sqrt(a: Tensor) -> Tensor:
    """A square root whose slope at 0 is 0, where PyTorch's is infinite. NaN stays NaN."""
    positive = torch.where(a > 0, a, 1)
    return torch.where(a > 0, positive.sqrt(), 0 * a)


def _abs(a: Tensor) -> Tensor:
    """An absolute value whose slope at 0 is 1. With PyTorch's 0, a zero split would never learn."""
    return torch.where(a < 0, -a, a)


# `routing.formula.NUMPY` says what each primitive means.
PRIMITIVES: dict[str, Callable[..., Any]] = {
    "add": torch.add,
    "subtract": torch.sub,
    "multiply": torch.mul,
    "divide": torch.div,
    "sqrt": _sqrt,
    "abs": _abs,
    "decay": lambda a: torch.exp(-a),
    "saturate": lambda a: a.nan_to_num(0).clamp(0, 1),
    "less": torch.lt,
    "less_equal": torch.le,
    "where": torch.where,
}


def run(formula: Formula, first: Tensor, *others: Tensor) -> list[Tensor]:
    """Run a formula on tensors, element by element.

    Args:
        formula: One of a routing's formulas.
        first: Its first input. Constants take this tensor's dtype and device.
        *others: Its other inputs, which must broadcast to the first.

    Returns:
        The formula's outputs, each of the first input's shape.
    """
    primitives = PRIMITIVES | {"constant": lambda value: first.new_full((), value)}
    return [result.expand_as(first) for result in formula.run(primitives, first, *others)]


# Precision and gradients.


def as_logit_input(tensor: Tensor, dtype: torch.dtype, routing: Routing) -> Tensor:
    """Cast x, a split weight or a split bias to `dtype`, for computing logits.

    If the routing has no gradient, the tensor still gets one, and it is exactly zero. `where`
    ensures that: a product with zero would pass on a NaN from elsewhere.
    """
    tensor = tensor.to(dtype)
    if routing.has_gradient:
        return tensor
    never = tensor.new_zeros((), dtype=torch.bool)
    return tensor.where(never, tensor.detach())


def einsum(equation: str, a: Tensor, b: Tensor) -> Tensor:
    """`torch.einsum` with autocast off, since 1 / gamma would magnify a rounded logit's error."""
    return _without_autocast(partial(torch.einsum, equation), a, b)


def _without_autocast(product: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    # A graph that is compiled without autocast may still be run under it.
    if a.is_meta or not (is_autocast(a) or torch.compiler.is_compiling()):
        return product(a, b)
    with torch.autocast(a.device.type, enabled=False):
        return product(a, b)
