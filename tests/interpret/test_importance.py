"""Feature importances, including their estimate from a sample of the rows."""

import numpy as np
from table_cases import set_weights

from tel_triton import TreeEnsemble
from tel_triton.interpret import feature_importances
from tel_triton.sklearn import TELRegressor


def test_importances_rank_noise_last(model, patients):
    assert patients.columns[model.feature_importances_.argmin()] == "noise"
    recomputed = feature_importances(model, patients)
    np.testing.assert_allclose(recomputed, model.feature_importances_, atol=1e-5)


def test_importances_count_repeated_rows():
    # `fit` merges the last 4,000 rows into two.
    x = np.zeros((5000, 2))
    x[:1000, 0] = np.random.default_rng(0).normal(size=1000)
    x[1000:, 1] = np.arange(4000) % 2
    model = TELRegressor(1, 2, max_steps=40).fit(x, x.sum(1))

    one_tenth = np.concatenate([x[:1000:10], x[1000:1400]])
    for rows in (x, one_tenth):
        recomputed = feature_importances(model, rows)
        np.testing.assert_allclose(model.feature_importances_, recomputed, atol=0.05)


def test_importances_find_a_rare_column_that_decides_its_rows():
    x = np.zeros((4000, 2))
    x[:, 0] = np.tile([-1.0, 1.0], 2000)
    x[[3, 1002, 2003, 3002], 1] = 1
    # The output is sign(x0) + 1000 × x1, to which each column contributes 1 on average.
    layer = TreeEnsemble(2, 1, 2, 1, routing="hard")
    set_weights(layer, weight=[1, 0, 0, 1], bias=[0, -0.5], leaves=[1, -1, 1000, 0])
    np.testing.assert_allclose(feature_importances(layer, x), [0.5, 0.5], atol=0.02)
