"""What every backend's backward must respect: frozen inputs, forward's gamma, and determinism."""

import pytest
import torch
from cases import (
    BACKENDS,
    INPUT_NAMES,
    KERNELS,
    assert_accurate,
    assert_close,
    device_of,
    exact,
    make,
    run,
)

import tel_triton as tel

# Triton's interpreter computes with NumPy, which warns about NaN in memory that is never used.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize("wanted", INPUT_NAMES)
@pytest.mark.parametrize("backend", KERNELS)
def test_any_one_gradient_alone(backend, wanted):
    needs_grad = [name == wanted for name in INPUT_NAMES]
    assert_accurate(make(5, 3, 2, 1, 3), backend, needs_grad=needs_grad)


@pytest.mark.parametrize("backend", BACKENDS)
def test_backward_uses_the_gamma_of_forward(backend):
    layer = tel.TreeEnsemble(3, 2, 2, 2, gamma=2.0, backend=backend, device=device_of(backend))
    x = make(5, 3, 2, 2, 2)[0]
    y = layer(x.to(device_of(backend)))
    layer.gamma = 0.01
    y.sum().backward()

    weights = [layer.split_weight, layer.leaf_weight, layer.split_bias]
    _y, _grad_x, *expected = exact([x, *weights], gamma=2.0, grad_y=torch.ones(5, 2))
    assert_close([weight.grad for weight in weights], expected)


@pytest.mark.parametrize("sum_trees", [True, False])
@pytest.mark.parametrize("backend", KERNELS)
def test_deterministic_mode_is_accurate(backend, sum_trees, deterministic):
    # The sparse algorithm is slow in Triton's interpreter.
    shape = (3, 70, 2, 2, 2) if backend == "triton_sparse" else (40, 70, 2, 2, 7)
    assert_accurate(make(*shape), backend, sum_trees=sum_trees, gamma=2)


@pytest.mark.parametrize("backend", KERNELS)
def test_many_rows_on_one_leaf_repeat_bit_for_bit(backend, two_threads, deterministic):
    is_interpreted = backend.startswith("triton") and device_of(backend) == "cpu"
    noise, *weights = make(8 if is_interpreted else 8192, 4, 2, 2, 2)
    nearly_equal_rows = noise[:1] + 1e-3 * noise
    tensors = [nearly_equal_rows, *weights]
    first = run(tensors, backend)
    second = run(tensors, backend)
    assert all(map(torch.equal, first, second))
