"""Fixtures for the tests of the layer."""

import pytest
import torch


@pytest.fixture
def fresh_compiler():
    """Forget what earlier tests compiled, which would count towards the limit on recompiling."""
    torch.compiler.reset()
