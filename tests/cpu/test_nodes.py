"""The kernel behind `leaf_probabilities` and `decision_path`."""

import pytest
import torch
from cases import CURVES, ROUTINGS, assert_close, make

import tel_triton as tel
from tel_triton.cpu import nodes, threads
from tel_triton.diagnostics import paths


@pytest.fixture
def launches(monkeypatch, two_threads):
    """The number of parts in each launch of the kernel."""
    seen, run = [], threads.run
    monkeypatch.setattr(
        threads, "run", lambda kernel, parts, *rest: seen.append(parts) or run(kernel, parts, *rest)
    )
    return seen


@pytest.mark.parametrize("leaves_only", [True, False])
@pytest.mark.parametrize(
    "routing", [*ROUTINGS, tel.Routing(CURVES["entmax"])], ids=[*ROUTINGS, "entmax"]
)
@pytest.mark.parametrize(
    ("rows", "depth"), [(6001, 1), (401, 4), (3, 11)], ids=["stumps", "tiles", "over a tile"]
)
def test_it_matches_the_float64_formulas(rows, depth, routing, leaves_only, launches):
    torch.manual_seed(0)
    logit, routing = (
        torch.randn(rows, 3, 2**depth - 1, requires_grad=True),
        tel.Routing.named(routing),
    )
    double = logit.detach().double().requires_grad_()
    got = paths._nodes(logit, 2.5, routing, leaves_only)
    expected = paths._reference_nodes(double, 2.5, routing, leaves_only) + 0 * double.sum()
    upstream = torch.randn_like(got)
    gradients = torch.autograd.grad([got, expected], [logit, double], [upstream, upstream.double()])
    assert_close([got, gradients[0]], [expected, gradients[1]], 1e-5)
    assert launches == [2, 2]
    assert logit.numel() > 2 * nodes.TILE_SPLITS


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_transforms_and_tracers_take_the_formulas(launches):
    x, split_weight, _, split_bias = make(5, 3, 1, 2, 3, dtype=torch.float64)

    def leaves(x):
        return tel.leaf_probabilities(x, split_weight, split_bias, gamma=2.0)

    others = (
        torch.vmap(leaves),
        torch.compile(leaves, backend="aot_eager", fullgraph=True),
        torch.jit.trace(leaves, x[:2], check_trace=False),
    )
    results = [function(x) for function in others]
    assert launches == []
    assert_close(results, [leaves(x)] * 3, 1e-12)
    assert torch.autograd.gradcheck(
        leaves, x.requires_grad_(), check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(leaves, x, fast_mode=True)


def test_decision_path_visits_every_node_only_of_small_trees(launches):
    for depth, count in ((3, 2), (14, 0)):
        launches.clear()
        tel.decision_path(*make(100, 3, 1, 2, depth)[:2], gamma=0.1)
        assert len(launches) == count


def test_no_rows_and_a_gamma_that_is_not_positive():
    x, split_weight, *_ = make(5, 3, 1, 2, 3)
    assert tel.leaf_probabilities(x[:0], split_weight).shape == (0, 2, 8)
    assert tel.leaf_probabilities(x, split_weight, gamma=torch.tensor(0.0)).isnan().all()
