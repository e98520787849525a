"""The specification: the model's formulas in plain PyTorch. Autograd finds their derivatives."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .checks import is_autocast
from .problem import Problem, sum_dtype
from .routing import Routing
from .routing.formula import Formula

PRIMITIVES: dict[str, Callable[..., Any]] = {
    "add": torch.add,
    "subtract": torch.sub,
    "multiply": torch.mul,
    "divide": torch.div,
    # PyTorch's own would have an infinite slope at 0, and no slope at 0: a split that starts at zero would stay there.
    "sqrt": lambda a: torch.where(a > 0, torch.where(a > 0, a, 1).sqrt(), 0 * a),
    "abs": lambda a: torch.where(a < 0, -a, a),
    "decay": lambda a: torch.exp(-a),
    "saturate": lambda a: a.nan_to_num(0).clamp(0, 1),
    "less": torch.lt,
    "less_equal": torch.le,
    "where": torch.where,
}


def run(formula: Formula, first: Tensor, *others: Tensor) -> list[Tensor]:
    primitives = PRIMITIVES | {"constant": lambda value: first.new_full((), value)}
    return [result.expand_as(first) for result in formula.run(primitives, first, *others)]


def branches(logit: Tensor, gamma: Tensor, routing: Routing) -> list[Tensor]:
    """The factors on the left and on the right branch. A NaN logit gives NaN on both."""
    gamma = torch.where(gamma > 0, gamma, torch.nan).to(logit)
    if routing.has_gradient and not routing.reaches_everything:
        logit = logit.clamp(
            -gamma / 2, gamma / 2
        )  # far outside the band a curve may overflow, and spoil the gradient
    if routing.bare_curve is None:
        return run(routing.branches, logit, gamma)
    # The same numbers without `where`, which takes PyTorch ten times as long as a product.
    is_left = (logit >= 0).to(logit)
    sign = 2 * is_left - 1
    (minor,) = run(routing.bare_curve, (gamma / 2 - sign * logit) / gamma)
    minor = sign * minor
    return [is_left - minor, (1 - is_left) + minor]


def splits_input(tensor: Tensor, dtype: torch.dtype, routing: Routing) -> Tensor:
    """In the dtype of sums. Under a routing with no gradient it gets zeros, which a NaN elsewhere cannot spoil."""
    tensor = tensor.to(dtype)
    return (
        tensor
        if routing.has_gradient
        else tensor.where(tensor.new_zeros((), dtype=torch.bool), tensor.detach())
    )


def logits(x: Tensor, split_weight: Tensor, split_bias: Tensor | None, routing: Routing) -> Tensor:
    """[rows, features] -> [rows, trees, splits], in the dtype of sums."""
    dtype = sum_dtype(x)
    logit = einsum(
        "bp,tnp->btn", splits_input(x, dtype, routing), splits_input(split_weight, dtype, routing)
    )
    return logit if split_bias is None else logit + splits_input(split_bias, dtype, routing)


def descend(logit: Tensor, gamma: Tensor, routing: Routing) -> Iterator[Tensor]:
    """The probabilities of each level's nodes, from the roots to the leaves."""
    widths = [2**level for level in range(int(logit.shape[-1]).bit_length())]
    yield (probability := torch.ones_like(logit[..., :1]))
    for level in zip(
        *(side.split(widths, -1) for side in branches(logit, gamma, routing)), strict=True
    ):
        is_unreached = probability == 0  # a NaN split must not spoil the rows that never get to it
        probability = torch.stack(
            [probability * side.masked_fill(is_unreached, 0) for side in level], -1
        ).flatten(-2)
        yield probability


def tree_ensemble(problem: Problem) -> Tensor:
    x, split_weight, leaf_weight, split_bias, _, routing, sum_trees, output_dtype = problem
    *_, probability = descend(
        logits(x, split_weight, split_bias, routing), problem.gamma_tensor(), routing
    )
    y = einsum(
        "btl,tlk->bk" if sum_trees else "btl,tlk->btk",
        probability,
        leaf_weight.to(probability.dtype),
    )
    return y.to(output_dtype)


class DecisionPath(NamedTuple):
    """One entry per node reached, sorted by row, tree and node. Leaf i is node `leaves - 1 + i`."""

    row: Tensor  # with x's leading dimensions flattened
    tree: Tensor
    node: Tensor
    probability: Tensor


def reached_levels(
    rows: Tensor, split_weight: Tensor, split_bias: Tensor | None, gamma: Tensor, routing: Routing,
    dots: Callable[[DecisionPath, int], Tensor],
) -> Iterator[DecisionPath]:  # fmt: skip
    """The nodes reached at each level, from the roots to the leaves. `dots` gives their logits, less the bias."""
    (trees, splits, _), dtype = split_weight.shape, sum_dtype(rows)
    pair = torch.arange(rows.shape[0] * trees, device=rows.device)
    path = DecisionPath(
        pair // trees, pair % trees, torch.zeros_like(pair), torch.ones_like(pair, dtype=dtype)
    )
    for level in range(int(splits).bit_length()):
        yield path
        logit = dots(path, level)
        if split_bias is not None:
            logit = logit + splits_input(split_bias[path.tree, path.node], dtype, routing)
        left, right = branches(logit, gamma, routing)
        parent, side = torch.stack(run(routing.taken, left, right), 1).nonzero().unbind(1)
        row, tree, node, probability = (column.index_select(0, parent) for column in path)
        factor = torch.stack([left, right], 1).flatten().index_select(0, 2 * parent + side)
        path = DecisionPath(row, tree, 2 * node + 1 + side, probability * factor)
    yield path


def einsum(equation: str, a: Tensor, b: Tensor) -> Tensor:
    """A product that autocast leaves alone: 1 / gamma would magnify a rounded logit's error."""
    if a.is_meta or not (
        is_autocast(a) or torch.compiler.is_compiling()
    ):  # a graph may run under autocast later
        return torch.einsum(equation, a, b)
    with torch.autocast(a.device.type, enabled=False):
        return torch.einsum(equation, a, b)
