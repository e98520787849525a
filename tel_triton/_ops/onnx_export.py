"""The layer in ONNX, which has no operator for the kernels.

A shallow layer is exported as the reference's formulas, which visit every node. A deep one is
exported as lists of the nodes that each row reaches. The choice is made on the memory that
onnxruntime will need, and the exporter warns if that may be large.
"""

import warnings

import torch
from torch import Tensor

from .. import reference
from ..problem import Problem, sum_dtype

# What onnxruntime holds at once, for each row and tree. The formulas take this for every leaf:
BYTES_PER_LEAF = 32
# The lists take this for every path, and also some copies of a row of x or of y:
BYTES_PER_PATH = 200
ROW_COPIES_PER_PATH = 4

# The leaves that a row reaches in a new deep tree. Training lowers the number.
USUAL_PATHS = 64

# A layer that may need more than this for each row gets a warning.
WARNING_BYTES = 2 * 10**6

# More entries than any list will have.
MAX_LIST_LENGTH = 2**48


def tree_ensemble(problem: Problem) -> Tensor:
    """Compute the layer's output from operators that ONNX has.

    Args:
        problem: The checked arguments, with x of shape [rows, features].

    Returns:
        The output, of `problem.output_shape` and in `problem.output_dtype`.
    """
    trees, leaves, outputs = map(int, problem.leaf_weight.shape)
    features = int(problem.split_weight.shape[2])
    routing = problem.routing

    # These count bytes for one row in all the trees.
    every_node_bytes = trees * leaves * BYTES_PER_LEAF
    row_bytes = max(features, outputs) * sum_dtype(problem.x).itemsize
    path_bytes = trees * (BYTES_PER_PATH + ROW_COPIES_PER_PATH * row_bytes)

    # Under a routing with no gradient, a row takes one path.
    usual_paths = USUAL_PATHS if routing.has_gradient else 1
    most_paths = leaves if routing.has_gradient else 1

    if routing.reaches_everything or every_node_bytes < 2 * usual_paths * path_bytes:
        if every_node_bytes > WARNING_BYTES:
            _warn(
                f"visits every node, and needs about {every_node_bytes / 1e6:.0f} MB "
                "for each row of a batch"
            )
        return reference.tree_ensemble(problem)

    if most_paths * path_bytes > WARNING_BYTES:
        _warn(
            f"needs about {path_bytes / 1e3:.0f} kB for each row of a batch, "
            "times the leaves that a row reaches in a tree, which `sparsity_report` counts"
        )
    return _sum_leaves(problem, _reached_leaves(problem))


def _warn(need: str) -> None:
    warnings.warn(
        f"in ONNX this layer {need}. If that is too much, run a few rows at a time, "
        "or use torch.export, which keeps the kernels",
        stacklevel=3,
    )


def _reached_leaves(problem: Problem) -> reference.DecisionPath:
    x = problem.x
    split_weight = problem.split_weight
    dtype = sum_dtype(x)

    def dot_products(reached: reference.DecisionPath, _level: int) -> Tensor:
        rows = x[reached.row].to(dtype)
        weights = split_weight[reached.tree, reached.node].to(dtype)
        return (rows * weights).sum(1)

    levels = reference.reached_levels(
        x, split_weight, problem.split_bias, problem.gamma_tensor(), problem.routing, dot_products
    )
    # Skip the roots, whose number follows from the batch size.
    next(levels)
    for reached in levels:
        # The exporter's own bound on a list's length doubles at each level, and would overflow.
        length = reached.row.shape[0]
        if isinstance(length, torch.SymInt):
            torch.sym_constrain_range(length, min=0, max=MAX_LIST_LENGTH)
    return reached


def _sum_leaves(problem: Problem, reached: reference.DecisionPath) -> Tensor:
    """Add each reached leaf, times its probability, to the output of its row and tree."""
    trees, leaves, outputs = problem.leaf_weight.shape
    leaf = reached.node - (leaves - 1)
    leaf_values = problem.leaf_weight[reached.tree, leaf].to(sum_dtype(problem.x))
    weighted = reached.probability[:, None] * leaf_values

    row_and_tree = reached.row * trees + reached.tree
    y = weighted.new_zeros(problem.x.shape[0] * trees, outputs)
    y = y.scatter_add(0, row_and_tree[:, None].expand_as(weighted), weighted)
    y = y.reshape(-1, trees, outputs)
    if problem.sum_trees:
        y = y.sum(1)
    return y.to(problem.output_dtype)
