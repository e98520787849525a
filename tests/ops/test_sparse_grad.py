"""Row-sparse gradients equal the dense ones, and cost what the rows reach."""

import pytest
import torch
from cases import BACKENDS, CURVES, assert_close, exact, make, run
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import prune
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tel_triton as tel
from tel_triton import dispatch

WALKS = ["cpu", pytest.param("triton_sparse", marks=pytest.mark.kernels)]


def sparse(tensors, backend, **options):
    """The output and the gradients, made dense, once each is seen to list its nonzero rows in order and no others."""
    results = run(tensors, backend, sparse_grad=True, **options)
    first_weight = 1 + options.get("needs_grad", [True])[0]
    for gradient in results[first_weight:]:
        assert gradient.is_sparse
        assert gradient.sparse_dim() == 2
        assert torch.equal(gradient._indices(), gradient.to_dense().to_sparse(2).indices())
    return [result.to_dense() for result in results]


def assert_equals_dense(tensors, backend, tolerance=1e-4, **options):
    assert_close(sparse(tensors, backend, **options), exact(tensors, **options), tolerance)


@pytest.mark.parametrize("backend", [*BACKENDS, "auto"])
@pytest.mark.parametrize("rows", [9, 40])
def test_on_every_backend(backend, rows):
    assert_equals_dense(make(rows, 5, 3, 2, 5), backend)


@pytest.mark.parametrize("backend", WALKS)
@pytest.mark.parametrize(
    "options",
    [
        {"routing": "hard"},
        {"routing": "logistic"},
        {"routing": tel.Routing(CURVES["quintic"])},
        {"sum_trees": False},
        {"needs_grad": [False, True, False, False]},
        {"needs_grad": [False, False, True, False]},
        {"needs_grad": [True, False, False, True]},
        {"grad_y": torch.tensor([[1.0, 2.0], [0, 0]]).repeat(3, 1)},
        {"gamma": 1e-9},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options(backend, options):
    assert_equals_dense(make(6, 3, 2, 3, 3), backend, **options)


@pytest.mark.parametrize("backend", WALKS)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.bfloat16, 1e-2), (torch.float16, 2e-3)]
)
def test_dtypes_without_a_bias(backend, dtype, tolerance):
    tensors = make(7, 4, 2, 1, 3, bias=False, dtype=dtype)
    assert {result.dtype for result in sparse(tensors, backend)} == {dtype}
    assert_equals_dense(tensors, backend, tolerance)


@pytest.mark.parametrize("backend", WALKS)
def test_no_rows_and_a_nan(backend):
    assert_equals_dense(make(0, 3, 2, 2, 3), backend)
    tensors = make(5, 3, 2, 2, 3)
    tensors[0][1, 0] = torch.nan
    assert all(result.isnan().any() for result in sparse(tensors, backend))


def test_two_threads_and_rows_that_reach_too_many_leaves_for_one_list(two_threads):
    assert_equals_dense(make(900, 8, 2, 5, 10), "cpu")
    assert_equals_dense(make(2, 2, 1, 1, 14), "cpu", gamma=50.0)


@pytest.mark.parametrize("most", [0, 3])
def test_a_backend_that_asks_for_fewer_rows(most, monkeypatch):
    original, seen = dispatch.sparse_backward, []

    def limited(problem, *arguments):
        seen.append(len(problem.x))
        return original(problem, *arguments) if len(problem.x) <= most else None

    monkeypatch.setattr(dispatch, "sparse_backward", limited)
    assert_equals_dense(make(11, 3, 2, 2, 5), "cpu", sum_trees=False)
    assert sum(rows for rows in seen if rows <= max(1, most)) == 11


def test_more_paths_than_a_tape_holds(monkeypatch):
    monkeypatch.setattr("tel_triton.cpu.backend.WORKSPACE_BYTES", 200_000)
    assert_equals_dense(make(100, 3, 2, 2, 8), "cpu", gamma=50.0)


@pytest.mark.kernels
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on infinity
def test_an_infinite_gradient_goes_only_to_the_leaves_reached():
    x, split_weight, leaf_weight, split_bias = make(1, 3, 1, 1, 5)
    split_bias[0, 15:] = -1e3  # no row reaches the last level's left leaves
    grad_y, needs_grad = torch.full((1, 1), torch.inf), [False, False, True, False]
    tensors = [x, split_weight, leaf_weight, split_bias]
    gradient = run(
        tensors, "triton_sparse", sparse_grad=True, gamma=50.0, grad_y=grad_y, needs_grad=needs_grad
    )[-1]
    assert gradient.to_dense().flatten().tolist() == [0, torch.inf] * 16


@pytest.mark.kernels
def test_tapes_and_lists_that_fill_on_triton(monkeypatch, launches):
    monkeypatch.setattr("tel_triton.kernels.sparse.sparse_grad.MOST_TERMS", 24)
    monkeypatch.delattr(dispatch, "backward")  # the dense one
    assert_equals_dense(make(2, 3, 2, 1, 4), "triton_sparse", gamma=50.0)
    assert [name for name, *_ in launches].count("list_terms") == 3  # both rows, and then each


@pytest.mark.kernels
def test_a_triton_step_moves_no_more_bytes_than_its_paths_are_long(traffic, monkeypatch):
    from tel_triton.kernels import adam

    monkeypatch.setattr("tel_triton.optimizer.row_update_for", lambda parameter: adam.update_rows)
    x, totals = torch.randn(8, 4, requires_grad=True), [0]
    for depth in (8, 16):
        layer = tel.TreeEnsemble(
            4, 2, 1, depth, sparse_grad=True, backend="triton_sparse"
        ).init_from_data(x)
        layer(x).sum().backward()
        tel.LazyAdam(layer.parameters()).step()
        totals.append(sum(traffic.values()))
    assert 0 < totals[2] - totals[1] < 3 * totals[1]


def test_a_long_sum_on_one_leaf():
    layer = tel.TreeEnsemble(1, 1, 1, 20, routing="hard", sparse_grad=True)
    (0.1 * layer(torch.ones(10**6, 1))).sum().backward()
    assert layer.leaf_weight.grad._values().item() == pytest.approx(1e5, rel=1e-6)


def twins(**options):
    layers = []
    for sparse_grad in (True, False):
        torch.manual_seed(0)
        layers.append(tel.TreeEnsemble(4, 2, 3, 8, sparse_grad=sparse_grad, **options))
        nn.init.normal_(layers[-1].leaf_weight)
    return layers


def accumulated(layer, x):
    for rows in x.chunk(3):
        layer(rows).square().sum().backward()


def used_twice(layer, x):
    (
        layer(torch.cat([layer(x), layer(-x)], 1)).square().sum() + layer.routing_entropy(x)
    ).backward()


def under_autocast(layer, x):
    with torch.autocast("cpu"):
        layer(x.bfloat16().view(3, -1, 4)).sum().backward()


def checkpointed(layer, x):
    contexts = create_selective_checkpoint_contexts([torch.ops.aten.new_zeros.default])
    checkpoint(layer, x, use_reentrant=False, context_fn=lambda: contexts).square().sum().backward()
    checkpoint(layer, x.requires_grad_(), use_reentrant=True).square().sum().backward()


def compiled(layer, x):
    torch.compiler.reset()
    torch.compile(
        lambda x: layer(x.tanh()).square().sum() + layer.routing_entropy(x), backend="aot_eager"
    )(x).backward()


def clipped(layer, x):
    accumulated(layer, x)
    gradients = [
        each.grad.coalesce().values() if each.grad.is_sparse else each.grad
        for each in layer.parameters()
    ]
    nn.utils.clip_grads_with_norm_(layer.parameters(), 1.0, nn.utils.get_total_norm(gradients))


@pytest.mark.parametrize(
    "program", [accumulated, used_twice, under_autocast, checkpointed, compiled, clipped]
)
def test_in_a_training_loop(program):
    layers, x = twins(), torch.randn(12, 4)
    for layer in layers:
        program(layer, x.clone())
    assert all(parameter.grad.is_sparse for parameter in layers[0].parameters())
    assert_close(
        *([parameter.grad.to_dense() for parameter in layer.parameters()] for layer in layers), 1e-5
    )


@pytest.mark.parametrize(
    ("kind", "dense_kind"), [(torch.optim.SGD,) * 2, (torch.optim.SparseAdam, torch.optim.Adam)]
)
def test_pytorchs_optimisers_take_them(kind, dense_kind):
    layers, x = twins(dtype=torch.float64), torch.randn(12, 4, dtype=torch.float64)
    for layer, each in zip(layers, (kind, dense_kind), strict=True):
        accumulated(layer, x)
        each(tel.param_groups(layer, 0.1), **{} if kind is dense_kind else {"eps": 1e-100}).step()
    assert_close(*(layer.parameters() for layer in layers), 1e-9)


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_second_derivatives_transforms_and_exports_are_right(backend):
    x, results = torch.randn(12, 4, requires_grad=True), []
    for layer in twins(backend=backend):
        (slope,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
        slope.square().sum().backward()
        by_func = torch.func.grad(
            lambda weights, layer=layer: torch.func.functional_call(layer, weights, x).sum()
        )
        results.append([parameter.grad.to_dense() for parameter in layer.parameters()])
        results[-1] += [
            *by_func(dict(layer.named_parameters())).values(),
            torch.export.export(layer, (x,)).module()(x),
        ]
    assert_close(*results, 1e-5)


class Sizes(TorchDispatchMode):
    """The most numbers in a new dense tensor."""

    largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        is_new = isinstance(result, torch.Tensor) and not result.is_sparse and not function.is_view
        if is_new and not any(result is each for each in args):
            self.largest = max(self.largest, result.numel())
        return result


def test_a_step_makes_nothing_as_large_as_a_tree():
    x = torch.randn(16, 4)
    layer = tel.TreeEnsemble(4, 2, 2, 16, sparse_grad=True).init_from_data(torch.randn(2000, 4))
    optimizer = tel.LazyAdam(layer.parameters())
    for _ in range(2):  # the first makes the optimiser's state
        loss = layer(x).sum() + layer.routing_entropy(x)
        with Sizes() as sizes:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    assert 0 < sizes.largest < 2**12


@pytest.fixture
def one_rank():
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        (
            nn.parallel.DistributedDataParallel,
            "DistributedDataParallel takes sparse gradients only from embeddings",
        ),
        (
            lambda layer: fully_shard(nn.Sequential(layer), mesh=init_device_mesh("cpu", (1,))),
            "FSDP reduces only dense",
        ),
        (
            lambda layer: prune.identity(layer, "split_weight"),
            "split_weight is computed in each step",
        ),
        (
            lambda layer: torch.compile(layer, fullgraph=True, backend="eager"),
            "drop fullgraph=True or sparse_grad",
        ),
    ],
    ids=["DDP", "FSDP", "pruned", "fullgraph"],
)
def test_what_cannot_take_them_says_so_but_still_predicts(wrap, message, one_rank):
    torch.compiler.reset()
    (layer, dense), x = twins(), torch.randn(5, 4)
    model = wrap(layer)
    with torch.no_grad():
        assert torch.equal(model(x), dense(x))
    with pytest.raises(Exception, match=message):
        model(x)
