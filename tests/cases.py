"""Random problems, and the comparison of a backend with the float64 reference."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tel_triton as tel
from tel_triton.dispatch import HAS_TRITON

ROOT = Path(__file__).parents[1]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROUTINGS = ["smooth_step", "logistic", "hard"]
CURVES = {
    "quintic": lambda u: u * u * u * (10 - u * (15 - 6 * u)),
    "entmax": lambda u: (
        (u - 0.5 + (0.5 - (u - 0.5) ** 2) ** 0.5) ** 2
    ),  # entmax-1.5 over two classes
}
needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
TRITON = [
    pytest.param(name, marks=pytest.mark.kernels) for name in ("triton_sparse", "triton_dense")
]
CPU = ["cpu", "cpu_dense"]
WIDE = [
    pytest.param("cpu_dense", marks=pytest.mark.wide("cpu"), id="cpu_wide"),
    pytest.param(
        "triton_dense", marks=[pytest.mark.wide("kernels"), pytest.mark.kernels], id="triton_wide"
    ),
]
KERNELS = [*CPU, *TRITON, *WIDE]
BACKENDS = [*KERNELS, "reference"]


def make(rows, features, outputs, trees, depth, *, bias=True, dtype=torch.float32, seed=0):
    """x, split_weight, leaf_weight and split_bias, with logits of about unit variance."""
    generator = torch.Generator().manual_seed(seed)
    splits = 2**depth - 1
    shapes = (
        (rows, features),
        (trees, splits, features),
        (trees, splits + 1, outputs),
        (trees, splits),
    )
    scales = 1, features**-0.5, 1, 0.3
    tensors = [
        (torch.randn(shape, generator=generator) * scale).to(dtype)
        for shape, scale in zip(shapes, scales, strict=True)
    ]
    return tensors if bias else tensors[:3]


def device_of(backend):
    return "cpu" if backend in (*CPU, "reference") else DEVICE


def run(tensors, backend, *, needs_grad=None, grad_y=None, **options):
    """The output and then the wanted gradients, on the CPU."""
    needs_grad = needs_grad or [True] * len(tensors)
    inputs = [
        tensor.detach().to(device_of(backend)).requires_grad_(want)
        for tensor, want in zip(tensors, needs_grad, strict=True)
    ]
    y = tel.tree_ensemble(*inputs, backend=backend, **options)
    if grad_y is None:  # bfloat16 holds these, so every dtype gets the same ones
        grad_y = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    gradients = torch.autograd.grad(
        y, [tensor for tensor in inputs if tensor.requires_grad], grad_y.to(y)
    )
    return [tensor.detach().cpu() for tensor in (y, *gradients)]


def exact(tensors, **options):
    return run([tensor.double() for tensor in tensors], "reference", **options)


def error(got, expected):
    assert got.shape == expected.shape
    difference = (got.detach().cpu().double() - expected.detach().cpu().double()).norm()
    return 0.0 if difference == 0 else (difference / expected.detach().cpu().double().norm()).item()


def assert_close(got, expected, tolerance=1e-4):
    errors = [error(*pair) for pair in zip(got, expected, strict=True)]
    assert all(each <= tolerance for each in errors), errors


def assert_accurate(tensors, backend, **options):
    """The promise: 1e-4, or four times the float32 reference's own error where that is larger."""
    results = (
        run(tensors, backend, **options),
        run(tensors, "reference", **options),
        exact(tensors, **options),
    )
    for got, single, double in zip(*results, strict=True):
        assert got.dtype == torch.float32
        assert error(got, double) <= max(1e-4, 4 * error(single, double))


def use_settings(monkeypatch, **changes):
    """Change the GPU kernels' tuned settings."""
    from tel_triton.kernels.runtime import job

    monkeypatch.setattr(job, "settings_for", lambda _: job.Settings(**changes))


def python(*arguments, **options):
    """Run a fresh interpreter in the repository, and return its output."""
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=900,
        **options,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
