"""First and second derivatives by plain autograd."""

import pytest
import torch
from cases import KERNELS, as_inputs, assert_close, device_of, make, small_layer

import tel_triton as tel


@pytest.mark.parametrize("routing", ["smooth_step", "logistic"])
@pytest.mark.parametrize(("bias", "sum_trees"), [(True, True), (False, False)])
def test_first_and_second_derivatives_in_float64(bias, sum_trees, routing):
    gamma = torch.tensor(2.0, dtype=torch.float64)
    inputs = as_inputs([*make(3, 2, 2, 2, 2, bias=bias, dtype=torch.float64), gamma], "auto")

    def function(*inputs):
        *tensors, gamma = inputs
        return tel.tree_ensemble(*tensors, gamma=gamma, routing=routing, sum_trees=sum_trees)

    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, nondet_tol=1e-12)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True, nondet_tol=1e-12)


@pytest.mark.parametrize("backend", KERNELS)
def test_gradient_penalty(backend):
    layer = small_layer(backend)
    x = torch.randn(5, 3, device=device_of(backend), requires_grad=True)

    def penalty_gradients():
        (grad_x,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(grad_x.square().sum(), [x, *layer.parameters()])

    got = penalty_gradients()
    layer.backend = "reference"
    assert_close(got, penalty_gradients())


@pytest.mark.parametrize("backend", KERNELS)
def test_a_gradient_of_lazy_zeros(backend):
    x, *weights = as_inputs(make(3, 2, 2, 1, 2), backend)
    y = tel.tree_ensemble(x, *weights, backend=backend)
    # The gradient of `sgn` is a tensor of zeros that has no memory.
    y.sgn().sum().backward()
    assert not x.grad.any()
