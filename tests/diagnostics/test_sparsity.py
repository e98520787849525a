"""The gamma schedule, the report and the penalty."""

import pytest
import torch
from cases import BACKENDS, ROUTINGS, device_of, error
from torch import nn

import tel_triton as tel


def two_layers():
    return nn.Sequential(
        tel.TreeEnsemble(3, 3, gamma=1), nn.Sequential(tel.TreeEnsemble(3, 1, gamma=100))
    )


def test_the_schedule_is_geometric_and_resumes():
    model = two_layers()
    scheduler = tel.GammaScheduler(model, 0.01, 2)
    scheduler.step()
    assert (
        [model[0].gamma, model[1][0].gamma] == scheduler.get_last_gamma() == pytest.approx([0.1, 1])
    )
    fresh = two_layers()
    resumed = tel.GammaScheduler(fresh, 5, 99)
    resumed.load_state_dict(scheduler.state_dict())
    assert fresh[0].gamma == pytest.approx(0.1)
    for _ in range(3):
        resumed.step()
        assert fresh[0].gamma == fresh[1][0].gamma == 0.01


def test_the_schedule_needs_a_layer_and_a_valid_end():
    with pytest.raises(ValueError, match="model must hold a TreeEnsemble"):
        tel.GammaScheduler(nn.Linear(1, 1), 0.1, 5)
    with pytest.raises(ValueError, match="gamma must be from"):
        tel.GammaScheduler(two_layers(), 0, 5)


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_the_report_agrees_with_dense_probabilities(backend, routing):
    layer = tel.TreeEnsemble(3, 2, 2, 3, routing=routing, device=device_of(backend))
    layer.gamma = 0.3
    x = torch.randn(2, 3, 3, device=device_of(backend))
    layer.backend = backend
    with torch.inference_mode():
        report = layer.sparsity_report(x)
    splits = x.double(), layer.split_weight.double(), layer.split_bias.double()
    soft, hard = (
        tel.leaf_probabilities(*splits, gamma=0.3, routing=name).flatten(0, 1)
        for name in (routing, "hard")
    )
    assert torch.equal(report.rows_per_leaf, (soft > 0).sum(0))
    assert report.reached_leaves == pytest.approx((soft > 0).sum().item() / 12)
    assert report.fractional_nodes == pytest.approx(report.reached_leaves - 1)
    assert report.unused_leaves == (soft.sum(0) == 0).sum()
    outputs = [
        torch.einsum("btl,tlk->bk", probability, layer.leaf_weight.double())
        for probability in (hard, soft)
    ]
    assert report.hard_gap == pytest.approx(error(*outputs), rel=1e-4)


def test_the_penalty_hardens_routing():
    layer, x = tel.TreeEnsemble(8, 1, depth=7), torch.randn(200, 8)
    optimizer = torch.optim.Adam(layer.param_groups(0.05))
    assert layer.sparsity_report(x).reached_leaves > 30
    for _ in range(60):
        optimizer.zero_grad()
        layer.routing_entropy(x).backward()
        optimizer.step()
    assert layer.sparsity_report(x).reached_leaves < 2
