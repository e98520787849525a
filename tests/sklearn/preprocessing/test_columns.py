"""A column is read at prediction as it was in `fit`, or an error names it."""

import numpy as np
import pandas as pd
import pytest
from table_cases import KIND, SIXTY_STEPS, fit_payments, no_warnings, payments

from tel_triton.sklearn import TELClassifier, TELRegressor

pytestmark = no_warnings


def test_dtypes_may_change_between_fit_and_predict(patients, patient_model):
    table, _ = patients
    expected = patient_model.predict_proba(table)
    plain = table.astype({"age": float, "diabetic": float, "ward": float, "smoker": "category"})
    for same in (plain, table.astype(object), table.convert_dtypes()):
        np.testing.assert_array_equal(patient_model.predict_proba(same), expected)


@pytest.mark.parametrize(
    "levels", [pd.interval_range(0, 2), pd.date_range("2020", periods=2), [1, "many"]]
)
def test_categories_of_any_type_survive_the_loss_of_their_dtype(levels):
    codes = [0, 1] * 20
    table = pd.DataFrame({"band": pd.Categorical.from_codes(codes, levels), "size": 1.0})
    model = TELRegressor(1, 1, max_steps=20).fit(table, codes)
    expected = model.predict(table)
    np.testing.assert_array_equal(model.predict(table.astype(object)), expected)
    assert model.explain(table.iloc[1]).output == pytest.approx(expected[1])


def test_what_training_never_saw_counts_as_average():
    table = pd.DataFrame({"kind": ["a", "b", "c"] * 40, "size": np.arange(120.0)})
    y = table["size"] + np.where(table.kind == "a", 50, 0)
    model = TELRegressor(**SIXTY_STEPS, encoding="linear").fit(table, y)
    # The mean size is 59.5, and the encoded features are centred.
    unseen = pd.DataFrame({"kind": ["z", None], "size": [np.nan, 59.5]})
    assert model.encode(unseen).abs().max() <= 1e-12


def test_an_unseen_category_is_not_a_missing_value():
    table = pd.DataFrame({"kind": ["a", "b", "c", None] * 30})
    model = TELClassifier(**SIXTY_STEPS).fit(table, table.kind.isna())
    assert model.predict(pd.DataFrame({"kind": ["z", None]})).tolist() == [False, True]
    note = "is a new or rare category"
    assert note in str(model.explain({"kind": "z"}))
    assert note not in str(model.explain({"kind": "a"}))
    assert note not in str(model.explain({"kind": None}))


def test_a_column_of_only_new_values_gives_a_warning():
    model = fit_payments(payments())
    with pytest.warns(UserWarning, match="'kind'.*no value that fit saw"):
        model.predict(payments(kind=np.char.add("kind ", KIND)))


@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        ({"lactate": np.inf}, "'lactate' holds an infinite value"),
        ({"age": pd.Series([-np.inf] * 600, dtype=object)}, "'age' holds an infinite"),
        ({"ward": np.inf}, "'ward' holds an infinite value"),
        ({"age": "old"}, "'age' held numbers"),
        ({"smoker": 1}, "'smoker' held values such as 'current'"),
        ({"diabetic": "yes"}, "'diabetic' held values such as False"),
        ({"age": [1, "90+"] * 300}, "'age' held numbers in fit, got '90"),
    ],
)
def test_mistakes_at_prediction_name_their_column(patients, patient_model, replacement, message):
    table, _ = patients
    with pytest.raises(ValueError, match=message):
        patient_model.predict(table.assign(**replacement))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda table: table.assign(dose=-np.inf), ValueError, "'dose' holds an infinite value"),
        (
            lambda _: np.where(np.eye(600, 3, 2), np.inf, 0),
            ValueError,
            "'x2' holds an infinite value",
        ),
        (lambda table: table.assign(seen=[[1, 2]] * 600), TypeError, "'seen' holds list"),
        (lambda table: table.assign(seen=1j), TypeError, "'seen' holds complex"),
    ],
)
def test_mistakes_at_fitting_name_their_column(patients, change, error, message):
    table, y = patients
    with pytest.raises(error, match=message):
        TELClassifier(**SIXTY_STEPS).fit(change(table), y)
