"""Strides, leading dimensions and the smallest sizes, on every backend."""

import pytest
import torch
from cases import BACKENDS, KERNELS, assert_accurate, assert_close, device_of, exact, make, run

import tel_triton as tel


def strided_views(x, split_weight, leaf_weight, split_bias):
    """The same values, with gaps between elements or with the dimensions swapped in memory."""
    return [
        x.repeat_interleave(2, 1)[:, ::2],
        split_weight.mT.contiguous().mT,
        leaf_weight.repeat(1, 1, 2)[..., : leaf_weight.shape[2]],
        split_bias.T.contiguous().T,
    ]


def offset_views(x, *weights):
    """The same values, with x column-major and each weight in the second half of its storage."""
    second_halves = [torch.cat([weight, weight])[len(weight) :] for weight in weights]
    return [x.T.contiguous().T, *second_halves]


def sum_with_expanded_gradient(y):
    return y.sum()


def sum_with_sliced_gradient(y):
    wider = torch.cat([y, y.detach()], 1)
    return (wider * torch.ones_like(wider)).sum()


@pytest.mark.parametrize(
    ("as_views", "loss"),
    [(strided_views, sum_with_expanded_gradient), (offset_views, sum_with_sliced_gradient)],
    ids=["strided", "offset"],
)
@pytest.mark.parametrize("backend", KERNELS)
def test_inputs_and_grad_y_may_be_views(backend, as_views, loss):
    tensors = make(6, 4, 3, 2, 2)
    views = as_views(*(tensor.to(device_of(backend)) for tensor in tensors))
    inputs = [view.requires_grad_() for view in views]
    y = tel.tree_ensemble(*inputs, backend=backend)
    gradients = torch.autograd.grad(loss(y), inputs)
    assert_close([y, *gradients], exact(tensors, grad_y=torch.ones(6, 3)))


@pytest.mark.parametrize("sum_trees", [True, False])
@pytest.mark.parametrize("leading", [(0,), (2, 0), (), (2, 3)])
@pytest.mark.parametrize("backend", BACKENDS)
def test_leading_dimensions(backend, leading, sum_trees):
    _, *weights = make(1, 3, 2, 4, 1)
    tensors = [torch.randn(*leading, 3), *weights]
    results = run(tensors, backend, sum_trees=sum_trees)
    trailing = (2,) if sum_trees else (4, 2)
    assert results[0].shape == (*leading, *trailing)
    assert_close(results, exact(tensors, sum_trees=sum_trees))
    if 0 in leading:
        assert not any(result.any() for result in results)


@pytest.mark.parametrize("backend", KERNELS)
def test_all_sizes_one(backend):
    assert_accurate(make(1, 1, 1, 1, 1), backend, gamma=10)
