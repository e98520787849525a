"""What only a real GPU can show: very large jobs, CUDA graphs, and that the host never waits."""

import pytest
import torch
from cases import assert_close, exact, make

import tel_triton as tel
from tel_triton.bench import timing

pytestmark = pytest.mark.gpu
each_algorithm = pytest.mark.parametrize("backend", ["triton_sparse", "triton_dense"])


def forward_backward(tensors, grad_y=None, **options):
    """Return y and the gradients, left on the tensors' device. grad_y defaults to ones."""
    for tensor in tensors:
        tensor.requires_grad_()
    y = tel.tree_ensemble(*tensors, **options)
    if grad_y is None:
        grad_y = torch.ones_like(y)
    return [y.detach(), *torch.autograd.grad(y, tensors, grad_y)]


def on_gpu(tensors, device="cuda"):
    return [tensor.to(device) for tensor in tensors]


def need_gigabytes(count):
    torch.cuda.empty_cache()
    free_bytes, _ = torch.cuda.mem_get_info()
    if free_bytes < count * 1e9:
        pytest.skip(f"needs {count} GB free")


# Very large jobs.


def test_memory_when_every_leaf_is_reached():
    tensors = on_gpu(make(65_536, 32, 4, 256, 10))
    x = tensors[0]
    results = []
    peak = timing.peak_bytes(lambda: results.extend(forward_backward(tensors, gamma=1e3)), x.device)
    assert peak - sum(result.nbytes for result in results) < 256e6

    y = results[0]
    expected_y = exact([x[-2:], *tensors[1:]], gamma=1e3)[0]
    assert_close([y[-2:]], [expected_y])


@each_algorithm
def test_rows_past_32_bit_offsets(backend):
    need_gigabytes(20)
    x = torch.randn(2**23 + 16, 256, device="cuda")
    weights = on_gpu(make(1, 256, 2, 1, 3)[1:])
    # Only the last rows have a gradient, so the reference needs no others.
    grad_y = torch.zeros(len(x), 2, device="cuda")
    grad_y[-8:] = 1
    results = forward_backward([x, *weights], grad_y, backend=backend)

    y, grad_x = results[:2]
    expected = exact([x[-8:], *weights], grad_y=torch.ones(8, 2))
    assert_close([y[-8:], grad_x[-8:], *results[2:]], expected)


@each_algorithm
def test_trees_past_32_bit_offsets(backend):
    need_gigabytes(20)
    x = torch.randn(8, 4096, device="cuda")
    split_weight = torch.randn(130, 4095, 4096, device="cuda").div_(64)
    leaf_weight = torch.randn(130, 4096, 2, device="cuda")
    y, _, grad_split, grad_leaf = forward_backward(
        [x, split_weight, leaf_weight], gamma=0.5, sum_trees=False, backend=backend
    )

    last_tree = [x, split_weight[-1:], leaf_weight[-1:]]
    expected = exact(last_tree, gamma=0.5, grad_y=torch.ones(8, 2))
    assert_close([y[:, -1], grad_split[-1:], grad_leaf[-1:]], [expected[0], *expected[2:]])


@each_algorithm
@pytest.mark.parametrize(
    "shape",
    [(16, 4, 2, 70_000, 1), (2**22, 2, 1, 1, 2), (33, 22_000, 1000, 2, 7), (4096, 64, 8, 8, 8)],
)
def test_large_grids_and_wide_rows(backend, shape):
    rows, _, outputs, _, _ = shape
    tensors = make(*shape)
    grad_y = torch.randn(rows, outputs)
    grad_y[:-4096] = 0
    found = forward_backward(on_gpu(tensors), grad_y.cuda(), backend=backend)
    assert_close(found, exact(tensors, grad_y=grad_y))


@each_algorithm
def test_sums_over_millions_of_rows(backend):
    tensors = make(2**22, 2, 1, 1, 2)
    found = forward_backward(on_gpu(tensors), backend=backend)
    assert_close(found, exact(tensors, grad_y=torch.ones(2**22, 1)))


# Devices, CUDA graphs and order.


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_tensors_device():
    tensors = make(40, 8, 2, 3, 8)
    with torch.cuda.device(0):
        results = forward_backward(on_gpu(tensors, "cuda:1"))
    assert {result.device.index for result in results} == {1}
    assert_close(results, exact(tensors, grad_y=torch.ones(40, 2)))


def test_a_graph_replays_with_the_new_gamma_and_chooses_again():
    layer = tel.TreeEnsemble(8, 2, 3, 8, device="cuda")
    x = torch.randn(40, 8, device="cuda")
    weights = [layer.split_weight, layer.leaf_weight, layer.split_bias]
    results = []

    def step():
        y = layer(x)
        results[:] = [y.detach(), *torch.autograd.grad(y.sum(), weights)]

    replay = timing.as_cuda_graph(step)
    # The probe chooses the sparse algorithm for the first, and the dense one for the second.
    for gamma in (0.1, 10.0):
        layer.gamma = gamma
        replay()
        expected = exact([x, *weights], gamma=gamma, grad_y=torch.ones(40, 2))
        assert_close(results, [expected[0], *expected[2:]])


def test_annealing_never_waits_for_the_gpu():
    layer = tel.TreeEnsemble(8, 2, 3, 8, device="cuda")
    x = torch.randn(40, 8, device="cuda")
    scheduler = tel.GammaScheduler(layer, 0.1, 3)

    def step():
        loss = layer(x).sum() + layer.routing_entropy(x)
        loss.backward()

    # The first step does wait, for the guard's check of the compiler.
    step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(3):
            step()
            scheduler.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert layer.gamma == 0.1


def test_a_capture_of_the_first_step_is_right():
    # No other test has this shape, so the guard has not checked it yet.
    tensors = on_gpu(make(70, 11, 3, 2, 3))
    graph = torch.cuda.CUDAGraph()
    tel.tree_ensemble(*tensors, backend="triton_sparse")
    with pytest.warns(UserWarning, match="captured"), torch.cuda.graph(graph):
        y = tel.tree_ensemble(*tensors)
    graph.replay()
    assert_close([y], exact(tensors)[:1])


@each_algorithm
def test_forward_repeats_bitwise(backend):
    tensors = on_gpu(make(2048, 64, 8, 32, 8))
    first = tel.tree_ensemble(*tensors, backend=backend)
    second = tel.tree_ensemble(*tensors, backend=backend)
    assert torch.equal(first, second)
