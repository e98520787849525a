"""The checks on column names, weights, groups and validation rows."""

import numpy as np
import pandas as pd
import pytest
from table_cases import AMOUNT, NOISE, no_warnings, payments, survey, visits

from tel_triton.sklearn import TELClassifier, TELRegressor


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X_val": np.ones((2, 5))}, "together"),
        ({"X_val": np.ones((2, 5)), "y_val": [True]}, "each of the 2 rows"),
        ({"X_val": np.ones((1, 4)), "y_val": [True]}, "4 features"),
        ({"X_val": np.ones((1, 5)), "y_val": ["maybe"]}, "'maybe'"),
        ({"groups": [1, 2]}, "groups must have shape"),
        ({"groups": np.ones(50)}, "two groups"),
    ],
)
def test_mistakes_in_fit_are_named(arguments, message):
    x, y = survey(50, seed=0)
    with pytest.raises(ValueError, match=message):
        TELClassifier().fit(x, y, **arguments)


@no_warnings
@pytest.mark.parametrize(
    "convert", [lambda values: values, list, lambda values: list(values[:, None])]
)
@pytest.mark.parametrize("name", ["y", "sample_weight", "groups", "y_val"])
def test_a_masked_value_is_refused(name, convert):
    arguments = {"y": AMOUNT}
    arguments[name] = convert(np.ma.masked_greater(NOISE, 0.9))
    if name == "y_val":
        arguments["X_val"] = payments()
    with pytest.raises(ValueError, match=f"{name} contains NaN"):
        TELRegressor().fit(payments(), **arguments)


def test_a_group_is_the_same_as_a_number_or_as_text():
    x, y, subject = visits(20, seed=0)
    mixed = subject.astype(object)
    mixed[1::3] = [str(number) for number in subject[1::3]]
    mixed[2::3] = [f"{number} " for number in subject[2::3]]

    def losses(groups):
        return TELClassifier(2, 2, max_steps=20).fit(x, y, groups=groups).validation_loss_

    assert losses(mixed) == losses(subject.astype(str))


@no_warnings
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table.rename(columns={"age": "years"}), r"(?s)years.*age"),
        (lambda table: table.drop(columns="ward"), "ward"),
        (lambda table: table[table.columns[::-1]], "'notes' in the place of 'age'"),
    ],
)
def test_wrong_column_names_are_named(patients, patient_model, change, message):
    table, _ = patients
    with pytest.raises(ValueError, match=message):
        patient_model.predict(change(table))


@no_warnings
def test_columns_that_are_named_by_numbers_are_checked_too():
    table = pd.DataFrame({2019: np.arange(40.0), 2020: 1.0})
    model = TELRegressor(1, 1, max_steps=20).fit(table, table[2019])
    assert model.export_text().startswith("x2019 ≤")
    with pytest.raises(ValueError, match="'x2020' in the place of 'x2019'"):
        model.predict(table[[2020, 2019]])
    with pytest.raises(ValueError, match="'x2021' in the place of 'x2020'"):
        model.predict(table.rename(columns={2020: 2021}))
    for row in (table.iloc[39][::-1], {2020: 1.0, 2019: 39.0}):
        assert model.explain(row).output == pytest.approx(model.predict(table)[39])
