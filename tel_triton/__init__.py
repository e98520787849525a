"""The Tree Ensemble Layer (Hazimeh et al., 2020) for PyTorch, with conditional computation.

`TreeEnsemble` is the layer, and `tree_ensemble` is the same computation as a function. A call
passes through these modules, in order:

    layer       holds the parameters and gamma
    functional  checks the arguments, and packs them into a `Problem`
    _ops        connects it to autograd, torch.compile and torch.func
    dispatch    finds the backend: `kernels` (Triton) or `cpu` (Numba)

`reference` states the model in plain PyTorch, and `routing` defines how a split divides a row.
"""

import sys

from .checks import MAX_DEPTH, MAX_GAMMA
from .diagnostics.paths import DecisionPath, decision_path, leaf_probabilities
from .diagnostics.sparsity import SparsityReport, reached_leaves, routing_entropy
from .functional import tree_ensemble
from .groups import param_groups
from .hierarchy import hierarchical_leaves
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
    "hierarchical_leaves",
    "leaf_probabilities",
    "param_groups",
    "reached_leaves",
    "routing_entropy",
    "tree_ensemble",
]

# A pickle names a class or a function by its module, and those of earlier releases use these paths.
sys.modules["tel_triton.formula"] = sys.modules["tel_triton.routing.formula"]
sys.modules["tel_triton.paths"] = sys.modules["tel_triton.diagnostics.paths"]
sys.modules["tel_triton.sparsity"] = sys.modules["tel_triton.diagnostics.sparsity"]
