"""The sums along the paths, and their gradient.

Plain PyTorch takes an operator for each level, each way. In eager code on a CPU, those would add
half to a small layer's step, so there one kernel does all the levels.
"""

from typing import Any

import torch
from torch import Tensor

from .._ops import torch_internals


def path_sums(split_values: Tensor, leaf_values: Tensor, scales: Tensor) -> Tensor:
    """Add up the scaled values on the path to each leaf.

    Args:
        split_values: [trees, leaves - 1, outputs], in the order of `split_weight`.
        leaf_values: [trees, leaves, outputs].
        scales: [depth + 1]. All three are float32, or all are float64.

    Returns:
        [trees, leaves, outputs].
    """
    if (
        torch_internals.cpu_kernel_can_read(split_values, leaf_values, scales)
        and not scales.requires_grad
    ):
        return _apply_kernel_sums(split_values, leaf_values, scales)

    trees, _, outputs = leaf_values.shape
    root_scale, *lower_scales = scales.unbind()
    level_sizes = [2**level for level in range(len(lower_scales))]
    levels = split_values.split(level_sizes, dim=1)
    sums = levels[0] * root_scale
    for values, scale in zip([*levels[1:], leaf_values], lower_scales, strict=True):
        parents = sums.reshape(trees, -1, 1, outputs)
        siblings = values.reshape(trees, -1, 2, outputs)
        sums = torch.addcmul(parents, siblings, scale)
    return sums.flatten(1, 2)


def _gradients(grad_sums: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """A node's gradient is its scale times the sum of those of the leaves below it."""
    levels: list[Tensor] = []
    totals = grad_sums
    for scale in scales[:-1].flip(0):
        totals = totals[:, 0::2] + totals[:, 1::2]
        levels.insert(0, totals * scale)
    return torch.cat(levels, dim=1), grad_sums * scales[-1]


class _KernelSums(torch.autograd.Function):
    """`path_sums` by the CPU kernels. They are imported on first use, since Numba loads slowly."""

    @staticmethod
    def forward(ctx: Any, split_values: Tensor, leaf_values: Tensor, scales: Tensor) -> Tensor:
        from . import cpu_kernels

        ctx.save_for_backward(scales)
        return cpu_kernels.path_sums(split_values, leaf_values, scales)

    @staticmethod
    def backward(ctx: Any, grad_sums: Tensor) -> tuple[Tensor, Tensor, None]:  # type: ignore[override]
        from . import cpu_kernels

        (scales,) = ctx.saved_tensors
        # Grad mode is on under `create_graph=True`, where the result must be differentiable.
        if torch.is_grad_enabled() or not torch_internals.cpu_kernel_can_read(grad_sums, scales):
            return *_gradients(grad_sums, scales), None
        return *cpu_kernels.gradients(grad_sums, scales), None


_apply_kernel_sums = torch_internals.fast_apply(_KernelSums)
