"""Fixtures for the tests that depend on PyTorch's version. CI also runs these on the oldest one."""

import pytest
import torch
from torch.testing._internal.distributed.fake_pg import FakeStore

from tel_triton import reference


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def no_reference(monkeypatch):
    """Fail the test if it falls back on the reference, which visits every node."""
    monkeypatch.setattr(reference, "tree_ensemble", lambda *_: pytest.fail("took the reference"))


@pytest.fixture
def one_rank():
    """A process group of one, which communicates with nothing."""
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()
