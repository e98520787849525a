"""The comparison with float64 that a method must pass before it is timed."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..functional import tree_ensemble
from . import baseline
from .methods import Method
from .results import Row

# The relative error that each precision is allowed. The baseline rounds at every level, which in
# bfloat16 costs it up to 1.4e-2.
TOLERANCES = {"float32": 1e-4, "tf32": 1e-2, "bfloat16": 3e-2, "float16": 1e-2}
# A small gamma magnifies rounding past any fixed tolerance. A method may therefore also have this
# many times the error of the plain formulas in float32, or in TF32.
ROUNDING_ALLOWANCE = 4
# The most (row, leaf) pairs that the float64 reference evaluates, by type of device.
MOST_REFERENCE_PAIRS = {"cpu": 2**21, "cuda": 2**26}
# Tensor cores ignore this many low bits of a float32.
TF32_IGNORED_BITS = 13


def compare_with_float64(method: Method) -> Row:
    """Compare a method's output and its four gradients with the reference backend's in float64.

    The method runs on the whole batch, as it does when it is timed. If that is too much for the
    reference, it takes evenly spaced rows, and the method's grad_y is zero on all the others.

    Returns:
        "error", the worst relative error of the five tensors, and "status", which is "ok" or
        "inaccurate".
    """
    case = method.case
    stride = math.ceil(case.row_leaf_pairs / MOST_REFERENCE_PAIRS[case.x.device.type])
    rows = slice(None, None, stride)

    actual = _run_method(method, rows)
    exact = _run_reference(method, rows, [tensor.double() for tensor in case.tensors])
    errors = _relative_errors(actual, exact)

    precision = _precision_in_use(case.x.dtype)
    limits = np.array(TOLERANCES[precision])
    if (errors > limits).any():
        round_input = _truncate_to_tf32 if precision == "tf32" else Tensor.float
        rounded = _run_reference(method, rows, [round_input(tensor) for tensor in case.tensors])
        limits = np.maximum(limits, ROUNDING_ALLOWANCE * _relative_errors(rounded, exact))

    # An error of NaN fails this comparison.
    is_accurate = (errors <= limits).all()
    return {"error": float(errors.max()), "status": "ok" if is_accurate else "inaccurate"}


def _run_method(method: Method, rows: slice) -> list[Tensor]:
    """The output of `rows`, and the gradients that those rows alone give."""
    grad_y = torch.zeros_like(method.grad_y)
    grad_y[rows] = method.grad_y[rows]
    y = method.function(*method.tensors)
    gradients = torch.autograd.grad(y, method.tensors, grad_y)
    grad_x = gradients[0]
    weight_gradients = [gradient.to_dense() for gradient in gradients[1:]]
    return [y[rows].detach(), grad_x[rows], *weight_gradients]


def _run_reference(method: Method, rows: slice, tensors: Sequence[Tensor]) -> list[Tensor]:
    """What `_run_method` should give, from the reference backend on `tensors`."""
    x, split_weight, leaf_weight, split_bias = tensors
    inputs = [
        tensor.detach().requires_grad_()
        for tensor in (x[rows], split_weight, leaf_weight, split_bias)
    ]
    y = tree_ensemble(*inputs, gamma=method.case.gamma, routing=method.routing, backend="reference")
    gradients = list(torch.autograd.grad(y, inputs, method.grad_y[rows].to(y)))
    if method.is_dense_baseline:
        gradients = baseline.arrange(*gradients)
    return [y.detach(), *gradients]


def _relative_errors(actual: list[Tensor], exact: list[Tensor]) -> np.ndarray:
    errors = []
    for got, expected in zip(actual, exact, strict=True):
        # The clamp gives an error of 0, not NaN, where both tensors are all zeros.
        scale = expected.norm().clamp(min=1e-300)
        errors.append(float((got - expected).norm() / scale))
    return np.array(errors)


def _precision_in_use(dtype: torch.dtype) -> str:
    """The key in `TOLERANCES` for tensors of this dtype, under PyTorch's present setting."""
    if dtype == torch.float32 and torch.get_float32_matmul_precision() != "highest":
        return "tf32"
    return str(dtype).removeprefix("torch.")


def _truncate_to_tf32(tensor: Tensor) -> Tensor:
    bits = tensor.detach().view(torch.int32)
    return ((bits >> TF32_IGNORED_BITS) << TF32_IGNORED_BITS).view(torch.float32)
