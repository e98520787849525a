"""Row-sparse gradients equal the dense ones, and their cost follows the nodes that rows reach."""

import pytest
import torch
from cases import BACKENDS, CURVES, assert_close, exact, make, run
from torch.utils._python_dispatch import TorchDispatchMode

import tel_triton as tel
from tel_triton import dispatch
from tel_triton._ops import autograd

# The backends that compute row-sparse gradients themselves.
SPARSE_BACKENDS = ["cpu", pytest.param("triton_sparse", marks=pytest.mark.kernels)]


def run_sparse(tensors, backend, **options):
    """As `run` with `sparse_grad`, but with the results made dense.

    It asserts that each weight's gradient lists its nonzero rows, in order, and no others.
    """
    results = run(tensors, backend, sparse_grad=True, **options)
    has_grad_x = options.get("needs_grad", [True])[0]
    weight_gradients = results[2:] if has_grad_x else results[1:]
    for gradient in weight_gradients:
        assert gradient.is_sparse
        assert gradient.sparse_dim() == 2
        assert torch.equal(gradient._indices(), gradient.to_dense().to_sparse(2).indices())
    return [result.to_dense() for result in results]


def assert_equals_dense(tensors, backend, tolerance=1e-4, **options):
    assert_close(run_sparse(tensors, backend, **options), exact(tensors, **options), tolerance)


# The values.


# The trees have 32 leaves. With more rows than that, a dense gradient is computed and converted.
@pytest.mark.parametrize("rows", [9, 40])
@pytest.mark.parametrize("backend", [*BACKENDS, "auto"])
def test_on_every_backend(backend, rows):
    assert_equals_dense(make(rows, 5, 3, 2, 5), backend)


OPTIONS = {
    "hard": {"routing": "hard"},
    "logistic": {"routing": "logistic"},
    "quintic": {"routing": tel.Routing(CURVES["quintic"])},
    "per tree": {"sum_trees": False},
    "only split_weight": {"needs_grad": [False, True, False, False]},
    "only leaf_weight": {"needs_grad": [False, False, True, False]},
    "only x and split_bias": {"needs_grad": [True, False, False, True]},
    "zero rows in grad_y": {"grad_y": torch.tensor([[1.0, 2.0], [0, 0]]).repeat(3, 1)},
    "tiny gamma": {"gamma": 1e-9},
}


@pytest.mark.parametrize("backend", SPARSE_BACKENDS)
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_options(backend, options):
    assert_equals_dense(make(6, 3, 2, 3, 3), backend, **options)


@pytest.mark.parametrize("backend", SPARSE_BACKENDS)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.bfloat16, 1e-2), (torch.float16, 2e-3)]
)
def test_dtypes_without_a_bias(backend, dtype, tolerance):
    tensors = make(7, 4, 2, 1, 3, bias=False, dtype=dtype)
    results = run_sparse(tensors, backend)
    assert {result.dtype for result in results} == {dtype}
    assert_close(results, exact(tensors), tolerance)


@pytest.mark.parametrize("backend", SPARSE_BACKENDS)
def test_no_rows(backend):
    assert_equals_dense(make(0, 3, 2, 2, 3), backend)


@pytest.mark.parametrize("backend", SPARSE_BACKENDS)
def test_a_nan_in_x_shows_in_every_result(backend):
    x, *weights = make(5, 3, 2, 2, 3)
    x[1, 0] = torch.nan
    assert all(result.isnan().any() for result in run_sparse([x, *weights], backend))


@pytest.mark.kernels
# The interpreter's NumPy warns about infinity.
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_infinite_gradient_goes_only_to_the_leaves_reached():
    x, split_weight, leaf_weight, split_bias = make(1, 3, 1, 1, 5)
    # At the last level of splits, every row goes right.
    split_bias[0, 15:] = -1e3
    _y, grad_leaf_weight = run(
        [x, split_weight, leaf_weight, split_bias],
        "triton_sparse",
        sparse_grad=True,
        gamma=50.0,
        grad_y=torch.full((1, 1), torch.inf),
        needs_grad=[False, False, True, False],
    )
    assert grad_leaf_weight.to_dense().flatten().tolist() == [0, torch.inf] * 16


def test_a_long_sum_on_one_leaf_is_accurate():
    layer = tel.TreeEnsemble(1, 1, 1, 20, routing="hard", sparse_grad=True)
    y = layer(torch.ones(10**6, 1))
    (0.1 * y).sum().backward()
    assert layer.leaf_weight.grad._values().item() == pytest.approx(1e5, rel=1e-6)


# The mark that a gradient is coalesced.


def test_a_stored_gradient_is_marked_as_coalesced():
    layer = tel.TreeEnsemble(3, 2, sparse_grad=True)
    layer(torch.randn(5, 3)).sum().backward()
    assert all(parameter.grad.is_coalesced() for parameter in layer.parameters())


def test_a_gradient_that_a_hook_puts_in_its_place_is_not_marked():
    def with_its_first_row_repeated(gradient):
        indices = gradient._indices()[:, :1].expand_as(gradient._indices()).contiguous()
        values = gradient._values()
        return torch.sparse_coo_tensor(indices, values, gradient.shape, check_invariants=True)

    layer = tel.TreeEnsemble(3, 2, sparse_grad=True)
    layer.leaf_weight.register_hook(with_its_first_row_repeated)
    layer(torch.randn(5, 3)).sum().backward()
    assert not layer.leaf_weight.grad.is_coalesced()


# Work that does not fit a backend's buffers.


def test_two_threads_and_rows_that_reach_too_many_leaves_for_one_list(two_threads):
    assert_equals_dense(make(900, 8, 2, 5, 10), "cpu")
    assert_equals_dense(make(2, 2, 1, 1, 14), "cpu", gamma=50.0)


@pytest.mark.parametrize("max_rows", [0, 3])
def test_a_backend_that_asks_for_fewer_rows(max_rows, monkeypatch):
    sparse_backward = dispatch.sparse_backward
    row_counts = []

    def limited(problem, *arguments):
        row_counts.append(len(problem.x))
        return sparse_backward(problem, *arguments) if len(problem.x) <= max_rows else None

    monkeypatch.setattr(dispatch, "sparse_backward", limited)
    assert_equals_dense(make(11, 3, 2, 2, 5), "cpu", sum_trees=False)
    # Halving stops at a size that is accepted, or at one row. Each row is in one such call.
    assert sum(rows for rows in row_counts if rows <= max(1, max_rows)) == 11


def test_more_paths_than_a_tape_holds(monkeypatch):
    monkeypatch.setattr("tel_triton.cpu.backend.WORKSPACE_BYTES", 200_000)
    assert_equals_dense(make(100, 3, 2, 2, 8), "cpu", gamma=50.0)


# The cost of a training step.


@pytest.mark.kernels
def test_the_bytes_that_a_triton_step_moves_follow_the_depth(traffic, monkeypatch):
    from tel_triton.kernels import adam

    monkeypatch.setattr("tel_triton.optimizer.row_update_for", lambda parameter: adam.update_rows)
    x = torch.randn(8, 4, requires_grad=True)

    def bytes_in_a_step(depth):
        before = sum(traffic.values())
        layer = tel.TreeEnsemble(4, 2, 1, depth, sparse_grad=True, backend="triton_sparse")
        layer.init_from_data(x)
        layer(x).sum().backward()
        tel.LazyAdam(layer.parameters()).step()
        return sum(traffic.values()) - before

    # The deeper tree has paths twice as long, and 256 times as many nodes.
    shallow = bytes_in_a_step(depth=8)
    deep = bytes_in_a_step(depth=16)
    assert 0 < deep < 3 * shallow


class LargestAllocation(TorchDispatchMode):
    """Records the most elements in any new dense tensor."""

    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        is_dense = isinstance(result, torch.Tensor) and not result.is_sparse
        is_in_place = any(result is argument for argument in args)
        if is_dense and not function.is_view and not is_in_place:
            self.elements = max(self.elements, result.numel())
        return result


def test_a_step_allocates_nothing_as_large_as_a_tree(monkeypatch):
    # An operator would hide the backend's allocations from the mode.
    monkeypatch.setattr(autograd, "is_in_dispatch_mode", lambda: False)
    x = torch.randn(16, 4)
    layer = tel.TreeEnsemble(4, 2, 2, 16, sparse_grad=True).init_from_data(torch.randn(2000, 4))
    optimizer = tel.LazyAdam(layer.parameters())
    # Only the second step counts, since the first allocates the optimiser's state.
    for _ in range(2):
        loss = layer(x).sum() + layer.routing_entropy(x)
        with LargestAllocation() as largest:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    assert 0 < largest.elements < 2**12
