"""The sparse algorithm's backward kernel."""

import pytest
import torch
from cases import make

import tel_triton as tel

# NumPy warns of NaN in the interpreter.
pytestmark = [pytest.mark.kernels, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

FLOAT32_BYTES = 4


@pytest.mark.parametrize("is_compiled", [False, True])
def test_it_visits_only_forks_and_reached_leaves(traffic, is_compiled):
    rows = 32
    features = 64
    outputs = 3
    x, split_weight, leaf_weight, split_bias = make(rows, features, outputs, 1, 8)
    reached = tel.reached_leaves(x, split_weight, split_bias, gamma=0.1, backend="reference")
    leaves = reached.sum().item()
    forks = leaves - rows
    assert forks > 0

    def forward(*tensors):
        return tel.tree_ensemble(*tensors, gamma=0.1, backend="triton_sparse")

    if is_compiled:
        forward = torch.compile(forward, backend="aot_eager", fullgraph=True)
    weights = [weight.requires_grad_() for weight in (split_weight, leaf_weight, split_bias)]
    y = forward(x, *weights)
    traffic["load"] = 0
    y.sum().backward()

    assert traffic["atomic"] == FLOAT32_BYTES * (forks * (features + 1) + leaves * outputs)
    # To walk again would load 8 splits for each row.
    assert traffic["load"] < FLOAT32_BYTES * features * (rows + 2 * forks)
