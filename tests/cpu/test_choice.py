"""The choice between the sparse, dense and wide algorithms."""

import pytest
from cases import assert_accurate, assert_close, exact, make

import tel_triton as tel

SPARSE_KERNELS = ["walk", "replay"]
DENSE_KERNELS = ["visit_nodes", "visit_nodes"]
WIDE_KERNELS = ["route_trees", "route_trees"]


@pytest.mark.parametrize(
    ("backend", "gamma", "expected"),
    [
        ("auto", 0.1, SPARSE_KERNELS),
        ("auto", 100, DENSE_KERNELS),
        ("cpu", 100, SPARSE_KERNELS),
        ("cpu_dense", 0.1, DENSE_KERNELS),
    ],
)
def test_only_auto_chooses_by_the_nodes_reached(backend, gamma, expected, kernel_log):
    assert_accurate(make(200, 32, 4, 9, 7), backend, gamma=gamma)
    assert kernel_log.names == expected
    assert kernel_log.parts == [2, 2]


def test_auto_takes_the_wide_algorithm_for_long_rows_in_shallow_trees(kernel_log):
    assert_accurate(make(2000, 700, 100, 5, 3), "auto", gamma=3)
    assert kernel_log.names == WIDE_KERNELS


def test_cpu_dense_refuses_a_tree_too_large_for_the_workspace_and_auto_runs_it():
    tensors = make(1, 1, 1, 1, 20)
    with pytest.raises(ValueError, match="'cpu_dense' has no room for depth 20"):
        tel.tree_ensemble(*tensors, backend="cpu_dense")

    y = tel.tree_ensemble(*tensors, gamma=100)
    expected_y = exact(tensors, gamma=100)[0]
    assert_close([y], [expected_y])
