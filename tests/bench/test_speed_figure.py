"""The figures of `tel-triton speed`, drawn from a released results file."""

import pandas as pd
import pytest
from cases import ROOT

from tel_triton.bench import results, speed_figure


@pytest.fixture
def released():
    return results.read(ROOT / "tests/bench/released/speed.csv")


def marks(axes):
    return [text.get_text() for text in axes.texts]


def test_released_results_still_draw(released):
    depth, gamma = speed_figure.draw(released).axes
    assert marks(depth) == ["1.2×", "1.6×", "3.3×", "9.6×", "28×", "148×", "214×"]
    assert marks(gamma)[-3:] == ["29×", "11×", "1.6×"]
    assert len(speed_figure.draw_details(released).axes) == 10


def test_the_figure_tells_graphs_from_eager_calls(released):
    # The file has neither training steps nor graphs, so both are made up from its rows.
    eager = released.replace({"step": {"forward": "training_step"}}).query("depth == 10")
    graphs = eager.assign(mode="graph")
    graphs.loc[graphs.method == "auto", "median_ms"] /= 10
    figure = speed_figure.draw(pd.concat([eager, graphs], ignore_index=True))

    first_panel = figure.axes[0]
    assert marks(first_panel) == ["(28×)", "282×"]
    assert "Training step" in figure.axes[2].get_ylabel()

    legend = {line.get_label(): line.get_linestyle() for line in figure.legends[0].get_lines()}
    eager_style = first_panel.lines[0].get_linestyle()
    graph_style = first_panel.lines[-1].get_linestyle()
    assert legend["CUDA-graph replays"] == graph_style
    assert graph_style != eager_style
