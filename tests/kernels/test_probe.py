"""The probe, which chooses between the algorithms on the device."""

import pytest
import torch
from cases import DEVICE, assert_accurate, assert_close, exact, make

import tel_triton as tel
from tel_triton import dispatch
from tel_triton.problem import Problem
from tel_triton.routing import SMOOTH_STEP

pytest.importorskip("triton")

from tel_triton.kernels import choice, probe
from tel_triton.kernels.dense.launcher import DenseLauncher
from tel_triton.kernels.runtime.job import Job
from tel_triton.kernels.sparse.launcher import SparseLauncher

pytestmark = pytest.mark.kernels

# Gammas at which a row reaches about one leaf of each tree, and every leaf.
HARD = 0.01
SOFT = 100


def test_it_estimates_the_splits_reached():
    rows = 300
    trees = 5
    depth = 8
    tensors = [tensor.to(DEVICE) for tensor in make(rows, 8, 1, trees, depth)]
    x, split_weight, _, split_bias = tensors
    nodes = tel.decision_path(x, split_weight, split_bias).node
    splits_reached = (nodes < 2**depth - 1).sum() / (rows * trees)

    problem = Problem(*tensors, 1.0, SMOOTH_STEP, True, x.dtype)
    sparse = SparseLauncher(Job.of(problem))
    votes, _ = probe.gates(problem, sparse, break_even=0, tape=None, is_backward=False)
    # Each of the 32 votes is minus twice the splits that its 32 paths reach.
    estimate = -votes.sum() / (2 * 32 * 32)
    assert 0.85 < estimate / splits_reached < 1.18


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("gamma", "not_chosen", "sum_trees"),
    [(HARD, DenseLauncher, False), (SOFT, SparseLauncher, True)],
)
def test_it_chooses_by_sparsity(gamma, not_chosen, sum_trees, monkeypatch):
    tensors = make(5, 4, 2, 1, 8)
    assert_accurate(tensors, "triton", gamma=gamma, sum_trees=sum_trees)

    # The results must still be right without the algorithm that should not be chosen.
    choice.choose.cache_clear()
    monkeypatch.setattr(not_chosen, "forward", lambda *_: None)
    monkeypatch.setattr(not_chosen, "backward", lambda *_: None)
    assert_accurate(tensors, "triton", gamma=gamma, sum_trees=sum_trees)


def test_backward_follows_the_choice_that_wrote_its_tape():
    tensors = [tensor.to(DEVICE) for tensor in make(5, 4, 2, 1, 8)]
    problem = Problem(*tensors, HARD, SMOOTH_STEP, True, torch.float32)
    y, saved = dispatch.forward(problem, "triton", keep=True)

    # With these weights every logit is inside the band, so a second probe would choose otherwise.
    soft_problem = problem._replace(
        gamma=saved[0],
        split_weight=torch.zeros_like(problem.split_weight),
        split_bias=torch.zeros_like(problem.split_bias),
    )
    gradients = dispatch.backward(soft_problem, "triton", saved, y, [False, False, True, False])
    _, _, _, grad_leaf, _ = exact(tensors, gamma=HARD, grad_y=y.cpu())
    assert_close([gradients.leaf_weight], [grad_leaf])
