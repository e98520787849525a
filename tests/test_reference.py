"""The reference's probabilities against numbers that were worked out on paper."""

import math

import pytest
import torch

import tel_triton as tel


def sigmoid(value):
    return 1 / (1 + math.exp(-value))


# Smooth-step at a logit of 0.25. At -0.25 it is 1 less this, and at 1 it is 1.
LEFT = 0.75**2 * (3 - 2 * 0.75)

# The leaves of one tree of depth 2, whose logits are 0.25 at the root, and 1 and -0.25 below it.
EXPECTED_LEAVES = {
    "smooth_step": [LEFT, 0, (1 - LEFT) ** 2, (1 - LEFT) * LEFT],
    "hard": [1, 0, 0, 0],
    "logistic": [
        sigmoid(1.5) * sigmoid(6),
        sigmoid(1.5) * sigmoid(-6),
        sigmoid(-1.5) * sigmoid(-1.5),
        sigmoid(-1.5) * sigmoid(1.5),
    ],
}


@pytest.mark.parametrize("routing", EXPECTED_LEAVES)
def test_the_leaves_of_a_small_tree(routing):
    x = torch.tensor([[0.25]])
    split_weight = torch.tensor([[[1.0], [4.0], [-1.0]]])
    expected = pytest.approx(EXPECTED_LEAVES[routing], abs=1e-6)

    # With one output for each leaf, the layer's output is the leaves' probabilities.
    leaf_weight = torch.eye(4)[None]
    y = tel.tree_ensemble(x, split_weight, leaf_weight, routing=routing, backend="reference")
    assert y.flatten().tolist() == expected
    assert tel.leaf_probabilities(x, split_weight, routing=routing).flatten().tolist() == expected


def test_a_small_probability_is_precise_on_either_side():
    margin = 2**-13
    x = torch.tensor([[margin - 0.5], [0.5 - margin]])
    smaller = tel.leaf_probabilities(x, torch.ones(1, 1, 1))[:, 0].diagonal()
    expected = margin**2 * (3 - 2 * margin)
    assert smaller.tolist() == pytest.approx([expected, expected], rel=1e-6, abs=0)
