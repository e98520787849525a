"""NaN and infinity on every backend: they show in the results that they affect, and no others."""

import itertools

import pytest
import torch
from cases import BACKENDS, KERNELS, ROUTINGS, assert_close, device_of, exact, make, run

import tel_triton as tel

# Triton's interpreter computes with NumPy, which warns about NaN.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_nan_in_x_spoils_its_own_row_and_the_gradients(backend, routing):
    x, *weights = make(5, 3, 2, 2, 2)
    clean_y = run([x, *weights], backend, routing=routing)[0]
    x[2, 1] = torch.nan
    y, _, _, grad_leaf_weight, _ = run([x, *weights], backend, routing=routing)
    other_rows = [0, 1, 3, 4]
    assert y[2].isnan().all()
    assert torch.equal(y[other_rows], clean_y[other_rows])
    assert not grad_leaf_weight.isfinite().all()

    # A gradient scaler must see the NaN even when the leaves are frozen.
    if routing != "hard":
        only_splits = [False, True, False, False]
        _, grad_split_weight = run([x, *weights], backend, routing=routing, needs_grad=only_splits)
        assert not grad_split_weight.isfinite().all()


# At depth 8, the split lies above the 64-node blocks of the dense algorithm.
@pytest.mark.parametrize("depth", [3, 8])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_nan_split_spoils_only_the_rows_that_reach_it(backend, depth):
    x, split_weight, leaf_weight = make(8, 3, 2, 1, depth, bias=False)
    goes_left = x @ split_weight[0, 0] > 0
    assert 0 < goes_left.sum() < 8
    # This is the root's left child.
    split_weight[0, 1] = torch.nan
    y = run([x, split_weight, leaf_weight], backend, gamma=1e-4)[0]
    assert torch.equal(y.isnan().any(1), goes_left)


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_nan_split_spoils_only_its_own_tree(backend, routing):
    tensors = make(5, 3, 2, 3, 2)
    options = {"routing": routing, "sum_trees": False}
    clean_y, _, *clean_gradients = run(tensors, backend, **options)
    split_weight = tensors[1]
    split_weight[1, 0] = torch.nan
    y, grad_x, *gradients = run(tensors, backend, **options)

    other_trees = [0, 2]
    assert y[:, 1].isnan().all()
    assert_close([y[:, other_trees]], [clean_y[:, other_trees]])
    for gradient, clean_gradient in zip(gradients, clean_gradients, strict=True):
        assert_close([gradient[other_trees]], [clean_gradient[other_trees]])

    if routing == "hard":
        grad_split_weight, _, grad_split_bias = gradients
        assert not grad_x.any()
        assert not grad_split_weight.any()
        assert not grad_split_bias.any()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_nan_logit_goes_left_only(backend):
    x = torch.full((1, 2), torch.nan, device=device_of(backend))
    split_weight = make(1, 2, 1, 2, 7)[1].to(x.device)
    assert tel.reached_leaves(x, split_weight, backend=backend).tolist() == [[1, 1]]
    leftmost_nodes = [2**level - 1 for level in range(8)]
    assert tel.decision_path(x, split_weight[:1]).node.tolist() == leftmost_nodes


def assert_right_or_not_finite(results, expected_results):
    """A backend may multiply the bad number by zero, which gives NaN, or may never read it."""
    for got, expected in zip(results, expected_results, strict=True):
        is_right = torch.isclose(got.double(), expected, atol=1e-4)
        assert (is_right | ~got.isfinite()).all()


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_infinite_x_gives_no_wrong_finite_number(backend):
    x, *weights = make(3, 3, 2, 2, 4)
    x[0, 0] = 1e30
    limit = exact([x, *weights])
    x[0, 0] = torch.inf
    assert_right_or_not_finite(run([x, *weights], backend), limit)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_nan_in_an_unused_leaf_gives_no_wrong_finite_number(backend):
    tensors = make(3, 3, 2, 2, 4)
    expected = exact(tensors)
    x, split_weight, leaf_weight, split_bias = tensors
    is_unused = tel.leaf_probabilities(x, split_weight, split_bias).sum(0) == 0
    assert is_unused.any()
    leaf_weight[is_unused] = torch.nan
    assert_right_or_not_finite(run(tensors, backend), expected)


@pytest.mark.parametrize("backend", KERNELS)
def test_the_kernels_finish_on_any_values(backend):
    for index, value in itertools.product(range(4), (torch.nan, torch.inf, -torch.inf)):
        tensors = make(3, 2, 1, 1, 2)
        tensors[index].view(-1)[::2] = value
        y = run(tensors, backend)[0]
        assert y.shape == (3, 1)


@pytest.mark.parametrize("gamma", [torch.nan, 0.0, -1.0])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_gamma_tensor_that_is_not_positive_gives_nan(backend, gamma):
    y = run(make(3, 2, 1, 1, 3), backend, gamma=torch.tensor(gamma))[0]
    assert y.isnan().all()
