"""The kernels that steer give the tallies of the reference, and the gamma of the rule."""

import math

import pytest
import torch
from cases import DEVICE, make

import tel_triton as tel
from tel_triton._layer.steering import cpu_kernel, rule
from tel_triton.checks import MIN_GAMMA

on_triton = [pytest.mark.kernels, pytest.mark.emulated]


def by_triton(x, stride, *others):
    from tel_triton.kernels import steering

    others = [None if tensor is None else tensor.to(DEVICE) for tensor in others]
    return steering.tally(x.to(DEVICE), stride, *others)


def assert_exact(tally, x, stride, split_weight, split_bias, gamma):
    splits = [None if tensor is None else tensor.double() for tensor in (split_weight, split_bias)]
    leaves, fewest_leaves = (
        tel.reached_leaves(x[::stride].double(), *splits, gamma=each, backend="reference")
        for each in (gamma, MIN_GAMMA)
    )
    tallies = tally(x, stride, split_weight, split_bias, torch.tensor(gamma, dtype=torch.float64))
    assert tallies.sum(0).tolist() == [leaves.numel(), leaves.sum(), fewest_leaves.sum()]


@pytest.mark.parametrize("tally", [cpu_kernel.tally, pytest.param(by_triton, marks=on_triton)])
@pytest.mark.parametrize(
    ("features", "depth", "gamma", "options"),
    [
        (1, 1, 1.0, {"bias": False}),
        (70, 9, 2.5, {}),
        (5, 7, 100.0, {"dtype": torch.float64}),
        (8, 6, 2.0, {"dtype": torch.bfloat16}),
        (3, 4, 1.0, {"dtype": torch.float16}),
    ],
)
def test_tallies_are_exact(tally, features, depth, gamma, options):
    x, split_weight, _, *bias = make(5, features, 1, 2, depth, **options)
    # Splits of zeros fork at any gamma, but some lie below forks that a narrower one removes.
    is_kept = torch.rand(split_weight.shape[:2]) < 0.6
    split_weight *= is_kept[..., None]
    split_bias = bias[0] * is_kept if bias else None
    assert_exact(tally, x, 2, split_weight, split_bias, gamma)


def test_many_rows_that_reach_every_leaf_fit_the_stacks_of_two_threads(monkeypatch):
    monkeypatch.setattr(cpu_kernel.threads, "count", lambda *_: 2)
    monkeypatch.setattr(cpu_kernel.threads, "is_alone", lambda: True)
    x, split_weight, _, split_bias = make(2 * cpu_kernel.STEP_PATHS + 3, 2, 1, 1, 10)
    assert_exact(cpu_kernel.tally, x, 1, split_weight, split_bias, 1000.0)


@pytest.mark.kernels
@pytest.mark.emulated
def test_each_launch_of_the_rule_takes_its_own_target_and_tallies():
    from tel_triton.kernels import steering

    # From the third call on, the launch is replayed.
    for target in (1.5, 3.0, 4.5, 7.9):
        tallies = torch.randint(1, 9, (1500, 3), dtype=torch.float64)
        tallies[:, 0::2] = 1
        gamma = torch.tensor(0.3, dtype=torch.float64, device=DEVICE)
        steering.move_gamma(gamma, tallies.to(DEVICE), rule.FORMULA, target, depth=3)
        expected = rule.moved_gamma(rule.where_for_floats, 0.3, target, 8, *tallies.sum(0).tolist())
        assert gamma.item() == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    ("leaves", "factor"),
    [
        (1, 2),
        (8, 1 + 0.05 / (math.log(8) * math.sqrt(1 - 3 / 8) + 0.054)),
        (16, 1),
        (256, 0.7),
    ],
)
def test_the_rule(leaves, factor):
    moved = rule.moved_gamma(rule.where_for_floats, 3.0, 16.0, 256, 1000.0, 1000.0 * leaves, 1000.0)
    assert moved == pytest.approx(3 * factor, rel=1e-3)
