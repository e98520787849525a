"""Dividing the training rows into folds."""

import numpy as np
import pytest

from experiments import data
from tel_triton.datasets import Examples


@pytest.mark.parametrize(
    ("validation_rows", "expected_folds"), [(1, 1), (20, 1), (21, 2), (10**6, 5), (None, 5)]
)
def test_folds_are_stratified_and_hold_out_enough_rows(validation_rows, expected_folds):
    row_numbers = np.arange(100)
    labels = np.repeat([0, 1], [90, 10])
    folds = data.folds(Examples(row_numbers[:, None], labels), validation_rows)

    assert len(folds) == expected_folds
    for fitting, validation in folds:
        assert sorted([*fitting.x.flat, *validation.x.flat]) == list(row_numbers)
        assert validation.y.sum() == 2
