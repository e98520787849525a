"""Using a layer that FSDP has sharded, from methods other than `forward`.

FSDP gathers a unit's weights in hooks around that unit's `forward`. Other methods, such as
`routing_entropy`, have two ways to get whole weights. If the layer is a unit of its own, they run
under the same hooks (`with_forward_hooks`). If it is part of a larger unit, they gather any weight
that is still sharded (`gather`).

The imports from torch.distributed are slow, so they wait until a sharded layer needs them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._ops import torch_internals
from ..checks import is_sharded


def is_managed(layer: nn.Module) -> bool:
    """Whether FSDP manages this layer, as a unit or as part of one."""
    return getattr(layer, "_is_fsdp_managed_module", False)


def with_forward_hooks(layer: nn.Module, method: str) -> Callable[..., Any]:
    """The layer's method of this name, under FSDP's hooks if the layer is a unit of its own."""
    # Only a unit has `unshard`. Registering a method stores its wrapper on the instance.
    if hasattr(layer, "unshard") and method not in vars(layer):
        from torch.distributed.fsdp import register_fsdp_forward_method

        register_fsdp_forward_method(layer, method)
    return getattr(layer, method)


def from_first_rank(tensor: Tensor, weight: Any) -> Tensor:
    """Rank 0's tensor if the weight is sharded, and otherwise the tensor itself."""
    if not is_sharded(weight):
        return tensor

    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, weight.device_mesh).to_local()


def group_names(weight: Any) -> str:
    """The process groups of a sharded weight's mesh, in a form that an operator can take."""
    return " ".join(group.group_name for group in weight.device_mesh.get_all_groups())


def add_up(groups: str, tensor: Tensor) -> Tensor:
    """Sum a tensor in place over the mesh whose `group_names` are given, and return it."""
    for name in groups.split():
        torch.distributed.all_reduce(tensor, group=torch_internals.process_group(name))
    return tensor


def gather(weight: Any, x: Tensor) -> Any:
    """The whole of a weight, as `forward` would see it.

    Args:
        weight: a DTensor. A plain tensor or None is returned as it is.
        x: the layer's input, which is not yet checked.

    Returns:
        The weight in the dtype of x, as under FSDP's mixed precision. As in FSDP, its gradient is
        the mean over the ranks.
    """
    if not is_sharded(weight):
        return weight

    from torch.distributed.tensor import Partial

    mesh = weight.device_mesh
    whole = weight.full_tensor(grad_placements=[Partial()] * mesh.ndim)
    if whole.requires_grad:
        whole.register_hook(lambda gradient: gradient / mesh.size())
    return whole.to(getattr(x, "dtype", None))
