"""The sparse algorithm at the limits of its tape, its lists and its scratch."""

import pytest
import torch
from cases import assert_accurate, assert_close, exact, make

import tel_triton as tel
from tel_triton.cpu import backend, tape


def test_backward_walks_again_when_the_tape_is_too_small(kernel_log, monkeypatch):
    monkeypatch.setattr(backend, "WORKSPACE_BYTES", 200_000)
    assert_accurate(make(300, 8, 2, 5, 8), "cpu", gamma=3)
    assert kernel_log.names == ["walk", "walk"]


@pytest.mark.parametrize("gamma", [4, 1000])
def test_a_row_with_too_many_paths_for_one_list_is_walked_in_subtrees(gamma):
    tensors = make(3, 2, 2, 2, 15)
    x, split_weight, _, split_bias = tensors
    reached = tel.reached_leaves(x, split_weight, split_bias, gamma=gamma, backend="cpu")
    assert reached.max() > tape.MAX_PATHS
    assert_accurate(tensors, "cpu", gamma=gamma)


def test_sums_over_a_quarter_of_a_million_leaves():
    x, split_weight, leaf_weight, split_bias = make(2, 2, 1, 1, 18)
    # With these, x's gradient is a small difference of large sums.
    nearly_equal_leaves = 0.7 + 0.01 * leaf_weight
    assert_accurate([x, split_weight, nearly_equal_leaves, split_bias], "cpu", gamma=1e4)


def test_a_single_row_that_is_wider_than_the_scratch():
    assert_accurate(make(1, 300, 200, 2, 2), "cpu", gamma=5)


def test_rows_past_32_bit_offsets():
    features = 4096
    last_rows, *weights = make(4, features, 2, 1, 1)
    # This is 8.6 GB of pages that read as zeros, and are never stored.
    x = torch.empty(2**31 // features + 16, features)
    x[-4:] = last_rows

    y = tel.tree_ensemble(x, *weights, backend="cpu")
    expected_y = exact([last_rows, *weights])[0]
    assert_close([y[-4:]], [expected_y])
