"""The looks that the figures share."""

import pytest

from paper_figures.common import LOOKS
from tel_triton.bench import speed_figure


@pytest.mark.parametrize("name", ["smooth_step", "sparse_grad", "logistic", "dense_compiled"])
def test_a_model_has_the_colour_that_the_speed_figure_gives_it(name):
    assert LOOKS[name].color == speed_figure.LINES[name]["color"]
