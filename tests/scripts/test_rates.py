"""kernels/rates.py."""

import pytest
import torch
from cases import DEVICE


@pytest.mark.kernels
def test_every_kernel_runs_and_passes_its_check(launches, instant_timer):
    # The script needs Triton as soon as it is imported.
    import rates

    for rate in rates.measure_rates(torch.device(DEVICE)):
        assert rate.value > 0
    assert {name for name, _, _ in launches} == {"read_tiles", "add_to_tiles", "store_one"}
