"""Counts of reached leaves, the entropy penalty and the report, against leaves' probabilities."""

import pytest
import torch
from cases import BACKENDS, ROUTINGS, as_inputs, assert_close, device_of, error, make

import tel_triton as tel


@pytest.mark.parametrize("backend", BACKENDS)
def test_reached_leaves_and_entropy(backend):
    x, split_weight, _, split_bias = make(6, 3, 1, 2, 3)
    inputs = as_inputs([x.view(2, 3, 3), split_weight, split_bias], backend)
    doubles = [tensor.detach().double().requires_grad_() for tensor in inputs]
    probability = tel.leaf_probabilities(*doubles)

    leaves = tel.reached_leaves(*inputs, backend=backend)
    assert leaves.dtype == torch.long
    assert torch.equal(leaves, (probability > 0).sum(-1))

    entropy = tel.routing_entropy(*inputs, backend=backend)
    assert entropy[leaves == 1].eq(0).all()
    expected = -probability.square().sum(-1).log()
    gradients = torch.autograd.grad(entropy.sum(), inputs)
    expected_gradients = torch.autograd.grad(expected.sum(), doubles)
    assert_close([entropy, *gradients], [expected, *expected_gradients])


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_the_report_agrees_with_dense_probabilities(backend, routing):
    device = device_of(backend)
    layer = tel.TreeEnsemble(3, 2, 2, 3, routing=routing, backend=backend, device=device)
    layer.gamma = 0.3
    x = torch.randn(2, 3, 3, device=device)
    with torch.inference_mode():
        report = layer.sparsity_report(x)

    doubles = (x.double().flatten(0, 1), layer.split_weight.double(), layer.split_bias.double())
    soft = tel.leaf_probabilities(*doubles, gamma=0.3, routing=routing)
    hard = tel.leaf_probabilities(*doubles, gamma=0.3, routing="hard")
    rows, trees, _ = soft.shape
    assert torch.equal(report.rows_per_leaf, (soft > 0).sum(0))
    assert report.reached_leaves == pytest.approx((soft > 0).sum().item() / (rows * trees))
    assert report.fractional_nodes == pytest.approx(report.reached_leaves - 1)
    assert report.unused_leaves == (soft.sum(0) == 0).sum()

    soft_y = torch.einsum("btl,tlk->bk", soft, layer.leaf_weight.double())
    hard_y = torch.einsum("btl,tlk->bk", hard, layer.leaf_weight.double())
    assert report.hard_gap == pytest.approx(error(hard_y, soft_y), rel=1e-4)


def test_the_penalty_hardens_routing():
    layer = tel.TreeEnsemble(8, 1, depth=7)
    x = torch.randn(200, 8)
    optimizer = torch.optim.Adam(layer.param_groups(0.05))
    assert layer.sparsity_report(x).reached_leaves > 30
    for _ in range(60):
        optimizer.zero_grad()
        layer.routing_entropy(x).backward()
        optimizer.step()
    assert layer.sparsity_report(x).reached_leaves < 2
