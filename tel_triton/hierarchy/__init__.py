"""Hierarchical leaves: every node has a value, and a leaf is the sum of those on its path.

A leaf of a deep tree sees few rows, too few to learn from. Its ancestors see many, so it borrows
their values. For a tree of depth 2, with the scales s0, s1 and s2:

    level 0            a
    level 1        b       c
    level 2      d   e   f   g        leaf 1 = s0·a + s1·b + s2·e

The sums are a parametrization of `leaf_weight`, so the backends see an ordinary layer.
`sums.py` computes them, with the help of `cpu_kernels.py`.
"""

from collections.abc import Callable
from numbers import Real
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ..checks import is_sharded
from ..layer import TreeEnsemble
from .sums import path_sums

LayerT = TypeVar("LayerT", bound=TreeEnsemble)

# How far from 1 the length of the scales may be. A checkpoint may have rounded them to bfloat16.
LENGTH_TOLERANCE = 0.01


def hierarchical_leaves(layer: LayerT, decay: float = 0.7) -> LayerT:
    """Give each node a value, and make each leaf the sum of those on its path.

    This is a parametrization of `leaf_weight`, and it leaves the outputs as they are. It replaces
    the leaves' parameter, so call it before making an optimiser or wrapping the model in DDP or
    FSDP. `torch.nn.utils.parametrize.remove_parametrizations(layer, "leaf_weight")` undoes it.

    Args:
        layer: the layer, which is changed in place.
        decay: above 0 and at most 1. Level i, where the root is 0, is scaled by decay**i. The
            scales are then normalised, so that their squares add up to 1.

    Returns:
        The layer.

    Example:
        >>> layer = hierarchical_leaves(TreeEnsemble(20, 3, depth=10))
        >>> optimizer = torch.optim.Adam(layer.param_groups(lr=0.01))
        >>> layer.leaf_weight.shape
        torch.Size([10, 1024, 3])
    """
    _check_layer(layer)
    _check_decay(decay)
    parametrization = PathSums(layer.depth, float(decay), layer.leaf_weight.device)
    _check_range(layer.leaf_weight, parametrization.initial_scales[-1])
    parametrize.register_parametrization(layer, "leaf_weight", parametrization)
    return layer


class PathSums(nn.Module):
    """The parametrization, from the values of the splits and of the leaves to `leaf_weight`.

    The values are two tensors and not one. PyTorch would resize a single one in place when the
    parametrization is added or removed, and its gradient would keep the old shape.

    Args:
        depth: the trees' depth.
        decay: the ratio of each level's scale to that of the level above.
        device: the values' device.

    Attributes:
        scales: [depth + 1], a buffer. Like gamma, it is neither rounded by a cast nor erased by
            `to_empty`, and it stays on the CPU while the values are on the meta device.
        initial_scales: those of `decay`. A checkpoint replaces `scales`, but not these.
    """

    scales: Tensor

    def __init__(self, depth: int, decay: float, device: torch.device) -> None:
        super().__init__()
        powers = [decay**level for level in range(depth + 1)]
        length = sum(power**2 for power in powers) ** 0.5
        self.initial_scales = [power / length for power in powers]
        self._buffers["scales"] = _placed(self._new_scales(), device)

    def forward(self, split_values: Tensor, leaf_values: Tensor) -> Tensor:
        """Add up the scaled values on each path.

        Args:
            split_values: [trees, leaves - 1, outputs], in the order of `split_weight`.
            leaf_values: [trees, leaves, outputs].

        Returns:
            `leaf_weight`, with the shape and the dtype of `leaf_values`.
        """
        scales = self._scales_for(leaf_values)
        sums = path_sums(split_values.to(scales.dtype), leaf_values.to(scales.dtype), scales)
        return sums.to(leaf_values.dtype)

    def right_inverse(self, leaf_weight: Tensor) -> tuple[Tensor, Tensor]:
        """Values that add up to these leaves. The splits' are zero."""
        scales = self._scales_for(leaf_weight)
        leaf_values = leaf_weight.to(scales.dtype) / scales[-1]
        split_values = torch.zeros_like(leaf_weight[:, 1:], memory_format=torch.contiguous_format)
        return split_values, leaf_values.to(leaf_weight.dtype)

    def _scales_for(self, values: Tensor) -> Tensor:
        """The scales in the dtype to compute in. Half precision would round at every level."""
        dtype = torch.promote_types(values.dtype, torch.float32)
        # Backward needs a copy, since DDP writes into the buffer at each forward pass.
        return self.scales.to(values.device, dtype, copy=True)

    def _new_scales(self) -> Tensor:
        return torch.tensor(self.initial_scales, dtype=torch.float64, device="cpu")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Take only the device from `fn`, which may round or erase the scales."""
        device = fn(self.scales).device
        scales = self._new_scales() if self.scales.is_meta else self.scales
        self._buffers["scales"] = _placed(scales, device)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        # Hugging Face's loader assigns uninitialised memory if its checkpoint has no scales.
        if name == "scales" and not value.is_meta and not _is_normalised(value):
            value = _placed(self._new_scales(), value.device)
        super().__setattr__(name, value)


@torch.inference_mode(False)
def _placed(scales: Tensor, device: torch.device) -> Tensor:
    """The buffer for values on this device. A meta tensor holds nothing, and MPS has no float64."""
    if device.type == "meta":
        return scales
    return scales.to(device, torch.float32 if device.type == "mps" else torch.float64)


def _is_normalised(scales: Tensor) -> bool:
    length = scales.float().norm().item()
    return abs(length - 1) <= LENGTH_TOLERANCE


def _check_layer(layer: TreeEnsemble) -> None:
    if not isinstance(layer, TreeEnsemble):
        raise TypeError(f"layer must be a TreeEnsemble, got {type(layer).__name__}")
    is_parametrized = parametrize.is_parametrized(layer, "leaf_weight")
    if is_parametrized or not isinstance(layer.leaf_weight, nn.Parameter):
        raise ValueError(
            "hierarchical_leaves needs a leaf_weight that is a plain parameter. Call it once, and "
            "before the leaves are pruned or parametrized"
        )
    if is_sharded(layer.leaf_weight):
        raise ValueError("the layer is already sharded: call hierarchical_leaves before FSDP")


def _check_decay(decay: float) -> None:
    if isinstance(decay, bool) or not isinstance(decay, Real):
        raise TypeError(f"decay must be a number, got {decay!r}")
    if not 0 < decay <= 1:
        raise ValueError(f"decay must be above 0 and at most 1, got {decay}")


def _check_range(leaf_weight: Tensor, scale: float) -> None:
    """Check that the leaves stay finite when they are divided by the last level's scale."""
    # Leaves of size 1 must fit too, since the present ones may yet be replaced.
    largest = 1.0
    if not leaf_weight.is_meta:
        finite_leaves = leaf_weight.detach().nan_to_num(nan=0, posinf=0, neginf=0)
        largest = max(largest, finite_leaves.abs().max().item())
    if largest > scale * torch.finfo(leaf_weight.dtype).max:
        raise ValueError(
            f"the last level's scale is {scale:.2g}, so the leaves' values would overflow "
            f"{leaf_weight.dtype}. Use a larger decay, or a dtype with a wider range"
        )
