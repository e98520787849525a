"""The Tree Ensemble Layer (Hazimeh et al., 2020) for PyTorch, with conditional computation."""

from .checks import MAX_DEPTH, MAX_GAMMA
from .diagnostics.paths import DecisionPath, decision_path, leaf_probabilities
from .diagnostics.sparsity import SparsityReport, reached_leaves, routing_entropy
from .functional import tree_ensemble
from .groups import param_groups
from .layer import TreeEnsemble
from .optimizer import LazyAdam
from .routing import Routing
from .schedule import GammaScheduler

__all__ = [
    "MAX_DEPTH",
    "MAX_GAMMA",
    "DecisionPath",
    "GammaScheduler",
    "LazyAdam",
    "Routing",
    "SparsityReport",
    "TreeEnsemble",
    "decision_path",
    "leaf_probabilities",
    "param_groups",
    "reached_leaves",
    "routing_entropy",
    "tree_ensemble",
]
