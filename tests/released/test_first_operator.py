"""Programs exported by version 0.1.0 call `tel_triton::forward`, with a number for the routing."""

import pytest
import torch
from cases import assert_close, exact, make

import tel_triton as tel

ROUTING_CODES = {"smooth_step": 0, "logistic": 1, "hard": 2}
COUNTING_CODE = 3
SQUARED_CODE = 4


def call_operator(tensors, gamma, code, sum_trees=True):
    return torch.ops.tel_triton.forward(*tensors, torch.tensor(gamma), code, sum_trees, "auto")


def test_the_operator_keeps_its_schema():
    assert str(torch.ops.tel_triton.forward.default._schema) == (
        "tel_triton::forward(Tensor x, Tensor split_weight, Tensor leaf_weight, "
        "Tensor? split_bias, Tensor gamma, int routing, bool sum_trees, str backend) "
        "-> (Tensor, Tensor)"
    )


@pytest.mark.parametrize(("routing", "code"), ROUTING_CODES.items())
def test_the_routings_keep_their_codes(routing, code):
    tensors = [tensor.requires_grad_() for tensor in make(9, 4, 2, 3, 3)]
    grad_y = torch.randn(9, 2)
    y, saved_gamma = call_operator(tensors, 0.75, code)
    assert saved_gamma == 0.75
    gradients = torch.autograd.grad(y, tensors, grad_y)
    assert_close([y, *gradients], exact(tensors, gamma=0.75, routing=routing, grad_y=grad_y))

    # Half-precision inputs give a float32 output.
    halves = [tensor.bfloat16() for tensor in tensors]
    y, _ = call_operator(halves, 0.75, code)
    assert y.dtype == torch.float32
    expected_y = exact(halves, gamma=0.75, routing=routing)[0]
    assert_close([y], [expected_y])


def test_the_sparsity_measures_keep_their_codes():
    x, split_weight, _, split_bias = make(9, 4, 1, 3, 3)
    tensors = [x, split_weight, torch.ones(3, 8, 1), split_bias]
    probability = tel.leaf_probabilities(x, split_weight, split_bias)

    leaf_counts, _ = call_operator(tensors, 1.0, COUNTING_CODE, sum_trees=False)
    assert_close([leaf_counts.squeeze(-1)], [(probability > 0).sum(-1)])
    sums_of_squares, _ = call_operator(tensors, 1.0, SQUARED_CODE, sum_trees=False)
    assert_close([sums_of_squares.squeeze(-1)], [probability.square().sum(-1)])
