"""The kernels' contract, and the work that they leave undone."""

import pytest
import torch
from cases import DEVICE, KERNELS, TRITON, assert_accurate, assert_close, error, exact, make, run

import tel_triton as tel
from tel_triton import dispatch

pytest.importorskip("triton")

from tel_triton.kernels.dense import deterministic, plan
from tel_triton.kernels.sparse import launcher

pytestmark = [
    pytest.mark.kernels,
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]  # NumPy's, on NaN
ON_TRITON = [
    each for each in KERNELS if not isinstance(each, str) and each.values[0].startswith("triton")
]


@pytest.mark.parametrize("features", [8, 40])
@pytest.mark.parametrize("huge", ["x", "grad_y"])
@pytest.mark.parametrize("backend", ON_TRITON)
@pytest.mark.emulated
def test_a_huge_row_does_not_disturb_the_others(backend, huge, features):
    tensors, grad_y = make(9, features, 3, 2, 3), torch.randn(9, 3)
    (tensors[0] if huge == "x" else grad_y)[0] *= 1e8
    got, expected = run(tensors, backend, grad_y=grad_y), exact(tensors, grad_y=grad_y)
    assert_close([each[1:] for each in got[:2]], [each[1:] for each in expected[:2]])


@pytest.mark.parametrize("backend", ON_TRITON)
@pytest.mark.emulated
def test_unequal_scales_keep_each_feature_and_output_accurate(backend, either_mode):
    (x, split_weight, leaf_weight, split_bias), units = (
        make(9, 8, 3, 2, 3),
        torch.logspace(-5, 5, 8),
    )
    split_weight[0, 1] *= 1e7
    tensors = [
        x * units,
        split_weight / units,
        leaf_weight * torch.tensor([1, 1e-7, 1]),
        split_bias,
    ]
    grad_y = torch.randn(9, 3) * torch.tensor([1, 1, 1e-7])
    for got, expected in zip(
        run(tensors, backend, grad_y=grad_y)[:4], exact(tensors, grad_y=grad_y), strict=False
    ):
        assert_close(got.unbind(-1), expected.unbind(-1))


@pytest.mark.parametrize("scale", [65_536, 1e-12])
@pytest.mark.parametrize("backend", ON_TRITON)
@pytest.mark.emulated
def test_a_scaled_loss(backend, scale, either_mode):
    assert_accurate(make(9, 8, 3, 2, 3), backend, grad_y=scale * torch.randn(9, 3))


@pytest.mark.parametrize("backend", ON_TRITON)
def test_bfloat16_trees_that_offset_one_another_are_rounded_once(backend):
    tensors = make(9, 4, 2, 8, 4, dtype=torch.bfloat16)
    tensors[2][:4] += 30
    tensors[2][4:] -= 30
    assert error(run(tensors, backend, gamma=1e-4)[0], exact(tensors, gamma=1e-4)[0]) < 2**-8


@pytest.mark.parametrize("backend", TRITON)
def test_long_rows(backend):
    assert_accurate(make(3, 4100, 2, 1, 2), backend, gamma=2)


@pytest.mark.parametrize("depth", [2, 4, 5, 7])
@pytest.mark.parametrize("backend", ON_TRITON)
def test_a_nan_split_spoils_only_its_tree(backend, depth):
    tensors = make(5, 3, 2, 3, depth)
    expected = exact(tensors, sum_trees=False, gamma=0.3)
    tensors[1][1, 0, 2] = torch.nan
    y, grad_x, *gradients = run(tensors, backend, sum_trees=False, gamma=0.3)
    assert y[:, 1].isnan().all()
    assert grad_x.isnan().all()
    assert gradients[0][1].isnan().any()
    assert_close(
        [y[:, ::2], *(each[::2] for each in gradients)],
        [expected[0][:, ::2], *(each[::2] for each in expected[2:])],
    )


@pytest.mark.parametrize("backend", ON_TRITON)
def test_a_nan_split_that_no_row_reaches_changes_nothing(backend):
    tensors = make(5, 3, 2, 1, 3)
    tensors[3][0, 0] = 100
    expected = exact(tensors)
    tensors[1][0, 2] = torch.nan
    assert_close(run(tensors, backend), expected)


@pytest.mark.parametrize("split", [1, 2, 5, 9, 20, 40, 100])
def test_a_nan_split_spoils_just_the_rows_that_reach_it(split):
    tensors = make(64, 40, 2, 1, 8 if split > 62 else 6)
    tensors[1][0, split, 0] = torch.nan
    found, expected = (run(tensors, backend, gamma=1.5)[0] for backend in ("triton_dense", "cpu"))
    assert 0 < expected.isnan().sum() < expected.numel()
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize(
    ("depth", "split"), [(6, 0), (6, 1), (6, 2), (6, 20), (5, 4), (8, 2), (8, 40)]
)
def test_a_nan_split_leaves_no_wrong_gradient(depth, split):
    tensors = make(9, 5, 2, 1, depth)
    tensors[1][0, split, 0] = torch.nan
    for found, expected in zip(
        *(run(tensors, name, gamma=9) for name in ("triton_dense", "cpu")), strict=True
    ):
        is_claimed = found.isfinite() & (found != 0)
        torch.testing.assert_close(found[is_claimed], expected[is_claimed], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("bits", [0x7FFFFFFF, -1], ids=["as a GPU makes it", "negative"])
@pytest.mark.parametrize("backend", ON_TRITON)
def test_a_nan_leaf_is_not_swallowed(backend, bits):
    tensors = make(5, 3, 2, 1, 3)
    tensors[2].view(torch.int32).fill_(bits)
    assert run(tensors, backend)[0].isnan().all()


@pytest.mark.parametrize(
    ("backend", "rows", "depth", "gamma"),
    [("triton_sparse", 7, 4, 100.0), ("triton_dense", 70, 7, 0.5)],
)
def test_backward_leaves_the_tape_as_it_was(backend, rows, depth, gamma, either_mode, monkeypatch):
    monkeypatch.setattr(launcher, "TAPE_BYTES", 8 * 32 * 2 * 20)
    monkeypatch.setattr(plan.Plan, "turn", lambda *_: deterministic.Turn(blocks=2, tiles=1, step=1))
    tensors = [tensor.to(DEVICE) for tensor in make(rows, 3, 2, 1, depth)]
    problem = dispatch.Problem(
        *tensors, gamma, tel.Routing.named("smooth_step"), True, torch.float32
    )
    y, saved = dispatch.forward(problem, backend, True)
    before = saved[1].clone()
    dispatch.backward(problem._replace(gamma=saved[0]), backend, saved, y, [True] * 4)
    assert len(before) > 0
    assert torch.equal(before, saved[1])


@pytest.mark.parametrize("backend", TRITON)
def test_frozen_parts_cost_less(backend, traffic):
    work = []
    for needs_grad in (
        [True] * 4,
        [False, False, True, False],
        [False, True, False, True],
        [True, False, False, False],
    ):
        traffic.update(load=0, atomic=0)
        run(make(4, 8, 2, 1, 2), backend, gamma=9, needs_grad=needs_grad)
        work.append(traffic["load"] + traffic["atomic"])
    assert max(work[1:]) < work[0]
