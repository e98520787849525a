"""Fixtures that show which CPU kernels run, and on how many threads."""

import pytest

from tel_triton.cpu import threads


class KernelLog:
    """The name, and the number of parts, of each kernel that `threads.run` has been given."""

    def __init__(self):
        self.names = []
        self.parts = []


@pytest.fixture
def kernel_log(monkeypatch, two_threads):
    """A `KernelLog` of the test's launches. PyTorch has two threads meanwhile."""
    log = KernelLog()
    run = threads.run

    def logged_run(kernel, parts, *arguments):
        log.names.append(kernel.__name__)
        log.parts.append(parts)
        run(kernel, parts, *arguments)

    monkeypatch.setattr(threads, "run", logged_run)
    return log


@pytest.fixture(autouse=True)
def _never_rest_the_team(monkeypatch):
    """Or else a busy machine would run these tests on one thread."""
    monkeypatch.setattr(threads, "_alone_until", 0.0)
    monkeypatch.setattr(threads, "_net_loss", 0.0)
    monkeypatch.setattr(threads, "MAX_REST_SECONDS", 0)


@pytest.fixture(autouse=True)
def _auto_runs_on_the_cpu(monkeypatch):
    """Where there is a GPU, `cases.run` would move the tensors there for the backend "auto"."""
    monkeypatch.setattr("cases.DEVICE", "cpu")
