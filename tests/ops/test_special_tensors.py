"""Inputs whose numbers do not simply lie in memory: subclasses, lazy negations, freed storage."""

import pytest
import torch
from cases import INPUT_NAMES, KERNELS, as_inputs, assert_close, device_of, exact, make, run
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.testing._internal.two_tensor import TwoTensor

import tel_triton as tel


@pytest.mark.parametrize("name", [*INPUT_NAMES, "gamma"])
def test_a_dtensor_is_refused_by_name(name, one_rank):
    arguments = dict(zip(INPUT_NAMES, make(5, 3, 2, 2, 2), strict=True))
    arguments["gamma"] = torch.tensor(1.0)
    arguments[name] = DTensor.from_local(arguments[name], init_device_mesh("cpu", (1,)))
    with pytest.raises(TypeError, match=f"{name} must not be a DTensor"):
        tel.tree_ensemble(**arguments)


@pytest.mark.parametrize("backend", KERNELS)
def test_a_subclass_that_wraps_its_data_sees_the_operators(backend):
    """A TwoTensor runs each operator on both of the tensors that it holds, `a` and `b`."""
    inputs = as_inputs(make(5, 3, 2, 2, 2), backend)
    x, *weights = inputs

    y = tel.tree_ensemble(TwoTensor(x.detach(), -x.detach()), *weights, backend=backend)
    assert_close([y.b], exact([-x, *weights])[:1])

    grad_y = torch.randn(5, 2, device=x.device)
    y = tel.tree_ensemble(*inputs, backend=backend)
    gradients = torch.autograd.grad(y, inputs, TwoTensor(-grad_y, grad_y))
    assert_close([gradient.b for gradient in gradients], exact(inputs, grad_y=grad_y)[1:])


def lazily_negated(tensor):
    """The same values, stored negated and with a flag that says so."""
    return torch._neg_view(-tensor)


def column_major(tensor):
    return tensor.mT.contiguous().mT


@pytest.mark.parametrize("as_view", [lazily_negated, column_major])
@pytest.mark.parametrize("name", [*INPUT_NAMES, "grad_y"])
def test_any_one_tensor_may_be_a_view(name, as_view):
    tensors = dict(zip(INPUT_NAMES, make(6, 4, 3, 2, 2), strict=True))
    grad_y = torch.randn(6, 3)
    expected = exact(tensors.values(), grad_y=grad_y)
    if name == "grad_y":
        grad_y = as_view(grad_y)
    else:
        tensors[name] = as_view(tensors[name])
    assert_close(run(tensors.values(), "cpu", grad_y=grad_y), expected)


@pytest.mark.parametrize("backend", KERNELS)
def test_a_call_leaves_its_arguments_resizable(backend):
    """FSDP frees a parameter by resizing its storage to nothing."""
    inputs = as_inputs(make(5, 3, 2, 2, 2), backend)
    gamma = torch.tensor(2.0, device=device_of(backend))
    grad_y = torch.randn(5, 2, device=device_of(backend))
    tel.tree_ensemble(*inputs, gamma=gamma, backend=backend).backward(grad_y)
    assert all(tensor.untyped_storage().resizable() for tensor in (*inputs, gamma, grad_y))


def test_a_freed_parameter_is_an_error():
    x, split_weight, leaf_weight, split_bias = make(5, 3, 2, 2, 2)
    split_weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="has no memory"):
        tel.tree_ensemble(x, split_weight, leaf_weight, split_bias, backend="cpu")
