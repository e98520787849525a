"""Reading and pruning trees. The functions take a `TELClassifier`, a `TELRegressor` or a `TreeEnsemble`."""

from .drawing import plot_tree
from .explanation import Condition, Explanation, Membership, explain
from .importance import feature_importances
from .penalty import shrink_splits, split_penalty
from .pruning import count_leaves, prune
from .text import export_text

__all__ = [
    "Condition",
    "Explanation",
    "Membership",
    "count_leaves",
    "explain",
    "export_text",
    "feature_importances",
    "plot_tree",
    "prune",
    "shrink_splits",
    "split_penalty",
]
