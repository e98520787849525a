"""The penalty on splits, and its proximal step."""

import torch

from tel_triton.interpret import shrink_splits, split_penalty


def test_the_penalty_spares_each_splits_largest_weight():
    weight = torch.tensor([[[0.25, -3.0, 2.0, -1.0]]], requires_grad=True)
    assert split_penalty(weight).item() == 3.25
    shrink_splits(weight, 0.5)
    assert weight.flatten().tolist() == [0, -3, 1.5, -0.5]
