"""The statistical test that pruning applies to a split."""

import numpy as np
import pytest
import torch
from scipy.stats import chi2_contingency

from tel_triton.interpret.significance import p_value


@pytest.mark.parametrize("counts", [[[20, 9], [11, 17]], [[12, 5, 9], [4, 10, 11]]])
def test_hard_routing_gives_pearsons_test(counts):
    # `counts` is a contingency table, by side and by class. Make a row for each thing counted.
    cell = np.repeat(np.arange(np.size(counts)), np.ravel(counts))
    side, label = np.unravel_index(cell, np.shape(counts))
    share = torch.tensor(side).double()
    targets = torch.eye(4).double()[label]
    expected = chi2_contingency(counts, correction=False).pvalue
    assert p_value(torch.ones_like(share), share, targets) == pytest.approx(expected)


def test_soft_memberships_keep_the_significance_level():
    generator = torch.Generator().manual_seed(0)
    trials = torch.rand(1000, 3, 100, dtype=torch.float64, generator=generator)
    p_values = [p_value(membership**3, share, y[:, None]) for membership, share, y in trials]
    assert np.mean(np.array(p_values) <= 0.05) == pytest.approx(0.05, abs=0.02)


def test_classes_are_tested_without_inverting_their_covariance(monkeypatch):
    generator = torch.Generator().manual_seed(0)
    membership, share = torch.rand(2, 400, dtype=torch.float64, generator=generator)
    labels = torch.randint(8, (400,), generator=generator)
    one_hot = torch.eye(9, dtype=torch.float64)[labels]
    # Doubled, the targets are not recognised as classes, and take the general path.
    expected = p_value(membership, share, 2 * one_hot)
    assert 0.01 < expected < 0.99
    monkeypatch.delattr(torch.linalg, "eigh")
    assert p_value(membership, share, one_hot) == pytest.approx(expected, rel=1e-9)
