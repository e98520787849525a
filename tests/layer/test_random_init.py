"""The default initialisation."""

import pytest
import torch

import tel_triton as tel


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("depth", [10, 14])
def test_deep_trees_start_sparse_and_differ(depth, bias):
    layer = tel.TreeEnsemble(20, 1, depth=depth, gamma=0.1, bias=bias, sum_trees=False)
    x = torch.randn(100, 20)
    assert 16 < layer.sparsity_report(x).reached_leaves < 200

    outputs_by_tree = layer(x).squeeze(-1).T
    correlations_between_trees = outputs_by_tree.corrcoef().triu(1)
    assert correlations_between_trees.abs().max() < 0.9
