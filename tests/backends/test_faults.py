"""Inputs on which kernel libraries go wrong in silence, on every backend."""

import itertools

import pytest
import torch
from cases import (
    BACKENDS,
    KERNELS,
    ROUTINGS,
    assert_accurate,
    assert_close,
    device_of,
    exact,
    make,
    run,
)

import tel_triton as tel

NAN, INF = float("nan"), float("inf")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy, on NaN


@pytest.mark.parametrize("routing", ["smooth_step", "logistic"])
@pytest.mark.parametrize("kind", ["large", "constant column", "tiny gamma"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_extreme_inputs_stay_finite(backend, kind, routing):
    x, *weights = make(6, 4, 2, 1, 3)
    x = {"large": x * 1e4, "constant column": x.index_fill(1, torch.tensor(0), 0)}.get(kind, x)
    options = {"gamma": 1e-6 if kind == "tiny gamma" else 1, "routing": routing}
    results = run([x, *weights], backend, **options)
    assert all(result.isfinite().all() for result in results)
    assert_close(results[:1], exact([x, *weights], **options)[:1])


@pytest.mark.parametrize("gamma", [41 / 512, 2**-20, 3.0])
@pytest.mark.parametrize("backend", BACKENDS)
def test_edges_of_the_band(backend, gamma):
    edge = torch.tensor([gamma, -gamma]) / 2
    x = torch.cat([edge, edge.nextafter(torch.zeros(2))])[:, None]
    tensors = [x, torch.ones(1, 1, 1), torch.tensor([[[2.0], [5.0]]])]
    y, grad_x, *rest = run(tensors, backend, gamma=gamma, grad_y=torch.ones(4, 1))
    assert y.flatten().tolist() == [2, 5, 2, 5]
    assert grad_x[:2].eq(0).all()
    assert (grad_x[2:] * gamma).abs().max() < 1e-5
    assert all(gradient.isfinite().all() for gradient in rest)
    leaves = tel.reached_leaves(
        *(tensor.to(device_of(backend)) for tensor in tensors[:2]), gamma=gamma, backend=backend
    )
    assert leaves.flatten().tolist() == [1, 1, 2, 2]


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_nan_row_is_not_swallowed(backend, routing):
    x, *weights = make(5, 3, 2, 2, 2)
    clean = run([x, *weights], backend, routing=routing)[0]
    x[2, 1] = NAN
    y, _, *gradients = run([x, *weights], backend, routing=routing)
    assert y[2].isnan().all()
    assert torch.equal(y[[0, 1, 3, 4]], clean[[0, 1, 3, 4]])
    assert not gradients[1].isfinite().all()
    if routing != "hard":  # a gradient scaler must see it even when the leaves are frozen
        assert (
            not run(
                [x, *weights], backend, routing=routing, needs_grad=[False, True, False, False]
            )[1]
            .isfinite()
            .all()
        )


@pytest.mark.parametrize(
    "depth", [3, 8]
)  # at 8, the split is an ancestor of the dense kernels' blocks
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_nan_split_spoils_only_the_rows_that_reach_it(backend, depth):
    x, split_weight, leaf_weight = make(8, 3, 2, 1, depth, bias=False)
    goes_left = x @ split_weight[0, 0] > 0
    assert 0 < goes_left.sum() < 8
    split_weight[0, 1] = NAN
    y = run([x, split_weight, leaf_weight], backend, gamma=1e-4)[0]
    assert torch.equal(y.isnan().any(1), goes_left)


@pytest.mark.parametrize("backend", BACKENDS)
def test_nan_counts_as_going_left_only(backend):
    x, split_weight = torch.full((1, 2), NAN, device=device_of(backend)), make(1, 2, 1, 2, 7)[1]
    assert tel.reached_leaves(x, split_weight.to(x.device), backend=backend).tolist() == [[1, 1]]
    assert tel.decision_path(x, split_weight[:1].to(x.device)).node.tolist() == [
        2**level - 1 for level in range(8)
    ]


@pytest.mark.parametrize("backend", KERNELS)
def test_walks_end_on_any_values(backend):
    for index, value in itertools.product(range(4), (NAN, INF, -INF)):
        tensors = make(3, 2, 1, 1, 2)
        tensors[index].view(-1)[::2] = value
        assert run(tensors, backend)[0].shape == (3, 1)


@pytest.mark.parametrize("gamma", [NAN, 0.0, -1.0])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_bad_gamma_tensor_gives_nan(backend, gamma):
    assert run(make(3, 2, 1, 1, 3), backend, gamma=torch.tensor(gamma))[0].isnan().all()


@pytest.mark.parametrize("backend", KERNELS)
def test_strided_tensors(backend):
    tensors = make(6, 4, 3, 2, 2)
    expected = exact(tensors, grad_y=torch.ones(6, 3))
    x, split_weight, leaf_weight, split_bias = (tensor.to(device_of(backend)) for tensor in tensors)
    layouts = [
        [
            x.repeat_interleave(2, 1)[:, ::2],
            split_weight.mT.contiguous().mT,
            leaf_weight.repeat(1, 1, 2)[..., :3],
            split_bias.T.contiguous().T,
        ],
        [
            x.T.contiguous().T,
            *(
                torch.cat([tensor, tensor])[2:]
                for tensor in (split_weight, leaf_weight, split_bias)
            ),
        ],
    ]
    losses = [torch.sum, lambda y: torch.cat([y, y.detach()], 1).mul(torch.ones(6, 6).to(y)).sum()]
    for inputs, loss in zip(layouts, losses, strict=True):
        y = tel.tree_ensemble(*(tensor.requires_grad_() for tensor in inputs), backend=backend)
        assert_close([y, *torch.autograd.grad(loss(y), inputs)], expected)


@pytest.mark.parametrize("sum_trees", [True, False])
@pytest.mark.parametrize("leading", [(0,), (2, 0), (), (2, 3)])
@pytest.mark.parametrize("backend", BACKENDS)
def test_leading_dimensions(backend, leading, sum_trees):
    tensors = [torch.randn(*leading, 3), *make(1, 3, 2, 4, 1)[1:]]
    results = run(tensors, backend, sum_trees=sum_trees)
    assert results[0].shape == (*leading, *(() if sum_trees else (4,)), 2)
    assert_close(results, exact(tensors, sum_trees=sum_trees))
    assert 0 not in leading or not any(result.any() for result in results)


@pytest.mark.parametrize("backend", KERNELS)
def test_all_sizes_one(backend):
    assert_accurate(make(1, 1, 1, 1, 1), backend, gamma=10)


@pytest.mark.parametrize("needs_grad", [0, 1, 2, 3])
@pytest.mark.parametrize("backend", KERNELS)
def test_frozen_parts(backend, needs_grad):
    assert_accurate(
        make(5, 3, 2, 1, 3), backend, needs_grad=[index == needs_grad for index in range(4)]
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_backward_uses_the_gamma_of_forward(backend):
    layer = tel.TreeEnsemble(3, 2, 2, 2, gamma=2.0, device=device_of(backend))
    x = make(5, 3, 2, 2, 2)[0]
    layer.backend = backend
    y = layer(x.to(device_of(backend)))
    layer.gamma = 0.01
    y.sum().backward()
    weights = [layer.split_weight, layer.leaf_weight, layer.split_bias]
    assert_close(
        [weight.grad for weight in weights],
        exact([x, *weights], gamma=2.0, grad_y=torch.ones(5, 2))[2:],
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("backend", BACKENDS)
def test_autocast(backend, dtype):
    x, *weights = make(9, 40, 3, 2, 2)
    inputs = [tensor.to(device_of(backend)).requires_grad_() for tensor in (x.to(dtype), *weights)]
    with torch.autocast(device_of(backend), dtype):
        y = tel.tree_ensemble(*inputs, gamma=0.5, backend=backend)
    gradients = torch.autograd.grad(y.sum(), inputs)
    assert [result.dtype for result in (y, *gradients)] == [dtype, dtype, *[torch.float32] * 3]
    expected = exact(inputs, gamma=0.5, grad_y=torch.ones(9, 3))
    assert_close([y, gradients[0]], expected[:2], 6e-3)
    assert_close(gradients[1:], expected[2:])  # as accurate as without autocast


@pytest.mark.parametrize("backend", KERNELS)
def test_float32_is_not_tf32(backend):
    """TF32 would be wrong by 3e-4 / gamma here."""
    rows = 4 if backend == "triton_sparse" and not torch.cuda.is_available() else 32
    x, split_weight, leaf_weight, _ = make(rows, 1024, 2, 1, 7)
    # The bias puts the first row inside the band at the root, so that there is a gradient to get wrong.
    split_bias = torch.zeros(1, 127).index_fill(
        1, torch.tensor(0), 0.002 - x[0] @ split_weight[0, 0]
    )
    assert_accurate([x, split_weight, leaf_weight, split_bias], backend, gamma=0.01)


@pytest.mark.parametrize("sum_trees", [True, False])
@pytest.mark.parametrize("backend", KERNELS)
def test_deterministic_mode_is_accurate(backend, sum_trees, deterministic):
    shape = (3, 70, 2, 2, 2) if backend == "triton_sparse" else (40, 70, 2, 2, 7)
    assert_accurate(make(*shape), backend, sum_trees=sum_trees, gamma=2)


@pytest.mark.parametrize("backend", KERNELS)
def test_many_rows_on_one_leaf_repeat_bitwise(backend, two_threads, deterministic):
    rows = 8192 if device_of(backend) == "cuda" or backend.startswith("cpu") else 8
    x, *weights = make(rows, 4, 2, 2, 2)
    tensors = [x[:1] + 1e-3 * x, *weights]
    assert all(map(torch.equal, run(tensors, backend), run(tensors, backend)))


@pytest.mark.parametrize("backend", BACKENDS)
def test_hard_splits_place_rows_on_their_thresholds(backend):
    threshold = torch.randn(16, 1)
    tensors = [
        threshold,
        -torch.ones(16, 1, 1),
        torch.tensor([[[1.0], [0.0]]]).repeat(16, 1, 1),
        threshold,
    ]
    for x, goes_left in ((threshold, 1), (threshold.nextafter(torch.tensor(INF)), 0)):
        y = run(
            [x, *tensors[1:]],
            backend,
            routing="hard",
            sum_trees=False,
            needs_grad=[False, False, True, False],
        )[0]
        assert y[..., 0].diagonal().eq(goes_left).all()


@pytest.mark.parametrize("backend", KERNELS)
def test_a_row_on_a_hard_split_goes_one_way(backend):
    """Here rounding decides the sign, and with misaligned leaves several GPU threads share each row's sum."""
    x, split_weight, leaf_weight = make(
        2048 if device_of(backend) == "cuda" else 16, 5, 8, 1, 1, bias=False
    )
    x -= (x @ split_weight[0].T) * split_weight[0] / split_weight.square().sum()
    storage = torch.cat([torch.zeros(1), leaf_weight.flatten()]).to(device_of(backend))
    y = run([x, split_weight, storage[1:].view(1, 2, 8)], backend, routing="hard")[0]
    assert torch.isclose(y[:, None], leaf_weight).all(2).any(1).all()


@pytest.mark.parametrize("backend", KERNELS)
def test_autograds_lazy_zeros(backend):
    x, *weights = (tensor.to(device_of(backend)).requires_grad_() for tensor in make(3, 2, 2, 1, 2))
    tel.tree_ensemble(x, *weights, backend=backend).sgn().sum().backward()
    assert not x.grad.any()
