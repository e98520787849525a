"""How a checkpoint records its routing: by a key whose name says it, for every routing but the default.

The key's value means nothing, so no cast, average or uninitialised memory can change what it says.
"""

from hashlib import sha256
from typing import Any

import torch

from ..routing import HARD, LOGISTIC, ROUTINGS, SMOOTH_STEP, Routing

PREFIX = "routing_is_"
VERSION = 2  # in the metadata of a state_dict: version 1 recorded no routing


def routing_key(routing: Routing) -> str | None:
    if routing == SMOOTH_STEP:
        return None
    return PREFIX + (
        routing.name if routing.name in ROUTINGS else sha256(routing.name.encode()).hexdigest()[:16]
    )


def reconcile_routing(
    state: dict[str, Any], prefix: str, version: int | None, routing: Routing
) -> None:
    """Give a layer's part of a state_dict the key of this routing, or refuse it as another model's."""
    names = [key.removeprefix(prefix) for key in state if key.startswith(prefix)]
    found, wanted = (
        next((name for name in names if name.startswith(PREFIX)), None),
        routing_key(routing),
    )
    if found == wanted or (
        found is None and len(names) <= 1
    ):  # some loaders pass one tensor at a time
        return
    # Smooth-step trees are trained to be hardened. Some formats keep no metadata, and so may be of version 1.
    if found is None and (routing == HARD or (routing == LOGISTIC and (version or 1) < VERSION)):
        state[f"{prefix}{wanted}"] = torch.ones((), dtype=torch.long, device="cpu")
        return
    known = {routing_key(each): f"routing={name!r}" for name, each in ROUTINGS.items()}
    raise ValueError(
        f"the checkpoint is of a layer with {known.get(found, 'a curve as its routing')}, but this one has "
        f"{known.get(wanted, 'another curve')}. Load it into a layer with the same routing, and then set "
        "`layer.routing` if you mean to change it"
    )
