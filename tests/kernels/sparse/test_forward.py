"""The sparse algorithm's forward kernel."""

import pytest
import torch
from cases import assert_close, exact, make, run

import tel_triton as tel

# NumPy warns of NaN in the interpreter.
pytestmark = [pytest.mark.kernels, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


@pytest.mark.emulated
def test_eight_outputs_of_each_tree_in_half_precision():
    """Triton 3.6 compiles just this case only if the kernel's tiles have the right rank."""
    tensors = make(9, 16, 8, 3, 4, dtype=torch.bfloat16)
    found = run(tensors, "triton_sparse", sum_trees=False)
    assert_close(found, exact(tensors, sum_trees=False), 2**-8)


def test_loads_grow_with_the_depth_and_not_with_the_number_of_nodes(traffic):
    def bytes_loaded(depth):
        traffic["load"] = 0
        tel.tree_ensemble(*make(16, 8, 2, 1, depth), backend="triton_sparse", gamma=1e-9)
        return traffic["load"]

    assert 0 < bytes_loaded(depth=14) <= 2.1 * bytes_loaded(depth=7)
