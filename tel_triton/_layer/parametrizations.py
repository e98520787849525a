"""Reading and writing a weight that is computed from other parameters.

After pruning or a parametrization, `layer.split_weight` is no longer a parameter. It is computed
from the *parameters behind it*, in one of two ways:

- `torch.nn.utils.parametrize` keeps them under `layer.parametrizations.split_weight`, and computes
  the weight whenever it is read.
- `prune`, `weight_norm` and `spectral_norm` in `torch.nn.utils` keep them under names such as
  `split_weight_orig`, and compute the weight in a hook before each forward pass.

A plain weight is the one parameter behind itself.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from .._ops import torch_internals
from ..checks import is_sharded

# What the hooks of torch.nn.utils add to a weight's name, to name the parameters behind it.
SUFFIXES = ("", "_orig", "_g", "_v")


def parameters_behind(layer: nn.Module, *names: str) -> list[nn.Parameter]:
    """The parameters that an optimiser must update to train the named weights, each once."""
    parameters = dict(layer.named_parameters(remove_duplicate=False))
    behind = []
    for name in names:
        own_names = [name + suffix for suffix in SUFFIXES]
        for path, parameter in parameters.items():
            # A path is like "split_weight_orig" or "parametrizations.split_weight.original".
            first_part = path.removeprefix("parametrizations.").partition(".")[0]
            if first_part in own_names:
                behind.append(parameter)
    return list(dict.fromkeys(behind))


def refresh(layer: nn.Module) -> None:
    """Recompute the weights that hooks compute, which are stale between forward passes."""
    for hook in torch_internals.forward_pre_hooks(layer):
        if isinstance(hook, (BasePruningMethod, WeightNorm, SpectralNorm)):
            hook(layer, ())


@torch.no_grad()
def overwrite(layer: nn.Module, name: str, value: Tensor) -> None:
    """Set the parameters behind a weight, as if a layer with this value had just been wrapped.

    Args:
        layer: the module that has the weight.
        name: the weight's name.
        value: the whole weight, even if the layer is sharded.
    """
    targets: Sequence[Tensor]
    if parametrize.is_parametrized(layer, name):
        chain = layer.get_submodule(f"parametrizations.{name}")
        targets = list(chain.parameters(recurse=False))
        sources = _invert_parametrizations(chain, value)
    else:
        # A wrapper may have replaced the parameter by a plain tensor.
        targets = parameters_behind(layer, name) or [getattr(layer, name)]
        sources = _invert_hooks(layer, name, value)

    for target, source in zip(targets, sources, strict=True):
        _copy_into(target, source)
    refresh(layer)


def overwrite_if_finite(layer: nn.Module, values: dict[str, Tensor]) -> None:
    """Overwrite all the named weights or, if a wrapper would make one non-finite, none of them."""
    wrapped = [name for name in values if not isinstance(getattr(layer, name), nn.Parameter)]
    # The buffers are kept too, since `spectral_norm` updates its own from the new weight.
    tensors = [*parameters_behind(layer, *values), *layer.buffers()] if wrapped else []
    backups = [tensor.detach().clone() for tensor in tensors]
    try:
        for name, value in values.items():
            overwrite(layer, name, value)
        for name in wrapped:
            _check_finite(name, getattr(layer, name))
    except Exception:
        with torch.no_grad():
            for tensor, backup in zip(tensors, backups, strict=True):
                tensor.copy_(backup)
        refresh(layer)
        raise


def _check_finite(name: str, weight: Any) -> None:
    whole = weight.full_tensor() if is_sharded(weight) else weight
    if not whole.isfinite().all():
        raise ValueError(
            f"the parametrization of {name} turns the placed splits into NaN or infinity. "
            "Remove it, or keep the random splits"
        )


def _invert_parametrizations(chain: nn.Module, value: Tensor) -> Sequence[Tensor]:
    """The inputs from which a chain of parametrizations computes `value`."""
    inverse: Any = value
    for step in reversed(list(chain.children())):
        # PyTorch takes a step with no inverse for the identity too.
        if hasattr(step, "right_inverse"):
            inverse = step.right_inverse(inverse)  # type: ignore[operator]
        # The class of `weight_norm`'s step is private, so it is known by what it has and returns.
        if hasattr(step, "dim") and isinstance(inverse, tuple) and len(inverse) == 2:
            inverse = _with_nonzero_direction(*inverse)
    return [inverse] if isinstance(inverse, Tensor) else inverse


def _invert_hooks(layer: nn.Module, name: str, value: Tensor) -> Sequence[Tensor]:
    """Under `weight_norm`, a magnitude and a direction. Any other hook starts from the value."""
    for hook in torch_internals.forward_pre_hooks(layer):
        if isinstance(hook, WeightNorm) and hook.name == name:
            magnitude = torch.norm_except_dim(value, 2, hook.dim)
            return _with_nonzero_direction(magnitude, value)
    return [value]


def _with_nonzero_direction(magnitude: Tensor, direction: Tensor) -> list[Tensor]:
    """`weight_norm` divides by the direction's length, so zeros need another direction."""
    return [magnitude, direction.masked_fill(magnitude == 0, 1)]


def _copy_into(target: Any, source: Tensor) -> None:
    """If the target is sharded, every rank gets its shard of rank 0's source."""
    if is_sharded(target):
        from torch.distributed.tensor import distribute_tensor

        source = distribute_tensor(source, target.device_mesh, target.placements)
    target.copy_(source)
