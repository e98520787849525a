"""Printing, drawing, explaining and pruning trees.

The functions take a `TELClassifier`, a `TELRegressor` or a bare `TreeEnsemble`, which is a layer
with no estimator around it. Each first wraps the model in a `view.ModelView`, so that the rest of
the code treats the three alike.

Words used in this folder:
    column: a column of the user's table.
    encoded feature: one input of the layer. It is a function of one column, which a `terms.Term`
        describes. For a bare layer, columns and features are the same.
    term: one summand of a printed rule, which is a coefficient times an encoded feature.
    left share: the fraction of a row that a split sends to its left child.
    membership: the fraction of a row that reaches a node. The public classes call it `degree`.
    support: the sum of the rows' memberships of a node, which is a soft count of its rows.
    census: the statistics of a set of rows that are printed beside the rules (`census.Census`).
"""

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
