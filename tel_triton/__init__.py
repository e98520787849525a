"""The Tree Ensemble Layer (Hazimeh et al., 2020) for PyTorch, with conditional computation."""

from .functional import (
    DecisionPath,
    decision_path,
    leaf_probabilities,
    reached_leaves,
    routing_entropy,
    tree_ensemble,
)
from .layer import TreeEnsemble

__all__ = [
    "DecisionPath",
    "TreeEnsemble",
    "decision_path",
    "leaf_probabilities",
    "reached_leaves",
    "routing_entropy",
    "tree_ensemble",
]
