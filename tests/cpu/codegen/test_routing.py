"""The vector loops that are compiled for each routing."""

import numpy as np
import pytest
import torch
from cases import CPU, ROUTINGS, assert_close, make, run

from tel_triton import Routing
from tel_triton.cpu import dense, sparse
from tel_triton.cpu.codegen.routing import LANES, Curve, branches, loop_addresses
from tel_triton.routing.formula import NUMPY


def count_compilations():
    return [len(kernel.overloads) for kernel in (sparse.walk, sparse.replay, dense.visit_nodes)]


def test_a_new_curve_compiles_no_kernel():
    tensors = make(9, 3, 2, 2, 3)
    expected = {backend: run(tensors, backend) for backend in CPU}
    compilations = count_compilations()

    own_smooth_step = Routing(lambda u: 3 * u**2 - 2 * u**3)
    for backend in CPU:
        assert_close(run(tensors, backend, routing=own_smooth_step), expected[backend], 1e-5)
    assert count_compilations() == compilations


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("routing", [*ROUTINGS, "counting of logistic", "squared of smooth_step"])
def test_a_loop_is_precise_at_any_length_and_writes_no_further(routing, dtype):
    gamma = 2.0
    unwritten = -1
    tolerance = 100 * torch.finfo(dtype).eps
    for length in (1, LANES - 1, LANES, LANES + 1, 401):
        logit = (torch.linspace(-3, 3, length, dtype=dtype) ** 3).numpy()
        curve = Curve(logit.dtype.type(gamma), *loop_addresses(routing, dtype.itemsize))
        factors = np.full((2, length + LANES), unwritten, logit.dtype)
        left, right = factors
        branches(curve, logit, left, right)

        formula = Routing.named(routing).branches
        expected = np.broadcast_arrays(*formula.run(NUMPY, logit.astype(np.float64), gamma))
        np.testing.assert_allclose(factors[:, :length], expected, rtol=tolerance)
        assert (factors[:, length:] == unwritten).all()
