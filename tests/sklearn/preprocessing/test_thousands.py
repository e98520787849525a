"""A point or comma before three digits has one reading in `fit` and after it, or is refused."""

import io

import numpy as np
import pandas as pd
import pytest
from table_cases import read_column, stored_column

from tel_triton.sklearn import TELRegressor

pytestmark = pytest.mark.filterwarnings("error")

PRICES = ["1.250.000", "850.000", "900"]


def read_csv(texts, **options):
    return pd.read_csv(io.StringIO("\n".join(["value", *texts])), sep=";", **options)


def test_a_float_that_was_a_number_of_thousands_is_refused_with_advice_that_works():
    prices = np.arange(500_000, 1_500_000, 10_000)
    texts = [f"{price:,}".replace(",", ".") for price in prices]
    model = TELRegressor(2, 2, max_steps=20).fit(read_csv(texts), prices)
    misread = read_csv(["850.000"])
    for X in (misread, misread.astype(object), misread.astype("float32")):
        with pytest.raises(ValueError, match=r"'value'.*'850.000'.*dtype=\{'value': str\}"):
            model.predict(X)

    expected = model.predict(read_csv(texts))[35]
    assert model.predict(read_csv(["850.000"], dtype={"value": str})) == expected
    assert model.predict(read_csv(["850.000"], thousands=".")) == expected


@pytest.mark.parametrize("numbers", [[850], [850.0, 12_500.0], [850.0, 1250.5], [0.0, 0.5]])
def test_numbers_that_cannot_have_been_misread_are_taken(numbers):
    assert read_column(PRICES, numbers) == numbers


def test_floats_are_taken_after_text_that_always_has_a_decimal_comma():
    assert read_column(["1.250,50", "850,00"], [850.0]) == [850]


def test_a_file_that_was_read_in_chunks_is_refused_in_fit():
    with pytest.raises(ValueError, match=r"'value'.*'850.000'"):
        read_column(["1.250.000", 850.0])


@pytest.mark.parametrize(
    "texts",
    [
        ["$1.250", "$900"],
        ["£1.250", "£900"],
        ["1,250 $", "900 $"],
        ["$1,250", "$1.250"],
        ["€1,250", "€900"],
    ],
)
def test_a_currency_does_not_settle_a_mark(texts):
    with pytest.raises(ValueError, match=r"'value' holds.*decimals or thousands"):
        read_column(texts)


def test_a_comma_after_a_dollar_sign_is_for_thousands():
    assert read_column(["$1,250", "$900"]) == [1250, 900]


def test_the_advice_for_a_mark_in_doubt_works():
    texts = ["1.250", "900"] * 2
    with pytest.raises(ValueError, match=r"read_csv\(thousands=, decimal=\).*categorical dtype"):
        read_column(texts)
    assert read_column(read_csv(texts, thousands=".", decimal=",").value) == [1250, 900] * 2
    assert read_column(pd.Categorical(texts)) == [0, 1] * 2


@pytest.mark.parametrize(
    ("fitted", "predicted"),
    [
        (["12,5", "3,125"], ["3.125"]),
        (["$900", "$950"], ["$1.250"]),
        (["850.000 €", "12.500 €"], ["900 €"]),
        (["850.000 €", "12.500 €"], [850_000]),
        (["850.000", "12.500"], [850_000]),
    ],
)
def test_a_value_that_needs_what_fit_never_saw_is_refused(fitted, predicted):
    with pytest.raises(ValueError, match=r"'value' got.*decimals or thousands"):
        read_column(fitted, predicted)


def test_later_rows_may_settle_a_point_themselves():
    assert read_column(["12,5", "3,125"], ["1.200", "1.200,5"]) == [1200, 1200.5]
    assert read_column(["$900", "$950"], ["$1.250", "$1.25"]) == [1.25, 1.25]
    assert read_column(["$3.499", "$2.999"], ["$4", "$3.5"]) == [4, 3.5]
    assert read_column(["3.499", "2.999"], [4.0, 1200.5]) == [4, 1200.5]


def test_a_stored_column_reads_points_as_it_did():
    column = stored_column(categories=None, unit="", notation=",")
    assert column.encode(np.array(["3.125", 850.0], object)).tolist() == [3125, 850]
