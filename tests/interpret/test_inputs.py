"""Rows and targets may come in many forms, and are read by name where they have names."""

import numpy as np
import pandas as pd
import pytest
from table_cases import AMOUNT, NOISE, no_warnings, random_layer, stump

from tel_triton import TreeEnsemble
from tel_triton.interpret import explain, export_text


def test_an_estimators_row_may_come_in_any_form(model, patients):
    index = patients.smoker.isna().argmax()
    row = patients.iloc[index]
    expected = str(model.explain(patients.iloc[[index]]))
    for form in (row, row[::-1], row.to_dict(), row.tolist(), row.to_numpy()):
        assert str(model.explain(form)) == expected
    with pytest.raises(ValueError, match="one row"):
        model.explain(patients)
    with pytest.raises(ValueError, match="noise"):
        model.explain(row.drop("noise"))


def test_a_bare_layer_reads_pandas_frames_by_name():
    layer = stump([1.0, 3.0], bias=-2.0, leaves=[8.0, 0.0])
    names = ["dose", "smoker"]
    table = pd.DataFrame({"dose": [0.5, -0.5], "smoker": [True, False]})
    expected = str(explain(layer, [0.5, 1], table.to_numpy(float), feature_names=names))
    for row in (table[:1], table.iloc[0][::-1], {"smoker": True, "dose": 0.5}):
        assert str(explain(layer, row, table)) == expected
        assert str(explain(layer, row, table[["smoker", "dose"]], feature_names=names)) == expected
    assert export_text(layer, table, feature_names="ab").startswith("b + 0.333 × a")
    with pytest.raises(ValueError, match="smoker"):
        explain(layer, {"dose": 0.5}, table)


@no_warnings
def test_a_bare_layer_reads_polars_frames_by_name():
    polars = pytest.importorskip("polars")
    layer = TreeEnsemble(2, 1, 1, 2)
    X = polars.DataFrame({"amount": AMOUNT / 1e4, "noise": NOISE})
    why = explain(layer, X[:1], X)
    assert set(why.contributions) == {"amount", "noise"}
    assert explain(layer, X[:1, ::-1], X).output == why.output
    with pytest.raises(ValueError, match="noisy"):
        explain(layer, pd.Series({"noisy": 0.5, "amount": 1.0}), X)


@pytest.mark.parametrize("y", [[0.0, 2.0, 2.0, 2.0], [[0], [2], [2], [2]], np.eye(3)[[0, 2, 2, 2]]])
def test_a_bare_layers_labels_may_come_in_any_form(y):
    text = export_text(random_layer(1, 3, 1, 1), np.ones((4, 1)), y, class_names="abc")
    assert "observed 25% a, 0% b, 75% c" in text


@pytest.mark.parametrize(
    ("x", "y", "error", "message"),
    [
        (np.ones((4, 2)), None, ValueError, r"\[rows >= 1, 3\]"),
        (np.ones((4, 3)), [0, 1], ValueError, "each of the 4 rows"),
        (np.ones((2, 3)), ["a", "b"], TypeError, "y must be numbers"),
        (None, [0, 1], ValueError, "y needs"),
    ],
)
def test_mistakes_in_a_bare_layers_data_are_named(x, y, error, message):
    with pytest.raises(error, match=message):
        export_text(random_layer(3, 2, 2, 7), x, y)


def test_a_bare_layer_refuses_a_missing_value():
    with pytest.raises(ValueError, match=r"features \[1\]"):
        explain(random_layer(3, 2, 2, 7), [0, np.nan, 0])
