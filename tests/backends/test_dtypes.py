"""Every backend's precision in each dtype, and under autocast."""

import pytest
import torch
from cases import (
    BACKENDS,
    CPU,
    KERNELS,
    as_inputs,
    assert_accurate,
    assert_close,
    device_of,
    exact,
    make,
    run,
)

import tel_triton as tel


@pytest.mark.parametrize(
    "backend", [*CPU, "auto", pytest.param("triton_sparse", marks=pytest.mark.kernels)]
)
def test_float64(backend):
    tensors = make(5, 9, 3, 2, 3, dtype=torch.float64)
    assert_close(run(tensors, backend, gamma=0.7), exact(tensors, gamma=0.7), 1e-12)


@pytest.mark.parametrize("backend", KERNELS)
def test_float32_is_not_tf32(backend):
    """TF32 would be wrong by 3e-4 / gamma here."""
    is_slow = backend == "triton_sparse" and not torch.cuda.is_available()
    x, split_weight, leaf_weight, _ = make(4 if is_slow else 32, 1024, 2, 1, 7)
    # Put the first row inside the band at the root, so that there is a gradient to get wrong.
    split_bias = torch.zeros(1, 127)
    split_bias[0, 0] = 0.002 - x[0] @ split_weight[0, 0]
    assert_accurate([x, split_weight, leaf_weight, split_bias], backend, gamma=0.01)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 2e-3), (torch.bfloat16, 6e-3)])
@pytest.mark.parametrize("backend", BACKENDS)
def test_half_precision_is_only_rounded_at_the_end(backend, dtype, tolerance):
    tensors = make(9, 40, 3, 2, 3, dtype=dtype)
    results = run(tensors, backend, gamma=0.5)
    assert {result.dtype for result in results} == {dtype}
    assert_close(results, exact(tensors, gamma=0.5), tolerance)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("backend", BACKENDS)
def test_autocast(backend, dtype):
    x, *weights = make(9, 40, 3, 2, 2)
    inputs = as_inputs([x.to(dtype), *weights], backend)
    with torch.autocast(device_of(backend), dtype):
        y = tel.tree_ensemble(*inputs, gamma=0.5, backend=backend)
    grad_x, *weight_gradients = torch.autograd.grad(y.sum(), inputs)
    assert y.dtype == grad_x.dtype == dtype
    assert [gradient.dtype for gradient in weight_gradients] == [torch.float32] * 3

    expected = exact(inputs, gamma=0.5, grad_y=torch.ones(9, 3))
    assert_close([y, grad_x], expected[:2], 6e-3)
    # The weights' gradients are as accurate as without autocast.
    assert_close(weight_gradients, expected[2:])


@pytest.mark.parametrize(
    ("dtype", "autocast"),
    [(torch.bfloat16, False), (torch.float64, True)],
    ids=["bfloat16", "float64 under autocast"],
)
def test_results_keep_the_dtype_of_x(dtype, autocast):
    x, split_weight, leaf_weight = make(5, 3, 2, 2, 2, bias=False, dtype=dtype)
    with torch.autocast("cpu", enabled=autocast):
        assert tel.leaf_probabilities(x, split_weight).dtype == dtype
        assert tel.decision_path(x, split_weight).probability.dtype == dtype
        assert tel.tree_ensemble(x, split_weight, leaf_weight).dtype == dtype
