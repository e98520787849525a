"""The flags for the regions of the gradients that the tracks on a tape add to."""

import pytest
import torch
from cases import assert_close, exact, make, run, use_settings

pytest.importorskip("triton")

from tel_triton.kernels.sparse import launcher, plan

# NumPy warns of NaN in the interpreter.
pytestmark = [pytest.mark.kernels, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


@pytest.mark.emulated
@pytest.mark.parametrize(("features", "outputs"), [(3, 2), (70, 131)])
@pytest.mark.parametrize(
    ("gamma", "tape_bytes"), [(0.3, 2**20), (3, 1)], ids=["complete tracks", "filled tracks"]
)
def test_sums_are_zeroed_and_read_wherever_they_are_touched(
    features, outputs, gamma, tape_bytes, either_mode, nan_in_new_gradients, monkeypatch, launches
):
    use_settings(monkeypatch, walk_programs=0)
    monkeypatch.setattr(launcher, "FLAG_DEPTH", 5)
    monkeypatch.setattr(launcher, "TAPE_BYTES", tape_bytes)
    monkeypatch.setattr(plan.SparsePlan, "float64_trees", 2)
    tensors = make(9, features, outputs, 2, 5, dtype=torch.bfloat16)
    assert_close(run(tensors, "triton_sparse", gamma=gamma), exact(tensors, gamma=gamma), 2**-8)
    assert "flag_touched" in [name for name, _, _ in launches]


def test_untouched_sums_cost_nothing(traffic):
    def stores_per_weight(depth):
        tensors = make(2, 32, 32, 1, depth, dtype=torch.bfloat16, bias=False)
        _, split_weight, leaf_weight = tensors
        traffic["store"] = 0
        run(tensors, "triton_sparse", gamma=0.1)
        return traffic["store"] / (split_weight.nbytes + leaf_weight.nbytes)

    # Without flags, all the float32 sums are zeroed. With them, little but the result is stored.
    assert stores_per_weight(launcher.FLAG_DEPTH - 1) > 3
    assert 1 < stores_per_weight(launcher.FLAG_DEPTH) < 1.1
