"""Logits at the edges of the band, far outside it, and exactly on a hard split's threshold."""

import pytest
import torch
from cases import BACKENDS, KERNELS, assert_close, device_of, exact, make, run

import tel_triton as tel

# Triton's interpreter computes with NumPy, which warns about overflow.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize("routing", ["smooth_step", "logistic"])
@pytest.mark.parametrize("kind", ["large", "constant column", "tiny gamma"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_extreme_inputs_stay_finite(backend, kind, routing):
    x, *weights = make(6, 4, 2, 1, 3)
    options = {"gamma": 1, "routing": routing}
    if kind == "large":
        x *= 1e4
    elif kind == "constant column":
        x[:, 0] = 0
    else:
        options["gamma"] = 1e-6
    results = run([x, *weights], backend, **options)
    assert all(result.isfinite().all() for result in results)
    assert_close(results[:1], exact([x, *weights], **options)[:1])


@pytest.mark.parametrize("gamma", [41 / 512, 2**-20, 3.0])
@pytest.mark.parametrize("backend", BACKENDS)
def test_edges_of_the_band(backend, gamma):
    on_edges = torch.tensor([gamma, -gamma]) / 2
    just_inside = on_edges.nextafter(torch.zeros(2))
    x = torch.cat([on_edges, just_inside])[:, None]
    split_weight = torch.ones(1, 1, 1)
    leaf_weight = torch.tensor([[[2.0], [5.0]]])

    y, grad_x, *weight_gradients = run(
        [x, split_weight, leaf_weight], backend, gamma=gamma, grad_y=torch.ones(4, 1)
    )
    assert y.flatten().tolist() == [2, 5, 2, 5]
    assert grad_x[:2].eq(0).all()
    assert (grad_x[2:] * gamma).abs().max() < 1e-5
    assert all(gradient.isfinite().all() for gradient in weight_gradients)

    device = device_of(backend)
    leaves = tel.reached_leaves(x.to(device), split_weight.to(device), gamma=gamma, backend=backend)
    assert leaves.flatten().tolist() == [1, 1, 2, 2]


@pytest.mark.parametrize("backend", BACKENDS)
def test_logistic_routing_reaches_a_leaf_whose_probability_underflows(backend):
    x = torch.tensor([[1e4], [-1e4]], device=device_of(backend))
    split_weight = torch.ones(1, 3, 1, device=device_of(backend))
    leaves = tel.reached_leaves(x, split_weight, routing="logistic", backend=backend)
    assert leaves.tolist() == [[4], [4]]
    assert len(tel.decision_path(x, split_weight, routing="logistic").node) == 2 * 7


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_row_exactly_on_a_hard_threshold_goes_left(backend):
    # Tree i is one split with the logit threshold[i] - x. Its output is 1 on the left, else 0.
    threshold = torch.randn(16, 1)
    split_weight = -torch.ones(16, 1, 1)
    leaf_weight = torch.tensor([[[1.0], [0.0]]]).repeat(16, 1, 1)

    def output_of_tree_i_for_row_i(x):
        y, _ = run(
            [x, split_weight, leaf_weight, threshold],
            backend,
            routing="hard",
            sum_trees=False,
            needs_grad=[False, False, True, False],
        )
        return y[..., 0].diagonal()

    just_above = threshold.nextafter(torch.tensor(torch.inf))
    assert output_of_tree_i_for_row_i(threshold).eq(1).all()
    assert output_of_tree_i_for_row_i(just_above).eq(0).all()


@pytest.mark.parametrize("backend", KERNELS)
def test_a_row_within_rounding_of_a_hard_split_goes_one_way(backend):
    """With misaligned leaves, several GPU threads share a row, and must agree on its side."""
    rows = 2048 if device_of(backend) == "cuda" else 16
    x, split_weight, leaf_weight = make(rows, 5, 8, 1, 1, bias=False)
    # Project the rows onto the split's plane, so that rounding decides the logit's sign.
    x -= (x @ split_weight[0].T) * split_weight[0] / split_weight.square().sum()
    storage = torch.cat([torch.zeros(1), leaf_weight.flatten()]).to(device_of(backend))
    misaligned_leaves = storage[1:].view(1, 2, 8)

    y = run([x, split_weight, misaligned_leaves], backend, routing="hard")[0]
    equals_leaf = torch.isclose(y[:, None], leaf_weight).all(2)
    assert equals_leaf.any(1).all()
