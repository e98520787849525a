"""Different spellings of a category give the model of a clean column."""

import numpy as np
import pandas as pd
import pytest
from table_cases import KIND, assert_same_model, fit_payments, payments

pytestmark = pytest.mark.filterwarnings("error")


def renamed_kinds(a, b, c):
    return pd.Series(KIND).map({"a": a, "b": b, "c": c})


@pytest.mark.parametrize("levels", [[7, 12, "x"], [False, True, "maybe"]])
def test_a_value_and_its_text_are_one_category(levels):
    values = [levels["abc".index(kind)] for kind in KIND]
    texts = [str(value) for value in values]
    assert_same_model(payments(kind=values[:150] + texts[150:]), payments(kind=texts))


def test_spaces_around_a_category_do_not_count():
    padded = [kind + " " * (row % 3) for row, kind in enumerate(KIND)]
    assert_same_model(payments(kind=padded), payments())


def test_a_category_may_change_its_case_or_type_after_fit():
    kinds = renamed_kinds("007", "12", "Other")
    X = payments(kind=kinds)
    model = fit_payments(X)
    expected = model.decision_function(X)

    upper_case = payments(kind=kinds.str.upper())
    np.testing.assert_array_equal(model.decision_function(upper_case), expected)
    is_number = KIND != "c"
    as_numbers = X[is_number].astype({"kind": int})
    np.testing.assert_array_equal(model.decision_function(as_numbers), expected[is_number])


def test_a_word_in_several_spellings_is_one_category():
    towns = renamed_kinds("Zürich", "São Paulo", "no")
    typed = towns.copy()
    typed[::5] = towns[::5].str.upper()
    typed[1::7] = towns[1::7].str.normalize("NFD").str.replace(" ", "  ")
    assert_same_model(payments(kind=typed), payments(kind=towns))


def test_short_codes_that_differ_in_case_stay_apart():
    assert_same_model(payments(kind=renamed_kinds("A", "a", "b")), payments())
