"""Float32 on tensor cores: its accuracy where sums and logits cancel, and what TF32 keeps of it."""

import pytest
import torch
from cases import DEVICE, assert_accurate, assert_close, error, exact, make, run, use_settings

import tel_triton as tel

pytest.importorskip("triton")

from tel_triton.kernels.runtime.device import INTERPRETED

pytestmark = [pytest.mark.kernels, pytest.mark.emulated]
needs_tensor_cores = pytest.mark.skipif(
    INTERPRETED, reason="the interpreter does not truncate as tensor cores do"
)

STEEP = tel.Routing(lambda u: u**16 / (u**16 + (1 - u) ** 16))


@pytest.fixture(params=["held", "unfused", "streamed"])
def features_and_depth(request, monkeypatch):
    """A layer for each way in which the kernels get their logits."""
    stream_depth = 7 if request.param == "streamed" else 9
    use_settings(monkeypatch, stream_depth=stream_depth, dense_share=0)
    return {"held": (64, 5), "unfused": (200, 5), "streamed": (200, 7)}[request.param]


def as_inputs(tensors):
    return [tensor.to(DEVICE).detach().requires_grad_() for tensor in tensors]


@pytest.mark.parametrize(
    ("units", "gamma"),
    [
        (1, 1),
        (1e-7, 1),
        (1e3, 1),
        pytest.param(torch.logspace(-5, 5, 40), 1, id="mixed-1"),
        (1e-7, 1e-7),
        (1, 1e-7),
        (1e3, 1e6),
    ],
)
@pytest.mark.parametrize("depth", [3, 7])
def test_the_units_of_x_and_gamma_cost_no_accuracy(depth, units, gamma):
    x, split_weight, leaf_weight, split_bias = make(9, 40, 3, 1, depth)
    tensors = [x * units, split_weight * gamma / units, leaf_weight, split_bias * gamma]
    assert_close(run(tensors, "triton_dense", gamma=gamma), exact(tensors, gamma=gamma), 2e-5)


def test_the_errors_of_tiny_equal_weights_do_not_add_up():
    x, split_weight, leaf_weight, split_bias = make(64, 64, 3, 1, 5)
    x = 200 + 10 * x
    split_weight = torch.full_like(split_weight, 1e-6)
    # The bias cancels the mean of the 64 features.
    split_bias = split_bias / 20 - 200 * 64e-6
    assert_accurate([x, split_weight, leaf_weight, split_bias], "triton_dense", gamma=0.075)


def test_logistic_splits_far_from_zero():
    x, split_weight, leaf_weight, split_bias = make(256, 128, 3, 2, 5)
    tensors = [x, split_weight / 10, leaf_weight, 8.2 * split_bias.sign()]
    options = {"gamma": 1, "routing": "logistic"}
    assert_close(run(tensors, "triton_dense", **options), exact(tensors, **options), 2e-5)


def test_trees_whose_leaves_offset_one_another(features_and_depth):
    features, depth = features_and_depth
    x, split_weight, leaf_weight, split_bias = make(128, features, 3, 2, depth)
    offsets = torch.tensor([1.0, -1.0]).view(2, 1, 1)
    assert_accurate([x, split_weight, leaf_weight / 100 + offsets, split_bias], "triton", gamma=3)


@pytest.mark.parametrize(
    "block_programs", [4, 0], ids=["a tile to a program", "all tiles in one program"]
)
def test_gradients_that_cancel_over_rows(block_programs, monkeypatch):
    """At a minimum of the loss, each row has a large gradient and their sum is nearly 0."""
    use_settings(monkeypatch, block_programs=block_programs)
    x, split_weight, leaf_weight, split_bias = make(512, 64, 3, 2, 4)
    probabilities = tel.leaf_probabilities(
        x.double(), split_weight.double(), split_bias.double(), gamma=3
    ).flatten(1)
    target = torch.randn(512, 3).double()
    best_leaves = torch.linalg.pinv(probabilities) @ target
    residual = probabilities @ (best_leaves * 0.999) - target
    tensors = [x, split_weight, leaf_weight, split_bias]
    assert_accurate(tensors, "triton_dense", gamma=3, grad_y=residual.float())


@pytest.mark.parametrize("gamma", [0.3, 0.01])
@pytest.mark.parametrize("routing", ["smooth_step", STEEP], ids=["usual", "steep"])
def test_a_bias_that_cancels_a_split_on_one_feature(routing, gamma):
    mean = 16.5
    x, _, leaf_weight, split_bias = make(1024, 40, 3, 2, 5)
    x = mean + x * gamma / 4
    first_feature = torch.eye(40)[0]
    split_weight = torch.linspace(0.9, 0.95, 62).view(2, 31, 1) * first_feature
    split_bias = split_bias * gamma - mean * split_weight[..., 0]
    tensors = [x, split_weight, leaf_weight, split_bias]
    assert_accurate(tensors, "triton_dense", gamma=gamma, routing=routing)


@needs_tensor_cores
def test_truncation_does_not_push_every_rows_logit_one_way(features_and_depth):
    features, depth = features_and_depth
    mean = 23
    gamma = 0.003
    x, _, leaf_weight, split_bias = make(1024, features, 2, 1, depth)
    x = mean + x * gamma
    first_feature = torch.eye(features)[0]
    split_weight = torch.linspace(1.1, 1.15, 2**depth - 1)[None, :, None] * first_feature
    split_bias = split_bias * gamma - mean * split_weight[..., 0]
    tensors = [x, split_weight, leaf_weight, split_bias]
    assert_accurate(tensors, "triton", gamma=gamma, grad_y=torch.ones(1024, 2))


@needs_tensor_cores
@pytest.mark.parametrize(
    ("mean", "feature", "odd_rows"),
    [
        (260, 0, None),
        (2000, 0, None),
        (2000, -1, None),
        (260, 0, "one huge"),
        (260, 0, "half are 0"),
    ],
)
def test_a_bias_that_cancels_a_large_feature_among_ordinary_ones(
    mean, feature, odd_rows, features_and_depth
):
    features, depth = features_and_depth
    x, split_weight, leaf_weight, split_bias = make(1024, features, 3, 1, depth)
    x[:, feature] += mean
    if odd_rows == "one huge":
        x[7] *= 1e4
    if odd_rows == "half are 0":
        x[::2, feature] = 0
    tensors = [x, split_weight, leaf_weight, split_bias - mean * split_weight[..., feature]]
    assert_accurate(tensors, "triton", grad_y=torch.ones(1024, 3))


def test_splits_placed_on_latitude_and_longitude():
    x = torch.tensor([37.7, -122.4]) + 0.1 * torch.randn(1024, 2)
    layer = tel.TreeEnsemble(2, 3, 2, 5)
    layer.init_from_data(x)
    tensors = [x, layer.split_weight, torch.randn_like(layer.leaf_weight), layer.split_bias]
    assert_accurate(tensors, "triton_dense", gamma=layer.gamma, grad_y=torch.ones(1024, 3))


def test_tf32_keeps_the_error_that_the_docs_give(features_and_depth, tf32):
    features, depth = features_and_depth
    tensors = make(128, features, 3, 2, depth)
    errors = list(map(error, run(tensors, "triton"), exact(tensors)))
    assert 1e-6 < max(errors) < 1e-4


@pytest.mark.parametrize(("in_forward", "in_backward"), [("highest", "high"), ("high", "highest")])
@pytest.mark.parametrize(
    "shape", [(70, 40, 3, 1, 7), (9, 40, 3, 1, 8), (9, 131, 70, 2, 3)], ids=str
)
def test_the_precision_may_change_between_the_passes(shape, in_forward, in_backward, tf32):
    rows, _, outputs, _, _ = shape
    tensors = make(*shape)
    grad_y = torch.randn(rows, outputs)
    inputs = as_inputs(tensors)

    torch.set_float32_matmul_precision(in_forward)
    y = tel.tree_ensemble(*inputs, gamma=3, backend="triton")
    torch.set_float32_matmul_precision(in_backward)
    gradients = torch.autograd.grad(y, inputs, grad_y.to(DEVICE))

    assert_close([y, *gradients], exact(tensors, gamma=3, grad_y=grad_y))


def test_a_compiled_layer_follows_the_precision(tf32, launches):
    def forward(*tensors):
        return tel.tree_ensemble(*tensors, backend="triton_dense")

    compiled = torch.compile(forward, backend="aot_eager", fullgraph=True)
    tensors = make(70, 40, 3, 1, 7)
    inputs = as_inputs(tensors)
    for precision, order in [("high", 2), ("highest", 3)]:
        torch.set_float32_matmul_precision(precision)
        launches.clear()
        y = compiled(*inputs)
        gradients = torch.autograd.grad(y.sum(), inputs)

        assert_close([y, *gradients], exact(tensors, grad_y=torch.ones(70, 3)))
        orders = {named["SUM_ORDER"] for _, _, named in launches if "SUM_ORDER" in named}
        assert orders == {order}
