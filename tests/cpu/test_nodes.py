"""The kernel behind `leaf_probabilities` and `decision_path`."""

import pytest
import torch
from cases import CURVES, ROUTINGS, assert_close, make

import tel_triton as tel
from tel_triton.cpu import nodes
from tel_triton.diagnostics import paths


@pytest.mark.parametrize("leaves_only", [True, False])
@pytest.mark.parametrize(
    "routing", [*ROUTINGS, pytest.param(tel.Routing(CURVES["entmax"]), id="entmax")]
)
@pytest.mark.parametrize(
    ("rows", "depth"),
    [
        pytest.param(6001, 1, id="one split"),
        pytest.param(401, 4, id="many trees in a tile"),
        pytest.param(3, 11, id="a tree larger than a tile"),
    ],
)
def test_it_matches_the_float64_formulas(rows, depth, routing, leaves_only, kernel_log):
    routing = tel.Routing.named(routing)
    gamma = 2.5
    logit = torch.randn(rows, 3, 2**depth - 1, requires_grad=True)
    assert logit.numel() > 2 * nodes.TILE_SPLITS

    got = paths._node_probabilities(logit, gamma, routing, leaves_only)
    upstream = torch.randn_like(got)
    (gradient,) = torch.autograd.grad(got, logit, upstream)

    exact_logit = logit.detach().double().requires_grad_()
    expected = paths._reference_node_probabilities(exact_logit, gamma, routing, leaves_only)
    # Hard routing has no gradient, so this gives autograd one of zeros.
    expected = expected + 0 * exact_logit.sum()
    (expected_gradient,) = torch.autograd.grad(expected, exact_logit, upstream.double())

    assert_close([got, gradient], [expected, expected_gradient], 1e-5)
    assert kernel_log.parts == [2, 2]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_transforms_and_tracers_use_the_formulas_instead(kernel_log):
    x, split_weight, _, split_bias = make(5, 3, 1, 2, 3, dtype=torch.float64)

    def leaves(x):
        return tel.leaf_probabilities(x, split_weight, split_bias, gamma=2.0)

    transformed = (
        torch.vmap(leaves),
        torch.compile(leaves, backend="aot_eager", fullgraph=True),
        torch.jit.trace(leaves, x[:2], check_trace=False),
    )
    results = [function(x) for function in transformed]
    assert kernel_log.names == []
    assert_close(results, [leaves(x)] * len(results), 1e-12)

    x.requires_grad_()
    assert torch.autograd.gradcheck(leaves, x, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(leaves, x, fast_mode=True)


@pytest.mark.parametrize(("depth", "launch_count"), [(3, 2), (14, 0)])
def test_decision_path_visits_every_node_only_of_small_trees(depth, launch_count, kernel_log):
    x, split_weight, _, _ = make(100, 3, 1, 2, depth)
    tel.decision_path(x, split_weight, gamma=0.1)
    assert len(kernel_log.names) == launch_count


def test_no_rows():
    x, split_weight, _, _ = make(5, 3, 1, 2, 3)
    assert tel.leaf_probabilities(x[:0], split_weight).shape == (0, 2, 8)


def test_a_gamma_that_is_not_positive_gives_nan():
    x, split_weight, _, _ = make(5, 3, 1, 2, 3)
    assert tel.leaf_probabilities(x, split_weight, gamma=torch.tensor(0.0)).isnan().all()
