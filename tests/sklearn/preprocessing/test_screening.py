"""Screening ranks the columns, and tells a step from a slope."""

import numpy as np
import pytest

from tel_triton.sklearn.preprocessing.screening import screen


def test_a_step_is_sharp_and_a_slope_is_not():
    rng = np.random.default_rng(0)
    x = rng.random((3000, 6))
    y = (x[:, 0] > 0.37) + 2 * x[:, 1] + 0.2 * rng.normal(size=3000)
    x[::10, 0] = np.nan
    gain, jumps = screen(x, y[:, None], np.ones(3000))

    assert gain[2:].max() < 0.03 * gain[:2].min()
    assert np.mean([jump.is_sharp for jump in jumps if jump.column == 1]) < 0.2
    best = jumps[0]
    assert best.is_sharp
    assert best.column == 0
    assert [best.low, best.high] == pytest.approx([0.37, 0.37], abs=0.005)
