"""Compact lists: the results with them, and what happens when they overflow."""

import pytest
import torch
from cases import DEVICE, assert_accurate, assert_close, exact, make, use_settings

import tel_triton as tel
from tel_triton import dispatch
from tel_triton.problem import Problem
from tel_triton.routing import SMOOTH_STEP

pytest.importorskip("triton")

from tel_triton.kernels import choice
from tel_triton.kernels.dense import plan
from tel_triton.kernels.dense.tiers import row_lists
from tel_triton.kernels.runtime import device
from tel_triton.kernels.sparse.launcher import SparseLauncher

pytestmark = [
    pytest.mark.kernels,
    pytest.mark.emulated,
    # In the interpreter, NumPy warns of NaN.
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]

HARD = 0.05


def forked_at_the_root():
    """A tree of depth 7 and 9 rows, which each visit both blocks of the last tier."""
    tensors = make(9, 5, 2, 1, 7)
    _, split_weight, _, split_bias = tensors
    split_weight[0, 0] *= HARD / 100
    split_bias[0, 0] = 0
    return tensors


@pytest.fixture(autouse=True)
def _compact(monkeypatch, arguments_of):
    """Give small, shallow trees compact lists, and make the probe choose them."""
    monkeypatch.setattr(choice, "TWO_TIER_DEPTH", 6)
    monkeypatch.setattr(choice, "MAX_TREE_BYTES", 0)
    monkeypatch.setattr(plan, "MIN_VISITS", 1)
    use_settings(monkeypatch, dense_share=0)
    yield
    assert arguments_of("list_visits")


@pytest.fixture
def without_the_sparse_algorithm(monkeypatch):
    """Only the dense algorithm can then have given a right result."""
    monkeypatch.setattr(SparseLauncher, "forward", lambda *_: None)
    monkeypatch.setattr(SparseLauncher, "backward", lambda *_: None)


def test_three_tiers_with_an_output_for_each_tree(without_the_sparse_algorithm):
    # The interpreter takes seconds to pack each of these trees.
    trees = 1 if device.INTERPRETED else 3
    rows = 2 if device.INTERPRETED else 150
    assert_accurate(make(rows, 5, 2, trees, 13), "triton", gamma=0.6, sum_trees=False)


def test_lists_of_several_segments(without_the_sparse_algorithm, monkeypatch):
    # The interpreter is too slow for whole segments, and has no binary that holds their size.
    if device.INTERPRETED:
        monkeypatch.setattr(row_lists.SEGMENT_TILES, "value", 2)
        monkeypatch.setattr("tel_triton.kernels.dense.options.MAX_PROGRAM_TILES", 2)
    rows = row_lists.SEGMENT_TILES.value * 64 + 70
    assert_accurate(make(rows, 5, 2, 1, 7), "triton", gamma=0.5)


def test_wide_rows_and_outputs(without_the_sparse_algorithm, monkeypatch):
    use_settings(monkeypatch, dense_share=0, stream_depth=7)
    assert_accurate(make(5, 131, 70, 1, 7), "triton")


def test_lists_that_are_just_full_do_not_give_way(without_the_sparse_algorithm, monkeypatch):
    monkeypatch.setattr(plan.Plan, "max_visits", 18)
    assert_accurate(forked_at_the_root(), "triton", gamma=HARD)


def test_one_visit_too_many_gives_way_to_the_sparse_algorithm(monkeypatch):
    monkeypatch.setattr(plan.Plan, "max_visits", 17)
    # With an output for each tree, the sparse algorithm adds to y, which must still be zero.
    assert_accurate(forked_at_the_root(), "triton", gamma=HARD, sum_trees=False)


def test_a_backward_with_no_tape_gives_way_too(monkeypatch):
    monkeypatch.setattr(plan.Plan, "max_visits", 17)
    tensors = forked_at_the_root()
    inputs = [tensor.to(DEVICE) for tensor in tensors]
    gamma = torch.tensor(HARD, device=DEVICE)
    problem = Problem(*inputs, gamma, SMOOTH_STEP, True, torch.float32)
    grad_y = torch.randn(9, 2)

    gradients = dispatch.backward(problem, "triton", (), grad_y.to(DEVICE), [True] * 4)

    assert_close(gradients, exact(tensors, gamma=HARD, grad_y=grad_y)[1:])


def test_a_replay_counts_its_own_visits(monkeypatch):
    monkeypatch.setattr(plan.Plan, "max_visits", 17)
    fitting = make(9, 5, 2, 1, 7)
    # The second call is recorded, and the third is replayed.
    for tensors in (fitting, fitting, forked_at_the_root()):
        inputs = [tensor.to(DEVICE) for tensor in tensors]
        y = tel.tree_ensemble(*inputs, gamma=HARD, backend="triton")
        assert_close([y], exact(tensors, gamma=HARD)[:1])


@pytest.mark.parametrize("max_visits", [17, 18], ids=["overflow", "room"])
def test_a_deterministic_backward_is_left_to_the_sparse_algorithm(
    max_visits, deterministic, monkeypatch, arguments_of
):
    monkeypatch.setattr(plan.Plan, "max_visits", max_visits)
    assert_accurate(forked_at_the_root(), "triton", gamma=HARD)
    assert arguments_of("dense_backward_kernel") == []
