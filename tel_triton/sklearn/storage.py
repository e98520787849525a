"""A fitted estimator's attributes as arrays and built-in types, for formats other than pickle.

Skops, which is MLflow's default, cannot store a tensor. It also makes whoever loads a file list
each class in it as trusted, and in this form the estimator's class is the only one.
"""

from dataclasses import fields
from typing import Any

import pandas as pd
import torch

from .. import Routing, TreeEnsemble
from ..interpret.census import Census
from ..interpret.structure import blank_layer, detached_weights, plain_layer
from ..interpret.terms import Term
from .preprocessing.columns import Column

# The attributes that `to_plain` converts or leaves out.
NAMES = ("layer_", "_columns", "_terms", "_census", "_predictor")
WEIGHT_NAMES = ("split_weight", "leaf_weight", "split_bias")
# Skops writes categories of these types, but cannot read them. Each is stored as {name: ISO text}.
TIME_TYPES = {"timestamp": pd.Timestamp, "timedelta": pd.Timedelta}


def to_plain(state: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy of an estimator's attributes, with a dict in place of each of our objects."""
    state = dict(state)
    # It is made again from the features.
    state.pop("_predictor", None)
    # An estimator whose fit has failed has only some of these.
    for name in state.keys() & {"_columns", "_terms"}:
        state[name] = [_fields_of(item) for item in state[name]]
    if "_census" in state:
        tensors = _fields_of(state["_census"])
        state["_census"] = {name: tensor.numpy() for name, tensor in tensors.items()}
    if "layer_" in state:
        state["layer_"] = _layer_to_dict(state["layer_"])
    return state


def from_plain(state: dict[str, Any]) -> dict[str, Any]:
    """Undoes `to_plain`. The objects in a pickle's state are left as they are."""
    state = dict(state)
    for name, cls in [("_columns", Column), ("_terms", Term)]:
        if name in state:
            state[name] = [_from_fields(cls, item) for item in state[name]]
    if isinstance(state.get("_census"), dict):
        arrays = state["_census"]
        tensors = {name: torch.tensor(array, device="cpu") for name, array in arrays.items()}
        state["_census"] = Census(**tensors)
    if isinstance(state.get("layer_"), dict):
        state["layer_"] = _layer_from_dict(state["layer_"])
    return state


def _fields_of(instance: Any) -> dict[str, Any]:
    """A dataclass's fields. Unlike `vars`, it leaves out what the instance has cached."""
    return {field.name: _write_times(getattr(instance, field.name)) for field in fields(instance)}


def _from_fields(cls: type, stored: Any) -> Any:
    if isinstance(stored, cls):
        return stored
    return cls(**{name: _read_times(value) for name, value in stored.items()})


def _write_times(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(_write_times(item) for item in value)
    for name, cls in TIME_TYPES.items():
        if isinstance(value, cls):
            return {name: value.isoformat()}
    return value


def _read_times(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(_read_times(item) for item in value)
    for name, cls in TIME_TYPES.items():
        if isinstance(value, dict) and name in value:
            return cls(value[name])
    return value


def _layer_to_dict(layer: TreeEnsemble) -> dict[str, Any]:
    weights = zip(WEIGHT_NAMES, detached_weights(plain_layer(layer)), strict=True)
    return {
        "shape": (layer.in_features, layer.out_features, layer.num_trees, layer.depth),
        "settings": {
            "gamma": layer.gamma,
            "routing": Routing.named(layer.routing).name,
            "sum_trees": layer.sum_trees,
            "backend": layer.backend,
        },
        "weights": {name: tensor.double().numpy() for name, tensor in weights},
    }


# Weights that were made in inference mode could not be trained or changed afterwards.
@torch.inference_mode(False)
def _layer_from_dict(stored: dict[str, Any]) -> TreeEnsemble:
    layer = blank_layer(*stored["shape"], dtype=torch.float64, **stored["settings"])
    for name, tensor in zip(WEIGHT_NAMES, detached_weights(layer), strict=True):
        tensor.numpy()[:] = stored["weights"][name]
    return layer
