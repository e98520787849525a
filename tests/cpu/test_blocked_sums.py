"""Blocked summation of the sparse algorithm's gradients over many rows."""

import pytest
import torch
from cases import assert_accurate, assert_close, make, run

import tel_triton as tel
from tel_triton.cpu import backend, blocked_sums
from tel_triton.problem import WORKSPACE_BYTES


def test_many_equal_rows_in_a_tree_too_large_to_copy():
    """Equal addends are the worst case, because they round the same way each time."""
    options = {"gamma": 0.2, "routing": "smooth_step"}
    x, split_weight, leaf_weight, split_bias = make(3, 2, 1, 1, 22)
    weights = [split_weight, leaf_weight, split_bias]
    assert sum(weight.nbytes for weight in weights) > WORKSPACE_BYTES // 4

    # Only a row that meets a fractional node gives the splits a gradient.
    reached = tel.reached_leaves(x, split_weight, split_bias, **options)[:, 0]
    row = x[reached > 1][:1]

    def weight_gradients(copies):
        tensors = [row.expand(copies, 2), *weights]
        _, _, *gradients = run(tensors, "cpu", grad_y=torch.full((copies, 1), 0.1), **options)
        return gradients

    copies = 2**17
    of_one_row = weight_gradients(1)
    assert all(gradient.any() for gradient in of_one_row)
    expected = [copies * gradient for gradient in of_one_row]
    assert_close(weight_gradients(copies), expected, 5e-5)


def test_many_equal_rows_in_a_tree_with_more_nodes_than_slots(monkeypatch):
    monkeypatch.setattr(blocked_sums, "MAX_SLOTS", 8)
    rows = 2**17
    x, split_weight, leaf_weight, split_bias = (
        torch.zeros_like(each) for each in make(rows, 2, 1, 1, 5)
    )
    # Every row goes left at each split, to the first leaf.
    tensors = [x, split_weight, leaf_weight, split_bias + 1]
    _, _, _, grad_leaf_weight, _ = run(tensors, "cpu", gamma=1, grad_y=torch.full((rows, 1), 0.1))
    assert grad_leaf_weight[0, 0, 0].item() == pytest.approx(0.1 * rows, rel=5e-5)


@pytest.mark.parametrize("slots", [1, 8, blocked_sums.MAX_SLOTS])
@pytest.mark.parametrize("has_tape", [True, False])
def test_every_sum_that_is_set_aside_is_added_back(has_tape, slots, kernel_log, monkeypatch):
    monkeypatch.setattr(blocked_sums, "MAX_SLOTS", slots)
    if not has_tape:
        monkeypatch.setattr(backend, "WORKSPACE_BYTES", 2_000_000)
    rows = 5 * blocked_sums.CHUNK_ROWS + 7
    assert_accurate(make(rows, 3, 5, 3, 5), "cpu", gamma=2, sum_trees=has_tape)
    assert kernel_log.names[-1] == ("replay" if has_tape else "walk")
    assert kernel_log.parts[-1] == 2
