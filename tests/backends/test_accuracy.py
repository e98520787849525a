"""Every backend against the authors' implementation and the float64 reference."""

from pathlib import Path

import numpy as np
import pytest
import torch
from cases import (
    BACKENDS,
    CPU,
    DEVICE,
    KERNELS,
    ROUTINGS,
    assert_accurate,
    assert_close,
    device_of,
    exact,
    make,
    run,
    use_settings,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import tel_triton as tel

# Inputs, and the results that the authors' implementation gave for them.
VECTORS = sorted((Path(__file__).parents[1] / "vectors").glob("d*.npz"))


def keep_cheapest_rows(data, count):
    """Cut a test vector down to the rows that reach the fewest leaves.

    The authors' sums over all rows then do not apply, so those come from the float64 reference.
    """
    gamma = data["gamma"].item()
    leaves = tel.reached_leaves(data["x"], data["split_weight"], gamma=gamma, backend="reference")
    leaves = leaves.double()
    rows = leaves.sum(1).argsort()[:count]

    data = dict(data)
    for name in ("x", "grad_output", "output", "tree_output", "grad_x"):
        data[name] = data[name][rows]
    tensors = [data["x"], data["split_weight"], data["leaf_weight"]]
    _, _, grad_split_weight, grad_leaf_weight = exact(
        tensors, gamma=gamma, grad_y=data["grad_output"]
    )
    data["grad_split_weight"] = grad_split_weight
    data["grad_leaf_weight"] = grad_leaf_weight
    data["mean_reachable_leaves"] = leaves[rows]
    return data


@pytest.mark.parametrize("path", VECTORS, ids=lambda path: path.stem)
@pytest.mark.parametrize("backend", BACKENDS)
def test_matches_the_authors(backend, path, monkeypatch, request):
    data = {name: torch.tensor(value) for name, value in np.load(path).items()}
    is_interpreted = backend.startswith("triton") and DEVICE == "cpu"
    if is_interpreted:
        total_leaves = data["leaf_weight"].shape[:2].numel()
        if request.node.get_closest_marker("wide") and total_leaves > 128:
            pytest.skip("too slow without a GPU")
        use_settings(monkeypatch, walk_rows=4)
        data = keep_cheapest_rows(data, 4 if backend == "triton_sparse" else 64)

    tensors = [data["x"], data["split_weight"], data["leaf_weight"]]
    gamma = data["gamma"].item()
    results = run(tensors, backend, gamma=gamma, grad_y=data["grad_output"])
    names = ["output", "grad_x", "grad_split_weight", "grad_leaf_weight"]
    assert_close(results, [data[name] for name in names])

    x, split_weight, leaf_weight = (tensor.to(device_of(backend)) for tensor in tensors)
    options = {"gamma": gamma, "backend": backend}
    per_tree = tel.tree_ensemble(x, split_weight, leaf_weight, sum_trees=False, **options)
    assert_close([per_tree], [data["tree_output"]])

    mean_leaves = tel.reached_leaves(x, split_weight, **options).double().mean().item()
    expected_leaves = data["mean_reachable_leaves"].double().mean().item()
    assert mean_leaves == pytest.approx(expected_leaves, rel=0.01)


# Random shapes and options.


def random_tensors(rows, features, outputs, trees, depth):
    """A strategy for the results of `make`, with each size from 1 to the one given."""
    sizes = [st.integers(1, most) for most in (rows, features, outputs, trees, depth)]
    return st.builds(make, *sizes, bias=st.booleans(), seed=st.integers(0, 99))


RANDOM_OPTIONS = st.fixed_dictionaries(
    {
        "gamma": st.sampled_from([0.01, 0.3, 1, 3, 100]),
        # Smooth-step is listed twice, so that it is drawn more often.
        "routing": st.sampled_from(["smooth_step", *ROUTINGS]),
        "sum_trees": st.booleans(),
    }
)


# On a GPU, "auto" would compile kernels for each example.
@pytest.mark.parametrize("backend", [*CPU, "auto"] if DEVICE == "cpu" else CPU)
@settings(max_examples=100)
@given(tensors=random_tensors(300, 80, 40, 9, 8), options=RANDOM_OPTIONS)
def test_cpu_kernels_on_any_shape_and_options(backend, two_threads, tensors, options):
    assert_accurate(tensors, backend, **options)


@pytest.mark.kernels
@settings(max_examples=8)
@given(tensors=random_tensors(70, 80, 40, 5, 8), options=RANDOM_OPTIONS)
def test_dense_kernels_on_any_shape_and_options(tensors, options):
    assert_accurate(tensors, "triton_dense", **options)


@pytest.mark.kernels
@settings(max_examples=6)
@given(tensors=random_tensors(20, 40, 10, 3, 4), options=RANDOM_OPTIONS)
def test_sparse_kernels_on_any_shape_and_options(tensors, options):
    assert_accurate(tensors, "triton_sparse", **options)


# Shapes that take particular code.


@pytest.mark.parametrize("backend", KERNELS)
def test_a_deep_tree_with_several_fractional_nodes_far_apart_on_one_path(backend):
    assert_accurate(make(16, 3, 2, 1, 11), backend, gamma=0.3)


@pytest.mark.parametrize(("features", "outputs"), [(290, 2), (5, 140)], ids=["x", "y"])
@pytest.mark.parametrize("backend", KERNELS)
def test_a_row_that_is_too_wide_for_registers(backend, features, outputs):
    assert_accurate(make(3, features, outputs, 2, 2), backend, gamma=2)


@pytest.mark.parametrize("backend", KERNELS)
def test_trees_that_are_shared_among_programs_with_partial_sums(backend):
    if backend == "triton_sparse":
        # Fewer and deeper trees take the same code there, in fewer steps.
        assert_accurate(make(2, 2, 1, 9, 5), backend, gamma=0.1)
    else:
        assert_accurate(make(2, 2, 1, 300, 1), backend, gamma=2)


@pytest.mark.kernels
@pytest.mark.parametrize("algorithm", ["sparse", "dense"])
def test_each_triton_backend_runs_its_own_kernels(algorithm, launches):
    run(make(3, 2, 2, 1, 2), f"triton_{algorithm}")
    names = [name for name, _grid, _options in launches]
    main_kernels = [name for name in names if name.endswith(("forward_kernel", "backward_kernel"))]
    assert main_kernels == [f"{algorithm}_forward_kernel", f"{algorithm}_backward_kernel"]


@pytest.mark.kernels
@pytest.mark.parametrize(("bias", "sum_trees"), [(True, True), (False, False)])
@pytest.mark.parametrize(
    ("features", "outputs", "depth", "products"),
    # Up to 256 outputs, the backward kernel computes the leaves' values without a matmul.
    [(130, 7, 3, 3), (5, 70, 3, 2), (200, 70, 7, 4), (130, 130, 2, 5), (130, 260, 2, 6)],
)
def test_a_wide_x_or_y_takes_plain_matrix_products(
    features, outputs, depth, products, bias, sum_trees, launches
):
    tensors = make(21, features, outputs, 3, depth, bias=bias)
    assert_accurate(tensors, "triton_dense", sum_trees=sum_trees)
    names = [name for name, _grid, _options in launches]
    assert names.count("matmul_kernel") == products
