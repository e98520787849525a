"""What only a GPU can show."""

import pytest
import torch
from cases import assert_close, exact, make

import tel_triton as tel
from tel_triton.bench import timing

pytestmark = pytest.mark.gpu
each_kernel = pytest.mark.parametrize("backend", ["triton_sparse", "triton_dense"])


def forward_backward(tensors, grad_y=None, **options):
    y = tel.tree_ensemble(*(tensor.requires_grad_() for tensor in tensors), **options)
    return [
        y.detach(),
        *torch.autograd.grad(y, tensors, torch.ones_like(y) if grad_y is None else grad_y),
    ]


def on_gpu(tensors, device="cuda"):
    return [tensor.to(device) for tensor in tensors]


def need_gigabytes(count):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < count * 1e9:
        pytest.skip(f"needs {count} GB free")


def test_memory_when_every_leaf_is_reached():
    tensors, results = on_gpu(make(65_536, 32, 4, 256, 10)), []
    peak = timing.peak_bytes(
        lambda: results.extend(forward_backward(tensors, gamma=1e3)), tensors[0].device
    )
    assert peak - sum(result.nbytes for result in results) < 256e6
    assert_close([results[0][-2:]], exact([tensors[0][-2:], *tensors[1:]], gamma=1e3)[:1])


@each_kernel
def test_rows_past_32_bit_offsets(backend):
    need_gigabytes(20)
    x, weights = torch.randn(2**23 + 16, 256, device="cuda"), on_gpu(make(1, 256, 2, 1, 3)[1:])
    grad_y = torch.zeros(len(x), 2, device="cuda")
    grad_y[-8:] = 1
    y, grad_x, *gradients = forward_backward([x, *weights], grad_y, backend=backend)
    assert_close(
        [y[-8:], grad_x[-8:], *gradients], exact([x[-8:], *weights], grad_y=torch.ones(8, 2))
    )


@each_kernel
def test_trees_past_32_bit_offsets(backend):
    need_gigabytes(20)
    x, split_weight = (
        torch.randn(8, 4096, device="cuda"),
        torch.randn(130, 4095, 4096, device="cuda").div_(64),
    )
    leaf_weight = torch.randn(130, 4096, 2, device="cuda")
    y, _, *gradients = forward_backward(
        [x, split_weight, leaf_weight], gamma=0.5, sum_trees=False, backend=backend
    )
    expected = exact([x, split_weight[-1:], leaf_weight[-1:]], gamma=0.5, grad_y=torch.ones(8, 2))
    assert_close(
        [y[:, -1], *(gradient[-1:] for gradient in gradients)], [expected[0], *expected[2:]]
    )


@each_kernel
@pytest.mark.parametrize(
    "shape",
    [(16, 4, 2, 70_000, 1), (2**22, 2, 1, 1, 2), (33, 22_000, 1000, 2, 7), (4096, 64, 8, 8, 8)],
)
def test_large_grids_and_wide_rows(backend, shape):
    tensors, grad_y = make(*shape), torch.randn(shape[0], shape[2])
    grad_y[:-4096] = 0
    assert_close(
        forward_backward(on_gpu(tensors), grad_y.cuda(), backend=backend),
        exact(tensors, grad_y=grad_y),
    )


@each_kernel
def test_sums_over_millions_of_rows(backend):
    tensors = make(2**22, 2, 1, 1, 2)
    assert_close(
        forward_backward(on_gpu(tensors), backend=backend),
        exact(tensors, grad_y=torch.ones(2**22, 1)),
    )


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_tensors_device():
    tensors = make(40, 8, 2, 3, 8)
    with torch.cuda.device(0):
        results = forward_backward(on_gpu(tensors, "cuda:1"))
    assert {result.device.index for result in results} == {1}
    assert_close(results, exact(tensors, grad_y=torch.ones(40, 2)))


def test_a_graph_replays_with_the_new_gamma_and_its_choice():
    layer, x = tel.TreeEnsemble(8, 2, 3, 8, device="cuda"), torch.randn(40, 8, device="cuda")
    weights, results = [layer.split_weight, layer.leaf_weight, layer.split_bias], []

    def step():
        y = layer(x)
        results[:] = [y.detach(), *torch.autograd.grad(y.sum(), weights)]

    replay = timing.as_cuda_graph(step)
    for gamma in (0.1, 10.0):  # sparse, then dense
        layer.gamma = gamma
        replay()
        expected = exact([x, *weights], gamma=gamma, grad_y=torch.ones(40, 2))
        assert_close(results, [expected[0], *expected[2:]])


def test_annealing_never_waits_for_the_gpu():
    layer, x = tel.TreeEnsemble(8, 2, 3, 8, device="cuda"), torch.randn(40, 8, device="cuda")
    scheduler = tel.GammaScheduler(layer, 0.1, 3)
    (layer(x).sum() + layer.routing_entropy(x)).backward()  # the first step checks the compiler
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(3):
            (layer(x).sum() + layer.routing_entropy(x)).backward()
            scheduler.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert layer.gamma == 0.1


def test_a_capture_of_the_first_step_is_right():
    tensors, graph = (
        on_gpu(make(70, 11, 3, 2, 3)),
        torch.cuda.CUDAGraph(),
    )  # a shape that no other test has
    tel.tree_ensemble(*tensors, backend="triton_sparse")
    with pytest.warns(UserWarning, match="captured"), torch.cuda.graph(graph):
        y = tel.tree_ensemble(*tensors)
    graph.replay()
    assert_close([y], exact(tensors)[:1])


@each_kernel
def test_forward_repeats_bitwise(backend):
    tensors = on_gpu(make(2048, 64, 8, 32, 8))
    assert torch.equal(
        tel.tree_ensemble(*tensors, backend=backend), tel.tree_ensemble(*tensors, backend=backend)
    )
