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
    TRITON,
    assert_accurate,
    assert_close,
    device_of,
    exact,
    make,
    run,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import tel_triton as tel

VECTORS = sorted((Path(__file__).parents[1] / "vectors").glob("d*.npz"))


@pytest.mark.parametrize("path", VECTORS, ids=lambda path: path.stem)
@pytest.mark.parametrize("backend", BACKENDS)
def test_matches_the_authors(backend, path, monkeypatch, request):
    data = {name: torch.tensor(value) for name, value in np.load(path).items()}
    if backend.startswith("triton") and DEVICE == "cpu":  # the interpreter is slow
        if request.node.get_closest_marker("wide") and data["leaf_weight"].shape[:2].numel() > 128:
            pytest.skip("too slow without a GPU")
        from tel_triton.kernels.runtime import job

        monkeypatch.setattr(job, "settings_for", lambda _: job.Settings(walk_rows=4))
        data = cheapest_rows(data, 4 if backend == "triton_sparse" else 64)
    tensors, gamma = [data["x"], data["split_weight"], data["leaf_weight"]], data["gamma"].item()
    names = "output", "grad_x", "grad_split_weight", "grad_leaf_weight"
    assert_close(
        run(tensors, backend, gamma=gamma, grad_y=data["grad_output"]),
        [data[name] for name in names],
    )
    x, split_weight, leaf_weight = (tensor.to(device_of(backend)) for tensor in tensors)
    per_tree = tel.tree_ensemble(
        x, split_weight, leaf_weight, gamma=gamma, sum_trees=False, backend=backend
    )
    leaves = tel.reached_leaves(x, split_weight, gamma=gamma, backend=backend)
    assert_close([per_tree], [data["tree_output"]])
    assert leaves.double().mean().item() == pytest.approx(
        data["mean_reachable_leaves"].double().mean().item(), rel=0.01
    )


def cheapest_rows(data, count):
    """Those that reach the fewest leaves. What is summed over rows then has to come from float64."""
    gamma, weights = data["gamma"].item(), [data["split_weight"], data["leaf_weight"]]
    leaves = tel.reached_leaves(data["x"], weights[0], gamma=gamma, backend="reference").double()
    keep = leaves.sum(1).argsort()[:count]
    data = data | {
        name: data[name][keep] for name in ("x", "grad_output", "output", "tree_output", "grad_x")
    }
    summed = exact([data["x"], *weights], gamma=gamma, grad_y=data["grad_output"])[2:]
    return data | {
        "grad_split_weight": summed[0],
        "grad_leaf_weight": summed[1],
        "mean_reachable_leaves": leaves[keep],
    }


def problems(rows, features, outputs, trees, depth):
    sizes = st.tuples(*(st.integers(1, most) for most in (rows, features, outputs, trees, depth)))
    tensors = st.builds(
        lambda shape, bias, seed: make(*shape, bias=bias, seed=seed),
        sizes,
        st.booleans(),
        st.integers(0, 99),
    )
    options = {
        "gamma": st.sampled_from([0.01, 0.3, 1, 3, 100]),
        "routing": st.sampled_from(["smooth_step", *ROUTINGS]),
        "sum_trees": st.booleans(),
    }
    return st.tuples(tensors, st.fixed_dictionaries(options))


@pytest.mark.parametrize(
    "backend", [*CPU, "auto"] if DEVICE == "cpu" else CPU
)  # a GPU compiles for each example
@settings(max_examples=100)
@given(problems(300, 80, 40, 9, 8))
def test_any_shape_and_regime(backend, two_threads, problem):
    assert_accurate(problem[0], backend, **problem[1])


@pytest.mark.kernels
@settings(max_examples=8)
@given(problems(70, 80, 40, 5, 8))
def test_dense_kernels_on_any_shape_and_regime(problem):
    assert_accurate(problem[0], "triton_dense", **problem[1])


@pytest.mark.kernels
@settings(max_examples=6)
@given(problems(20, 40, 10, 3, 4))
def test_sparse_kernels_on_any_shape_and_regime(problem):
    assert_accurate(problem[0], "triton_sparse", **problem[1])


@pytest.mark.parametrize(
    ("shape", "gamma"),
    [
        ((16, 3, 2, 1, 11), 0.3),  # several forks on the stack at once, far apart
        ((3, 290, 2, 2, 2), 2),  # x is wider than the registers
        ((3, 5, 140, 2, 2), 2),  # and so is y
        ((2, 2, 1, 300, 1), 2),  # trees shared among programs, with partial sums
    ],
)
@pytest.mark.parametrize("backend", KERNELS)
def test_corners(backend, shape, gamma):
    if backend == "triton_sparse" and shape[3] == 300:
        shape = (2, 2, 1, 9, 5)  # the same for deeper trees, in fewer turns
        gamma = 0.1
    assert_accurate(make(*shape), backend, gamma=gamma)


@pytest.mark.parametrize("backend", TRITON)
def test_each_name_runs_its_own_kernels(backend, launches):
    run(make(3, 2, 2, 1, 2), backend)
    kind = "sparse" if backend == "triton_sparse" else "dense"
    assert [name for name, *_ in launches if name.endswith("ward_kernel")] == [
        f"{kind}_forward_kernel",
        f"{kind}_backward_kernel",
    ]


@pytest.mark.kernels
@pytest.mark.parametrize("sum_trees", [True, False])
@pytest.mark.parametrize(
    ("features", "outputs", "depth", "products"),
    [(130, 7, 3, 3), (5, 70, 3, 3), (200, 70, 7, 4), (130, 130, 2, 6)],
)
def test_a_wide_side_takes_plain_products(features, outputs, depth, products, sum_trees, launches):
    assert_accurate(
        make(21, features, outputs, 3, depth, bias=sum_trees), "triton_dense", sum_trees=sum_trees
    )
    assert [name for name, *_ in launches].count("product") == products


@pytest.mark.parametrize(
    "backend", [*CPU, "auto", pytest.param("triton_sparse", marks=pytest.mark.kernels)]
)
def test_float64(backend):
    tensors = make(5, 9, 3, 2, 3, dtype=torch.float64)
    assert_close(run(tensors, backend, gamma=0.7), exact(tensors, gamma=0.7), 1e-12)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 2e-3), (torch.bfloat16, 6e-3)])
@pytest.mark.parametrize("backend", BACKENDS)
def test_half_precision_is_only_rounded_at_the_end(backend, dtype, tolerance):
    tensors = make(9, 40, 3, 2, 3, dtype=dtype)
    results = run(tensors, backend, gamma=0.5)
    assert {result.dtype for result in results} == {dtype}
    assert_close(results, exact(tensors, gamma=0.5), tolerance)


def test_reference_follows_the_formulas():
    """One tree of depth 2 on one feature, worked out on paper."""
    x, split_weight = torch.tensor([[0.25]]), torch.tensor([[[1.0], [4.0], [-1.0]]])
    left = 0.75**2 * (3 - 2 * 0.75)
    expected = {
        "smooth_step": [left, 0, (1 - left) ** 2, (1 - left) * left],
        "hard": [1, 0, 0, 0],
        "logistic": [
            a * b
            for a, b in zip(sigmoid(1.5, 1.5, -1.5, -1.5), sigmoid(6, -6, -1.5, 1.5), strict=True)
        ],
    }
    for routing, probabilities in expected.items():
        assert tel.leaf_probabilities(
            x, split_weight, routing=routing
        ).flatten().tolist() == pytest.approx(probabilities, abs=1e-6)


def sigmoid(*values):
    return [1 / (1 + np.exp(-value)) for value in values]
