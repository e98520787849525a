"""What the tests of the benchmarking code share."""

import pytest
import torch
from cases import DEVICE, make

from tel_triton.bench.methods import Case


@pytest.fixture
def make_case():
    """A function that makes a case on the test device, by default a small one."""

    def make_case(rows=8, features=3, outputs=2, trees=3, depth=4, dtype=torch.float32, gamma=1.0):
        tensors = make(rows, features, outputs, trees, depth, dtype=dtype)
        return Case([tensor.to(DEVICE) for tensor in tensors], gamma)

    return make_case
