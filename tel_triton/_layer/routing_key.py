"""How a state_dict records a layer's routing.

Every routing but the default adds one key, such as "routing_is_hard". The key's name carries the
information and its value means nothing, so a cast, an average of checkpoints or uninitialised
memory cannot change the routing.
"""

from hashlib import sha256
from typing import Any

import torch
from torch import Tensor

from ..routing import HARD, LOGISTIC, ROUTINGS, SMOOTH_STEP, Routing

PREFIX = "routing_is_"

# The version in a state_dict's metadata. Version 1 recorded no routing.
FORMAT_VERSION = 2

# A user's curve is recorded by this many hex digits of the SHA-256 of its formula.
HASH_DIGITS = 16


def key_for(routing: Routing) -> str | None:
    """The key that records this routing, or None for smooth-step, which has none."""
    if routing == SMOOTH_STEP:
        return None
    if routing.name in ROUTINGS:
        return PREFIX + routing.name
    digest = sha256(routing.name.encode()).hexdigest()
    return PREFIX + digest[:HASH_DIGITS]


def new_marker(device: torch.device | str) -> Tensor:
    """The tensor to store under a routing's key."""
    return torch.ones((), dtype=torch.long, device=device)


def reconcile(
    state_dict: dict[str, Any], prefix: str, version: int | None, routing: Routing
) -> None:
    """Check that a state_dict may be loaded into a layer with this routing.

    Args:
        state_dict: the checkpoint. If it may be loaded but lacks the routing's key, that is added.
        prefix: the start of the layer's keys.
        version: the format's version, or None if the checkpoint has no metadata.
        routing: the routing of the layer that is loading.

    Raises:
        ValueError: the checkpoint is of a layer with another routing.
    """
    layer_keys = [key.removeprefix(prefix) for key in state_dict if key.startswith(prefix)]
    stored_key = next((key for key in layer_keys if key.startswith(PREFIX)), None)
    own_key = key_for(routing)
    if stored_key == own_key:
        return

    if stored_key is None:
        # Some loaders pass one tensor at a time, and then a missing key says nothing.
        if len(layer_keys) <= 1:
            return
        if _accepts_unmarked_checkpoint(routing, version):
            state_dict[f"{prefix}{own_key}"] = new_marker("cpu")
            return

    built_in = {key_for(each): f"routing={name!r}" for name, each in ROUTINGS.items()}
    stored = built_in.get(stored_key, "a curve as its routing")
    own = built_in.get(own_key, "another curve")
    raise ValueError(
        f"the checkpoint is of a layer with {stored}, but this one has {own}. Load it into a layer "
        "with the same routing, and then set `layer.routing` if you mean to change it"
    )


def _accepts_unmarked_checkpoint(routing: Routing, version: int | None) -> bool:
    """Whether a layer with this routing loads a checkpoint that has no routing key."""
    # Training with smooth-step and then predicting with hard routing is a normal use.
    if routing == HARD:
        return True
    # A checkpoint of version 1 may be a logistic layer's. Formats such as safetensors keep no
    # metadata, so any of their checkpoints may be of version 1.
    may_be_version_1 = version is None or version < FORMAT_VERSION
    return routing == LOGISTIC and may_be_version_1
