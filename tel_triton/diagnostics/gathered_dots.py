"""The dot product `x[row] · weight[tree, node]` for each entry of a list, in little memory.

Written in plain PyTorch, it would make autograd keep both gathered rows of every entry. This
Function keeps only the indices, and gathers a chunk of entries at a time in each direction.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..problem import WORKSPACE_BYTES

# The temporary memory that is allowed for each entry and feature of a chunk.
BYTES_PER_FEATURE = 32


class GatheredDots(torch.autograd.Function):
    """Call it as `GatheredDots.apply(x, weight, row, tree, node)`. It has every derivative."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, weight: Tensor, row: Tensor, tree: Tensor, node: Tensor) -> Tensor:
        """Compute the dot products.

        Args:
            x: [rows, features].
            weight: [trees, splits, features].
            row, tree, node: [entries] each.

        Returns:
            [entries].
        """
        dots = []
        for chunk_row, chunk_tree, chunk_node in _chunks(x, row, tree, node):
            products = x[chunk_row] * weight[chunk_tree, chunk_node]
            dots.append(products.sum(1))
        return torch.cat(dots)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        """Save the arguments for both modes of differentiation."""
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(  # type: ignore[override]
        ctx: Any, grad_dots: Tensor
    ) -> tuple[Tensor | None, ...]:
        """Compute the dense gradients of x and of the weight."""
        x, weight, row, tree, node = ctx.saved_tensors
        wants_x, wants_weight = ctx.needs_input_grad[:2]
        grad_x = grad_dots.new_zeros(x.shape) if wants_x else None
        grad_weight = grad_dots.new_zeros(weight.shape) if wants_weight else None
        chunks = _chunks(x, row, tree, node, grad_dots[:, None])
        for chunk_row, chunk_tree, chunk_node, chunk_grad in chunks:
            if grad_x is not None:
                grad_x.index_add_(0, chunk_row, chunk_grad * weight[chunk_tree, chunk_node])
            if grad_weight is not None:
                grad_weight.index_put_(
                    (chunk_tree, chunk_node), chunk_grad * x[chunk_row], accumulate=True
                )
        return grad_x, grad_weight, None, None, None

    @staticmethod
    def jvp(  # type: ignore[override]
        ctx: Any, x_tangent: Tensor, weight_tangent: Tensor, *_index_tangents: None
    ) -> Tensor:
        """Compute the forward-mode derivative, by the product rule."""
        x, weight, row, tree, node = ctx.saved_tensors
        through_x = GatheredDots.apply(x_tangent, weight, row, tree, node)
        through_weight = GatheredDots.apply(x, weight_tangent, row, tree, node)
        return through_x + through_weight


def _chunks(x: Tensor, *columns: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Cut the columns of a list into chunks whose gathered rows fit the workspace."""
    chunk_entries = max(1, WORKSPACE_BYTES // (BYTES_PER_FEATURE * x.shape[-1]))
    split_columns = [column.split(chunk_entries) for column in columns]
    return zip(*split_columns, strict=True)
