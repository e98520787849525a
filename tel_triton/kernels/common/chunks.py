"""Views of some rows and trees, for a job that is too large for the workspace.

The usual job is one chunk. Its slices are the object `ALL`, for which no view is made, since a view
costs host time, and a replayed pass must launch on the very tensors that it is given.
"""

from torch import Tensor

from ...problem import Gradients, Problem

ALL = slice(None)


def spans(size: int, step: int) -> list[slice]:
    """Cut range(size) into slices of `step`, each with a start and a stop.

    Example:
        >>> spans(5, 3)
        [slice(0, 3, None), slice(3, 5, None)]
    """
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def split(size: int, step: int) -> list[slice]:
    """As `spans`, but return [ALL] if one slice is enough."""
    return [ALL] if size <= step else spans(size, step)


def cut(tensor: Tensor, part: slice) -> Tensor:
    """Return tensor[part], or the tensor itself for ALL."""
    return tensor if part is ALL else tensor[part]


def of_problem(problem: Problem, rows: slice, trees: slice) -> Problem:
    """Return the problem for some rows and trees."""
    return Problem(
        x=cut(problem.x, rows),
        split_weight=cut(problem.split_weight, trees),
        leaf_weight=cut(problem.leaf_weight, trees),
        split_bias=_cut_optional(problem.split_bias, trees),
        gamma=problem.gamma,
        routing=problem.routing,
        sum_trees=problem.sum_trees,
        output_dtype=problem.output_dtype,
    )


def of_gradients(gradients: Gradients, rows: slice, trees: slice) -> Gradients:
    """Return the gradients for some rows and trees."""
    return Gradients(
        x=_cut_optional(gradients.x, rows),
        split_weight=_cut_optional(gradients.split_weight, trees),
        leaf_weight=_cut_optional(gradients.leaf_weight, trees),
        split_bias=_cut_optional(gradients.split_bias, trees),
    )


def of_outputs(y: Tensor, rows: slice, trees: slice) -> Tensor:
    """Return y, or its gradient, for some rows and trees. All trees share a y that is their sum."""
    if y.dim() == 2 or trees is ALL:
        return cut(y, rows)
    return y[rows, trees]


def _cut_optional(tensor: Tensor | None, part: slice) -> Tensor | None:
    return tensor if tensor is None or part is ALL else tensor[part]
