"""What most tests share: random problems, and the comparison of a backend with the reference.

A typical test is `assert_close(run(tensors, backend), exact(tensors))`, with `tensors` from `make`.
"""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tel_triton as tel
from tel_triton.dispatch import HAS_TRITON

ROOT = Path(__file__).parents[1]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")

# The tensors that `make` returns, by their names in `tel.tree_ensemble`.
INPUT_NAMES = ["x", "split_weight", "leaf_weight", "split_bias"]

ROUTINGS = ["smooth_step", "logistic", "hard"]
CURVES = {
    "quintic": lambda u: u * u * u * (10 - u * (15 - 6 * u)),
    # Entmax-1.5 over two classes.
    "entmax": lambda u: (u - 0.5 + (0.5 - (u - 0.5) ** 2) ** 0.5) ** 2,
}

# Lists of backends, for `parametrize`.
CPU = ["cpu", "cpu_dense"]
TRITON = [
    pytest.param("triton_sparse", marks=pytest.mark.kernels),
    pytest.param("triton_dense", marks=pytest.mark.kernels),
]
# The dense algorithms again, made to take the plain matrix products that wide rows take.
WIDE = [
    pytest.param("cpu_dense", marks=pytest.mark.wide("cpu"), id="cpu_wide"),
    pytest.param(
        "triton_dense", marks=[pytest.mark.wide("kernels"), pytest.mark.kernels], id="triton_wide"
    ),
]
KERNELS = [*CPU, *TRITON, *WIDE]
BACKENDS = [*KERNELS, "reference"]


# Making problems.


def make(rows, features, outputs, trees, depth, *, bias=True, dtype=torch.float32, seed=0):
    """Random CPU tensors, whose logits have about unit variance.

    Returns:
        The list [x, split_weight, leaf_weight, split_bias], or its first three without `bias`.
    """
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape, scale=1):
        return (torch.randn(shape, generator=generator) * scale).to(dtype)

    splits = 2**depth - 1
    tensors = [
        normal(rows, features),
        normal(trees, splits, features, scale=features**-0.5),
        normal(trees, splits + 1, outputs),
    ]
    if bias:
        tensors.append(normal(trees, splits, scale=0.3))
    return tensors


def device_of(backend):
    """The device on which this backend is tested."""
    return "cpu" if backend in (*CPU, "reference") else DEVICE


def as_inputs(tensors, backend):
    """The tensors on the backend's device, as leaves that require gradients."""
    return [tensor.detach().to(device_of(backend)).requires_grad_() for tensor in tensors]


def small_layer(backend="auto", **options):
    """A layer of 3 features and 2 outputs on the backend's device, with leaves of unit variance."""
    layer = tel.TreeEnsemble(3, 2, 2, 2, backend=backend, device=device_of(backend), **options)
    torch.nn.init.normal_(layer.leaf_weight)
    return layer


# Running them.


def run(tensors, backend, *, needs_grad=None, grad_y=None, **options):
    """Run `tel.tree_ensemble` forward and backward, on the backend's device.

    Args:
        tensors: As `make` returns them.
        backend: The backend's name.
        needs_grad: For each tensor, whether its gradient is wanted. By default all are.
        grad_y: The output's gradient. By default it is random, and the same in every call.
        **options: Passed to `tel.tree_ensemble`.

    Returns:
        A list of the output and then the wanted gradients, on the CPU.
    """
    needs_grad = needs_grad or [True] * len(tensors)
    inputs = [
        tensor.detach().to(device_of(backend)).requires_grad_(is_wanted)
        for tensor, is_wanted in zip(tensors, needs_grad, strict=True)
    ]
    y = tel.tree_ensemble(*inputs, backend=backend, **options)
    if grad_y is None:
        # Rounding to bfloat16 gives every dtype the same numbers.
        grad_y = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    wanted = [tensor for tensor in inputs if tensor.requires_grad]
    gradients = torch.autograd.grad(y, wanted, grad_y.to(y))
    return [tensor.detach().cpu() for tensor in (y, *gradients)]


def exact(tensors, **options):
    """The results of `run` by the reference, in float64."""
    return run([tensor.double() for tensor in tensors], "reference", **options)


def with_gradients(model, layer, x):
    """`model(x)`, and then a loss's gradients for x and for the parameters of `layer`."""
    y = model(x.requires_grad_())
    gradients = torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])
    return [y, *gradients]


# Comparing results.


def error(got, expected):
    """The relative error ‖got - expected‖ / ‖expected‖, which is 0 if both are zero."""
    assert got.shape == expected.shape
    got = got.detach().cpu().double()
    expected = expected.detach().cpu().double()
    difference = (got - expected).norm()
    if difference == 0:
        return 0.0
    return (difference / expected.norm()).item()


def assert_close(got, expected, tolerance=1e-4):
    """Assert that two sequences of tensors agree, pair by pair, within a relative error."""
    errors = [error(*pair) for pair in zip(got, expected, strict=True)]
    assert all(each <= tolerance for each in errors), errors


def assert_accurate(tensors, backend, **options):
    """Assert the accuracy that the docs promise in float32.

    That is an error of 1e-4, or four times the float32 reference's own error where that is larger.
    """
    results = run(tensors, backend, **options)
    in_float32 = run(tensors, "reference", **options)
    in_float64 = exact(tensors, **options)
    for got, single, double in zip(results, in_float32, in_float64, strict=True):
        assert got.dtype == torch.float32
        assert error(got, double) <= max(1e-4, 4 * error(single, double))


# The environment.


def use_settings(monkeypatch, **changes):
    """Give the GPU kernels their default settings with these changes, in place of tuned ones."""
    from tel_triton.kernels.runtime import job

    monkeypatch.setattr(job, "settings_for", lambda _: job.Settings(**changes))


def python(*arguments, **options):
    """Run a fresh interpreter in the repository, assert that it succeeds, and return its output."""
    process = subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=900,
        **options,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout
