"""A layer's weights, where pruning, a parametrization or FSDP stands between them and the parameters behind them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from .._ops import torch_internals
from ..checks import is_sharded

SUFFIXES = (
    "",
    "_orig",
    "_g",
    "_v",
)  # of the names under which the hooks of torch.nn.utils keep a weight's parameters


def parameters_behind(layer: nn.Module, *names: str) -> list[nn.Parameter]:
    """What an optimiser must update in order to train these weights."""
    found = dict(layer.named_parameters(remove_duplicate=False))
    behind = [
        parameter
        for name in names
        for path, parameter in found.items()
        if path.removeprefix("parametrizations.").partition(".")[0]
        in (name + suffix for suffix in SUFFIXES)
    ]
    return list(dict.fromkeys(behind))


def refresh(layer: nn.Module) -> None:
    """Recompute the weights that hooks compute before each forward pass, and that are stale in between."""
    for hook in torch_internals.forward_pre_hooks(layer):
        if isinstance(hook, (BasePruningMethod, WeightNorm, SpectralNorm)):
            hook(layer, ())


def weights_for(x: Tensor, layer: nn.Module, *names: str) -> list[Any]:
    """These weights as `forward` would find them, for a method that is called without its hooks."""
    refresh(layer)
    return [gathered(getattr(layer, name), getattr(x, "dtype", None)) for name in names]


def gathered(weight: Any, dtype: torch.dtype | None) -> Any:
    """The whole of a sharded weight, in this dtype. As in FSDP, its gradient is the mean over the ranks."""
    if not is_sharded(weight):
        return weight
    from torch.distributed.tensor import (
        Partial,  # a slow import, already paid for by whoever sharded
    )

    mesh = weight.device_mesh
    whole = weight.full_tensor(grad_placements=[Partial()] * mesh.ndim)
    if whole.requires_grad:
        whole.register_hook(lambda gradient: gradient / mesh.size())
    return whole.to(dtype)


def is_under_fsdp(layer: nn.Module) -> bool:
    return getattr(layer, "_is_fsdp_managed_module", False)


def as_forward(layer: nn.Module, method: str) -> Callable[..., Any]:
    """This method, under the hooks with which FSDP surrounds `forward` if it has sharded the layer as a unit."""
    if hasattr(layer, "unshard") and method not in vars(layer):
        from torch.distributed.fsdp import register_fsdp_forward_method

        register_fsdp_forward_method(layer, method)
    return getattr(layer, method)


def is_loaded(tensor: Tensor) -> bool:
    """Hugging Face marks what it has loaded, and then has every module initialise whatever is not marked."""
    return getattr(tensor, "_is_hf_initialized", False)


def draw_normal(layer: nn.Module, name: str, std: float) -> None:
    weight, behind = getattr(layer, name), parameters_behind(layer, name)
    if len(behind) == 1 and not (parametrize.is_parametrized(layer, name) or is_sharded(weight)):
        nn.init.normal_(behind[0], std=std)
        refresh(layer)
    elif not any(map(is_loaded, behind)):
        # It is drawn whole: on CPUs, ranks with the same seed would fill their shards with the same trees.
        whole = torch.empty(weight.shape, dtype=weight.dtype, device=(behind or [weight])[0].device)
        overwrite(layer, name, nn.init.normal_(whole, std=std))


@torch.no_grad()
def overwrite(layer: nn.Module, name: str, value: Tensor) -> None:
    """Set the parameters behind a weight as wrapping a layer with this weight would have set them."""
    if parametrize.is_parametrized(layer, name):
        chain = layer.get_submodule(f"parametrizations.{name}")
        values: Any = value
        for step in reversed(list(chain.children())):
            values = getattr(step, "right_inverse", lambda value: value)(values)
        pairs = zip(
            chain.parameters(recurse=False),
            [values] if isinstance(values, Tensor) else values,
            strict=True,
        )
    elif norms := [
        hook
        for hook in torch_internals.forward_pre_hooks(layer)
        if isinstance(hook, WeightNorm) and hook.name == name
    ]:
        pairs = zip(
            parameters_behind(layer, name),
            (torch.norm_except_dim(value, 2, norms[0].dim), value),
            strict=True,
        )
    else:
        pairs = zip(parameters_behind(layer, name) or [getattr(layer, name)], [value], strict=True)
    target: Any
    for target, source in pairs:
        if is_sharded(target):
            from torch.distributed.tensor import distribute_tensor

            source = distribute_tensor(
                source, target.device_mesh, target.placements
            )  # rank 0's, for every rank
        target.copy_(source)
    refresh(layer)
