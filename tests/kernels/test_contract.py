"""What both algorithms promise: accuracy at any scale, how NaN spreads, and no needless work."""

import pytest
import torch
from cases import DEVICE, KERNELS, TRITON, assert_accurate, assert_close, error, exact, make, run

from tel_triton import dispatch
from tel_triton.problem import Problem
from tel_triton.routing import SMOOTH_STEP

pytest.importorskip("triton")

from tel_triton.kernels.dense import deterministic, plan
from tel_triton.kernels.sparse import launcher

# NumPy warns of NaN in the interpreter.
pytestmark = [pytest.mark.kernels, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def is_triton(case):
    return not isinstance(case, str) and case.values[0].startswith("triton")


# The two algorithms, and the dense one again with plain matrix products, as for wide rows.
each_variant = pytest.mark.parametrize("backend", [case for case in KERNELS if is_triton(case)])
each_algorithm = pytest.mark.parametrize("backend", TRITON)


# Accuracy.


@pytest.mark.emulated
@each_variant
@pytest.mark.parametrize("huge", ["x", "grad_y"])
@pytest.mark.parametrize("features", [8, 40])
def test_a_huge_row_does_not_disturb_the_others(backend, huge, features):
    tensors = make(9, features, 3, 2, 3)
    grad_y = torch.randn(9, 3)
    matrix = tensors[0] if huge == "x" else grad_y
    matrix[0] *= 1e8
    y, grad_x = run(tensors, backend, grad_y=grad_y)[:2]
    expected_y, expected_grad_x = exact(tensors, grad_y=grad_y)[:2]
    assert_close([y[1:], grad_x[1:]], [expected_y[1:], expected_grad_x[1:]])


@pytest.mark.emulated
@each_variant
def test_unequal_scales_keep_each_feature_and_output_accurate(backend, either_mode):
    x, split_weight, leaf_weight, split_bias = make(9, 8, 3, 2, 3)
    feature_scales = torch.logspace(-5, 5, 8)
    split_weight[0, 1] *= 1e7
    tensors = [
        x * feature_scales,
        split_weight / feature_scales,
        leaf_weight * torch.tensor([1, 1e-7, 1]),
        split_bias,
    ]
    grad_y = torch.randn(9, 3) * torch.tensor([1, 1, 1e-7])

    # The last axis of each result but the bias's gradient is features or outputs.
    results = run(tensors, backend, grad_y=grad_y)[:4]
    expected_results = exact(tensors, grad_y=grad_y)[:4]
    for found, expected in zip(results, expected_results, strict=True):
        assert_close(found.unbind(-1), expected.unbind(-1))


@pytest.mark.emulated
@each_variant
@pytest.mark.parametrize("scale", [65_536, 1e-12])
def test_a_scaled_loss(backend, scale, either_mode):
    assert_accurate(make(9, 8, 3, 2, 3), backend, grad_y=scale * torch.randn(9, 3))


@each_variant
def test_bfloat16_trees_that_offset_one_another_are_rounded_once(backend):
    tensors = make(9, 4, 2, 8, 4, dtype=torch.bfloat16)
    _, _, leaf_weight, _ = tensors
    leaf_weight[:4] += 30
    leaf_weight[4:] -= 30
    y = run(tensors, backend, gamma=1e-4)[0]
    assert error(y, exact(tensors, gamma=1e-4)[0]) < 2**-8


@each_algorithm
def test_long_rows(backend):
    assert_accurate(make(3, 4100, 2, 1, 2), backend, gamma=2)


# NaN.


@each_variant
@pytest.mark.parametrize("depth", [2, 4, 5, 7])
def test_a_nan_split_spoils_only_its_tree(backend, depth):
    tensors = make(5, 3, 2, 3, depth)
    _, split_weight, _, _ = tensors
    expected = exact(tensors, sum_trees=False, gamma=0.3)
    # This is the root of the middle tree.
    split_weight[1, 0, 2] = torch.nan
    results = run(tensors, backend, sum_trees=False, gamma=0.3)

    y, grad_x, grad_split, _, _ = results
    assert y[:, 1].isnan().all()
    assert grad_x.isnan().all()
    assert grad_split[1].isnan().any()

    other_trees = [0, 2]
    assert_close([y[:, other_trees]], [expected[0][:, other_trees]])
    assert_close(
        [gradient[other_trees] for gradient in results[2:]],
        [gradient[other_trees] for gradient in expected[2:]],
    )


@each_variant
def test_a_nan_split_that_no_row_reaches_changes_nothing(backend):
    tensors = make(5, 3, 2, 1, 3)
    _, split_weight, _, split_bias = tensors
    # Every row goes left at the root, and split 2 is the root's right child.
    split_bias[0, 0] = 100
    expected = exact(tensors)
    split_weight[0, 2] = torch.nan
    assert_close(run(tensors, backend), expected)


@pytest.mark.parametrize(
    ("depth", "split"), [(6, 1), (6, 2), (6, 5), (6, 9), (6, 20), (6, 40), (8, 100)]
)
def test_a_nan_split_spoils_just_the_rows_that_reach_it(depth, split):
    tensors = make(64, 40, 2, 1, depth)
    _, split_weight, _, _ = tensors
    split_weight[0, split, 0] = torch.nan
    y = run(tensors, "triton_dense", gamma=1.5)[0]
    expected_y = run(tensors, "cpu", gamma=1.5)[0]
    assert 0 < expected_y.isnan().sum() < expected_y.numel()
    torch.testing.assert_close(y, expected_y, rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize(
    ("depth", "split"), [(6, 0), (6, 1), (6, 2), (6, 20), (5, 4), (8, 2), (8, 40)]
)
def test_a_nan_split_leaves_no_wrong_gradient(depth, split):
    tensors = make(9, 5, 2, 1, depth)
    _, split_weight, _, _ = tensors
    split_weight[0, split, 0] = torch.nan
    results = run(tensors, "triton_dense", gamma=9)
    expected_results = run(tensors, "cpu", gamma=9)
    for found, expected in zip(results, expected_results, strict=True):
        is_number = found.isfinite() & (found != 0)
        torch.testing.assert_close(found[is_number], expected[is_number], rtol=1e-3, atol=1e-4)


@each_variant
@pytest.mark.parametrize("bits", [0x7FFFFFFF, -1], ids=["as a GPU makes it", "negative"])
def test_a_nan_leaf_is_not_swallowed(backend, bits):
    tensors = make(5, 3, 2, 1, 3)
    _, _, leaf_weight, _ = tensors
    leaf_weight.view(torch.int32).fill_(bits)
    y = run(tensors, backend)[0]
    assert y.isnan().all()


# What backward leaves alone.


@pytest.mark.parametrize(
    ("backend", "rows", "depth", "gamma"),
    [("triton_sparse", 7, 4, 100.0), ("triton_dense", 70, 7, 0.5)],
)
def test_backward_leaves_the_tape_as_it_was(backend, rows, depth, gamma, either_mode, monkeypatch):
    # With a tape that fills, and with small rounds, each backward routes or lists rows again.
    monkeypatch.setattr(launcher, "TAPE_BYTES", 8 * 32 * 2 * 20)
    monkeypatch.setattr(
        plan.Plan,
        "round_size",
        lambda *_: deterministic.RoundSize(blocks=2, tiles=1, program_tiles=1),
    )
    tensors = [tensor.to(DEVICE) for tensor in make(rows, 3, 2, 1, depth)]
    problem = Problem(*tensors, gamma, SMOOTH_STEP, True, torch.float32)
    y, saved = dispatch.forward(problem, backend, keep=True)
    gamma_copy, tape = saved
    before = tape.clone()

    dispatch.backward(problem._replace(gamma=gamma_copy), backend, saved, y, [True] * 4)
    assert len(before) > 0
    assert torch.equal(tape, before)


@each_algorithm
def test_fewer_gradients_cost_less(backend, traffic):
    def bytes_moved(needs_grad):
        traffic.update(load=0, atomic=0)
        run(make(4, 8, 2, 1, 2), backend, gamma=9, needs_grad=needs_grad)
        return traffic["load"] + traffic["atomic"]

    for_all = bytes_moved([True, True, True, True])
    assert bytes_moved([False, False, True, False]) < for_all
    assert bytes_moved([False, True, False, True]) < for_all
    assert bytes_moved([True, False, False, False]) < for_all
