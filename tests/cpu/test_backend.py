"""What the backend does around its algorithms: memory, bfloat16 weights, and chunks of rows."""

import pytest
import torch
from cases import CPU, assert_accurate, assert_close, exact, make, run

import tel_triton as tel
from tel_triton.bench import timing
from tel_triton.cpu import backend, threads
from tel_triton.problem import WORKSPACE_BYTES

# The place of split_weight's gradient among the results of `run`.
GRAD_SPLIT_WEIGHT = 2


def peak_bytes(function):
    return timing.peak_bytes(function, torch.device("cpu"))


def total_bytes(tensors):
    return sum(tensor.nbytes for tensor in tensors)


class TestMemory:
    @pytest.mark.parametrize("name", CPU)
    def test_reaching_every_leaf_takes_little_of_the_workspace(self, name, two_threads):
        # One float32 for each row and leaf would be 335 MB.
        tensors = make(2048, 2, 1, 40, 10)
        assert peak_bytes(lambda: run(tensors, name, gamma=1e3)) < WORKSPACE_BYTES / 8

    @pytest.mark.parametrize(
        ("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float64, 1e-12)]
    )
    def test_a_gradient_on_fresh_pages_is_right_and_aligned(self, dtype, tolerance):
        tensors = make(4, 1100, 2, 1, 13, dtype=dtype)
        split_weight = tensors[1]
        assert split_weight.nbytes > backend.FRESH_PAGES_BYTES

        results = run(tensors, "cpu")
        assert_close(results, exact(tensors), tolerance)
        assert results[GRAD_SPLIT_WEIGHT].dtype == dtype
        assert results[GRAD_SPLIT_WEIGHT].data_ptr() % 64 == 0

    def test_numpy_zeroes_the_gradients_while_pytorchs_threads_rest(self, monkeypatch):
        tensors = make(4, 200, 2, 1, 8)
        expected = exact(tensors)
        monkeypatch.setattr(threads, "is_alone", lambda: True)

        results = run(tensors, "cpu")
        assert_close(results, expected)
        # PyTorch cannot resize memory that is NumPy's.
        assert not results[GRAD_SPLIT_WEIGHT].untyped_storage().resizable()


class TestBfloat16Weights:
    @pytest.mark.parametrize(
        ("name", "options"),
        [
            ("auto", {"gamma": 0.3}),
            ("auto", {"gamma": 100}),
            ("cpu", {"sparse_grad": True}),
            ("cpu", {"routing": "hard"}),
        ],
    )
    @pytest.mark.parametrize("bias", [True, False])
    def test_reading_in_place_gives_what_a_copy_does(self, bias, name, options, monkeypatch):
        # Rows of 45 and 47 take every width of vector.
        tensors = make(9, 45, 47, 3, 6, bias=bias, dtype=torch.bfloat16)
        copied = run(tensors, name, **options)
        monkeypatch.setattr(backend, "MIN_IN_PLACE_BFLOAT16_BYTES", 0)
        in_place = run(tensors, name, **options)
        for got, expected in zip(in_place, copied, strict=True):
            assert torch.equal(got.to_dense(), expected.to_dense())

    def test_one_row_through_a_deep_layer_copies_no_weights(self):
        tensors = make(1, 45, 47, 3, 14, dtype=torch.bfloat16)
        split_weight = tensors[1]

        def forward():
            return tel.tree_ensemble(*tensors, gamma=0.3)

        # The first call may compile, which takes memory too.
        forward()
        assert peak_bytes(forward) < split_weight.nbytes / 4


class TestChunksOfRows:
    """Forward is one launch in each of these tests, and backward is one for each chunk."""

    @pytest.mark.parametrize("name", CPU)
    def test_sums_over_millions_of_rows(self, name):
        rows = 2**22
        tensors = make(rows, 2, 1, 1, 2)
        grad_y = torch.ones(rows, 1)
        assert_close(run(tensors, name, grad_y=grad_y), exact(tensors, grad_y=grad_y))

    @pytest.mark.parametrize(
        ("needs_grad", "sum_trees"),
        [([True, True, True, True], True), ([False, False, True, False], False)],
    )
    @pytest.mark.parametrize(("features", "kernel"), [(5, "visit_nodes"), (200, "route_trees")])
    def test_each_chunk_reads_its_own_rows(
        self, features, kernel, needs_grad, sum_trees, kernel_log, monkeypatch
    ):
        monkeypatch.setattr(backend, "SUM_CHUNK_ROWS", 150)
        tensors = make(400, features, 3, 4, 4)
        assert_accurate(tensors, "cpu_dense", needs_grad=needs_grad, sum_trees=sum_trees)
        row_chunks = 3
        assert kernel_log.names == [kernel] * (1 + row_chunks)

    @pytest.mark.parametrize("sum_trees", [True, False])
    @pytest.mark.parametrize(("features", "kernel"), [(20, "visit_nodes"), (200, "route_trees")])
    def test_trees_come_in_chunks_too_if_their_sums_do_not_fit(
        self, features, kernel, sum_trees, kernel_log, monkeypatch
    ):
        chunk_rows = 150
        outputs = 3
        trees = 5
        tensors = make(400, features, outputs, trees, 4)
        bytes_for_all_trees = total_bytes(tensors[1:])
        if not sum_trees:
            # A chunk of grad_y is copied too.
            bytes_for_all_trees += chunk_rows * trees * outputs * torch.float32.itemsize
        bytes_for_two_trees = bytes_for_all_trees * 2 // trees
        monkeypatch.setattr(backend, "SUM_CHUNK_ROWS", chunk_rows)
        monkeypatch.setattr(backend, "CHUNK_SUMS_BYTES", bytes_for_two_trees)

        assert_accurate(tensors, "cpu_dense", sum_trees=sum_trees)
        row_chunks = 3
        tree_chunks = 3
        assert kernel_log.names == [kernel] * (1 + row_chunks * tree_chunks)

    def test_a_tree_whose_sums_do_not_fit_takes_the_sparse_backward(self, kernel_log, monkeypatch):
        # Chunks of the real size would take minutes, and need the same room.
        monkeypatch.setattr(backend, "SUM_CHUNK_ROWS", 3)
        tensors = make(8, 4200, 1, 1, 14)
        split_weight = tensors[1]
        assert split_weight.nbytes > WORKSPACE_BYTES

        results = []
        peak = peak_bytes(lambda: results.extend(run(tensors, "cpu_dense")))
        assert peak - total_bytes(results) < WORKSPACE_BYTES
        assert kernel_log.names == ["route_trees", "walk"]
        assert_close(results, run(tensors, "cpu"))

    def test_a_grad_y_too_wide_to_copy_takes_the_sparse_backward(self, kernel_log, monkeypatch):
        tensors = make(400, 2, 50, 5, 1)
        monkeypatch.setattr(backend, "SUM_CHUNK_ROWS", 150)
        monkeypatch.setattr(backend, "CHUNK_SUMS_BYTES", total_bytes(tensors[1:]) // 2)
        assert_accurate(tensors, "cpu_dense", sum_trees=False)
        assert kernel_log.names == ["visit_nodes", "walk"]
