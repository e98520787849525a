"""Views of some rows and trees. The usual job is one chunk, and pays for no view."""

from torch import Tensor

from ...problem import Gradients, Problem

ALL = slice(None)


def cut(tensor: Tensor, part: slice) -> Tensor:
    return tensor if part is ALL else tensor[part]


def _cut_inputs(tensors: tuple, rows: slice, trees: slice) -> list:
    parts = rows, trees, trees, trees
    return [
        None if each is None else cut(each, part) for each, part in zip(tensors, parts, strict=True)
    ]


def of_problem(problem: Problem, rows: slice, trees: slice) -> Problem:
    return Problem._make((*_cut_inputs(problem.inputs, rows, trees), *problem[4:]))


def of_gradients(gradients: Gradients, rows: slice, trees: slice) -> Gradients:
    return Gradients._make(_cut_inputs(gradients, rows, trees))


def of_outputs(y: Tensor, rows: slice, trees: slice) -> Tensor:
    """Or of their gradient."""
    return cut(y, rows) if y.dim() == 2 or trees is ALL else y[rows, trees]


def spans(size: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def split(size: int, step: int) -> list[slice]:
    return [ALL] if size <= step else spans(size, step)
