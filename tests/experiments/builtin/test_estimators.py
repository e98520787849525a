"""The experiments on the scikit-learn estimators."""

import numpy as np
import pandas as pd
import pytest
import torch

from experiments import data
from experiments.builtin.estimators import single_tree
from tel_triton.datasets import Examples


def test_a_single_tree_is_neither_fitted_nor_pruned_on_test_rows(monkeypatch):
    def measure():
        rows = single_tree.trial(torch.device("cpu"), "heart_c", seed=0, max_steps=20)
        return pd.DataFrame(rows)

    honest = measure()
    training, test = data.table("heart_c", seed=0)
    flipped_test = Examples(test.x, 1 - test.y)
    monkeypatch.setattr(data, "table", lambda *_: (training, flipped_test))
    spoiled = measure()

    np.testing.assert_allclose(honest.auc, 1 - spoiled.auc, atol=1e-3)
    assert honest.leaves.equals(spoiled.leaves)


@pytest.mark.parametrize(
    ("mechanism", "chances"),
    [
        ("random", [0.3, 0.3, 0.3, 0.3]),
        ("value", [0.1, 0.6, 0.1, 0.6]),
        ("outcome", [0.2, 0.2, 0.4, 0.4]),
    ],
)
def test_missing_values_follow_their_mechanism(mechanism, chances):
    pytest.importorskip("xgboost")
    from experiments.builtin.estimators.missing_values import erase_cells

    # A long row for each combination of a low or high value with a class.
    x = np.array([[0.0], [1.0], [0.0], [1.0]]).repeat(5000, axis=1)
    y = np.array([0, 0, 1, 1])
    erased = erase_cells(Examples(x, y), median=0.5, mechanism=mechanism, seed=0)
    assert np.isnan(erased.x).mean(axis=1) == pytest.approx(chances, abs=0.02)
