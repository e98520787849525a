"""Fixtures for the tests of the Triton kernels."""

from typing import Any, NamedTuple

import pytest
import torch

from tel_triton import dispatch
from tel_triton.problem import Shape


@pytest.fixture(params=["any order", "deterministic"])
def either_mode(request):
    """Run the test with PyTorch's deterministic mode off, and again with it on."""
    if request.param == "deterministic":
        request.getfixturevalue("deterministic")


@pytest.fixture(params=["sum", "sum in order", "per tree in order"])
def sum_trees(request):
    """The option `sum_trees`. Two of the three cases also turn on deterministic mode."""
    if request.param.endswith("in order"):
        request.getfixturevalue("deterministic")
    return request.param.startswith("sum")


@pytest.fixture
def nan_in_new_gradients(monkeypatch):
    """Fill new gradients and their sums with NaN, to show up any part that is never written."""

    def full_of_nan(like, **options):
        return torch.full_like(like, torch.nan, **options)

    monkeypatch.setattr(torch, "empty_like", full_of_nan)


class DryLaunch(NamedTuple):
    """A launch that did not run. Each tensor argument is replaced by its dtype and alignment."""

    kernel: Any
    grid: tuple
    arguments: dict

    @property
    def name(self):
        return self.kernel.fn.__name__


def without_tensors(value):
    if isinstance(value, tuple):
        return tuple(without_tensors(item) for item in value)
    if torch.is_tensor(value):
        return value.dtype, value.data_ptr() % 16
    return value


@pytest.fixture
def dry_launches(monkeypatch):
    """A `DryLaunch` for each launch in the test. Nothing compiles or runs. The GPU is an H100."""
    seen = []

    def record(kernel, grid):
        def launch(*positional, **named):
            arguments = dict(zip(kernel.arg_names, positional, strict=False)) | named
            described = {name: without_tensors(value) for name, value in arguments.items()}
            seen.append(DryLaunch(kernel, grid, described))

        return launch

    monkeypatch.setattr("triton.runtime.jit.KernelInterface.__getitem__", record)
    # With no driver, plans are made for the stand-in GPU, and no compiler is asked.
    for module in ("runtime.device", "runtime.compiler", "guard"):
        monkeypatch.setattr(f"tel_triton.kernels.{module}.launch_context", lambda: None)
    return seen


@pytest.fixture
def dry_step(dry_launches):
    """A function that runs forward and backward on meta tensors, and returns y and the gradients.

    It takes (rows, features, outputs, trees, depth), and any changes to the `Problem` by name.
    """
    from tel_triton.bench import offline

    def step(shape, backend="triton", dtype=torch.float32, **changes):
        problem = offline.meta_problem(Shape(*shape), dtype)._replace(**changes)
        y, saved = dispatch.forward(problem, backend, keep=True)
        problem = problem._replace(gamma=saved[0])
        return y, dispatch.backward(problem, backend, saved, y, [True] * 4)

    return step
