"""The experiments on how few nodes a row reaches."""

import numpy as np


def test_activations_follow_the_formulas(smoke, tmp_path):
    curves = smoke("activations", tmp_path)

    smooth_step = curves[curves.routing == "smooth_step"]
    u = (smooth_step.logit + 0.5).clip(0, 1)
    np.testing.assert_allclose(smooth_step.left, u**2 * (3 - 2 * u), atol=1e-6)
    np.testing.assert_allclose(smooth_step.slope, 6 * u * (1 - u), atol=1e-6)

    logistic = curves[curves.routing == "logistic"]
    np.testing.assert_allclose(logistic.left, 1 / (1 + np.exp(-6 * logistic.logit)), atol=1e-6)
    assert len(smooth_step) == len(logistic) > 0


def test_reached_leaves_fall_with_gamma_and_with_training(smoke, tmp_path):
    results = smoke("reached_leaves", tmp_path)
    leaves = results.pivot_table(values="reached_leaves", index="gamma", columns="epoch")
    before = leaves.iloc[:, 0]
    after = leaves.iloc[:, -1]
    assert after.is_monotonic_increasing
    assert after.loc[0.1] < before.loc[0.1] / 2
