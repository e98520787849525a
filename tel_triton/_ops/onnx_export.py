"""The layer in ONNX, which has no operator for the kernels.

A shallow layer becomes the reference's formulas, on every node. A deep one becomes lists of the nodes reached.
"""

import warnings
from itertools import islice

import torch
from torch import Tensor

from .. import reference
from ..problem import Problem, sum_dtype

# What onnxruntime holds at once, for each row and tree.
BYTES_PER_LEAF = 32  # in the formulas
BYTES_PER_PATH, COPIES_PER_PATH = 200, 4  # in the lists, beside copies of a row of x or of y

USUAL_PATHS = 64  # the leaves that a row reaches in a new deep tree; training lowers it
WARNING_BYTES = 2 * 10**6  # for each row


def for_onnx(problem: Problem) -> Tensor:
    trees, leaves, outputs = map(int, problem.leaf_weight.shape)
    width, routing = max(int(problem.split_weight.shape[2]), outputs), problem.routing
    dense_bytes = trees * leaves * BYTES_PER_LEAF
    path_bytes = trees * (BYTES_PER_PATH + COPIES_PER_PATH * width * sum_dtype(problem.x).itemsize)
    usual_bytes = path_bytes * (USUAL_PATHS if routing.has_gradient else 1)
    if routing.reaches_everything or dense_bytes < 2 * usual_bytes:
        if dense_bytes > WARNING_BYTES:
            _warn(
                f"visits every node, and needs about {dense_bytes / 1e6:.0f} MB for each row of a batch"
            )
        return reference.tree_ensemble(problem)
    if path_bytes * (leaves if routing.has_gradient else 1) > WARNING_BYTES:
        _warn(
            f"needs about {path_bytes / 1e3:.0f} kB for each row of a batch, times the leaves that a row reaches in a "
            "tree, which `sparsity_report` counts"
        )
    return _along_paths(problem)


def _warn(need: str) -> None:
    advice = "If that is too much, run a few rows at a time, or use torch.export, which keeps the kernels"
    warnings.warn(f"in ONNX this layer {need}. {advice}", stacklevel=3)


def _along_paths(problem: Problem) -> Tensor:
    x, split_weight, leaf_weight, split_bias, _, routing, sum_trees, output_dtype = problem
    (trees, leaves, outputs), dtype = leaf_weight.shape, sum_dtype(x)

    def dots(path: reference.DecisionPath, _level: int) -> Tensor:
        return (x[path.row].to(dtype) * split_weight[path.tree, path.node].to(dtype)).sum(1)

    found = reference.reached_levels(
        x, split_weight, split_bias, problem.gamma_tensor(), routing, dots
    )
    for path in islice(found, 1, None):
        # The exporter's own bound on a list's length doubles at each level, and would pass what int64 holds.
        if isinstance(length := path.row.shape[0], torch.SymInt):
            torch.sym_constrain_range(length, min=0, max=2**48)
    row, tree, node, probability = path
    terms = probability[:, None] * leaf_weight[tree, node - (leaves - 1)].to(dtype)
    place = (row * trees + tree)[:, None].expand_as(terms)
    y = (
        terms.new_zeros(x.shape[0] * trees, outputs)
        .scatter_add(0, place, terms)
        .reshape(-1, trees, outputs)
    )
    return (y.sum(1) if sum_trees else y).to(output_dtype)
