"""A leaf's description counts its rows, and has the digits that tell it from the others."""

import re

import numpy as np
import pandas as pd
import pytest
from table_cases import stump

from tel_triton.interpret import export_text
from tel_triton.sklearn import TELRegressor


def rows_in_leaves(text):
    return sum(map(float, re.findall(r"leaf \d+: .*; ([\d.]+) rows?", text)))


def test_the_leaves_account_for_every_row(model, patients):
    assert rows_in_leaves(model.export_text(tree=0)) == pytest.approx(500, abs=0.4)
    assert rows_in_leaves(model.export_text(patients[:70], tree=0)) == pytest.approx(70, abs=0.4)


@pytest.mark.parametrize("num_trees", [1, 4])
def test_targets_that_differ_only_in_late_digits_print_differently(num_trees):
    table = pd.DataFrame({"latitude": 47.123456 + 1e-8 * np.arange(200)})
    model = TELRegressor(num_trees, 2, max_steps=40).fit(table, 1.7e9 + np.arange(200) // 50)

    text = model.export_text(tree=0, max_terms=None)
    for label in ("(?:predicts|adds)", "observed mean"):
        values = re.findall(rf"{label} ([^;\n]+)", text)
        assert len(set(values)) >= 3

    why = model.explain(table.iloc[199])
    printed_prediction = float(str(why).split()[1])
    assert printed_prediction == pytest.approx(why.output, abs=0.5)
    assert "latitude = 47.12345799" in str(why)


def test_small_probabilities_print_differently():
    layer = stump([1.0], bias=0.0, leaves=[-8.0, -9.0])
    assert re.findall(r"= (\S+)", export_text(layer, logits=True)) == ["0.00034", "0.00012"]
