"""Keeping a layer's gamma and routing through casts, copies and checkpoints.

Gamma is held twice:

- `gamma_value`, a 0-d float64 buffer, is what the layer computes with and what a state_dict stores.
  It changes in place, so that compiled code and CUDA graphs see each new value.
- `given_gamma`, a plain attribute, is the value that was last set or loaded.

The second exists because libraries damage a module's buffers. `half()` and FSDP's mixed precision
round them, `to_empty()` erases them, and Hugging Face's loader replaces them. In each case, the
buffer is repaired from `given_gamma`.

The routing is a plain attribute too. It reaches a state_dict as the name of a marker buffer, which
`routing_key.py` describes.

A layer that was placed on raw rows has one more buffer, `row_statistics`, for
`standardised_step.py`. It is a buffer so that DistributedDataParallel gives every rank the same
one. The outputs do not depend on it, so a state_dict has it in its metadata and not under a key.

Buffers are never made as inference tensors, which could not be written outside inference mode.
"""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from .._ops import torch_internals
from ..checks import MAX_GAMMA, MIN_GAMMA, check_gamma, is_sharded
from ..routing import Routing
from . import hugging_face, routing_key, standardised_step
from .gamma_history import change_gamma, gamma_in_force, is_eager, pass_on_history

CPU = torch.device("cpu")

# The name of the statistics, as a buffer and in a state_dict's metadata.
STATISTICS = "row_statistics"


class LayerState(nn.Module):
    """The base class of `TreeEnsemble`, which owns gamma and the routing.

    Args:
        gamma: the width of the band; a float, or a 0-d tensor that needs no gradient.
        routing: a `Routing` or the name of one.
    """

    gamma_value: Tensor
    given_gamma: float | Tensor
    routing: str | Routing

    # Made by the subclass.
    split_weight: Tensor
    leaf_weight: Tensor

    # nn.Module writes this into a state_dict's metadata.
    _version = routing_key.FORMAT_VERSION

    def __init__(self, gamma: float | Tensor, routing: str | Routing) -> None:
        super().__init__()
        self.given_gamma = gamma_as_float(gamma)
        # The buffer starts on the CPU, and `_place_buffers` moves it once there are parameters.
        self._buffers["gamma_value"] = torch.full(
            (), self.given_gamma, dtype=torch.float64, device=CPU
        )
        self.routing = routing

    # Reading and setting.

    @property
    def gamma(self) -> float:
        """The width of the band. Setting it never waits for the GPU, and reading it does."""
        gamma = hugging_face.offloaded_buffer(self, "gamma_value")
        if gamma is None:
            gamma = self.gamma_value
        if gamma.is_meta:
            return float(self.given_gamma)
        return self._undo_rounding(gamma).item()

    @gamma.setter
    def gamma(self, value: float | Tensor) -> None:
        self._set_gamma(value)

    def _set_gamma(self, value: float | Tensor) -> None:
        _check_not_learned(value, self.gamma_value.device)
        is_offloaded = hugging_face.offloaded_buffer(self, "gamma_value") is not None
        if is_offloaded or self.gamma_value.is_meta:
            raise RuntimeError(
                "gamma cannot be set while the layer's buffers are offloaded, since each call "
                "loads the old value again. Set it before offloading, or pass offload_buffers=False"
            )
        # Reading a CPU tensor waits for nothing. In compiled code, an operator checks it instead.
        is_on_host = isinstance(value, Tensor) and value.is_cpu and is_eager(value)
        if is_on_host and not torch_internals.is_in_dispatch_mode():
            value = gamma_as_float(value)
        if self.gamma_value.dtype != torch.float64:
            self._place_buffers(self.gamma_value)
        # A tensor is copied, since its owner may go on to change it.
        given = value.to(torch.float64, copy=True) if isinstance(value, Tensor) else float(value)
        self.given_gamma = change_gamma(self.gamma_value, given)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "gamma":
            # Given a Parameter, nn.Module would register it under this name, and `forward` would
            # never see it. Nor will `object.__setattr__` do: in PyTorch 2.11, torch.compile puts
            # that off until the graph has run, so the calls in between would get the old gamma.
            self._set_gamma(value)
            return
        if name == "gamma_value" and isinstance(value, Tensor):
            value = self._accept_assigned_buffer(value)
        elif name == "routing":
            self._mark_routing(value)
        super().__setattr__(name, value)

    def _gamma_in_force(self) -> Tensor:
        """The gamma to compute with: the present one, or an earlier one in a recomputed pass."""
        return self._undo_rounding(gamma_in_force(self.gamma_value))

    # Repairing the buffers.

    def _undo_rounding(self, gamma: Tensor) -> Tensor:
        """`gamma` in float64. If it equals `given_gamma` rounded, the result is `given_gamma`.

        The comparison is made on the device, so that it never waits for the GPU.
        """
        if gamma.dtype == torch.float64 or gamma.requires_grad:
            return gamma
        given = torch.empty((), dtype=torch.float64, device=gamma.device).fill_(self.given_gamma)
        return torch.where(gamma == given.to(gamma.dtype), given, gamma)

    def _restore_gamma(self) -> None:
        """Write `given_gamma` into the buffer, whatever the buffer holds."""
        self._place_buffers(self.gamma_value)
        self.gamma = self.given_gamma

    @torch.inference_mode(False)
    def _accept_assigned_buffer(self, gamma: Tensor) -> Tensor:
        """The buffer to keep when a loader assigns to `gamma_value`.

        A loader assigns the checkpoint's value or, if the checkpoint has none, uninitialised
        memory. So a value that is out of range is replaced by `given_gamma`.
        """
        _check_not_learned(gamma, gamma.device)
        unrounded = self._undo_rounding(gamma)
        if hugging_face.is_loaded(gamma) and not gamma.is_meta:
            self.given_gamma = gamma_as_float(unrounded)
        is_in_range = (unrounded >= MIN_GAMMA) & (unrounded <= MAX_GAMMA)
        return torch.where(is_in_range, unrounded, self.given_gamma)

    @torch.inference_mode(False)
    def _mark_routing(self, routing: str | Routing) -> None:
        """Replace the marker buffer whose name records the routing."""
        key = routing_key.key_for(Routing.named(routing))
        old_keys = [name for name in self._buffers if name.startswith(routing_key.PREFIX)]
        for name in old_keys:
            del self._buffers[name]
        if key is not None:
            self._buffers[key] = routing_key.new_marker(self.gamma_value.device)

    @torch.inference_mode(False)
    def _set_statistics(self, statistics: Tensor | None) -> None:
        """Record the mean and scale of raw rows, [2, features], or None for standardised ones."""
        previous = self._buffers.pop(STATISTICS, None)
        if statistics is None and previous is None:
            return
        if statistics is not None:
            statistics = statistics.to(self._weight_device(), copy=True)
            self.register_buffer(STATISTICS, statistics, persistent=False)
        if self._has_plain_splits():
            standardised_step.announce(self.split_weight, statistics)

    def _has_plain_splits(self) -> bool:
        """Whether neither `split_weight` nor `split_bias` is pruned or parametrized."""
        return "split_weight" in self._parameters and "split_bias" in self._parameters

    def _any_weight(self) -> Tensor:
        weight = next(self.parameters(), None)
        # A wrapper may have replaced the parameters by plain tensors.
        return self.leaf_weight if weight is None else weight

    def _weight_device(self) -> torch.device:
        """Where the parameters are, or the CPU in place of the meta device."""
        weight = self._any_weight()
        return CPU if weight.is_meta else weight.device

    @torch.inference_mode(False)
    def _place_buffers(self, gamma: Tensor) -> None:
        """Make `gamma` the buffer, in float64 and beside the parameters, and renew the marker.

        A buffer that needs no change keeps its address, which a CUDA graph may have recorded.
        """
        weight = self._any_weight()
        # A meta tensor holds no value, and MPS has no float64. A 0-d CPU tensor works with both.
        device = CPU if weight.device.type in ("meta", "mps") else weight.device
        if gamma.is_meta:
            gamma = torch.empty_like(gamma, device=device, dtype=torch.float64)
            gamma.fill_(self.given_gamma)
        self._buffers["gamma_value"] = self._undo_rounding(gamma).to(device)

        # Processes that share the parameters must share gamma too.
        if weight.is_cpu and not is_sharded(weight) and weight.is_shared():
            self.gamma_value.share_memory_()
        pass_on_history(gamma, self.gamma_value)
        self._mark_routing(self.routing)

    # The hooks that nn.Module calls to cast, move, save, load and unpickle a module.

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Hide the buffers from `fn`, which may round or erase them, and then move them."""
        statistics = self._buffers.pop(STATISTICS, None)
        gamma = self.gamma_value
        self._buffers["gamma_value"] = None
        try:
            return super()._apply(fn, recurse)
        finally:
            self._place_buffers(gamma)
            if statistics is not None:
                # The tensor stays the same object, since an optimiser's group may hold it too.
                with torch.inference_mode(False):
                    statistics.data = statistics.to(self._weight_device())
                self._buffers[STATISTICS] = statistics

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        gamma_key = f"{prefix}gamma_value"
        destination[gamma_key] = self._undo_rounding(destination[gamma_key])

        statistics = self._buffers.get(STATISTICS)
        metadata = getattr(destination, "_metadata", None)
        if statistics is not None and metadata is not None:
            metadata[prefix[:-1]][STATISTICS] = statistics.to(CPU, copy=True)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        routing = Routing.named(self.routing)
        try:
            routing_key.reconcile(state_dict, prefix, local_metadata.get("version"), routing)
            self._load_gamma(state_dict, f"{prefix}gamma_value")
        except ValueError as error:
            # Unlike missing and unexpected keys, these errors are raised even with strict=False.
            error_msgs.append(f"{prefix}{type(self).__name__}: {error}")
            return
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        self._place_buffers(self.gamma_value)
        if STATISTICS in local_metadata and not error_msgs:
            self._set_statistics(local_metadata[STATISTICS])

    def _load_gamma(self, state_dict: dict[str, Any], key: str) -> None:
        """Load gamma through its setter, which checks the value and records the change."""
        stored = state_dict.get(key)
        if not isinstance(stored, Tensor) or stored.numel() != 1 or stored.is_meta:
            # nn.Module deals with an entry that is missing or malformed.
            return
        scalar = stored.detach().reshape(()).cpu()
        self.gamma = self._undo_rounding(scalar).item()
        # nn.Module goes on to copy or assign this entry. With the layer's own buffer in it, that
        # neither rounds gamma nor shares it with the checkpoint.
        state_dict[key] = self.gamma_value

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # A layer pickled by version 0.1 has neither `given_gamma` nor a marker.
        if "given_gamma" not in state:
            vars(self).pop("_replaced_gamma", None)
            self.given_gamma = self.gamma_value.item()
            self._mark_routing(self.routing)


def gamma_as_float(gamma: float | Tensor) -> float:
    """Check a gamma and return it as a float. Unlike `check_gamma`, this reads a tensor's value."""
    device = gamma.device if isinstance(gamma, Tensor) else CPU
    _check_not_learned(gamma, device)
    value = float(gamma)
    check_gamma(value, CPU)
    return value


def _check_not_learned(gamma: float | Tensor, device: torch.device) -> None:
    """Run `check_gamma`, and also refuse a gamma that is meant to be learned."""
    check_gamma(gamma, device)
    if isinstance(gamma, nn.Parameter) or (isinstance(gamma, Tensor) and gamma.requires_grad):
        raise ValueError(
            "gamma must not be a Parameter or require a gradient here, where it would never be "
            "learned. To learn it, call tel_triton.tree_ensemble(x, layer.split_weight, "
            "layer.leaf_weight, layer.split_bias, gamma=gamma)"
        )
